"""Resumes of a sampler that the training loop has iterated, configured or rolled back."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch

from rankwise import DataLoader, StateMismatchError


def create_loader(sampler):
    return DataLoader(range(100), 4, sampler=sampler, seed=1, collate_fn=list)


def read_epochs(loader, epochs, before_epoch=None, inner_steps=()):
    batches = []
    for epoch in epochs:
        before_epoch(loader.sampler, epoch) if before_epoch else loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step in inner_steps:
                next(iter(loader))
    return batches


def read_saved_and_resumed(sampler_cls, **options):
    """Return epochs 3 and 4 of an uninterrupted run, and of one that resumes after epoch 2."""
    loader, resumed_loader = create_loader(sampler_cls()), create_loader(sampler_cls())
    read_epochs(loader, range(3), **options)
    resumed_loader.load_state_dict(copy.deepcopy(loader.state_dict()))
    return read_epochs(loader, [3, 4], **options), read_epochs(resumed_loader, [3, 4], **options)


class SelfIncrementingSampler:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(16).tolist())


def test_single_batch_does_not_advance_sampler_that_increments_its_epoch():
    batches_by_loader = []
    for loader_cls in (DataLoader, torch.utils.data.DataLoader):
        loader = loader_cls(range(16), 4, sampler=SelfIncrementingSampler(), collate_fn=list)
        next(iter(loader))
        batches_by_loader.append(read_epochs(loader, range(2), lambda sampler, epoch: sampler.set_epoch(epoch)))
    assert batches_by_loader[0] == batches_by_loader[1]


class CounterSampler:
    count = 0

    def __iter__(self):
        self.count += 1
        return iter(np.random.default_rng(self.count).permutation(16).tolist())


class SavedCounterSampler(CounterSampler):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("inner_steps", [[1], [3], range(4)], ids=str)
def test_inner_iterations_resume_only_with_state_dict(inner_steps):
    expected, actual = read_saved_and_resumed(SavedCounterSampler, inner_steps=inner_steps)
    assert actual == expected
    with pytest.raises(StateMismatchError, match=r"sampler\.count"):
        read_saved_and_resumed(CounterSampler, inner_steps=[1, *inner_steps])


class ResamplingSampler:
    def __init__(self):
        self.weights, self.indices = np.ones(16), list(range(16))

    def set_epoch(self, epoch):
        self.indices = np.random.choice(16, 16, p=self.weights / self.weights.sum()).tolist()

    def __iter__(self):
        return iter(self.indices)


def test_setting_must_be_assigned_before_set_epoch():
    def assign_before(sampler, epoch):
        sampler.weights = np.arange(1.0, 17) ** epoch
        sampler.set_epoch(epoch)

    def assign_after(sampler, epoch):
        sampler.set_epoch(epoch)
        sampler.weights = np.arange(1.0, 17) ** epoch

    expected, actual = read_saved_and_resumed(ResamplingSampler, before_epoch=assign_before)
    assert actual == expected
    with pytest.raises(StateMismatchError, match=r"sampler\.weights.*when set_epoch was called"):
        read_saved_and_resumed(ResamplingSampler, before_epoch=assign_after)


class Pool:
    def __init__(self):
        self.indices = list(range(40))


class ShrinkingSampler:
    def __init__(self):
        self.pool = Pool()

    def set_epoch(self, epoch):
        del self.pool.indices[:2]

    def __iter__(self):
        return iter(self.pool.indices[:])


class CyclingSampler:
    def __init__(self):
        self.iterator = itertools.cycle(range(50))

    def __iter__(self):
        return itertools.islice(self.iterator, 16)


@pytest.mark.parametrize("sampler_cls", [ShrinkingSampler, CyclingSampler])
def test_rollback_raises_if_sampler_cannot_be_rewound(sampler_cls):
    loader = create_loader(sampler_cls())
    read_epochs(loader, range(2))
    state = loader.state_dict()
    read_epochs(loader, [2, 3])
    with pytest.raises(StateMismatchError, match="cannot be re"):
        loader.load_state_dict(state)


class SizedEpochSampler:
    def set_epoch(self, epoch, size):
        self.indices = list(range(size))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def test_replay_raises_if_set_epoch_requires_another_argument():
    loader = create_loader(sampler := SizedEpochSampler())
    read_epochs(loader, range(2), lambda _, epoch: sampler.set_epoch(epoch, 16))
    with pytest.raises(StateMismatchError, match="cannot call set_epoch"):
        create_loader(SizedEpochSampler()).load_state_dict(loader.state_dict())
