"""Samplers whose `set_epoch` depends on earlier calls. They yield the same items as in torch, also after a resume."""

import json
import pickle
import random
import time
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch.utils.data
from support.sampler_catalog import SIZE, Milestone, Offset, StatelessSampler, permute_indices
from support.simulation import flatten_batches

from rankwise import DataLoader


class SaltedSampler:
    def __init__(self):
        self.salt, self.order = 0, list(range(SIZE))

    def __iter__(self):
        return iter([self.order[index] for index in permute_indices(self.salt)])

    def __len__(self):
        return SIZE


class AnnealingSampler(SaltedSampler):
    def set_epoch(self, epoch):
        self.salt += 3


class StateDictAnnealingSampler(AnnealingSampler):
    def state_dict(self):
        return {"salt": self.salt}

    def load_state_dict(self, state):
        self.salt = state["salt"]


class InPlaceShuffleSampler(SaltedSampler):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.order)


class GuardedSampler(SaltedSampler):
    epoch = None

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch, self.salt = epoch, self.salt + 1


class SlotsSampler:
    __slots__ = ("salt",)

    def set_epoch(self, epoch):
        self.salt = np.maximum(self.salt + 1, 2) if hasattr(self, "salt") else 0

    def __iter__(self):
        return iter(permute_indices(int(self.salt)))

    def __len__(self):
        return SIZE


class NestedAnnealingSampler(Offset):
    def __init__(self):
        self.inner = AnnealingSampler()

    def __len__(self):
        return SIZE


SAMPLER_CLASSES = [AnnealingSampler, Milestone, GuardedSampler, SlotsSampler, NestedAnnealingSampler]


def create_loader(sampler):
    return DataLoader(range(SIZE), 2, sampler=sampler)


def read_two_epochs(loader):
    return flatten_batches(loader) + flatten_batches(loader)


def save_and_continue(loader, epoch_count, step_count=0):
    """Save after `epoch_count` epochs and `step_count` steps.

    Return the state, and the samples from there to the end of the following epoch.
    """
    for _ in range(epoch_count):
        list(loader)
    batches = iter(loader) if step_count else loader
    if step_count:
        list(islice(batches, step_count))
    return json.loads(json.dumps(loader.state_dict())), flatten_batches(batches) + flatten_batches(loader)


def read_after_resume(loader, state):
    loader.load_state_dict(state)
    return read_two_epochs(loader)


def assert_resume_matches_torch(sampler_cls, *, inspect_loader=len, update_sampler=lambda sampler, epoch: None):
    """Compare with torch in a training loop that calls `sampler.set_epoch`.

    `inspect_loader` is called before training and before loading, as `len(loader)` is for a learning rate scheduler.
    """

    def iter_epochs(sampler, loader, epochs):
        inspect_loader(loader)
        for epoch in epochs:
            update_sampler(sampler, epoch)
            sampler.set_epoch(epoch)
            yield flatten_batches(loader)

    reference_sampler, sampler, resumed_sampler = sampler_cls(), sampler_cls(), sampler_cls()
    torch_loader = torch.utils.data.DataLoader(range(SIZE), 2, sampler=reference_sampler)
    expected = list(iter_epochs(reference_sampler, torch_loader, range(6)))
    loader, resumed_loader = create_loader(sampler), create_loader(resumed_sampler)
    epochs_before_save = list(iter_epochs(sampler, loader, range(4)))
    inspect_loader(resumed_loader)
    resumed_loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [*epochs_before_save, *iter_epochs(resumed_sampler, resumed_loader, [4, 5])] == expected


@pytest.mark.parametrize("sampler_cls", [*SAMPLER_CLASSES, StateDictAnnealingSampler])
def test_only_user_set_epoch_calls_affect_sampler(sampler_cls):
    assert_resume_matches_torch(sampler_cls)


@pytest.mark.parametrize("sampler_cls", [*SAMPLER_CLASSES, StateDictAnnealingSampler, InPlaceShuffleSampler])
@pytest.mark.parametrize(("epoch_count", "step_count"), [(0, 0), (0, 3), (1, 0), (4, 0), (4, 3)])
def test_new_sampler_instance_resumes_exactly(sampler_cls, epoch_count, step_count):
    state, expected = save_and_continue(create_loader(sampler_cls()), epoch_count, step_count)
    assert read_after_resume(create_loader(sampler_cls()), state) == expected


@pytest.mark.parametrize("sampler_cls", SAMPLER_CLASSES)
@pytest.mark.parametrize(("epoch_count", "step_count"), [(0, 0), (0, 3), (4, 0), (4, 3)])
def test_repeated_set_epoch_and_load_state_dict_resume_exactly(sampler_cls, epoch_count, step_count):
    """Lightning makes this sequence of calls."""
    state, expected = save_and_continue(create_loader(sampler_cls()), epoch_count, step_count)
    loader, samples = create_loader(sampler_cls()), []
    for _ in range(2):
        loader.set_epoch(epoch_count)
        loader.load_state_dict(state)
    for epoch in (epoch_count, epoch_count + 1):
        loader.set_epoch(epoch)
        samples += flatten_batches(loader)
    assert samples == expected


@pytest.mark.parametrize("sampler_cls", SAMPLER_CLASSES)
def test_state_saved_after_len_applied_next_epoch_resumes_exactly(sampler_cls):
    loader = create_loader(sampler_cls())
    list(loader)
    len(loader)
    assert read_after_resume(create_loader(sampler_cls()), loader.state_dict()) == read_two_epochs(loader)


@pytest.mark.parametrize("sampler_cls", SAMPLER_CLASSES)
def test_state_of_resumed_loader_resumes_exactly(sampler_cls):
    uninterrupted_loader = create_loader(sampler_cls())
    state, _ = save_and_continue(uninterrupted_loader, 2)
    resumed_loader = create_loader(sampler_cls())
    read_after_resume(resumed_loader, state)
    samples = read_after_resume(create_loader(sampler_cls()), resumed_loader.state_dict())
    assert samples == read_two_epochs(uninterrupted_loader)


@pytest.mark.parametrize("sampler_cls", SAMPLER_CLASSES)
def test_loading_earlier_state_into_same_loader_rolls_back_sampler(sampler_cls):
    loader = create_loader(sampler_cls())
    state, expected = save_and_continue(loader, 1)
    assert read_after_resume(loader, state) == expected


def test_set_epoch_calls_are_not_replayed_on_unpickled_sampler():
    sampler = AnnealingSampler()
    loader = create_loader(sampler)
    for _ in range(3):
        list(loader)
    state, sampler_copy = loader.state_dict(), pickle.loads(pickle.dumps(sampler))
    assert read_after_resume(create_loader(sampler_copy), state) == read_two_epochs(loader)


def test_attribute_assigned_after_len_is_preserved():
    sampler = AnnealingSampler()
    loader = create_loader(sampler)
    len(loader)
    sampler.salt = 20
    sampler.set_epoch(0)
    assert flatten_batches(loader) == permute_indices(23)


class PhasedSampler(SaltedSampler):
    """`phase` guards an update of another object."""

    phase = None

    def __init__(self):
        self.files = SimpleNamespace(order=None)

    def set_epoch(self, epoch):
        if epoch // 3 != self.phase:
            self.phase = epoch // 3
            self.files.order = permute_indices(self.phase)

    def __iter__(self):
        return iter(self.files.order)


class NestedGuardSampler(SaltedSampler):
    """The nested sampler's `epoch` guards the update of `order`."""

    def __init__(self):
        self.inner, self.order = StatelessSampler(), []
        self.inner.epoch = None

    def set_epoch(self, epoch):
        if self.inner.epoch != epoch:
            self.inner.set_epoch(epoch)
            self.salt, self.order = epoch, list(self.inner)


class CachingSampler(SaltedSampler):
    """`set_epoch` sets `is_stale`, and `__len__` clears it."""

    epoch, is_stale = 0, True

    def set_epoch(self, epoch):
        self.epoch, self.is_stale = epoch, self.is_stale or epoch != self.epoch

    def __len__(self):
        if self.is_stale:
            self.order, self.is_stale = permute_indices(self.epoch + 1), False
        return SIZE

    def __iter__(self):
        len(self)
        return iter(self.order)


def test_flag_that_another_method_clears_is_not_saved():
    sampler = CachingSampler()
    loader = create_loader(sampler)
    len(loader)
    sampler.set_epoch(0)
    assert read_after_resume(create_loader(CachingSampler()), loader.state_dict())[:SIZE] == flatten_batches(loader)


@pytest.mark.parametrize("sampler_cls", [PhasedSampler, NestedGuardSampler, CachingSampler])
def test_set_epoch_with_guarded_side_effects_matches_torch(sampler_cls):
    assert_resume_matches_torch(sampler_cls)


class CurriculumSampler(SaltedSampler):
    level = 0

    def set_epoch(self, epoch):
        self.order = permute_indices(self.level + epoch)


class MiningSampler(SaltedSampler):
    level = None  # The training loop assigns it.

    def set_epoch(self, epoch):
        self.order = permute_indices(self.level + 1) if epoch else self.order


class DecayingSampler(SaltedSampler):
    level = 0

    def set_epoch(self, epoch):
        self.salt += self.level


class TimestampSampler(SaltedSampler):
    def set_epoch(self, epoch):
        self.salt, self.start_time = epoch, time.perf_counter()


@pytest.mark.parametrize("sampler_cls", [CurriculumSampler, MiningSampler, DecayingSampler, TimestampSampler])
def test_set_epoch_that_reads_training_loop_updates_matches_torch(sampler_cls):
    def update_level(sampler, epoch):
        sampler.level = 10 * epoch

    assert_resume_matches_torch(sampler_cls, inspect_loader=lambda loader: None, update_sampler=update_level)


def test_set_epoch_with_second_required_argument_resumes():
    class LevelSampler(SaltedSampler):
        def set_epoch(self, epoch, level):
            self.salt = level

    sampler, resumed_sampler = LevelSampler(), LevelSampler()
    loader, resumed_loader = create_loader(sampler), create_loader(resumed_sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch, epoch + 5)
        list(loader)
    resumed_loader.load_state_dict(loader.state_dict())
    sampler.set_epoch(3, 8)
    resumed_sampler.set_epoch(3, 8)
    assert flatten_batches(resumed_loader) == flatten_batches(loader)
