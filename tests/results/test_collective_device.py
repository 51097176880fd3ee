"""The choice of a rank's GPU for collectives, with a mock of torch.cuda."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rankwise.results.collective_device import get_collective_device
from rankwise.results.collectives import ByteExchange


@pytest.fixture
def create_nccl_group(monkeypatch):
    def create_group(local_rank, current_index=0, used_indices=(), bound_index=None, device_count=4):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current_index)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: int(index in used_indices))
        return SimpleNamespace(bound_device_id=None if bound_index is None else torch.device("cuda", bound_index))

    return create_group


@pytest.mark.parametrize(
    ("options", "expected_index"),
    [
        pytest.param({"local_rank": 1}, 1, id="no set_device"),
        pytest.param({"local_rank": 1, "used_indices": [0, 1]}, 1, id="checkpoint loaded on GPU 0"),
        pytest.param({"local_rank": 1, "used_indices": [0, 2, 3]}, 2, id="two GPUs for each rank"),
        pytest.param({"local_rank": 1, "used_indices": [0]}, 0, id="set_device(0) on local rank 1"),
        pytest.param({"local_rank": 1, "current_index": 2}, 2, id="set_device"),
        pytest.param({"local_rank": 1, "current_index": 3, "bound_index": 2}, 2, id="device_id"),
        pytest.param({"local_rank": 3, "device_count": 1}, 0, id="one visible GPU"),
    ],
)
def test_collective_uses_own_gpu_of_rank(options, expected_index, create_nccl_group):
    assert get_collective_device(create_nccl_group(**options)) == torch.device("cuda", expected_index)


def test_results_on_second_gpu_are_sent_through_group_device_and_returned_on_their_own(create_nccl_group, monkeypatch):
    exchange, buffer_devices = ByteExchange(create_nccl_group(1, bound_index=2)), []
    exchange.group.size, exchange.group.rank = lambda: 2, lambda: 1
    exchange.record_device(torch.device("cuda", 3))
    create_empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, device, **k: buffer_devices.append(device) or create_empty(*a, **k))
    monkeypatch.setattr(exchange, "_run_collective", lambda *arguments: None)
    exchange.all_gather_bytes(torch.zeros(4, dtype=torch.uint8), 4)
    assert buffer_devices == [torch.device("cuda", 2)]
    assert exchange.get_local_device("cuda") == torch.device("cuda", 3)
