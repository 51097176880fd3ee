"""Iterable datasets in one process. Worker processes use the default start method."""

import copy
import gc
import multiprocessing
import pickle
import queue
import random
import time
import weakref
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.iterable_datasets import (
    FileDataset,
    RangeDataset,
    ShuffleBufferDataset,
    list_reference_batches,
    run_training_loop,
)
from support.prefetchers import prefetch_in_thread
from support.rng import seed_all
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info
from torch.utils.data import DataLoader as TorchLoader

import rankwise
from rankwise import DataLoader
from rankwise.iterable import dataset_checks
from rankwise.iterable.dataset_copy import copy_dataset


class RandomDataset(FileDataset):
    def __iter__(self):
        for sample in super().__iter__():
            yield sample, random.random(), np.random.random(), torch.rand(()).item(), get_worker_info().seed


class SizedDataset(FileDataset):
    def __len__(self):
        return sum(map(len, self.files))


class SizedRangeDataset(RangeDataset):
    def __len__(self):
        return self.size


class InitShardedDataset(RangeDataset):
    start, step = 0, 1

    def __iter__(self):
        return iter(range(self.start, self.size, self.step))


class FailingDataset(FileDataset):
    def __iter__(self):
        for sample in super().__iter__():
            if sample == 14:
                raise OSError("cannot read sample 14")
            yield sample


class Module:
    def __init__(self):
        self.loader = DataLoader(FileDataset(4, 4), 2, num_workers=1, collate_fn=self.collate)

    def collate(self, samples):
        return samples


def shard_in_worker_init(worker_id):
    info = get_worker_info()
    info.dataset.start, info.dataset.step = worker_id, info.num_workers


@settings(max_examples=40)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_epoch_matches_list_model(file_sizes, batch_size, worker_count, drop_last):
    dataset = FileDataset(*file_sizes)
    loader = DataLoader(dataset, batch_size, num_logical_workers=worker_count, drop_last=drop_last)
    assert run_training_loop(loader) == list_reference_batches(dataset, batch_size, worker_count, drop_last=drop_last)


@pytest.mark.slow
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_and_random_values_equal_torch(drop_last):
    dataset, options = RandomDataset(7, 0, 12, 3), {"collate_fn": list, "drop_last": drop_last}
    expected = list(TorchLoader(dataset, 2, num_workers=3, generator=torch.Generator().manual_seed(0), **options))
    model_batches = list_reference_batches(dataset, 2, 3, drop_last=drop_last)
    assert [[sample[0] for sample in batch] for batch in expected] == model_batches
    for num_workers in (0, 2):
        assert (
            list(DataLoader(dataset, 2, num_workers=num_workers, num_logical_workers=3, seed=0, **options)) == expected
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_method", "persistent_workers"), [(None, False), (None, True), ("fork", True), ("spawn", True)]
)
def test_epoch_reaches_worker_processes(start_method, persistent_workers):
    dataset = ShuffleBufferDataset(30, 9, 24)
    options = {"multiprocessing_context": start_method, "persistent_workers": persistent_workers}
    loader = DataLoader(dataset, 2, num_workers=1 + (start_method != "spawn"), num_logical_workers=3, **options)
    reference = DataLoader(dataset, 2, num_logical_workers=3)
    epochs, child_ids = [], []
    for max_steps in (None, 3, None):
        epochs.append(run_training_loop(loader, max_steps))
        child_ids.append({child.pid for child in multiprocessing.active_children()})
        assert epochs[-1] == run_training_loop(reference, max_steps)
    assert epochs[0] != epochs[2]
    assert child_ids[0] == child_ids[2] and (child_ids[0] or not persistent_workers)


def test_set_epoch_on_dataset_or_loader_selects_epoch():
    dataset = ShuffleBufferDataset(40)
    loader = DataLoader(dataset, None, collate_fn=int)
    for set_epoch, epoch in ((dataset.set_epoch, 5), (dataset.set_epoch, 2), (loader.set_epoch, 9)):
        set_epoch(epoch)
        (expected := copy.copy(dataset)).set_epoch(epoch)
        assert (loader.epoch, list(loader)) == (epoch, list(expected))


def test_repeated_set_epoch_on_dataset_selects_that_epoch_whatever_its_attribute():
    class EpochDataset(IterableDataset):
        def set_epoch(self, epoch):
            self.value = epoch

        def __iter__(self):
            return iter([self.value] * 3)

    loader = DataLoader(dataset := EpochDataset(), None)
    assert [dataset.set_epoch(epoch) or list(loader)[-1] for epoch in (3, 3, 4, 0, 0)] == [3, 3, 4, 0, 0]


def test_sources_that_disagree_on_sharding_by_worker_raise():
    class MixedDataset(IterableDataset):
        def __iter__(self):
            return iter(FileDataset(2, 2) if torch.initial_seed() % 2 else RangeDataset(2))

    with pytest.raises(rankwise.RankwiseError, match="Shard every source"):
        list(DataLoader(MixedDataset(), num_logical_workers=2))


def test_dataset_that_reuses_a_buffer_raises():
    class BufferDataset(IterableDataset):
        def __iter__(self):
            buffer = torch.zeros(2)
            return (buffer.fill_(value) for value in range(8))

    with pytest.raises(rankwise.RankwiseError, match="overwrites a sample"):
        list(DataLoader(BufferDataset(), None))


def test_prefetch_thread_needs_worker_processes():
    loader = DataLoader(RangeDataset(8), 2)
    with pytest.raises(rankwise.RankwiseError, match="pass num_workers=1"):
        list(loader.track(prefetch_in_thread(loader)))


def test_partial_worker_init_fn_receives_the_copy():
    def shard_dataset(worker_id, dataset):
        dataset.start, dataset.step = worker_id, 2

    dataset = InitShardedDataset(6)
    loader = DataLoader(dataset, 3, num_logical_workers=2, worker_init_fn=partial(shard_dataset, dataset=dataset))
    assert run_training_loop(loader) == run_training_loop(loader) == [[0, 2, 4], [1, 3, 5]]


def test_copy_of_tensor_views_has_one_storage():
    views = copy_dataset(torch.arange(100).split(10))
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1 and views[3][0] == 30


def test_reading_in_process_leaves_global_rngs_and_worker_info_alone():
    loader = DataLoader(RandomDataset(5, 5), 2, num_logical_workers=2, collate_fn=lambda samples: random.random())
    seed_all(1)
    expected = [(random.random(), np.random.random(), torch.rand(()).item(), None) for _ in range(6)]
    seed_all(1)
    actual = [
        (batch, (random.random(), np.random.random(), torch.rand(()).item(), get_worker_info())) for batch in loader
    ]
    assert [values for _, values in actual] == expected
    assert len({batch for batch, _ in actual}) == 6


def test_worker_init_fn_can_shard_dataset():
    loader = DataLoader(InitShardedDataset(6), 3, num_logical_workers=2, worker_init_fn=shard_in_worker_init)
    assert run_training_loop(loader) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [(RangeDataset(5), [0, 1, 2, 3, 4]), (ChainDataset([RangeDataset(2), FileDataset(2, 2)]), [0, 1, 0, 1, 2, 3])],
)
def test_dataset_that_does_not_shard_by_worker_is_read_once(dataset, expected):
    loader = DataLoader(dataset, None, num_logical_workers=3, worker_init_fn=lambda _: get_worker_info().seed)
    assert list(loader) == expected


def test_slow_single_reader_warns(monkeypatch):
    class SlowDataset(RangeDataset):
        def __iter__(self):
            return (time.sleep(0.005) or sample for sample in range(self.size))

    monkeypatch.setattr(dataset_checks, "_MIN_MEASURED_SECONDS", 0.05)
    with pytest.warns(UserWarning, match="only 1 of 2 processes can read SlowDataset"):
        list(DataLoader(SlowDataset(40), num_workers=2, multiprocessing_context="fork"))


def test_shuffle_window_permutes_within_windows_and_differs_by_epoch():
    loader = DataLoader(RangeDataset(25), None, shuffle_window_size=10)
    first, second = list(loader), list(loader)
    assert first != second
    assert [sorted(first[start : start + 10]) for start in (0, 10, 20)] == [
        [*range(n, min(n + 10, 25))] for n in (0, 10, 20)
    ]


def test_fill_tail_pads_each_incomplete_batch():
    loader = DataLoader(FileDataset(5, 1), 3, num_logical_workers=2, tail="fill")
    batches = [(batch, loader.mask.tolist()) for batch in loader]
    assert [(len(batch), sum(mask)) for batch, mask in batches] == [(3, 3), (3, 1), (3, 2)]
    assert loader.gather([batch for batch, _ in batches]).tolist() == [0, 1, 2, 5, 3, 4]


def test_rows_of_prebatched_dataset_are_masked_and_gathered():
    class BatchDataset(IterableDataset):
        def __iter__(self):
            return ({"names": ["a"] * size, "values": torch.full((size, 2), size)} for size in (3, 1))

    loader = DataLoader(BatchDataset(), None)
    batches, masks = zip(*((batch["values"], len(loader.mask)) for batch in loader), strict=True)
    assert masks == (3, 1) and loader.gather(list(batches))[:, 0].tolist() == [3, 3, 3, 1]


@pytest.mark.parametrize(
    ("dataset", "batch_size", "worker_count"),
    [
        (SizedDataset(5, 6), 4, 1),
        (SizedDataset(5, 6), 1, 2),
        (SizedDataset(5, 6), None, 2),
        (SizedRangeDataset(9), 4, 2),
    ],
)
def test_len_is_exact_where_it_is_known(dataset, batch_size, worker_count):
    loader = DataLoader(dataset, batch_size, num_logical_workers=worker_count)
    assert len(loader) == len(iter(loader)) == sum(1 for _ in loader)


@pytest.mark.parametrize(("dataset", "message"), [(FileDataset(5), "no __len__"), (SizedDataset(5, 6), "incomplete")])
def test_len_raises_where_it_is_not_known(dataset, message):
    with pytest.raises(TypeError, match=message):
        len(DataLoader(dataset, 4, num_logical_workers=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "shuffle_window_size"),
        ({"split_batches": True}, "split_batches= has no meaning"),
        ({"layout": "contiguous"}, "layout= has no meaning"),
        ({"sync": "broadcast"}, "sync= has no meaning"),
        ({"seed_samples": True}, "seed_samples= has no meaning"),
        ({"max_failed_samples": 3}, "max_failed_samples= has no meaning"),
        ({"num_logical_workers": 0}, "num_logical_workers must be at least 1"),
        ({"batch_size": None, "tail": "fill"}, "batch_size=None"),
    ],
)
def test_meaningless_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(RangeDataset(4), **options)


def test_features_of_the_other_dataset_type_are_refused():
    with pytest.raises(ValueError, match="shuffle_window_size= applies only"):
        DataLoader(range(4), shuffle_window_size=2)
    loader = DataLoader(RangeDataset(4), 2)
    with pytest.raises(rankwise.RankwiseError, match="needs indices"):
        loader.gather(list(loader), order="dataset")
    with pytest.raises(rankwise.RankwiseError, match="pass group="):
        list(DataLoader(RangeDataset(4), num_replicas=2, rank=0))


def test_distribute_converts_loader_unless_it_has_its_own_iterator():
    class RepeatingLoader(TorchLoader):
        def __iter__(self):
            yield from super().__iter__()

    loader = rankwise.distribute(TorchLoader(FileDataset(2, 2), 2), num_logical_workers=2)
    assert run_training_loop(loader) == [[0, 1], [2, 3]]
    with pytest.raises(TypeError, match="RepeatingLoader has its own iterator"):
        rankwise.distribute(RepeatingLoader(RangeDataset(4)))


@pytest.mark.parametrize("num_workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_dataset_error_follows_the_earlier_batches(num_workers):
    batches = []
    with pytest.raises(OSError, match="cannot read sample 14"):
        batches.extend(batch.tolist() for batch in DataLoader(FailingDataset(30), 5, num_workers=num_workers))
    assert batches == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_dataset_that_cannot_be_copied_needs_one_logical_worker():
    class GeneratorDataset(IterableDataset):
        def __init__(self):
            self.samples = (sample for sample in range(3))

        def __iter__(self):
            return self.samples

    assert list(DataLoader(GeneratorDataset(), None)) == [0, 1, 2]
    with pytest.raises(rankwise.RankwiseError, match="GeneratorDataset cannot be copied"):
        list(DataLoader(GeneratorDataset(), None, num_logical_workers=2))


def test_copy_shares_only_what_worker_processes_would(tmp_path):
    shared = [multiprocessing.Value("i"), np.memmap(tmp_path / "data", mode="w+", shape=4), lambda: 0, random]
    shared += [torch.zeros(2).share_memory_(), torch.nn.Linear(1, 1), queue.Queue(), np.frombuffer(shared[1], np.uint8)]
    private = [np.arange(3), torch.zeros(2), torch.zeros(()).share_memory_(), random.Random(), [1]]
    shared_copy, private_copy = copy_dataset((shared, private))
    assert list(map(id, shared_copy)) == list(map(id, shared))
    assert not set(map(id, private_copy)) & set(map(id, private))


@pytest.mark.slow
def test_collate_fn_may_reference_loader_and_loader_pickles_during_iteration():
    loader = Module().loader
    iterator = iter(loader)
    assert list(islice(iterator, 2)) == [[0, 1], [2, 3]]
    assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()


def test_break_stops_workers_and_frees_batches_without_gc():
    loader = DataLoader(FileDataset(99, 99), 2, num_workers=2, multiprocessing_context="fork")
    children = set(multiprocessing.active_children())
    gc.disable()
    try:
        batch_references = list(map(weakref.ref, islice(loader, 3)))
        assert set(multiprocessing.active_children()) <= children
        assert not any(reference() is not None for reference in batch_references)
    finally:
        gc.enable()
