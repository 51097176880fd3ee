"""Ranks that fail or disagree must end every rank with an error that names the cause."""

import os
import random
import signal
import time

import pytest
import torch.distributed as dist
from support.iterable_datasets import FileDataset, RangeDataset, run_training_loop
from support.processes import run_on_ranks

from rankwise import DataLoader, RanksDisagreeError, RankwiseError, StateMismatchError

pytestmark = pytest.mark.slow


class FailingDataset(FileDataset):
    def __init__(self, fail):
        super().__init__(200, 200)
        self.fail = fail

    def __iter__(self):
        return (self.fail() if sample == 320 else sample for sample in super().__iter__())


class RankShardedDataset(FileDataset):
    def __init__(self, rank):
        super().__init__(13, 6, 9, 4)
        self.files = self.files[rank::2]


class UnseededDataset(FileDataset):
    def __init__(self, world_size):
        super().__init__(500, 500)
        self.world_size = world_size

    def __iter__(self):
        return iter(random.SystemRandom().sample(self.list_worker_samples(), 20))


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def collect_errors(function, world_size=2, group_timeout=20):
    return run_on_ranks(world_size, function, return_errors=True, group_timeout=group_timeout, timeout=60)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_dataset_error_is_raised_on_its_rank_and_named_on_the_other(num_workers):
    dataset = FailingDataset(lambda: 1 / 0)
    first, second = collect_errors(lambda rank: run_training_loop(DataLoader(dataset, 2, num_workers=num_workers)))
    assert "logical worker 1 failed on rank 1 with ZeroDivisionError" in str(first)
    assert type(second) is ZeroDivisionError


def test_killed_worker_process_is_named_on_both_ranks():
    first, second = collect_errors(lambda rank: list(DataLoader(FailingDataset(kill_process), 2, num_workers=1)))
    assert type(first) is RankwiseError and "rank 1" in str(first)
    assert "DataLoader worker" in str(second)


@pytest.mark.parametrize("dataset", [FileDataset(900, 900, 900), RangeDataset(900)], ids=["reports", "transfers"])
@pytest.mark.parametrize(("stopping_rank", "action"), [(1, "kill"), (0, "kill"), (1, "break")])
def test_rank_that_stops_is_named_on_the_others(dataset, stopping_rank, action):
    def run_rank(rank):
        for step, _ in enumerate(DataLoader(dataset, 2)):
            if (rank, step) == (stopping_rank, 5):
                return kill_process() if action == "kill" else None
        return None

    errors = collect_errors(run_rank, group_timeout=2 if action == "kill" else 50)
    error = errors[1 - stopping_rank]
    assert type(error) is RankwiseError and f"rank {stopping_rank}" in str(error)


@pytest.mark.parametrize("create_dataset", [RankShardedDataset, lambda rank: UnseededDataset(2)])
def test_dataset_sharded_by_rank_raises(create_dataset):
    for error in collect_errors(lambda rank: run_training_loop(DataLoader(create_dataset(rank), 2))):
        assert type(error) is RanksDisagreeError and "dataset_is_sharded=True" in str(error)


def test_unseeded_dataset_warns():
    def run_rank(rank):
        with pytest.warns(UserWarning, match="other samples each time"):
            return len(run_training_loop(DataLoader(UnseededDataset(1), 2)))

    assert run_on_ranks(2, run_rank) == [10, 10]


def test_ranks_in_different_epochs_raise_before_timeout():
    def run_rank(rank):
        loader = DataLoader(FileDataset(20, 20), 2)
        loader.set_epoch(rank)
        run_training_loop(loader)

    for error in collect_errors(run_rank, group_timeout=100):
        assert type(error) is RanksDisagreeError and "epoch 0" in str(error) and "epoch 1" in str(error)


def test_mismatch_in_one_logical_worker_raises_on_all_ranks():
    def run_rank(rank):
        loader, resumed_loader = DataLoader(FileDataset(20, 20), 2), DataLoader(FileDataset(20, 3), 2)
        run_training_loop(loader, 4)
        resumed_loader.load_state_dict(loader.state_dict())
        dist.barrier()
        run_training_loop(resumed_loader)

    assert list(map(type, collect_errors(run_rank))) == [StateMismatchError] * 2


def test_sharded_dataset_refuses_another_world_size_within_an_epoch():
    def save_state(rank):
        run_training_loop(loader := DataLoader(RankShardedDataset(rank), 2, dataset_is_sharded=True), 3)
        state = loader.state_dict()
        dist.barrier()
        return state

    loader = DataLoader(RankShardedDataset(0), 2, dataset_is_sharded=True)
    loader.load_state_dict(run_on_ranks(2, save_state)[0])
    with pytest.raises(StateMismatchError, match="2 dataset shards"):
        list(loader)


def test_change_of_dataset_after_single_batch_iteration_raises():
    def run_rank(rank):
        loader = DataLoader(RangeDataset(20), 2)
        next(iter(loader))
        loader.dataset.size = 10
        time.sleep(0.1)
        list(loader)

    assert all("RangeDataset.size has changed" in str(error) for error in collect_errors(run_rank))
