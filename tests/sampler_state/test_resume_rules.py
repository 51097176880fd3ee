"""The three rules for a user's sampler: what set_epoch, iteration and the training loop change."""

import gc
import itertools
import json
import logging
import random
import signal
import sys
import time
import types
import weakref
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from support.list_dataset import ListDataset
from support.processes import run_command
from support.simulation import flatten_batches

from rankwise import DataLoader, RankwiseError, StateMismatchError


def create_loader(sampler, **options):
    return DataLoader(range(1000), 4, sampler=sampler, **{"seed": 1, **options})


def copy_through_json(state):
    return json.loads(json.dumps(state))


def read_epochs(loader, epochs, set_epoch=None):
    indices_by_epoch = []
    for epoch in epochs:
        if set_epoch:
            set_epoch(epoch)
        indices_by_epoch.append(flatten_batches(loader))
    return indices_by_epoch


def assert_resumes(sampler_cls, step_count=0, *, calls_sampler_set_epoch=False):
    """Save in epoch 4, and compare the rest of that epoch and the next one."""
    sampler, resumed_sampler = sampler_cls(), sampler_cls()
    loader, resumed_loader = create_loader(sampler), create_loader(resumed_sampler, seed=None)
    set_epoch, set_resumed_epoch = (
        getattr(each, "set_epoch", None) if calls_sampler_set_epoch else None for each in (sampler, resumed_sampler)
    )
    read_epochs(loader, range(4), set_epoch)
    if step_count and set_epoch:
        set_epoch(4)
    iterator = iter(loader) if step_count else loader
    list(islice(iterator, step_count)) if step_count else None
    resumed_loader.load_state_dict(copy_through_json(loader.state_dict()))
    expected = read_epochs(iterator, [4], None if step_count else set_epoch) + read_epochs(loader, [5], set_epoch)
    assert read_epochs(resumed_loader, [4, 5], set_resumed_epoch) == expected


def halve_value(value):
    return value // 2


class DecayingOffsetSampler:
    """set_epoch is not idempotent, and contains function calls and a comprehension."""

    def __init__(self):
        self.offset = 512

    def set_epoch(self, epoch):
        self.offset = halve_value(self.offset)
        logging.getLogger("sampler").debug("offset=%s", [str(value) for value in (self.offset,)])

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(range(self.offset, self.offset + 12))


class ShrinkingSubsetSampler:
    def __init__(self):
        self.indices = list(range(40))

    def set_epoch(self, epoch):
        self.indices = random.sample(self.indices, len(self.indices) - 2)

    def __iter__(self):
        return iter(random.sample(self.indices, len(self.indices)))


class PeriodicSubsetSampler:
    subset = np.arange(20)

    def set_epoch(self, epoch):
        if epoch % 3 == 0:
            self.subset = np.random.permutation(200)[:20]

    def __iter__(self):
        return iter(np.random.permutation(self.subset).tolist())


class TensorWeightsSampler:
    def __init__(self):
        self.weights, self.rng = torch.ones(40), np.random.default_rng()

    def set_epoch(self, epoch):
        self.weights[self.rng.integers(40, size=int(self.weights.argmax()) + 1)] += 1

    def __iter__(self):
        return iter(self.rng.permutation(self.weights.topk(16).indices.numpy()).tolist())


class Pool:
    def __init__(self, indices):
        self.indices = indices


class ReplacedObjectSampler:
    """Its attribute is no plain data, and each call builds it from the previous one."""

    def __init__(self):
        self.pool = Pool(list(range(40)))

    def set_epoch(self, epoch):
        self.pool = Pool(self.pool.indices[2:])

    def __iter__(self):
        return iter(self.pool.indices[:])


class MutatedObjectSampler(ReplacedObjectSampler):
    def set_epoch(self, epoch):
        del self.pool.indices[:2]


class ListOfSamplers:
    def __init__(self):
        self.samplers = [DecayingOffsetSampler(), ShrinkingSubsetSampler()]

    def set_epoch(self, epoch):
        for sampler in self.samplers:
            sampler.set_epoch(epoch)

    def __iter__(self):
        return itertools.chain(*self.samplers)


class ConsumingSampler:
    """set_epoch fills a list that iteration empties."""

    def set_epoch(self, epoch):
        self.remaining = random.sample(range(40), 16)

    def __iter__(self):
        while self.remaining:
            yield self.remaining.pop()


SET_EPOCH_SAMPLERS = [DecayingOffsetSampler, ShrinkingSubsetSampler, PeriodicSubsetSampler, TensorWeightsSampler]
SET_EPOCH_SAMPLERS += [ReplacedObjectSampler, MutatedObjectSampler, ListOfSamplers, ConsumingSampler]


@pytest.mark.parametrize("calls_sampler_set_epoch", [False, True])
@pytest.mark.parametrize("step_count", [0, 2])
@pytest.mark.parametrize("sampler_cls", SET_EPOCH_SAMPLERS)
def test_resume_restores_attributes_changed_by_set_epoch(sampler_cls, step_count, calls_sampler_set_epoch):
    assert_resumes(sampler_cls, step_count, calls_sampler_set_epoch=calls_sampler_set_epoch)


@pytest.mark.parametrize("target", ["list", "object", "dataset"])
def test_expensive_set_epoch_is_not_repeated_for_earlier_epochs(target):
    called_epochs = []

    class MiningSampler:
        def __init__(self):
            self.dataset, self.mined = ListDataset([]), None

        def set_epoch(self, epoch):
            called_epochs.append(epoch)
            indices = list(range(epoch, epoch + 8))
            if target == "dataset":
                self.dataset.samples = indices
            else:
                self.mined = Pool(indices) if target == "object" else indices

        def __iter__(self):
            return iter(self.dataset.samples[:] or getattr(self.mined, "indices", self.mined)[:])

    loader, resumed_loader = create_loader(MiningSampler()), create_loader(MiningSampler())
    read_epochs(loader, range(30))
    called_epochs.clear()
    resumed_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(resumed_loader) == list(range(30, 38))
    assert called_epochs == [29, 30]


def test_resume_keeps_settings_that_set_epoch_did_not_change():
    class ScaledSampler(DecayingOffsetSampler):
        def __init__(self, count):
            super().__init__()
            self.count = count

        def __iter__(self):
            return iter(range(self.offset, self.offset + self.count))

    loader, resumed_loader = create_loader(ScaledSampler(8)), create_loader(ScaledSampler(12))
    read_epochs(loader, range(2))
    resumed_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(resumed_loader) == list(range(64, 76))


class InPlaceRotatingSampler:
    def __init__(self):
        self.indices = list(range(12))

    def set_epoch(self, epoch):
        self.indices.append(self.indices.pop(epoch % 5))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices[:])


class MilestoneLengthSampler:
    length = 8

    def set_epoch(self, epoch):
        self.epoch = epoch
        if epoch == 2:
            self.length = 16

    def __len__(self):
        return self.length

    def __iter__(self):
        yield from range(self.epoch, self.epoch + self.length)


class StateDictDecayingSampler(DecayingOffsetSampler):
    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


ACTIONS = st.lists(st.sampled_from(["len", "single batch", "save and load", "save and restart"]), max_size=3)


@pytest.mark.filterwarnings("ignore:several iterations")
@pytest.mark.parametrize(
    "sampler_cls", [DecayingOffsetSampler, InPlaceRotatingSampler, MilestoneLengthSampler, StateDictDecayingSampler]
)
@settings(max_examples=settings.default.max_examples // 3)
@given(st.lists(st.tuples(ACTIONS, st.booleans(), ACTIONS), min_size=1, max_size=4), st.integers(0, 1))
def test_any_order_of_calls_matches_torch(sampler_cls, epochs, first_epoch):
    """In each epoch there are actions before and after set_epoch, which is called on the loader or on the sampler."""
    reference_sampler, sampler = sampler_cls(), sampler_cls()
    loader = create_loader(sampler)
    for epoch, (actions_before, targets_sampler, actions_after) in enumerate(epochs, first_epoch):
        has_open_batch = False
        for action in [*actions_before, "set_epoch", *actions_after]:
            if action == "set_epoch":
                (sampler if targets_sampler else loader).set_epoch(epoch)
                has_open_batch = False
            elif action == "len":
                len(loader)
            elif action == "single batch":
                has_open_batch = next(iter(loader), None) is not None
            elif not has_open_batch:  # A state from just after a single batch records that batch as consumed.
                state = copy_through_json(loader.state_dict())
                if action == "save and restart":
                    loader = create_loader(sampler := sampler_cls(), seed=None)
                loader.load_state_dict(state)
        reference_sampler.set_epoch(epoch)
        assert flatten_batches(loader) == list(reference_sampler)


def test_set_epoch_between_two_loaders_is_applied_once():
    sampler, first_indices = DecayingOffsetSampler(), []
    for keeps_loader in (False, True, False, True):
        loader = create_loader(sampler, seed=None)
        first_indices.append(flatten_batches(loader)[0])
        loader = loader if keeps_loader else None
        sampler.set_epoch(len(first_indices))
    assert first_indices == [256, 128, 64, 32]


class DataFrameSampler:
    def __init__(self):
        self.dataframe = pd.DataFrame({"sample_index": range(16)})

    def __iter__(self):
        self.dataframe = self.dataframe.sample(frac=1).reset_index(drop=True)
        return iter(self.dataframe["sample_index"].tolist())


class DatasetShufflingSampler:
    def __init__(self):
        self.dataset = torch.utils.data.Subset(ListDataset([Path(str(index)) for index in range(16)]), range(16))

    def __iter__(self):
        random.shuffle(self.dataset.dataset.samples)
        return iter([int(path.name) for path in self.dataset.dataset.samples])


class NamespaceCounterSampler:
    def __init__(self):
        self.counters = types.SimpleNamespace(iteration_count=0)

    def __iter__(self):
        yield from range(self.counters.iteration_count, self.counters.iteration_count + 12)
        self.counters.iteration_count += 1


class TimestampSampler:
    def __iter__(self):
        self.start_time, self.start_time_ns = time.perf_counter(), time.perf_counter_ns()
        return iter(torch.randperm(16).tolist())


@pytest.mark.parametrize("step_count", [0, 2])
@pytest.mark.parametrize(
    "sampler_cls", [DataFrameSampler, DatasetShufflingSampler, NamespaceCounterSampler, TimestampSampler]
)
def test_resume_replays_changes_made_by_iteration(sampler_cls, step_count):
    assert_resumes(sampler_cls, step_count)


def test_dataset_cache_and_shared_configuration_do_not_prevent_resume_or_differ_between_ranks():
    class CachingDataset(ListDataset):
        def __getitem__(self, index):
            self.samples[index] = index
            return index

    class ConfiguredSampler:
        def __init__(self):
            self.dataset, self.config = CachingDataset([None] * 24), types.SimpleNamespace(global_step=0)

        def __iter__(self):
            yield from np.random.permutation(24).tolist()

    def train_one_epoch(rank):
        sampler = ConfiguredSampler()
        loader = DataLoader(sampler.dataset, 4, sampler=sampler, num_replicas=2, rank=rank)
        for _ in loader:
            sampler.config.global_step += 1
        return loader

    loader, sampler = train_one_epoch(0), ConfiguredSampler()
    assert loader.state_dict() == train_one_epoch(1).state_dict()
    resumed_loader = DataLoader(sampler.dataset, 4, sampler=sampler, num_replicas=2, rank=0)
    resumed_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(resumed_loader) == flatten_batches(loader)


def test_replay_that_yields_other_items_raises():
    class ExternalStepSampler(NamespaceCounterSampler):
        step = 1

        def __iter__(self):
            self.counters.iteration_count += ExternalStepSampler.step
            return iter(range(self.counters.iteration_count, self.counters.iteration_count + 8))

    loader = create_loader(ExternalStepSampler())
    read_epochs(loader, range(3))
    ExternalStepSampler.step = 2
    with pytest.raises(StateMismatchError, match="a replay yields other items"):
        create_loader(ExternalStepSampler()).load_state_dict(loader.state_dict())


class InPlaceShuffleSampler:
    def __init__(self):
        self.indices = list(range(16))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class CyclingSampler:
    def __init__(self):
        self.index_iterator = itertools.cycle(range(50))

    def __iter__(self):
        return itertools.islice(self.index_iterator, 16)


@pytest.mark.parametrize("sampler_cls", [InPlaceShuffleSampler, CyclingSampler, ShrinkingSubsetSampler])
@pytest.mark.parametrize("step_count", [None, 2])
def test_resume_with_sampler_reused_by_new_loader_in_each_epoch(sampler_cls, step_count):
    def read_epoch(sampler, epoch, state=None):
        loader = create_loader(sampler, seed=epoch)
        if state:
            loader.load_state_dict(state)
        loader.set_epoch(epoch)
        start_state = loader.state_dict()
        return start_state, flatten_batches(islice(loader, step_count))

    sampler = sampler_cls()
    state, expected = [read_epoch(sampler, epoch) for epoch in range(4)][-1]
    assert read_epoch(sampler_cls(), 3, state)[1] == expected


def test_history_does_not_keep_sampler_alive():
    loader = create_loader(sampler := ShrinkingSubsetSampler())
    sampler.set_epoch(0)
    flatten_batches(loader)
    get_sampler = weakref.ref(sampler)
    del loader, sampler
    gc.collect()
    assert get_sampler() is None


class WeightedTopSampler:
    def __init__(self):
        self.weights = np.arange(40.0)

    def __iter__(self):
        return iter(np.argsort(-self.weights)[:8].tolist())


def test_update_between_epochs_requires_state_dict_unless_it_is_repeated():
    sampler = WeightedTopSampler()
    loader = create_loader(sampler)
    flatten_batches(loader)
    sampler.weights = -sampler.weights
    resumed_loader = create_loader(resumed_sampler := WeightedTopSampler())
    resumed_loader.load_state_dict(state := loader.state_dict())
    with pytest.raises(StateMismatchError, match=r"sampler\.weights .* the training loop changed it.*state_dict"):
        flatten_batches(resumed_loader)
    resumed_loader.load_state_dict(state)
    resumed_sampler.weights = sampler.weights.copy()
    assert flatten_batches(resumed_loader) == flatten_batches(loader) == list(range(8))


def test_array_that_both_iteration_and_training_loop_change_requires_state_dict():
    class DecayingWeightsSampler(WeightedTopSampler):
        def __iter__(self):
            self.weights *= 0.5
            return super().__iter__()

    loader, resumed_loader = create_loader(sampler := DecayingWeightsSampler()), create_loader(DecayingWeightsSampler())
    for batch in loader:
        sampler.weights[batch.numpy()] = 0
    resumed_loader.load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError, match=r"sampler\.weights"):
        flatten_batches(resumed_loader)


class GrowingStateSampler:
    def __init__(self):
        self.item_counts, self.history = {}, torch.zeros(1)

    def __iter__(self):
        self.item_counts[f"iteration {len(self.item_counts)}"] = 8
        self.history = torch.cat([self.history, torch.ones(1)])
        return iter(range(len(self.item_counts) + len(self.history), 24))

    def state_dict(self):
        return {"item_counts": dict(self.item_counts), "history": self.history}

    def load_state_dict(self, state):
        self.item_counts, self.history = dict(state["item_counts"]), state["history"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("step_count", [0, 2])
def test_distributed_checkpoint_restores_sampler_state_that_has_grown(step_count, tmp_path):
    loader, resumed_loader = create_loader(GrowingStateSampler()), create_loader(GrowingStateSampler())
    read_epochs(loader, range(2))
    iterator = iter(loader)
    list(islice(iterator, step_count))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed_loader}, checkpoint_id=tmp_path)
    assert read_epochs(resumed_loader, range(2)) == [flatten_batches(iterator), flatten_batches(loader)]


class InterruptibleSampler:
    def __init__(self, interrupt_position=None):
        self.is_interrupt_due = lambda position: position == interrupt_position

    def select_index(self):
        return int(torch.randint(200, ()))

    def __iter__(self):
        for position in range(24):
            if self.is_interrupt_due(position):
                signal.raise_signal(signal.SIGINT)
            yield self.select_index()


class StatefulInterruptibleSampler(InterruptibleSampler):
    weights = torch.ones(200)

    def select_index(self):
        index = int(torch.multinomial(self.weights, 1))
        self.weights = self.weights.index_fill(0, torch.tensor(index), 0)
        return index

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def read_until_interrupted(loader):
    indices, previous_handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            for batch in loader:
                indices += batch.tolist()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return indices


def test_state_after_keyboard_interrupt_in_stateless_sampler_is_exact():
    loader, resumed_loader = create_loader(InterruptibleSampler(10)), create_loader(InterruptibleSampler())
    indices = read_until_interrupted(loader)
    resumed_loader.load_state_dict(loader.state_dict())
    assert indices + flatten_batches(resumed_loader) == flatten_batches(create_loader(InterruptibleSampler()))


def test_state_dict_after_keyboard_interrupt_in_stateful_sampler_raises():
    loader = create_loader(StatefulInterruptibleSampler(10))
    read_until_interrupted(loader)
    with pytest.raises(RankwiseError, match="interrupted part-way through a step"):
        loader.state_dict()


def test_len_under_node_local_reads_epoch_once_until_weights_are_replaced():
    class CountingWeights(torch.Tensor):
        read_count = 0

        def numpy(self, *args, **kwargs):
            CountingWeights.read_count += 1
            return super().numpy(*args, **kwargs)

    sampler = torch.utils.data.WeightedRandomSampler([1, 1, 1, 1], 40)
    sampler.weights = sampler.weights.as_subclass(CountingWeights)
    loader = DataLoader(range(4), sampler=sampler, num_replicas=2, rank=0, layout="node_local", tail="uneven")
    length, read_count = len(loader), CountingWeights.read_count
    assert 0 < length < 40 and read_count > 0
    assert (len(loader), CountingWeights.read_count) == (length, read_count)
    sampler.weights = torch.tensor([1.0, 0, 1, 0], dtype=torch.float64)
    assert len(loader) == len(list(loader)) == 40


@pytest.mark.slow
def test_sampler_class_defined_in_main_module_remains_picklable_by_value():
    script = """
import cloudpickle, rankwise
class Sampler:
    def set_epoch(self, epoch): self.epoch = epoch
    def __iter__(self): return iter(range(4))
loader = rankwise.DataLoader(range(4), 2, sampler=Sampler())
data = cloudpickle.dumps(Sampler())
sampler = cloudpickle.loads(data)
sampler.set_epoch(7)
print(sampler.epoch, b"rankwise" in data)
"""
    assert run_command([sys.executable, "-c", script]).split() == ["7", "False"]
