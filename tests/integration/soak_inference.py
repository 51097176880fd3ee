"""200 kills of a ResultWriter, outside the default suite: scripts/test -n0 -s tests/integration/soak_inference.py

The ranks are forked from the test process, which has imported torch.
"""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import count
from multiprocessing.connection import wait

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load_file
from support.fake_samplers import RaggedBatchSampler, Shuffler
from support.processes import find_free_port

import rankwise.results.result_buffer
from rankwise import DataLoader, ResultWriter, read_results

pytestmark = pytest.mark.timeout(3600)
KILL_COUNT, SAMPLE_COUNT, ROW_WIDTH = 200, 6000, 256
FORK_CONTEXT = multiprocessing.get_context("fork")
SAMPLER_OPTIONS = [
    lambda batch_size: {"batch_size": batch_size, "shuffle": True},
    lambda batch_size: {"batch_size": batch_size, "sampler": Shuffler(SAMPLE_COUNT)},
    lambda batch_size: {"batch_sampler": RaggedBatchSampler(SAMPLE_COUNT, [SAMPLE_COUNT // 8])},
]


def run_rank(rank, world_size, port, directory, loader_options, commit_interval_seconds, stages):
    """`stages[rank]` is 1 during the writer's start-up, and 2 afterwards."""
    os.setpgid(0, 0)  # So that its workers can be killed with it.
    torch.seed()
    rankwise.results.result_buffer._MAX_BUFFERED_BYTES = 1 << 16  # So that some commits run in the background.
    address, timeout = f"tcp://127.0.0.1:{port}", timedelta(seconds=60)
    dist.init_process_group("gloo", address, timeout, world_size, rank)
    loader = DataLoader(range(SAMPLE_COUNT), **loader_options)
    stages[rank] = 1
    with ResultWriter(loader, directory, commit_interval_seconds) as writer:
        stages[rank] = 2
        for batch in writer:
            time.sleep(0.001)
            writer.write({"row": batch[:, None].expand(-1, ROW_WIDTH), "name": list(map(str, batch.tolist()))})


def run_attempt(rng, directory, create_sampler_options):
    """Kill a random rank at a random moment, and the others a little later. Return its stage, or None if none ran."""
    world_size, port = rng.randint(1, 4), find_free_port()
    loader_options = create_sampler_options(rng.randint(4, 12))
    loader_options |= {"num_workers": 1, "multiprocessing_context": "fork"} if rng.random() < 0.15 else {}
    stages, killed_rank, target_stage = (
        FORK_CONTEXT.RawArray("i", world_size),
        rng.randrange(world_size),
        rng.choice([1, 2, 2]),
    )
    arguments = world_size, port, directory, loader_options, rng.choice([0, 0.003, 0.02]), stages
    processes = [FORK_CONTEXT.Process(target=run_rank, args=(rank, *arguments)) for rank in range(world_size)]
    deadline = time.monotonic() + 120
    try:
        for process in processes:
            process.start()
        while stages[killed_rank] < target_stage:
            assert time.monotonic() < deadline
            assert not any(process.exitcode for process in processes)
            time.sleep(0.0005)
        wait([processes[killed_rank].sentinel], rng.uniform(0, 0.08))
        assert not any(process.exitcode for process in processes)
        kill_process_group(processes[killed_rank])
        if processes[killed_rank].exitcode == 0:
            for process in processes:
                process.join(60)
            assert [process.exitcode for process in processes] == [0] * world_size
            return None
        time.sleep(rng.uniform(0, 0.02))
        return stages[killed_rank]
    finally:
        for process in processes:
            kill_process_group(process)


def kill_process_group(process):
    if process.exitcode is None:
        with suppress(ProcessLookupError):  # It has not created its group yet.
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.join()


def list_stored_positions(directory):
    return sorted(int(value) for path in directory.glob("results-*") for value in load_file(path)["positions"])


def test_each_sample_has_one_result_across_200_kills_and_resizes(tmp_path):
    rng, kill_counts, interrupted_commit_count = random.Random(0), Counter(), 0
    for job_count in count(1):
        directory = tmp_path / str(job_count)
        while stage := run_attempt(rng, directory, SAMPLER_OPTIONS[job_count % len(SAMPLER_OPTIONS)]):
            kill_counts[stage] += 1
            interrupted_commit_count += any(directory.glob(".rankwise-staging/*"))
        assert list_stored_positions(directory) == list(range(SAMPLE_COUNT))  # No committed sample was repeated.
        results = read_results(directory, order="dataset")
        assert np.array_equal(results["row"], np.arange(SAMPLE_COUNT)[:, None].repeat(ROW_WIDTH, 1))
        assert results["name"] == list(map(str, range(SAMPLE_COUNT)))
        if kill_counts.total() >= KILL_COUNT:
            break
    print(
        f"{job_count} jobs, {kill_counts.total()} kills: {kill_counts[1]} during start-up, and "
        f"{interrupted_commit_count} after which a partial file existed; each sample has one result"
    )
