"""CUDA and NCCL: `scripts/test -m gpu`. Two ranks use one GPU, or one rank runs if NCCL rejects that.

The same checks also run on the CPU, so that a machine without a GPU detects errors in the tests themselves.
"""

import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import Shuffler
from support.processes import get_nccl_world_size, run_on_ranks
from support.simulation import flatten_batches, interleave_ranks
from torch.utils.data import WeightedRandomSampler

import rankwise.results.collectives
from rankwise import DataLoader, RanksDisagreeError
from rankwise.distributed import process_groups
from rankwise.results.collectives import ByteExchange

GPU_MARKS = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
BACKENDS_AND_DEVICE_TYPES = [
    pytest.param("gloo", "cpu", marks=pytest.mark.slow),
    *(pytest.param(backend, "cuda", marks=GPU_MARKS) for backend in ("gloo", "nccl", "cpu:gloo,cuda:nccl")),
]


def assert_gather_returns_tensors_on_local_device(device):
    """`set_device` is never called, so only the gathered tensors identify this rank's GPU."""
    loader = DataLoader(range(7), 2)
    gathered = loader.gather(
        [{"dense": batch.to(device), "rows": list(batch.to(device)), "cpu": batch} for batch in loader]
    )
    assert gathered["dense"].tolist() == list(map(int, gathered["rows"])) == gathered["cpu"].tolist() == list(range(7))
    assert {tensor.device for tensor in (gathered["dense"], *gathered["rows"])} == {device}
    assert gathered["cpu"].is_cpu
    assert flatten_batches(loader.gather_step(batch.to(device)) for batch in loader) == list(range(7))


def assert_large_cpu_results_are_sent_in_chunks(device):
    """Call `ByteExchange` directly, because a loader on one rank would not use it."""
    rankwise.results.collectives._MAX_STAGED_BYTES = 1 << 16
    exchange, payload = ByteExchange(dist.group.WORLD), torch.full((1 << 22,), dist.get_rank() + 1, dtype=torch.uint8)
    exchange.record_device(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    table = exchange.all_gather_bytes(payload, len(payload))
    assert table.is_cpu
    assert [row.unique().tolist() for row in table] == [[rank + 1] for rank in range(dist.get_world_size())]
    assert device.type == "cpu" or torch.cuda.max_memory_allocated(device) < 1 << 20


def assert_seed_determines_order_with_weights_on_device(device):
    def read_order():
        torch.seed()
        return flatten_batches(
            DataLoader(range(40), 4, sampler=WeightedRandomSampler(torch.ones(40, device=device), 40), seed=1)
        )

    assert read_order() == read_order()


def assert_collectives_are_counted_and_mismatch_raises(device):
    assert process_groups.get_timeout(dist.group.WORLD) > 1
    loader = DataLoader(range(99), 2, sampler=Shuffler(99), pin_memory=device.type == "cuda")
    loader.set_epoch(dist.get_rank())
    try:
        for _ in loader:
            dist.all_reduce(total := torch.zeros(1, device=device))
            total.item()
    except RanksDisagreeError:
        assert dist.get_world_size() > 1
    else:
        assert dist.get_world_size() == 1
        assert process_groups.count_collectives(dist.group.WORLD) >= 50


def run_device_checks(rank, backend, device_type):
    device = (
        torch.device(device_type, rank % torch.cuda.device_count()) if device_type == "cuda" else torch.device("cpu")
    )
    dist.init_process_group(backend)
    assert_gather_returns_tensors_on_local_device(device)
    assert_large_cpu_results_are_sent_in_chunks(device)
    assert_seed_determines_order_with_weights_on_device(device)
    assert_collectives_are_counted_and_mismatch_raises(device)
    return flatten_batches(DataLoader(range(8), 1))


@pytest.mark.parametrize(("backend", "device_type"), BACKENDS_AND_DEVICE_TYPES)
def test_loader_works_on_each_backend_and_device(backend, device_type):
    world_size = get_nccl_world_size() if "nccl" in backend else 2
    results = run_on_ranks(
        world_size,
        run_device_checks,
        backend,
        device_type,
        start_method="forkserver",
        init_group=False,
        separate_nodes=True,
    )
    assert interleave_ranks(results) == list(range(8))
