"""Samplers that have rank and world size attributes, and may or may not shard themselves."""

import random

import pytest
import torch
from distributed.training_loops import assert_complete_epoch, format_errors, run_and_record, run_training_loop
from torch.utils.data import Dataset, DistributedSampler

from rankwise import DataLoader

pytestmark = pytest.mark.slow


class LoggingSampler:
    """Stores rank and world_size, but yields all indices."""

    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(96))


class SlicingSampler(LoggingSampler):
    def __iter__(self):
        return iter(range(self.rank, 96, self.world_size))


class SelfIteratingSampler(LoggingSampler):
    """Like lhotse's samplers, it restarts on each call of `iter`."""

    def __iter__(self):
        self.indices = iter(range(self.rank, 96, self.world_size))
        return self

    def __next__(self):
        return next(self.indices)


def test_sampler_that_is_its_own_iterator_is_not_restarted():
    def run_rank(rank):
        return list(DataLoader(range(96), None, sampler=SelfIteratingSampler(rank, 2)))

    assert run_and_record(2, run_rank)[0] == [list(range(rank, 96, 2)) for rank in range(2)]


class OpaqueDataset(Dataset):
    def __getitem__(self, index):
        return index


@pytest.mark.parametrize(
    "build_sampler", [lambda: DistributedSampler(range(96), num_replicas=1, rank=0), lambda: LoggingSampler(0, 1)]
)
def test_one_replica_sampler_is_sharded_unless_loader_has_one_replica(build_sampler):
    def run_rank(rank):
        assert len(list(DataLoader(range(96), 4, sampler=build_sampler(), num_replicas=1))) == 24
        return run_training_loop(DataLoader(range(96), 4, sampler=build_sampler()))

    results, warning_messages = run_and_record(2, run_rank)
    assert_complete_epoch(results, 96)
    assert not warning_messages


@pytest.mark.parametrize("num_workers", [0, 1])
def test_sampler_that_only_stores_its_rank_raises(num_workers):
    def run_rank(rank):
        run_training_loop(DataLoader(range(96), 4, sampler=LoggingSampler(rank, 2), num_workers=num_workers))

    message = format_errors(run_and_record(2, run_rank, timeout=4)[0])
    assert "RanksDisagreeError: LoggingSampler has the attributes rank and world_size" in message
    assert "build it with rank=0 and world_size=1" in message


def test_equal_items_only_warn_if_datasets_cannot_be_compared():
    results, warning_messages = run_and_record(
        2, lambda rank: run_training_loop(DataLoader(OpaqueDataset(), 4, sampler=LoggingSampler(rank, 2)))
    )
    assert not format_errors(results)
    assert "yield the same items" in warning_messages[0]


class RankSeededSampler(LoggingSampler):
    def __init__(self, rank, world_size, epoch):
        super().__init__(rank, world_size)
        self.seed = rank + epoch

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(96), 48))


VALID_LOADER_BUILDERS = {
    "self-sharding": lambda rank, epoch: DataLoader(range(96), 4, sampler=SlicingSampler(rank, 2)),
    "tensor-parallel peers": lambda rank, epoch: DataLoader(range(96), 4, sampler=SlicingSampler(0, 2)),
    "one dataset per rank": lambda rank, epoch: DataLoader(
        torch.arange(96) + 96 * rank, 4, sampler=LoggingSampler(rank, 2)
    ),
    "seeded by rank and epoch": lambda rank, epoch: DataLoader(range(96), 4, sampler=RankSeededSampler(rank, 2, epoch)),
}


@pytest.mark.parametrize("name", VALID_LOADER_BUILDERS)
def test_valid_sampler_with_rank_attributes_is_used_unchanged(name):
    def run_rank(rank):
        for epoch in range(3):
            loader = VALID_LOADER_BUILDERS[name](rank, epoch)
            assert run_training_loop(loader) == [int(loader.dataset[index]) for index in loader.sampler]

    assert run_and_record(2, run_rank) == ([None, None], [])
