"""Kills, resizes and random delays over an iterable dataset: scripts/test -n0 -s tests/integration/soak_iterable.py"""

import json
import os
import random
import signal
import time
from collections import defaultdict

import pytest
import torch.distributed as dist
from support.iterable_datasets import RangeDataset, SeekableDataset, ShuffleBufferDataset
from support.processes import run_on_ranks

import rankwise
from rankwise.iterable import first_step

pytestmark = pytest.mark.timeout(3600)
FILE_SIZES = 2100, 0, 340, 1290, 7, 800
RUN_COUNT = int(os.environ.get("RANKWISE_SOAK_RUNS", "70"))


def train_until_killed(rank, dataset, directory, options, killed_rank, kill_step):
    """After each step, rank 0 appends the step's samples and the state to the log, as one line."""
    loader, rng, step = rankwise.DataLoader(dataset, shuffle_window_size=64, **options), random.SystemRandom(), 0
    if lines := (directory / "log").read_text().splitlines():
        loader.load_state_dict(json.loads(lines[-1])["state"])
    time.sleep(rng.choice([0, 0, 0.2]))
    while True:
        for batch in loader:
            step += 1
            time.sleep(rng.choice([0] * 8 + [0.002, 0.02]))
            if (rank, step) == (killed_rank, kill_step):
                os.kill(os.getpid(), signal.SIGKILL)
            entry = {"epoch": loader.epoch, "samples": loader.gather_step(batch).tolist(), "state": loader.state_dict()}
            dist.all_gather_object(states := [None] * dist.get_world_size(), entry["state"])
            assert states == [entry["state"]] * len(states)
            if rank == 0:
                with (directory / "log").open("a") as log:
                    log.write(json.dumps(entry) + "\n")


@pytest.mark.parametrize(
    "dataset",
    [SeekableDataset(*FILE_SIZES), ShuffleBufferDataset(*FILE_SIZES), RangeDataset(sum(FILE_SIZES))],
    ids=lambda dataset: type(dataset).__name__,
)
def test_each_sample_is_yielded_once_across_kills_and_resizes(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(first_step, "_ARRIVAL_WAIT_SECONDS", 0.05)  # So that a late rank meets the thread.
    rng = random.Random(0)
    (tmp_path / "log").touch()
    for _ in range(RUN_COUNT):
        world_size = rng.randint(1, 4)
        options = {"batch_size": rng.randint(8, 40), "num_workers": rng.randint(0, 2), "num_logical_workers": 5}
        arguments = dataset, tmp_path, options, rng.randrange(world_size), rng.randint(1, 25)
        results = run_on_ranks(world_size, train_until_killed, *arguments, return_errors=True, group_timeout=3)
        unexpected_types = AssertionError, rankwise.StateMismatchError, rankwise.RanksDisagreeError
        assert all(isinstance(result, (ProcessLookupError, RuntimeError)) for result in results), results
        assert not any(isinstance(result, unexpected_types) for result in results), results
    epochs = defaultdict(list)
    for entry in map(json.loads, (tmp_path / "log").read_text().splitlines()):
        epochs[entry["epoch"]] += entry["samples"]
    *complete_epochs, last_epoch = epochs.values()
    assert complete_epochs and all(sorted(samples) == list(range(sum(FILE_SIZES))) for samples in complete_epochs)
    assert len(set(last_epoch)) == len(last_epoch)
    print(f"{RUN_COUNT} kills in {len(epochs)} epochs, each sample once")
