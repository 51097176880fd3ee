"""rankwise.check on loaders over iterable datasets."""

import random

import pytest
import torch.distributed as dist
from support.iterable_datasets import FileDataset, InfiniteDataset, RangeDataset, ShuffleBufferDataset
from torch.utils.data import DataLoader

import rankwise

pytestmark = pytest.mark.slow


class GloballyShuffledDataset(FileDataset):
    def __iter__(self):
        random.shuffle(self.files)
        return super().__iter__()


class AugmentedDataset(FileDataset):
    def __iter__(self):
        return ({"value": sample + random.random()} for sample in super().__iter__())


def shard_by_rank(dataset):
    dataset.files = dataset.files[dist.get_rank() :: dist.get_world_size()]
    return dataset


CASES = {
    "rankwise": (lambda: rankwise.DataLoader(ShuffleBufferDataset(31, 9, 24), 4, num_workers=1, tail="fill"), set()),
    "rankwise_drop_last": (lambda: rankwise.DataLoader(FileDataset(31, 11, 23), 4, drop_last=True), set()),
    "rankwise_augmented": (lambda: rankwise.DataLoader(AugmentedDataset(31, 9), 4), set()),
    "even_shards": (lambda: DataLoader(shard_by_rank(FileDataset(12, 12)), 4), set()),
    "uneven_shards": (lambda: DataLoader(shard_by_rank(FileDataset(30, 12)), 4), {"unequal-steps"}),
    "one_file": (lambda: DataLoader(shard_by_rank(FileDataset(30)), 4), {"empty-rank", "unequal-steps"}),
    "unsharded": (lambda: DataLoader(RangeDataset(30), None, num_workers=2), {"same-data", "same-worker-data"}),
    "rankwise_sharded_twice": (lambda: rankwise.DataLoader(shard_by_rank(FileDataset(9, 9)), 4), {"ranks-disagree"}),
}


@pytest.mark.parametrize("name", CASES)
def test_findings(name):
    make_loader, expected_codes = CASES[name]
    report = rankwise.check(make_loader)
    assert {finding.code for finding in report.findings} == expected_codes, str(report)
    assert all("rankwise.DataLoader" in finding.fix for finding in report.findings if finding.code != "ranks-disagree")


@pytest.mark.parametrize(("loader_class", "world_size"), [(rankwise.DataLoader, 2), (DataLoader, 1)])
def test_files_shuffled_with_global_rng_before_slicing_are_named(loader_class, world_size):
    dataset = GloballyShuffledDataset(*[10] * 12)
    report = rankwise.check(lambda: loader_class(dataset, 4, num_workers=2), world_size)
    assert [finding.code for finding in report.findings] == ["missed", "repeated"]
    assert "shuffle the files and then slice" in report.findings[0].cause


@pytest.mark.parametrize(("loader_class", "expected_codes"), [(rankwise.DataLoader, []), (DataLoader, ["same-data"])])
def test_infinite_dataset_with_max_steps(loader_class, expected_codes):
    report = rankwise.check(lambda: loader_class(InfiniteDataset(), 4, num_workers=1), max_steps=20)
    assert [finding.code for finding in report.findings] == expected_codes
