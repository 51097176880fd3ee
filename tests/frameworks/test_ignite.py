"""Ignite behavior that contract.py does not cover."""

import pytest
import torch
from support.fake_samplers import ListSampler, RaggedBatchSampler, Shuffler
from support.iterable_datasets import FileDataset, RangeDataset, ShuffleBufferDataset, merge_into_steps
from support.processes import run_on_ranks
from support.simulation import flatten_batches, interleave_ranks

from rankwise import DataLoader, DistributedSamplerWrapper, RankwiseError

ignite = pytest.importorskip("ignite", reason="Ignite has no build for Python 3.15")
pytestmark = pytest.mark.slow
TorchLoader = torch.utils.data.DataLoader


def test_state_dict_raises_mid_epoch_under_deterministic_engine():
    sampler = DistributedSamplerWrapper(Shuffler(24))
    engine = ignite.engine.DeterministicEngine(lambda engine, batch: sampler.state_dict())
    with pytest.raises(RankwiseError, match="ReproducibleBatchSampler reads ahead"):
        engine.run(TorchLoader(range(24), 2, sampler=sampler))


def test_auto_dataloader_keeps_rankwise_samplers():
    def read_epochs(rank):
        sampler = DistributedSamplerWrapper(Shuffler(24))
        batch_sampler = DistributedSamplerWrapper(RaggedBatchSampler(24, [6]))
        loaders = [
            ignite.distributed.auto_dataloader(range(24), **options)
            for options in ({"sampler": sampler, "batch_size": 4}, {"batch_sampler": batch_sampler})
        ]
        assert (loaders[0].sampler, loaders[1].batch_sampler) == (sampler, batch_sampler)
        return [flatten_batches(loader) for loader in loaders for _ in range(2)]

    orders = [interleave_ranks(shards) for shards in zip(*run_on_ranks(2, read_epochs), strict=True)]
    assert all(sorted(order) == list(range(24)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_batch_size_scheduler_changes_batch_size_each_epoch():
    loader, batch_sizes = DataLoader(range(24), 1), []
    engine = ignite.engine.Engine(lambda engine, batch: batch_sizes.append(len(batch)))
    ignite.handlers.param_scheduler.BatchSizeScheduler(loader, lambda epoch: 8 + 4 * epoch).attach(engine)
    engine.run(loader, max_epochs=2, epoch_length=3)
    assert batch_sizes == [8, 8, 8, 12, 12, 12]


class SizedDataset(RangeDataset):
    def __init__(self, size, reported_length):
        self.size, self.reported_length = size, reported_length

    def __len__(self):
        return self.reported_length


class ShrinkingDataset(RangeDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.size >> 2 * self.epoch))


def run_engine(loader, directory=None, save_event=None, **run_options):
    """Return each epoch's batches without padding. Save at `save_event`, or without one resume from `directory`."""
    batches_by_epoch = [[] for _ in range(3)]

    def run_step(engine, batch):
        ignite.distributed.barrier()
        batches_by_epoch[engine.state.epoch - 1].append(batch[loader.mask].tolist())

    engine = ignite.engine.Engine(run_step)
    to_save = {"engine": engine, "loader": loader}
    if save_event:
        engine.add_event_handler(save_event, ignite.handlers.Checkpoint(to_save, directory))
    elif directory:
        [path] = directory.iterdir()
        ignite.handlers.Checkpoint.load_objects(to_save, path)
    engine.run(loader, **run_options)
    return batches_by_epoch


@pytest.mark.parametrize("resume_world_size", [1, 3])
def test_engine_covers_each_epoch_and_resumes_on_another_world_size(resume_world_size, tmp_path):
    events = ignite.engine.Events
    cases = [  # On two ranks, an epoch has six steps.
        (ShuffleBufferDataset(13, 4, 6), 2, events.ITERATION_COMPLETED(once=2)),
        (ShuffleBufferDataset(13, 4, 6), 6, events.ITERATION_COMPLETED(once=6)),
        (ShuffleBufferDataset(13, 4, 6), 6, events.EPOCH_COMPLETED(once=1)),
        (ShuffleBufferDataset(13, 4, 6), 17, events.ITERATION_COMPLETED(once=17)),
        (SizedDataset(23, 23), 14, events.ITERATION_COMPLETED(once=14)),
        (range(23), 8, events.ITERATION_COMPLETED(once=8)),
    ]

    def run_cases(rank, resume):
        return [
            run_engine(DataLoader(dataset, 2), tmp_path / str(index), None if resume else event, max_epochs=3)
            for index, (dataset, _, event) in enumerate(cases)
        ]

    uninterrupted, resumed = run_on_ranks(2, run_cases, False), run_on_ranks(resume_world_size, run_cases, True)
    for index, (_, save_step, _) in enumerate(cases):
        for epoch in range(3):
            steps, resumed_steps = (
                [flatten_batches(step) for step in merge_into_steps([results[index][epoch] for results in run])]
                for run in (uninterrupted, resumed)
            )
            assert sorted(flatten_batches(steps)) == list(range(23))
            remaining_steps = steps[max(save_step - 6 * epoch, 0) :]
            assert sorted(flatten_batches(resumed_steps)) == sorted(flatten_batches(remaining_steps))


@pytest.mark.parametrize(
    ("dataset", "run_options", "step_counts"),
    [
        (ShrinkingDataset(32), {"max_epochs": 3}, [16, 4, 1]),
        (SizedDataset(8, 4), {"max_epochs": 3}, [4, 4, 4]),
        (SizedDataset(8, 20), {"max_epochs": 3}, [4, 4, 4]),
        (RangeDataset(8), {"max_iters": 9}, [4, 4, 1]),
        (RangeDataset(8), {"max_epochs": 3, "epoch_length": 3}, [3, 3, 3]),
    ],
)
def test_epoch_ends_with_iterable_dataset_unless_epoch_length_is_passed(dataset, run_options, step_counts):
    assert list(map(len, run_engine(DataLoader(dataset, 2), **run_options))) == step_counts


def test_evaluator_is_exact_on_several_loaders_with_padding():
    class CorruptDataset(list):
        def __getitem__(self, index):
            return None if index in (1, 4, 5) else index

    def evaluate_loaders(rank):
        evaluator = ignite.engine.Engine(lambda engine, batch: batch[engine.state.dataloader.mask].float()[:, None])
        has_samples = ignite.metrics.BatchFiltered(event_filter=lambda engine, _: bool(len(engine.state.output)))
        ignite.metrics.Average().attach(evaluator, "mean", has_samples)
        loaders = [
            DataLoader(FileDataset(8, 8, 3), 2),
            DataLoader(FileDataset(3, 2), 2, tail="fill"),
            DataLoader(FileDataset(30, 1), 2),
            DataLoader(CorruptDataset(range(9)), 2, max_failed_samples=3),
        ]
        return [float(evaluator.run(loader).metrics["mean"]) for loader in loaders]

    assert run_on_ranks(2, evaluate_loaders) == [pytest.approx([9, 2, 15, 26 / 6])] * 2


def test_evaluator_reads_all_of_iterable_training_loader_between_epochs():
    loader, results = DataLoader(RangeDataset(8), 2), []
    trainer, evaluator = (ignite.engine.Engine(lambda engine, batch: None) for _ in range(2))

    @trainer.on(ignite.engine.Events.EPOCH_COMPLETED)
    def evaluate_and_save():
        results.append((trainer.state.iteration, evaluator.run(loader).iteration, loader.state_dict()["done"]))

    trainer.run(loader, max_epochs=2)
    assert results == [(4, 4, True), (8, 4, True)]


@pytest.mark.parametrize("reported_length", [4, 20])
def test_epoch_ends_with_sampler_regardless_of_len(reported_length):
    loader = DataLoader(range(8), 2, sampler=ListSampler(range(8), reported_length=reported_length))
    assert list(map(flatten_batches, run_engine(loader, max_epochs=3))) == [list(range(8))] * 3


def test_strict_resume_false_continues_with_larger_dataset(tmp_path):
    run_engine(DataLoader(range(8), 2), tmp_path, ignite.engine.Events.EPOCH_COMPLETED(once=1), max_epochs=3)
    epochs = run_engine(DataLoader(range(12), 2, strict_resume=False), tmp_path, max_epochs=3)
    assert list(map(flatten_batches, epochs)) == [[], list(range(12)), list(range(12))]
