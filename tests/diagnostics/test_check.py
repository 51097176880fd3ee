"""rankwise.check detects defective loaders and reports no false positives."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import (
    ClassStateSampler,
    CountingSampler,
    ListSampler,
    RaggedBatchSampler,
    SavedCounting,
    Shuffler,
    UnsizedSampler,
)
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler

import rankwise
from rankwise import DistributedSamplerWrapper as Wrapper

pytestmark = pytest.mark.slow


class UnloadableDataset:
    def __len__(self):
        return 101

    def __getitem__(self, index):
        raise OSError("the data files are missing")


DATASET = UnloadableDataset()
WEIGHTS = np.arange(101) % 7


class SlicingWrapper:
    """A naive wrapper: every rank materializes the sampler and takes a strided slice."""

    def __init__(self, sampler):
        self.sampler, self.rank, self.num_replicas = sampler, dist.get_rank(), dist.get_world_size()

    def __iter__(self):
        return iter(list(self.sampler)[self.rank :: self.num_replicas])


class ClassGroupSampler:
    """Yields 16 classes of 8 samples, in shuffled groups of 4 samples from one class."""

    def __iter__(self):
        groups = np.array([np.random.permutation(8) + 8 * label for label in range(16)]).reshape(-1, 4)
        return iter(np.random.permutation(groups).ravel().tolist())


class FixedSeedSampler:
    def __iter__(self):
        return iter(random.Random(0).sample(range(100), 100))


def create_loader_factory(**options):
    """Return a function that builds a rankwise.DataLoader over DATASET."""
    return lambda: rankwise.DataLoader(DATASET, **{"batch_size": 1 if "batch_sampler" in options else 4, **options})


def get_codes(findings):
    return {finding.code for finding in findings}


CORRECT_CASES = {
    "torch": (lambda: DataLoader(DATASET, 4, sampler=DistributedSampler(DATASET), num_workers=2), {"padding"}),
    "torch, shuffle=False": (lambda: DistributedSampler(DATASET, shuffle=False), {"padding"}),
    "torch, drop_last=True": (
        lambda: DataLoader(DATASET, 4, sampler=DistributedSampler(DATASET, drop_last=True), drop_last=True),
        {"dropped"},
    ),
    "torch in a batch sampler": (lambda: BatchSampler(DistributedSampler(DATASET), 4, False), {"padding"}),
    "torch, one sample": (lambda: DistributedSampler(range(1)), {"padding"}),
    "shuffled": (create_loader_factory(shuffle=True), set()),
    "drop_last=True": (create_loader_factory(shuffle=True, drop_last=True), {"dropped"}),
    "split_batches=True": (
        create_loader_factory(sampler=ClassGroupSampler(), batch_size=16, split_batches=True),
        set(),
    ),
    "grouped samples": (create_loader_factory(sampler=ClassGroupSampler(), batch_size=16), {"padding"}),
    "fixed order": (create_loader_factory(sampler=ListSampler(random.Random(0).sample(range(96), 96))), set()),
    "sampler with state_dict": (create_loader_factory(sampler=SavedCounting(), batch_size=1), {"padding"}),
    "weighted": (create_loader_factory(sampler=WeightedRandomSampler(WEIGHTS, 101)), {"on-purpose"}),
    "weighted, wrapped": (lambda: Wrapper(rankwise.WeightedSampler(WEIGHTS)), {"on-purpose", "padding"}),
    "weighted, sliced": (lambda: SlicingWrapper(WeightedRandomSampler(WEIGHTS, 99)), {"open"}),
    "repeated indices": (create_loader_factory(sampler=np.repeat(range(80), 3)), {"on-purpose"}),
    "random subset": (create_loader_factory(sampler=RandomSampler(DATASET, num_samples=48)), set()),
    "batch sampler": (create_loader_factory(batch_sampler=RaggedBatchSampler(101, [10, 14])), {"padding"}),
    "token batches": (create_loader_factory(batch_sampler=rankwise.TokenBatchSampler(WEIGHTS, 20, packed=True)), set()),
    "balanced": (create_loader_factory(layout="balanced", cost=WEIGHTS), set()),
    "contiguous": (create_loader_factory(sampler=Shuffler(101), layout="contiguous"), {"padding"}),
    "node_local": (create_loader_factory(shuffle=True, layout="node_local"), {"padding"}),
    "string indices": (lambda: Wrapper([f"sample {i}" for i in range(9)], shuffle=True), set()),
    "Subset per rank": (
        lambda: DataLoader(Subset(DATASET, range(dist.get_rank(), 99, dist.get_world_size())), 3),
        set(),
    ),
    "sparse indices": (lambda: Wrapper([10**15 * i for i in range(-4, 5)]), set()),
}


@pytest.mark.parametrize("name", CORRECT_CASES)
def test_correct_loader_has_no_findings(name):
    make_loader, expected_notes = CORRECT_CASES[name]
    report = rankwise.check(make_loader, world_size=3)
    assert report.ok, str(report)
    assert get_codes(report.notes) - {"unloaded"} == expected_notes


def build_stateful_dataloader(sampler):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(DATASET, 4, sampler=sampler, num_workers=1)


def build_reseeding_sampler():
    class ReseedingSampler(DistributedSampler):
        def __iter__(self):
            np.random.seed(self.epoch)
            return super().__iter__()

    return ReseedingSampler(DATASET)


class AugmentedDataset:
    """`image` comes from the dataset's own RNG, and `crop` from the global RNG."""

    def __init__(self, labels):
        self.labels, self.rng = labels, np.random.default_rng()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"image": self.rng.random(3), "crop": torch.rand(2), "label": self.labels[index]}


class EmptyStateWrapper(SlicingWrapper):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


FINDING_CASES = {
    "not sharded": (lambda: DataLoader(DATASET, 4), {"same-data"}),
    "not sharded, one batch": (lambda: DataLoader(DATASET, 128), {"same-data"}),
    "not sharded, shuffled per rank": (lambda: DataLoader(DATASET, 4, shuffle=True), {"same-data"}),
    "batch sampler not sharded": (
        lambda: DataLoader(DATASET, batch_sampler=RaggedBatchSampler(101, [10])),
        {"same-data"},
    ),
    "rank=0 on every rank": (lambda: DistributedSampler(DATASET, dist.get_world_size(), 0), {"same-data"}),
    "slices of different orders": (lambda: SlicingWrapper(Shuffler(100)), {"missed", "repeated"}),
    "slices of different subsets": (
        lambda: SlicingWrapper(RandomSampler(DATASET, num_samples=80)),
        {"missed", "repeated"},
    ),
    "sharded twice": (lambda: SlicingWrapper(DistributedSampler(range(100), shuffle=False)), {"sharded-twice"}),
    "num_replicas above world size": (lambda: DistributedSampler(range(100), 4, dist.get_rank()), {"missed"}),
    "random_split differs per rank": (
        lambda: rankwise.DataLoader(torch.utils.data.random_split(DATASET, [80, 21])[0], 4),
        {"ranks-disagree"},
    ),
    "unequal step counts": (lambda: SlicingWrapper(range(101)), {"unequal-steps"}),
    "wrong length": (lambda: Wrapper(ListSampler(range(120), reported_length=100)), {"wrong-len"}),
    "length far too small": (lambda: Wrapper(ListSampler(range(10**9), reported_length=100)), {"wrong-len"}),
    "fixed seed": (lambda: SlicingWrapper(FixedSeedSampler()), {"same-order"}),
    "set_epoch not forwarded": (lambda: UnsizedSampler(UnsizedSampler(DistributedSampler(DATASET))), {"same-order"}),
    "groups sharded by sample": (lambda: DataLoader(DATASET, 16, sampler=Wrapper(ClassGroupSampler())), {"batches"}),
    "reseeds global RNG": (build_reseeding_sampler, {"generators"}),
    "empty state_dict": (lambda: EmptyStateWrapper(range(100)), {"resume"}),
    "instance state": (lambda: Wrapper(CountingSampler()), set()),
    "class state": (lambda: Wrapper(ClassStateSampler()), {"resume"}),
    "class state, in torch DataLoader": (
        lambda: DataLoader(range(99), sampler=Wrapper(ClassStateSampler())),
        {"resume"},
    ),
    "dataset shuffled per rank": (
        lambda: rankwise.DataLoader(AugmentedDataset(np.random.permutation(100)), 4),
        {"ranks-disagree"},
    ),
    "dataset shuffled per rank, with torch's sampler": (
        lambda: DataLoader(
            dataset := AugmentedDataset(np.random.permutation(100)), 4, sampler=DistributedSampler(dataset)
        ),
        {"different-data"},
    ),
    "one weight per class": (create_loader_factory(sampler=WeightedRandomSampler([1, 9], 100)), {"uncovered"}),
    "too few lengths": (
        lambda: DataLoader(DATASET, batch_sampler=Wrapper(rankwise.TokenBatchSampler([5] * 60, 25))),
        {"uncovered"},
    ),
    "torchdata": (lambda: build_stateful_dataloader(Wrapper(Shuffler(100))), set()),
    "length differs per rank": (lambda: Wrapper(range(100 + dist.get_rank())), {"ranks-disagree"}),
    "empty": (lambda: DistributedSampler([]), {"empty"}),
}


@pytest.mark.parametrize("name", FINDING_CASES)
def test_report_has_expected_finding_codes(name):
    make_loader, expected_findings = FINDING_CASES[name]
    report = rankwise.check(make_loader)
    assert get_codes(report.findings) == expected_findings, str(report)
    assert json.loads(report.to_json())["ok"] == report.ok == (not expected_findings)


@pytest.mark.parametrize(
    ("make_loader", "expected_notes"),
    [
        (lambda: rankwise.DataLoader(AugmentedDataset(range(100)), 5), set()),
        (lambda: rankwise.DataLoader(DATASET, 4), {"unloaded"}),
        (lambda: DataLoader(AugmentedDataset(range(dist.get_rank(), 100, dist.get_world_size())), 5), {"own-data"}),
    ],
)
def test_random_unloadable_or_per_rank_samples_are_not_findings(make_loader, expected_notes):
    report = rankwise.check(make_loader)
    assert (report.ok, get_codes(report.notes)) == (True, expected_notes), str(report)


def test_resume_is_tested_in_second_epoch_when_epochs_is_one():
    [finding] = rankwise.check(lambda: Wrapper(ClassStateSampler()), epochs=1).findings
    assert "of epoch 1" in finding.detail


@pytest.mark.parametrize(
    "options",
    [
        {"tail": "uneven", "batch_size": 1},
        {"sampler": ClassStateSampler()},
        {"num_replicas": 1},
        {"sampler": lambda: SlicingWrapper(Shuffler(100))},
    ],
)
def test_fix_does_not_suggest_rankwise_dataloader_when_already_used(options):
    def make_loader():
        resolved_options = {name: value() if callable(value) else value for name, value in options.items()}
        return create_loader_factory(**resolved_options)()

    report = rankwise.check(make_loader)
    assert report.findings
    assert not any("rankwise.DataLoader" in finding.fix for finding in report.findings)


def test_report_contains_counts_chart_and_call_site():
    def make_loader():
        return DataLoader(DATASET, 10, sampler=SlicingWrapper(ListSampler(range(100)[:: 1 - 2 * dist.get_rank()])))

    report = rankwise.check(make_loader)
    assert report.findings[0].detail == "No rank receives 50 of 100 samples (50%) in epoch 0: 1, 3, 5, ..."
    assert report.picture.rows == ["###xx", "##xxx"]
    assert "test_check.py" in report.line
    assert "return DataLoader(DATASET, 10" in report.line


def test_max_steps_truncates_infinite_samplers():
    class InfiniteSampler:
        def __iter__(self):
            while True:
                yield from np.random.permutation(1000).tolist()

    report = rankwise.check(create_loader_factory(sampler=InfiniteSampler()), max_steps=400)
    assert get_codes(report.notes) == {"cut", "on-purpose", "unloaded"}
    report = rankwise.check(lambda: ListSampler(itertools.count(), 10**9), max_steps=50)
    assert get_codes(report.findings) == {"same-data"}


def test_unsharded_loader_is_detected_in_truncated_epoch():
    assert get_codes(rankwise.check(lambda: DataLoader(range(10**5), 4, True), max_steps=5).findings) == {"same-data"}


def test_tensor_parallel_peer_ranks_count_as_one_rank():
    def make_loader():
        return rankwise.DataLoader(DATASET, 4, num_replicas=-(-dist.get_world_size() // 2), rank=dist.get_rank() // 2)

    report = rankwise.check(make_loader, world_size=4)
    assert (report.ok, len(report.picture.rows)) == (True, 2)


def test_string_indices_are_not_rendered_as_markup_or_control_codes():
    indices = ["[red]a[/]", "\x1b[2Jb", "[/nonsense]", "\nc"]
    report = rankwise.check(lambda: SlicingWrapper(ListSampler(indices[:: 1 - 2 * dist.get_rank()])))
    output = str(report)
    assert all(repr(index) in output for index in indices)
    assert "\x1b" not in output


def test_check_reports_that_ignite_proxy_sampler_reseeds_global_rng():
    ignite = pytest.importorskip("ignite", reason="Ignite has no build for Python 3.15")
    report = rankwise.check(lambda: ignite.distributed.DistributedProxySampler(RandomSampler(DATASET)))
    assert get_codes(report.findings) == {"generators"}, str(report)


def test_findings_for_accelerate_and_lightning_loaders():
    from accelerate import Accelerator
    from lightning import Fabric
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper as LightningWrapper

    def prepare_with_fabric(loader):
        fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
        fabric.launch()
        return fabric.setup_dataloaders(loader)

    cases = [
        (lambda: DataLoader(DATASET, 4, sampler=LightningWrapper(RandomSampler(DATASET))), {"missed", "repeated"}),
        (lambda: DataLoader(DATASET, 4, sampler=LightningWrapper(ListSampler(range(100)[::-1]))), {"order"}),
        (lambda: Accelerator().prepare(DataLoader(DATASET, 4, sampler=DistributedSampler(DATASET))), {"sharded-twice"}),
        (lambda: Accelerator().prepare(DataLoader(DATASET, 4, shuffle=True)), set()),
        (lambda: Accelerator().prepare(create_loader_factory(sampler=Shuffler(101))()), set()),
        (lambda: prepare_with_fabric(DataLoader(DATASET, 4, sampler=Shuffler(101))), {"missed", "repeated"}),
        (lambda: prepare_with_fabric(create_loader_factory(sampler=Shuffler(101))()), set()),
    ]
    for make_loader, expected in cases:
        report = rankwise.check(make_loader)
        assert get_codes(report.findings) == expected, str(report)


@pytest.mark.parametrize(
    ("make_loader", "message_pattern"),
    [
        (lambda: 1 / (1 - dist.get_rank()) and DistributedSampler(DATASET), "(?s)rank 1 failed.*ZeroDivisionError"),
        (lambda: {"train": DataLoader(DATASET)}, "got a dict, but the function must return"),
        (lambda: torch.utils.data.ChainDataset([]), "a loader over that dataset"),
        ("missing.py:make_loader", "there is no file"),
        ("no_function", "file.py:function"),
    ],
)
def test_invalid_or_failing_target_raises(make_loader, message_pattern):
    with pytest.raises(rankwise.RankwiseError, match=message_pattern):
        rankwise.check(make_loader)
