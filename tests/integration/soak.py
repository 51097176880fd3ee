"""Long-running tests that the default suite excludes: scripts/test -n0 -s tests/integration/soak.py"""

import gc
import random
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from distributed.test_rank_programs import VALID_PROGRAMS, assert_no_false_positive
from progress.test_prefetch_tracking import REPEAT_METHODS, SAMPLERS, assert_every_save_resumes
from support import training_job
from support.fake_samplers import Shuffler
from support.prefetchers import prefetch_in_thread
from support.processes import run_on_ranks

import rankwise

pytestmark = pytest.mark.timeout(3600)


def test_each_sample_is_yielded_once_across_200_kills_and_resizes(tmp_path):
    rng, kill_step = random.Random(0), 0
    for _ in range(200):
        world_size, kill_step = rng.randint(1, 4), kill_step + rng.randint(2, 20)
        options = {"batch_size": rng.randint(1, 5), "kill_at": [rng.randrange(world_size), kill_step]}
        options |= {"epoch_count": None, "num_workers": rng.randint(0, 1), "seed": None}
        (tmp_path / "killed").unlink(missing_ok=True)
        results = run_on_ranks(
            world_size,
            lambda rank, options: training_job.train_model(tmp_path, **options),
            options,
            return_errors=True,
            group_timeout=3,
        )
        assert (tmp_path / "killed").exists()
        assert not any(isinstance(result, (rankwise.RankwiseError, AssertionError)) for result in results)
    (tmp_path / "stop").touch()
    run_on_ranks(2, lambda rank: training_job.train_model(tmp_path, epoch_count=None))
    step_log = training_job.assert_each_sample_once(tmp_path)
    print(f"{len(step_log)} steps in {step_log[-1][0] + 1} epochs, each sample once")


def test_resource_usage_is_constant_over_1000_epochs():
    """The measurement starts after 1,000 warm-up epochs, which let the allocator stabilize."""

    def measure_resource_usage(rank):
        persistent_loaders = [
            rankwise.DataLoader(range(500), 50, sampler=Shuffler(500), sync=sync) for sync in ("verify", "broadcast")
        ]
        process, measurements = psutil.Process(), []
        for epoch in range(2000):
            for loader in (*persistent_loaders, rankwise.DataLoader(range(500), 50, shuffle=True)):
                assert len(loader.gather(list(loader))) == 500
                loader.state_dict()
            if epoch in (999, 1999):
                gc.collect()
                dist.barrier()
                key_count = dist.distributed_c10d._get_default_store().num_keys()
                measurements.append((process.memory_info().rss, process.num_threads(), key_count))
                dist.barrier()
        return measurements

    for initial_usage, final_usage in run_on_ranks(2, measure_resource_usage, timeout=1000):
        print(f"(bytes, threads, keys) after 1000 epochs {initial_usage}, after 2000 {final_usage}")
        assert final_usage[0] - initial_usage[0] < 4 * 2**20  # Resident memory fluctuates by about ±1.5 MiB.
        assert final_usage[1:] == initial_usage[1:]


@pytest.mark.parametrize("program", VALID_PROGRAMS)
def test_valid_program_raises_no_error_in_30_repetitions(program):
    for repetition in range(30):
        assert_no_false_positive(program, 2 + repetition % 3)


@pytest.fixture
def _inject_random_delays():
    """Delay every thread at random lines of rankwise, to expose race conditions with short windows."""
    rng, package_directory = random.SystemRandom(), str(Path(rankwise.__file__).parent)

    def trace_with_delays(frame, event, _):
        if event == "line" and rng.random() < 0.0005:
            time.sleep(rng.choice([0.0005, 0.004, 0.02]))
        return trace_with_delays if frame.f_code.co_filename.startswith(package_directory) else None

    sys.settrace(trace_with_delays), threading.settrace(trace_with_delays)
    yield
    sys.settrace(None), threading.settrace(None)


@pytest.mark.usefixtures("_inject_random_delays")
@pytest.mark.parametrize("sampler_name", SAMPLERS)
@pytest.mark.parametrize("repeat_method", REPEAT_METHODS)
@pytest.mark.parametrize("depth", [1, 2, 14])
def test_every_state_resumes_with_randomly_delayed_prefetch_thread(sampler_name, repeat_method, depth):
    for _ in range(3):
        assert_every_save_resumes(sampler_name, repeat_method, lambda batches: prefetch_in_thread(batches, depth))
