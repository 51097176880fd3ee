"""Prefetchers under `track`, including ones that read before it is called or continue into the next epoch."""

import gc
import itertools
import sys
import threading
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice, repeat
from multiprocessing.pool import ThreadPool

import pytest
import torch
from support.fake_samplers import SavedCounting, Shuffler
from support.prefetchers import MultiEpochLoader, prefetch_in_thread, prefetch_one_batch
from support.sampler_catalog import (
    SIZE,
    Hidden,
    InPlace,
    LossDrivenSampler,
    StateDictSampler,
    StatelessSampler,
    permute_indices,
)

from rankwise import DataLoader, RankwiseError
from rankwise.map_style.sampler_stream import SamplerStream
from rankwise.sampler_state.fingerprint import inspect_attributes
from rankwise.utils import wait_logging


class LateChangingSampler:
    """Its first batch leaves it unchanged."""

    def __init__(self):
        self.offset = 0

    def __iter__(self):
        for _ in range(5):
            yield from range(self.offset, self.offset + 8)
            self.offset += 8


class StateDictLateChangingSampler(LateChangingSampler):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class ReshufflingSampler(InPlace):
    def set_epoch(self, epoch):
        self.order[:] = [self.order[index] for index in permute_indices(epoch)]

    def __iter__(self):
        return iter(list(self.order))


SAMPLER_CLASSES = [StatelessSampler, Hidden, InPlace, LateChangingSampler, ReshufflingSampler]
SAMPLER_CLASSES += [StateDictSampler, SavedCounting, StateDictLateChangingSampler]
SAMPLERS = {
    "sequence": lambda: range(SIZE),
    "instance RNG": lambda: Shuffler(SIZE, "held numpy"),
    **{cls.__name__: cls for cls in SAMPLER_CLASSES},
}


def repeat_loader(loader, sampler):
    return chain.from_iterable(repeat(loader))


def repeat_with_loader_set_epoch(loader, sampler):
    for epoch in itertools.count(loader.epoch):
        loader.set_epoch(epoch)
        yield from loader


def repeat_with_sampler_set_epoch(loader, sampler):
    for epoch in itertools.count(loader.epoch):
        getattr(sampler, "set_epoch", loader.set_epoch)(epoch)
        yield from loader


REPEAT_METHODS = [repeat_loader, repeat_with_loader_set_epoch, repeat_with_sampler_set_epoch]


def prefetch_batches(batches, depth, fetch=next):
    buffer = deque(fetch(batches) for _ in range(depth))
    while True:
        buffer.append(fetch(batches))
        yield buffer.popleft()


def prefetch_synchronously_in_thread(batches, depth):
    """Always exactly `depth` batches ahead. At 0 it simulates a loader that is slower than the training loop."""
    with ThreadPoolExecutor(1) as executor:
        yield from prefetch_batches(batches, depth, lambda batches: executor.submit(next, batches).result())


def prefetch_all(batches):
    yield from list(batches)


def prefetch_all_in_thread(batches):
    with ThreadPoolExecutor(1) as executor:
        yield from executor.submit(list, batches).result()


def assert_every_save_resumes(sampler_name, repeat_method, prefetch):
    """Only a sampler with state_dict may refuse a save, while the prefetcher is in a later epoch."""

    def create_loader_and_batches():
        sampler = SAMPLERS[sampler_name]()
        # With no generator, each iteration would use the global RNG while another thread may be in set_epoch.
        loader = DataLoader(range(10_000), 8, sampler=sampler, seed=1, generator=torch.Generator())
        return loader, repeat_method(loader, sampler)

    expected = [batch.tolist() for batch in islice(create_loader_and_batches()[1], 21)]
    loader, batches = create_loader_and_batches()
    for step, batch in enumerate(islice(loader.track(prefetch(batches)), 14), 1):
        assert loader.indices == batch.tolist() == expected[step - 1]
        resumed_loader, resumed_batches = create_loader_and_batches()
        try:
            resumed_loader.load_state_dict(loader.state_dict())
        except RankwiseError as error:
            assert hasattr(SAMPLERS[sampler_name], "state_dict") and "since the next epoch began" in str(error)
        else:
            assert [batch.tolist() for batch in islice(resumed_batches, 7)] == expected[step : step + 7]


@pytest.mark.parametrize("sampler_name", SAMPLERS)
@pytest.mark.parametrize("depth", [0, 3, 14])
def test_every_state_resumes_under_cross_epoch_prefetch(sampler_name, depth):
    assert_every_save_resumes(sampler_name, repeat_loader, partial(prefetch_batches, depth=depth))


@pytest.mark.slow
@pytest.mark.parametrize("sampler_name", SAMPLERS)
@pytest.mark.parametrize("repeat_method", REPEAT_METHODS)
@pytest.mark.parametrize("depth", [0, 3, 14])
def test_every_state_resumes_under_cross_epoch_prefetch_thread(sampler_name, repeat_method, depth):
    assert_every_save_resumes(sampler_name, repeat_method, partial(prefetch_synchronously_in_thread, depth=depth))


@pytest.mark.parametrize("sampler_cls", [LossDrivenSampler, StateDictSampler])
def test_state_dict_raises_only_while_updated_sampler_is_read_ahead_into_next_epoch(sampler_cls):
    sampler, refused_steps = sampler_cls(), []
    loader = DataLoader(range(SIZE), 8, sampler=sampler)
    for step, _ in enumerate(islice(loader.track(prefetch_batches(repeat_loader(loader, sampler), 2)), 9), 1):
        sampler.last_step = step
        try:
            loader.state_dict()
        except RankwiseError as error:
            assert f"{sampler_cls.__name__} has changed since the next epoch began" in str(error)
            refused_steps.append(step)
    assert refused_steps == [5, 6]


def test_state_dict_after_loop_excludes_effects_of_discarded_prefetch():
    loader = DataLoader(range(SIZE), 8, sampler=(sampler := StateDictSampler()))
    for step, _ in enumerate(islice(loader.track(prefetch_batches(repeat_loader(loader, sampler), 2)), 6), 1):
        sampler.last_step = step
    with pytest.raises(RankwiseError, match="since the next epoch began"):
        loader.state_dict()


def test_updated_sampler_is_saved_at_every_step_under_one_prefetcher_per_epoch():
    sampler, resumed_sampler = StateDictSampler(), StateDictSampler()
    loader, sampler.loss = DataLoader(range(SIZE), 8, sampler=sampler), 0
    for _ in range(2):
        for _ in loader.track(prefetch_all(loader)):
            sampler.loss += 1
            loader.state_dict()
        next(iter(loader))
        DataLoader(range(SIZE), 8, sampler=resumed_sampler).load_state_dict(loader.state_dict())
        assert resumed_sampler.loss == sampler.loss


def test_set_epoch_from_training_loop_abandons_fully_prefetched_iteration():
    loader = DataLoader(range(SIZE), 8, sampler=(sampler := StatelessSampler()))
    batches = loader.track(prefetch_one_batch(loader))
    assert len(list(islice(batches, 6))) == 6
    sampler.set_epoch(3)
    assert loader.epoch == loader.state_dict()["epoch"] == 3


def test_reading_epoch_does_not_wait_for_sampler_that_waits_for_training_loop():
    permits = threading.Semaphore(2)

    class BlockingSampler(StatelessSampler):
        def __iter__(self):
            for index in range(4):
                assert permits.acquire(timeout=10)
                yield index

    loader, epochs = DataLoader(range(4), sampler=BlockingSampler()), []
    try:
        for _ in islice(loader.track(prefetch_in_thread(chain(loader, loader, loader))), 12):
            epochs.append(loader.epoch)
            permits.release()
    finally:
        permits.release(12)
    assert epochs == [0] * 4 + [1] * 4 + [2] * 4


def test_training_loop_in_its_own_thread_retains_no_old_iterations():
    copies = weakref.WeakSet()

    class Weights:
        def __deepcopy__(self, memo):
            copies.add(weights := Weights())
            return weights

    def count_copies_after_training():
        sampler = StateDictSampler()
        sampler.weights = Weights()
        loader = DataLoader(range(SIZE), 8, sampler=sampler)
        for _ in range(20):
            list(loader)
        return len(copies)

    with ThreadPoolExecutor(1) as executor:
        assert 0 < executor.submit(count_copies_after_training).result() <= 3


@pytest.mark.slow
def test_single_batch_iteration_retains_no_later_streams():
    def count_streams():
        gc.collect()
        return sum(type(value) is SamplerStream for value in gc.get_objects())

    loader, initial_count = DataLoader(range(SIZE), 8, sampler=StateDictSampler()), count_streams()
    batches = loader.track(prefetch_one_batch(repeat_loader(loader, None)))
    next(iter(loader))
    deque(islice(batches, 200), maxlen=0)
    assert count_streams() - initial_count < 5


class GrowingSampler:
    size = 8

    def set_epoch(self, epoch):
        self.size = 8 * (epoch + 1)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size))


def read_epochs_by_length(loader):
    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        yield from islice(loader, len(loader))


def read_until_epoch_3(loader):
    while loader.epoch < 3:
        yield from loader


@pytest.mark.parametrize(
    ("read_epochs", "prefetch"),
    [
        (read_epochs_by_length, prefetch_one_batch),
        (read_epochs_by_length, prefetch_all),
        (read_epochs_by_length, prefetch_all_in_thread),
        (read_until_epoch_3, prefetch_all_in_thread),
    ],
)
def test_prefetcher_and_training_loop_each_get_their_own_epoch_and_length(read_epochs, prefetch):
    def record_steps(wrap):
        loader = DataLoader(range(24), 4, sampler=GrowingSampler(), seed=1)
        return [(batch.tolist(), loader.epoch, len(loader), loader.state_dict()) for batch in wrap(loader)]

    expected = record_steps(read_epochs)
    assert len(expected) == 12
    assert record_steps(lambda loader: loader.track(prefetch(read_epochs(loader)))) == expected


def test_stage_after_prefetcher_gets_epoch_of_its_batches():
    def report_progress(batches):
        for _ in batches:
            yield loader.epoch, len(loader)

    loader = DataLoader(range(24), 4, sampler=GrowingSampler())
    for epoch, step_count in enumerate([2, 4, 6]):
        assert list(loader.track(report_progress(prefetch_one_batch(loader)))) == [(epoch, step_count)] * step_count


@pytest.mark.parametrize("container_type", [set, dict.fromkeys, deque])
def test_container_may_grow_during_inspection(container_type):
    sampler = StatelessSampler()
    sampler.indices = indices = container_type(range(5))
    add_index = getattr(indices, "add", None) or getattr(indices, "append", None) or indices.setdefault
    sys.setprofile(lambda *_: add_index(len(indices)))  # Simulates another thread, which may execute at any call.
    try:
        attributes = inspect_attributes(sampler)
    finally:
        sys.setprofile(None)
    assert "sampler.indices" in attributes
    assert len(indices) > 5


def test_long_wait_for_sampler_of_another_thread_is_logged(monkeypatch, caplog):
    is_inside_sampler = threading.Event()

    class BlockingSampler:
        def __iter__(self):
            is_inside_sampler.set()
            deadline = time.monotonic() + 10
            while not caplog.text and time.monotonic() < deadline:
                time.sleep(0.01)
            yield 0

    monkeypatch.setattr(wait_logging, "WAIT_LOG_INTERVAL_SECONDS", 0.05)
    sampler = StatelessSampler()
    loader = DataLoader(range(SIZE), 8, sampler=sampler)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(list, DataLoader(range(1), sampler=BlockingSampler()))
        assert is_inside_sampler.wait(10)
        sampler.epoch = 5
        assert loader.epoch == 5 and not caplog.text
        loader.state_dict()
    assert "still waiting for a sampler that another thread is running" in caplog.text


LOADER_CLASSES = [
    pytest.param(DataLoader, id="plain"),
    pytest.param(MultiEpochLoader, id="one iterator"),
    pytest.param(partial(MultiEpochLoader, num_workers=1), id="one iterator and a worker", marks=pytest.mark.slow),
]


class EagerPrefetcher:
    """Reads `depth` batches in its constructor, as most CUDA prefetchers do."""

    def __init__(self, batches, depth):
        self.batches = iter(batches)
        self.buffer = deque(self.read_batches(depth))

    def read_batches(self, count):
        return list(islice(self.batches, count))

    def __iter__(self):
        while self.buffer:
            self.buffer += self.read_batches(1)
            yield self.buffer.popleft()


class EagerThreadPrefetcher(EagerPrefetcher):
    def __init__(self, batches, depth):
        self.pool = ThreadPool(1)
        weakref.finalize(self, self.pool.close)
        super().__init__(batches, depth)

    def read_batches(self, count):
        return self.pool.apply(super().read_batches, [count])


def build_prefetcher_lazily(batches, depth):
    """What the error advises."""
    yield from EagerPrefetcher(batches, depth)


PREFETCHERS = [EagerPrefetcher, EagerThreadPrefetcher, build_prefetcher_lazily]


def create_loader(loader_cls=DataLoader, step_count=10):
    return loader_cls(range(4 * step_count), 4, shuffle=True, seed=1)


def create_resumed_loader(loader_cls, step):
    saving_loader, loader = create_loader(), create_loader(loader_cls)
    list(islice(saving_loader, step))
    loader.load_state_dict(saving_loader.state_dict())
    return loader


def assert_progress_follows(loader, batches, first_step, step_count=10):
    reference_batches = repeat_loader(create_loader(step_count=step_count), None)
    expected = [batch.tolist() for batch in islice(reference_batches, first_step, first_step + 14)]
    for step in range(13):
        assert next(batches).tolist() == loader.indices == expected[step]
        resumed_loader = create_loader(step_count=step_count)
        resumed_loader.load_state_dict(loader.state_dict())
        assert next(iter(resumed_loader)).tolist() == expected[step + 1]


@pytest.mark.parametrize("loader_cls", LOADER_CLASSES)
@pytest.mark.parametrize("step", [6, 7, 8, 9])
def test_lazily_built_prefetcher_resumes_near_end_of_epoch(loader_cls, step):
    loader = create_resumed_loader(loader_cls, step)
    assert_progress_follows(loader, loader.track(build_prefetcher_lazily(repeat_loader(loader, None), 3)), step)


@pytest.mark.parametrize("loader_cls", LOADER_CLASSES)
@pytest.mark.parametrize("step", [6, 7, 8])
@pytest.mark.parametrize("prefetcher", [EagerPrefetcher, EagerThreadPrefetcher])
def test_prefetcher_may_read_within_one_epoch_before_track(loader_cls, step, prefetcher):
    loader = create_resumed_loader(loader_cls, step)
    assert_progress_follows(loader, loader.track(prefetcher(repeat_loader(loader, None), 1)), step)


@pytest.mark.parametrize("loader_cls", LOADER_CLASSES)
@pytest.mark.parametrize(("step", "depth"), [(9, 2), (8, 3), (3, 8), (8, 2)])
@pytest.mark.parametrize("prefetcher", [EagerPrefetcher, EagerThreadPrefetcher])
def test_prefetcher_that_reaches_end_of_epoch_before_track_raises(loader_cls, step, depth, prefetcher):
    loader = create_resumed_loader(loader_cls, step)
    batches = loader.track(prefetcher(repeat_loader(loader, None), depth))
    for _ in range(2):
        with pytest.raises(RankwiseError, match="a generator that builds the prefetcher"):
            next(batches)


@pytest.mark.parametrize("loader_cls", LOADER_CLASSES)
@pytest.mark.parametrize("prefetcher", PREFETCHERS)
def test_untracked_epochs_may_alternate_with_tracked_ones(loader_cls, prefetcher):
    loader = create_loader(loader_cls)
    list(loader), list(loader.track(prefetcher(loader, 2))), list(loader)
    assert_progress_follows(loader, loader.track(prefetcher(repeat_loader(loader, None), 2)), 30)


@pytest.mark.parametrize("loader_cls", LOADER_CLASSES)
@pytest.mark.parametrize("prefetcher", PREFETCHERS)
def test_epochs_may_be_shorter_than_prefetch_depth_of_workers(loader_cls, prefetcher):
    loader = create_loader(loader_cls, step_count=2)
    batches = chain.from_iterable(loader.track(prefetcher(loader, 1)) for _ in repeat(None))
    assert_progress_follows(loader, batches, 0, step_count=2)


@pytest.mark.parametrize("step_count", [1, 2, 7])
def test_lazily_built_prefetcher_may_follow_short_untracked_epoch(step_count):
    loader = create_loader(step_count=step_count)
    list(loader)
    batches = chain.from_iterable(loader.track(build_prefetcher_lazily(loader, 1)) for _ in repeat(None))
    assert_progress_follows(loader, batches, step_count, step_count)


@pytest.mark.parametrize("prefetcher", PREFETCHERS)
@pytest.mark.parametrize("step_count", [3, 9])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("keeps_old_prefetcher", [False, True])
def test_new_prefetcher_after_break_follows_progress(prefetcher, step_count, sets_epoch, keeps_old_prefetcher):
    loader, reference_loader = create_loader(), create_loader()
    for epoch in range(3):
        if sets_epoch:
            loader.set_epoch(epoch)
        batches = loader.track(prefetcher(loader, 2))
        for batch, expected in islice(zip(batches, reference_loader, strict=True), step_count):
            assert batch.tolist() == loader.indices == expected.tolist()
            assert loader.state_dict() == reference_loader.state_dict()
        batches = batches if keeps_old_prefetcher else None


@pytest.mark.parametrize("loader_cls", LOADER_CLASSES)
@pytest.mark.parametrize("step_count", [4, 10])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_state_after_tracked_loop_equals_that_without_prefetcher(loader_cls, step_count, sets_epoch):
    loader, reference_loader = create_loader(loader_cls), create_loader()
    if sets_epoch:
        loader.set_epoch(0)
    list(islice(loader.track(prefetch_one_batch(loader)), step_count)), list(islice(reference_loader, step_count))
    assert loader.state_dict() == reference_loader.state_dict()


def test_rank_with_no_remaining_batch_can_save():
    first, second = (DataLoader(range(20), 4, num_replicas=2, rank=rank, tail="uneven") for rank in range(2))
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert not list(second.track(EagerThreadPrefetcher(second, 2)))
    assert second.state_dict()["done"]


def test_discarded_prefetcher_does_not_advance_epoch():
    loader = create_loader(step_count=3)
    list(loader)
    EagerPrefetcher(loader, 1)
    assert [loader.epoch for _ in loader.track(EagerPrefetcher(loader, 1))] == [1, 1, 1]
