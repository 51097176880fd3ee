"""Samplers that iteration or the training loop mutates. On one rank, torch's loader defines the expected result."""

import json
import logging
import pickle
import random
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.fake_samplers import ListSampler, Shuffler
from support.sampler_catalog import (
    SIZE,
    Hidden,
    HiddenRandom,
    InPlace,
    ListeningRandom,
    LossDrivenSampler,
    StatelessSampler,
)
from support.simulation import flatten_batches

import rankwise.utils.wait_logging
from rankwise import DataLoader, DistributedSamplerWrapper, RankwiseError, StateMismatchError


class SelfIteratingBatchSampler:
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == 200:
            raise StopIteration
        self.position += 2
        return [self.position - 2, self.position - 1]


def test_sampler_that_is_its_own_iterator_restarts_each_epoch():
    loader = DataLoader(range(200), batch_sampler=SelfIteratingBatchSampler())
    assert [flatten_batches(islice(loader, 999)) for _ in range(2)] == [list(range(200))] * 2


def test_sampler_whose_len_raises_is_iterable():
    class UndefinedLengthBatchSampler:
        def __iter__(self):
            return iter([[0, 1], [2]])

        def __len__(self):
            raise ValueError("the length is undefined")

    assert flatten_batches(DataLoader(range(3), batch_sampler=UndefinedLengthBatchSampler())) == [0, 1, 2]


class HighestLossBatchSampler:
    def __init__(self):
        self.losses = np.arange(1.0, 201.0)

    def __iter__(self):
        return (np.argsort(-self.losses)[:4].tolist() for _ in range(50))


def test_training_loop_update_affects_next_batch():
    sampler, samples = HighestLossBatchSampler(), []
    for batch in DataLoader(range(200), batch_sampler=sampler):
        samples += batch.tolist()
        sampler.losses[batch.numpy()] = 0
    assert samples == list(range(199, -1, -1))


def test_dataset_attribute_set_by_sampler_applies_to_same_batch():
    class ImageSizeDataset:
        def __getitem__(self, index):
            return self.image_size

    class MultiScaleBatchSampler:
        def __iter__(self):
            for dataset.image_size in (128, 160, 192, 224):
                yield [0]

    dataset = ImageSizeDataset()
    assert flatten_batches(DataLoader(dataset, batch_sampler=MultiScaleBatchSampler())) == [128, 160, 192, 224]


def test_sampler_with_persistent_iterator_skips_no_items_after_break():
    class ContinuingSampler:
        indices = None

        def __iter__(self):
            self.indices = self.indices or count()
            return (index for index in self.indices)

    loader = DataLoader(range(10**9), 8, sampler=ContinuingSampler(), num_replicas=2, rank=0)
    assert [flatten_batches(islice(loader, 50))[0] for _ in range(3)] == [0, 800, 1600]


class PriorityBatchSampler:
    def __init__(self):
        self.weights = torch.ones(200)

    def __iter__(self):
        return (torch.multinomial(self.weights, 4).tolist() for _ in range(100))

    def state_dict(self):
        return {"weights": self.weights.clone()}

    def load_state_dict(self, state):
        self.weights = state["weights"].clone()


@pytest.mark.parametrize("num_workers", [0, 2])
def test_resume_restores_training_loop_updates(num_workers):
    def run_training_loop(state=None):
        sampler, batches = PriorityBatchSampler(), []
        loader = DataLoader(range(200), batch_sampler=sampler, seed=0, num_workers=num_workers)
        if state:
            loader.load_state_dict(state)
        for batch in loader:
            batches.append(batch.tolist())
            sampler.weights[batch] *= 0.1
            state = loader.state_dict() if len(batches) == 40 else state
        return batches, state, sampler.weights

    expected_batches, state, expected_weights = run_training_loop()
    resumed_batches, _, resumed_weights = run_training_loop(state)
    assert resumed_batches == expected_batches[40:]
    assert torch.equal(expected_weights, resumed_weights)


class RotatingSubsetSampler:
    iteration_index = -1

    def __iter__(self):
        self.iteration_index += 1
        start = self.iteration_index % 3 * 40
        return iter(range(start, start + 40))


class FixedPrefixSampler:
    """Yields the same 16 indices first, and shuffles the others in place."""

    def __init__(self):
        self.suffix = list(range(16, 120))

    def __iter__(self):
        np.random.shuffle(self.suffix)
        return iter([*range(16), *self.suffix])


@pytest.mark.parametrize("step_count", [0, 6])
@pytest.mark.parametrize("sampler_cls", [RotatingSubsetSampler, FixedPrefixSampler])
def test_sampler_without_state_dict_resumes_in_later_epoch(sampler_cls, step_count):
    reference_loader, loader, resumed_loader = (
        DataLoader(range(120), 4, sampler=sampler_cls(), seed=0) for _ in range(3)
    )
    epochs = [flatten_batches(reference_loader) for _ in range(4)]
    flatten_batches(loader), flatten_batches(loader)
    state = loader.state_dict()
    for _ in islice(loader, step_count):
        state = loader.state_dict()
    resumed_loader.load_state_dict(state)
    assert [flatten_batches(resumed_loader) for _ in range(2)] == [epochs[2][4 * step_count :], epochs[3]]


class FilteringSampler:
    def __init__(self):
        self.is_dropped = np.zeros(100_000, bool)

    def __iter__(self):
        return iter(np.flatnonzero(~self.is_dropped).tolist())


def test_large_array_update_after_single_batch_iteration_takes_effect():
    sampler = FilteringSampler()
    loader = DataLoader(range(100_000), 1000, sampler=sampler, collate_fn=list)
    next(iter(loader))
    sampler.is_dropped[1:301] = True
    assert flatten_batches(loader) == [0, *range(301, 100_000)]


@pytest.mark.parametrize("variant", ["bound early", "slots", "assigned"])
def test_epoch_set_by_user_is_not_overwritten(variant):
    class EpochSampler:
        __slots__ = ("epoch",) if variant == "slots" else ("epoch", "__weakref__")

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch])

    sampler = EpochSampler()
    sampler.epoch, bound_set_epoch = 0, sampler.set_epoch
    loader, samples = DataLoader(range(9), sampler=sampler), []
    for epoch in (5, 6, 7):
        if variant == "assigned":
            sampler.epoch = epoch
        else:
            bound_set_epoch(epoch)
        samples += flatten_batches(loader)
    assert samples == [5, 6, 7]


def create_loader(sampler, **options):
    return DataLoader(range(SIZE), 4, sampler=sampler, seed=0, **options)


def read_two_epochs(loader):
    return flatten_batches(loader) + flatten_batches(loader)


def save_and_continue(sampler, epoch_count, step_count, **options):
    """Save after `epoch_count` epochs and `step_count` steps. Each step calls `sampler.update`, if it exists.

    Return the state, and the samples from there to the end of the following epoch.
    """
    loader = create_loader(sampler, **options)
    for _ in range(epoch_count):
        list(loader)
    iterator = iter(loader)
    for batch in islice(iterator, step_count):
        if hasattr(sampler, "update"):
            sampler.update(batch.tolist())
    return loader.state_dict(), flatten_batches(iterator) + flatten_batches(loader)


def read_after_resume(sampler, state, **options):
    loader = create_loader(sampler, **options)
    loader.load_state_dict(state)
    return read_two_epochs(loader)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("sampler_cls", [HiddenRandom, ListeningRandom])
def test_stateful_sampler_resumes_from_distributed_checkpoint(sampler_cls, tmp_path):
    state, expected = save_and_continue(sampler_cls(), 2, 3, num_workers=1)
    loader, resumed_loader = create_loader(sampler_cls()), create_loader(sampler_cls(), num_workers=1)
    loader.load_state_dict(state)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed_loader}, checkpoint_id=tmp_path)
    assert read_two_epochs(resumed_loader) == expected


@pytest.mark.parametrize("sampler_cls", [HiddenRandom, InPlace])
@pytest.mark.parametrize(
    "layout_options", [{"layout": "contiguous"}, {"layout": "node_local"}, {"layout": "balanced", "cost": sum}]
)
def test_stateful_sampler_resumes_in_layouts_that_read_ahead(sampler_cls, layout_options):
    options = {"num_replicas": 2, "rank": 1, **layout_options}
    if not hasattr(sampler_cls, "__len__"):
        sampler_cls = type(sampler_cls.__name__, (sampler_cls,), {"__len__": lambda self: SIZE})
    state, expected = save_and_continue(sampler_cls(), 2, 2, **options)
    assert read_after_resume(sampler_cls(), state, **options) == expected


def test_resume_restores_updates_for_next_epoch_in_layout_that_reads_ahead():
    class LossSortedSampler(LossDrivenSampler):
        def __iter__(self):
            return iter(np.argsort(self.losses).tolist())

    options = {"layout": "balanced", "cost": sum}
    state, expected = save_and_continue(LossSortedSampler(), 1, 3, **options)
    assert read_after_resume(LossSortedSampler(), state, **options) == expected


def test_iterations_are_not_replayed_on_unpickled_sampler():
    loader = create_loader(sampler := Hidden())
    list(loader), list(loader)
    state, pickled_sampler = loader.state_dict(), pickle.dumps(sampler)
    assert (
        read_after_resume(pickle.loads(pickled_sampler), state)
        == read_after_resume(Hidden(), state)
        == read_two_epochs(loader)
    )


def test_single_batch_iteration_before_load_state_dict_does_not_affect_resume():
    state, expected = save_and_continue(HiddenRandom(), 2, 3)
    loader = create_loader(HiddenRandom())
    next(iter(loader))
    loader.load_state_dict(state)
    assert read_two_epochs(loader) == expected


@pytest.mark.parametrize("saves_between_epochs", [False, True])
def test_resume_raises_if_training_loop_updated_sampler_without_state_dict(saves_between_epochs):
    class NoStateDictSampler(LossDrivenSampler):
        state_dict = None

    sampler = NoStateDictSampler()
    loader = create_loader(sampler)
    for batch in islice(loader, None if saves_between_epochs else 3):
        sampler.update(batch.tolist())
    state = loader.state_dict()
    with pytest.raises(StateMismatchError, match=r"sampler.losses is not what it was.*state_dict"):
        read_after_resume(NoStateDictSampler(), state)
    if saves_between_epochs:  # The resume succeeds if the user restores `losses`.
        restored_sampler = NoStateDictSampler()
        restored_sampler.losses = list(sampler.losses)
        assert read_after_resume(restored_sampler, state) == read_two_epochs(loader)


class ResizableShuffleSampler:
    """The training loop lowers `size` between epochs. `order` is only a cache."""

    size, order = SIZE, None

    def __iter__(self):
        self.order = np.random.permutation(self.size).tolist()
        return iter(self.order)


class ResizableSequentialSampler(ResizableShuffleSampler):
    def __iter__(self):
        return iter(range(self.size))


@pytest.mark.parametrize("sampler_cls", [ResizableShuffleSampler, ResizableSequentialSampler])
@pytest.mark.parametrize(("save_epoch", "save_step"), [(2, 2), (1, 10)])
def test_sampler_reconfigured_between_epochs_resumes(sampler_cls, save_epoch, save_step):
    def run_training_loop(state=None):
        sampler, batches = sampler_cls(), []
        loader = create_loader(sampler)
        if state:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 4):
            sampler.size = 44 - 4 * epoch
            for step, batch in enumerate(loader, 1):
                batches.append(batch.tolist())
                if (epoch, step) == (save_epoch, save_step) and not state:
                    state, batches = loader.state_dict(), []
        return state, batches

    state, expected = run_training_loop()
    assert run_training_loop(state)[1] == expected


@pytest.mark.parametrize("step_count", [0, 2])
def test_set_epoch_that_shuffles_in_place_is_replayed(step_count):
    class InPlaceShuffleSampler(ListSampler):
        def set_epoch(self, epoch):
            random.Random(epoch).shuffle(self.items)

    state, expected = save_and_continue(InPlaceShuffleSampler(list(range(SIZE))), 3, step_count)
    assert read_after_resume(InPlaceShuffleSampler(list(range(SIZE))), state) == expected


class SkippingSampler:
    """Saves `yielded_count`, and skips that many items in the first iteration after `load_state_dict`."""

    def __init__(self):
        self.yielded_count, self.skip_count = 0, 0

    def __iter__(self):
        self.yielded_count, self.skip_count = self.skip_count, 0
        for index in np.random.permutation(SIZE).tolist()[self.yielded_count :]:
            self.yielded_count += 1
            yield index

    def state_dict(self):
        return {"yielded_count": self.yielded_count}

    def load_state_dict(self, state):
        self.skip_count = state["yielded_count"]


@pytest.mark.parametrize(("epoch_count", "step_count"), [(0, 3), (2, 3), (2, 0)])
def test_sampler_that_skips_yielded_items_resumes_exactly(epoch_count, step_count):
    state, expected = save_and_continue(SkippingSampler(), epoch_count, step_count)
    assert read_after_resume(SkippingSampler(), state) == expected


def test_sampler_state_that_contains_epoch_is_saved_after_set_epoch():
    class EpochStateSampler:
        epoch = 0
        set_epoch, __iter__ = StatelessSampler.set_epoch, StatelessSampler.__iter__

        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    state, expected = save_and_continue(EpochStateSampler(), 2, 3)
    assert read_after_resume(EpochStateSampler(), state) == expected


def test_stateless_sampler_has_small_state_and_resumes_without_replay():
    class RecordingSampler(StatelessSampler):
        def set_epoch(self, epoch):
            set_epoch_calls.append(epoch)
            self.epoch, self.order = epoch, list(range(epoch, epoch + 5))

    set_epoch_calls = []
    state, expected = save_and_continue(RecordingSampler(), 40, 2)
    set_epoch_calls.clear()
    assert read_after_resume(RecordingSampler(), state) == expected
    assert set_epoch_calls == [40, 41]
    assert len(json.dumps(state)) < 450


def test_long_replay_log_has_small_state_and_logs_progress(monkeypatch, caplog):
    state, expected = save_and_continue(Hidden(), 200, 2)
    assert len(json.dumps(state)) < 700
    monkeypatch.setattr(rankwise.utils.wait_logging, "WAIT_LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.WARNING, "rankwise"):
        assert read_after_resume(Hidden(), state) == expected
    assert "still replaying 200 earlier iterations of Hidden" in caplog.text


def test_resume_raises_if_items_differ_shortly_before_saved_position():
    state, _ = save_and_continue(ListSampler(list(range(SIZE))), 0, 9)
    with pytest.raises(StateMismatchError, match="other items"):
        read_after_resume(ListSampler([*range(30), 31, 30, *range(32, SIZE)]), state)


def test_dataset_growth_after_single_batch_iteration_takes_effect():
    class DatasetLengthSampler(Hidden):
        def __iter__(self):
            self.passes += 1
            return iter(range(len(self.data)))

    sampler = DatasetLengthSampler()
    sampler.data = torch.utils.data.Subset(range(SIZE), list(range(8)))
    loader = create_loader(sampler)
    next(iter(loader))
    sampler.data.indices += [8, 9]
    assert flatten_batches(loader) == list(range(10))


def test_indices_appended_to_list_sampler_during_iteration_are_yielded():
    indices = [0, 1, 2]
    for batch in (loader := DataLoader(range(9), sampler=indices)):
        indices += [batch.item() + 3] if batch < 6 else []
    assert (indices, loader.state_dict()["done"]) == (list(range(9)), True)


def test_sampler_whose_state_dict_raises_before_first_iteration_resumes():
    class LazyStateSampler(Shuffler):
        has_started = False

        def __iter__(self):
            self.has_started = True
            return super().__iter__()

        def state_dict(self):
            assert self.has_started
            return {}

        def load_state_dict(self, state):
            assert state == {}

    state, expected = save_and_continue(LazyStateSampler(SIZE), 0, 2)
    assert read_after_resume(LazyStateSampler(SIZE), state) == expected


def test_wrapper_reads_one_batch_per_rank_in_each_step():
    read_indices = []
    sampler = DistributedSamplerWrapper((read_indices.append(index) or index for index in range(99)), 3, 1)
    loader = torch.utils.data.DataLoader(range(99), 5, sampler=sampler)
    assert [len(read_indices) for _ in islice(loader, 3)] == [15, 30, 45]


def test_epoch_stored_under_other_name_by_early_bound_set_epoch_raises():
    class PrivateEpochSampler:
        def set_epoch(self, value):
            self._value = value

        def __iter__(self):
            return iter([self._value])

    sampler = PrivateEpochSampler()
    bound_set_epoch = sampler.set_epoch
    loader = DataLoader(range(9), sampler=sampler)
    bound_set_epoch(5)
    with pytest.raises(RankwiseError, match=r"_value was set to 5.*loader\.set_epoch"):
        flatten_batches(loader)


def test_set_epoch_hook_ignores_instances_without_loader():
    sampler, unrelated_sampler = StatelessSampler(), StatelessSampler()
    loader = create_loader(sampler)
    assert unrelated_sampler.set_epoch.__func__ is StatelessSampler.set_epoch is not sampler.set_epoch.__func__
    unrelated_sampler.set_epoch(4)
    assert (unrelated_sampler.epoch, loader.epoch) == (4, 0)


def test_cached_gaussian_value_is_not_shared_between_sampler_and_training_loop():
    class GaussianSampler:
        def __iter__(self):
            for _ in range(20):
                yield np.random.randn()

    np.random.seed(1)
    expected = np.random.randn(20).tolist()
    np.random.seed(1)
    items, training_loop_values = zip(
        *((item, np.random.randn()) for item in DistributedSamplerWrapper(GaussianSampler(), seed=0)), strict=True
    )
    assert list(training_loop_values) == expected
    np.random.seed(rankwise.rng.epoch_seed.EpochSeed(0, 0).get_rng_seed(1))
    assert list(items) == list(GaussianSampler())


class InPlaceClassSampler:
    """Shuffles `labels` in place with NumPy's global RNG, as pytorch-metric-learning 2's `MPerClassSampler` does."""

    def __init__(self):
        self.labels = list(range(6))

    def __iter__(self):
        indices = []
        for _ in range(10):
            np.random.shuffle(self.labels)
            for label in self.labels[:2]:
                indices.extend(np.random.choice(range(label, SIZE, 6), 2, replace=False))
        return iter(indices)

    def __len__(self):
        return 40


@pytest.mark.parametrize("step_count", [0, 3])
def test_sampler_that_shuffles_in_place_resumes_in_later_epoch(step_count):
    state, expected = save_and_continue(InPlaceClassSampler(), 2, step_count)
    assert read_after_resume(InPlaceClassSampler(), json.loads(json.dumps(state))) == expected


def test_single_batch_iteration_on_one_rank_keeps_in_place_samplers_synchronized():
    def create_rank_loader(world_size, rank):
        sampler = InPlaceClassSampler()
        return DataLoader(range(SIZE), 4, sampler=sampler, num_replicas=world_size, rank=rank, collate_fn=list)

    rank_loaders, reference_loader = [create_rank_loader(2, 0), create_rank_loader(2, 1)], create_rank_loader(1, 0)
    for _ in range(2):
        next(iter(rank_loaders[0]))  # A second call of `__iter__` would shuffle `labels` again on rank 0 only.
        expected = list(reference_loader)
        assert [list(loader) for loader in rank_loaders] == [expected[0::2], expected[1::2]]


@pytest.mark.slow
def test_index_list_is_freed_before_next_epoch_builds_its_list():
    class CountedIndex(int):
        live_count = 0

        def __del__(self):
            CountedIndex.live_count -= 1

    class LargeListSampler:
        def __iter__(self):
            live_counts_at_start.append(CountedIndex.live_count)
            CountedIndex.live_count += 200_000
            return iter(list(map(CountedIndex, range(200_000))))

    live_counts_at_start, sampler = [], DistributedSamplerWrapper(LargeListSampler(), 8, 0)
    for _ in range(2):
        assert sum(1 for _ in sampler) == 25_000
    assert live_counts_at_start[1] < 100_000
