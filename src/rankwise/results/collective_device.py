"""Choose the device on which this rank takes part in a collective."""

import os
from typing import Any

import torch
import torch.distributed as dist


def get_collective_device(group: Any, device_type: str | None = None) -> torch.device:
    """Return this rank's device of `device_type`. By default, that is the CPU if a backend of `group` supports it.

    The device of the results is no guide: a rank may have several GPUs, and an NCCL group works on only one of them.
    """
    if device_type is None:
        device_types = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        device_type = "cpu" if "cpu" in device_types else device_types[0]
    if device_type == "cpu":
        return torch.device("cpu")
    if group.bound_device_id is not None and group.bound_device_id.type == device_type:
        return torch.device(group.bound_device_id)
    return torch.device(device_type, _infer_device_index(torch.get_device_module(device_type)))


def _infer_device_index(device_module: Any) -> int:
    """Without set_device, the current device is 0 on every rank, and NCCL rejects two ranks on one GPU."""
    if not hasattr(device_module, "memory_reserved"):  # MPS has one device, and none of the functions below.
        return 0
    if current_index := device_module.current_device():
        return int(current_index)
    device_count = device_module.device_count()
    local_index = int(os.environ.get("LOCAL_RANK") or dist.get_rank()) % device_count
    used_indices = [index for index in range(device_count) if device_module.memory_reserved(index)]
    if not used_indices or local_index in used_indices:
        return int(local_index)
    # A tensor that was loaded without map_location leaves memory on device 0.
    return next((index for index in used_indices if index), 0)
