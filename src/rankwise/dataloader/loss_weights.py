"""Sums of losses and loss weights without padding. Only a partly padded batch makes the CPU wait for a GPU."""

from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray


def select_unpadded(name: str, values: torch.Tensor, mask: NDArray[np.bool_]) -> torch.Tensor:
    """Return the rows of `values` that are not padding. If all samples or none are padding, any shape will do."""
    if not values.ndim:
        raise ValueError(
            f"{name} must have one row for each of the batch's {len(mask)} samples, but is a single number. "
            "Do not reduce it over the batch; for a loss function, pass reduction='none'."
        )
    if mask.all():
        return values
    if not mask.any():
        return values[:0]  # This keeps the autograd graph, so the rank takes part in the gradient synchronization.
    if len(values) != len(mask):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but {int((~mask).sum())} of the batch's {len(mask)} samples are "
            "padding, which can be removed only from one row for each sample. Put the samples on the first axis."
        )
    return values[torch.from_numpy(mask)]


def sum_loss_weights(weights: Any, mask: NDArray[np.bool_]) -> torch.Tensor:
    """Return the sum of what `loss_weight_fn` returned for one batch, on the device of `weights`."""
    name = "the result of loss_weight_fn"
    if not isinstance(weights, torch.Tensor):
        try:
            weights = torch.from_numpy(np.asarray(weights).astype(np.float64, casting="same_kind"))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must have a number for each sample, but is {weights!r:.80}") from None
    selected = select_unpadded(name, weights.detach(), mask)
    total = selected.sum(dtype=torch.float64)
    if total.is_cpu and selected.numel() and not (selected.min() >= 0 and total.isfinite()):
        raise ValueError(f"{name} must be finite and non-negative, but is {weights!r:.80}")
    return total


def sum_over_ranks(weight: torch.Tensor, group: Any, model: torch.nn.Module | None) -> torch.Tensor:
    """Return the sum of the scalar `weight` over `group`, on the device of the collective."""
    device_types = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if weight.device.type not in device_types:
        # Without set_device, the current device is 0 on every rank, so prefer one that is known to be this rank's.
        model_devices = (parameter.device for parameter in (() if model is None else model.parameters()))
        devices = chain([group.bound_device_id], model_devices, [torch.device(device_types[0])])
        device = next(device for device in devices if device and device.type in device_types)
        weight = torch.full((), weight.item(), dtype=weight.dtype, device=device)  # A copy would wait for the device.
    dist.all_reduce(weight, group=group)
    return weight
