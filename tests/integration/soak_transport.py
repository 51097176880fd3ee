"""Long-running tests that the default suite excludes: scripts/test -n0 -s tests/integration/soak_transport.py"""

import os
import random
import signal
from itertools import islice

import psutil
import pytest
import torch
from ipc.test_transport import MAX_BUFFERS_PER_WORKER, list_buffer_sizes

import rankwise

pytestmark = pytest.mark.timeout(3600)
WORKER_COUNT, MAX_LENGTH, EPOCH_COUNT = 2, 500_000, 200
MAX_BUFFER_BYTES = 4 * MAX_LENGTH * 9 // 8 + 8192


def create_variable_length_batch(indices):
    return torch.full((random.randint(20_000, MAX_LENGTH),), float(indices[0])), indices[0], os.getpid()


def list_all_buffer_sizes():
    """The buffers that this process or a worker maps."""
    sizes = list_buffer_sizes()
    for child in psutil.Process().children(recursive=True):
        if child.is_running():
            sizes |= list_buffer_sizes(child.pid)
    return sizes


def kill_worker(loader):
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        for step, (_, _, pid) in enumerate(loader):
            if step == 5:
                os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_shared_memory_is_bounded_over_200_epochs(persistent_workers):
    """Epochs end early, batches are retained across epochs, and workers that are not persistent are killed."""
    rng, retained, measurements = random.Random(0), [], []
    options = {"num_workers": WORKER_COUNT, "persistent_workers": persistent_workers}
    loader = rankwise.DataLoader(range(60), shuffle=True, collate_fn=create_variable_length_batch, **options)
    for epoch in range(EPOCH_COUNT):
        if epoch % 40 == 20 and not persistent_workers:
            kill_worker(loader)
        for step, (values, index, _) in enumerate(islice(loader, rng.choice([10, 30, None]))):
            assert (values == index).all()
            if rng.random() < 0.1:
                retained.append((values, index))
            if step == 9:
                sizes = list_all_buffer_sizes()
                measurements.append((len(sizes), sum(sizes.values()), psutil.Process().num_fds()))
        assert all((values == index).all() for values, index in retained)
        retained = rng.sample(retained, min(len(retained), rng.choice([0, 3, 30])))
    halves = measurements[: EPOCH_COUNT // 2], measurements[EPOCH_COUNT // 2 :]
    first_peaks, second_peaks = (tuple(map(max, zip(*half, strict=True))) for half in halves)
    print(f"peak (buffers, bytes, descriptors) in the first half {first_peaks}, in the second {second_peaks}")
    max_buffer_count = WORKER_COUNT * MAX_BUFFERS_PER_WORKER
    for buffer_count, byte_count, _ in (first_peaks, second_peaks):
        assert buffer_count <= max_buffer_count and byte_count <= max_buffer_count * MAX_BUFFER_BYTES
    assert second_peaks[2] <= first_peaks[2] + 4
    del loader, retained, values
    assert not list_all_buffer_sizes()
