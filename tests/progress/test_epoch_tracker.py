"""How iterations and `set_epoch` calls determine the epoch."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from support.fake_samplers import (
    CountingSampler,
    ListSampler,
    RaggedBatchSampler,
    SavedCounting,
    Shuffler,
    UnsizedSampler,
)
from support.simulation import create_rank_loaders, flatten_batches, interleave_ranks
from torch.utils.data import RandomSampler

from rankwise import DataLoader, DistributedSamplerWrapper, TokenBatchSampler


def list_epoch_indices(epoch):
    """Return the indices that `Shuffler(40)` yields in `epoch` with seed 0."""
    wrapper = DistributedSamplerWrapper(Shuffler(40), seed=0)
    wrapper.set_epoch(epoch)
    return list(wrapper)


def test_each_iteration_advances_epoch_until_set_epoch_is_called():
    sampler = DistributedSamplerWrapper(Shuffler(40), seed=0)
    assert [list(sampler) for _ in range(3)] == [list_epoch_indices(epoch) for epoch in range(3)]
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == list_epoch_indices(1) != list_epoch_indices(0)


def test_unused_iterators_and_repeated_set_epoch_have_no_effect():
    sampler = DistributedSamplerWrapper(Shuffler(40), seed=0)
    iter(sampler), iter(sampler)
    iterator = iter(sampler)
    sampler.set_epoch(2)
    first_indices = list(islice(iterator, 5))
    sampler.set_epoch(2)
    assert first_indices + list(iterator) == list_epoch_indices(2)


def test_last_item_completes_epoch_without_stop_iteration():
    sampler = DistributedSamplerWrapper(Shuffler(40), seed=0)
    assert [list(islice(sampler, 40)) for _ in range(2)] == [list_epoch_indices(0), list_epoch_indices(1)]


def test_set_epoch_reaches_nested_sampler_whose_length_varies():
    nested_sampler = RaggedBatchSampler(20, [5, 7, 4])
    sampler = DistributedSamplerWrapper(UnsizedSampler(nested_sampler))
    assert [len(list(sampler)) for _ in range(3)] == [5, 7, 4]
    sampler.set_epoch(9)
    assert nested_sampler.epoch == 9
    sized_sampler = DistributedSamplerWrapper(RaggedBatchSampler(20, [5, 7, 4]))
    assert [(len(sized_sampler), len(list(sized_sampler))) for _ in range(3)] == [(5, 5), (7, 7), (4, 4)]


def test_set_epoch_on_user_sampler_sets_explicit_epoch():
    class PrivateEpochSampler(Shuffler):
        def set_epoch(self, epoch):
            self._last_argument = epoch

    user_sampler = PrivateEpochSampler(40)
    sampler = DistributedSamplerWrapper(user_sampler, seed=0)
    for epoch in (4, 4, 0, 0):
        user_sampler.set_epoch(epoch)
        assert list(sampler) == list_epoch_indices(epoch)
    assert list(sampler) == list_epoch_indices(0)


def test_epoch_set_before_wrapping_is_first_epoch_and_sampler_stays_picklable():
    user_sampler = RaggedBatchSampler(20, [5, 7, 4])
    user_sampler.set_epoch(1)
    sampler = DistributedSamplerWrapper(user_sampler)
    assert [len(list(sampler)) for _ in range(2)] == [7, 4]
    sampler_copy = pickle.loads(pickle.dumps(user_sampler))
    sampler_copy.set_epoch(8)
    assert (sampler_copy.epoch, user_sampler.epoch) == (8, 2)


def test_sampler_without_loader_repeats_epoch_after_first_abandoned_iteration_only():
    sampler = DistributedSamplerWrapper(Shuffler(40), seed=0)
    assert list(islice(sampler, 5)) == list(islice(sampler, 5)) == list_epoch_indices(0)[:5]
    for epoch in (1, 2):
        with pytest.warns(UserWarning, match="set_epoch"):
            assert list(islice(sampler, 5)) == list_epoch_indices(epoch)[:5]


@pytest.mark.slow
@pytest.mark.parametrize("step_count", [3, 10])
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("loader_type", ["rankwise", "torch"])
def test_single_batch_iterations_on_one_rank_keep_ranks_synchronized(loader_type, num_workers, step_count):
    options = {"batch_size": 2, "num_workers": num_workers}
    loaders = create_rank_loaders(40, 2, sampler=Shuffler(40), **options)
    if loader_type == "torch":
        samplers = [DistributedSamplerWrapper(Shuffler(40), 2, rank) for rank in range(2)]
        loaders = [torch.utils.data.DataLoader(range(40), sampler=sampler, **options) for sampler in samplers]
    for epoch in range(3):
        for _ in range(epoch):
            next(iter(loaders[0]))
        samples = flatten_batches(interleave_ranks([list(islice(loader, step_count)) for loader in loaders]))
        assert sorted(samples) == sorted(list_epoch_indices(epoch)[: 4 * step_count])


def test_repeated_single_batch_iterations_warn_and_advance_epoch():
    loader = DataLoader(range(100), 10, shuffle=True)
    with pytest.warns(UserWarning, match="set_epoch"):
        first_batches = {tuple(next(iter(loader)).tolist()) for _ in range(6)}
    assert len(first_batches) == 4


@pytest.mark.parametrize("sampler_cls", [CountingSampler, SavedCounting])
def test_sampler_is_iterated_once_per_epoch_despite_single_batch_iteration(sampler_cls):
    loader = DataLoader(range(99), 2, sampler=sampler_cls())
    for epoch in range(3):
        next(iter(loader)), len(loader)
        assert flatten_batches(loader) == list(range(8 * epoch, 8 * epoch + 8))


def test_sampler_state_is_restored_if_epoch_changes_after_single_batch_iteration():
    loader = DataLoader(range(99), 2, sampler=SavedCounting())
    next(iter(loader))
    loader.set_epoch(1)
    assert flatten_batches(loader) == list(range(8))


def test_attribute_assigned_after_single_batch_iteration_takes_effect():
    sampler = ListSampler([0, 1, 2])
    loader = DataLoader(range(9), sampler=sampler)
    next(iter(loader))
    sampler.items = [6, 7, 8]
    assert flatten_batches(loader) == [6, 7, 8]


@pytest.mark.parametrize("create_sequence", [list, np.array, torch.tensor])
def test_in_place_reordering_after_single_batch_iteration_takes_effect(create_sequence):
    indices = create_sequence(range(100))
    loader = DataLoader(range(100), sampler=ListSampler(indices))
    next(iter(loader))
    indices[:] = create_sequence(range(100)[::-1])
    assert flatten_batches(loader) == list(range(100)[::-1])


def test_set_epoch_delegated_through_getattr_is_called():
    class DelegatingSampler(UnsizedSampler):
        def __getattr__(self, name):
            return getattr(self.sampler, name)

    sampler = DistributedSamplerWrapper(DelegatingSampler(RaggedBatchSampler(20, [5, 7])))
    assert [len(list(sampler)) for _ in range(2)] == [5, 7]


def test_zipped_and_rebuilt_loaders_have_independent_orders():
    orders = {tuple(flatten_batches(DataLoader(range(50), 5, sampler=RandomSampler(range(50))))) for _ in range(3)}
    pairs = zip(DataLoader(range(50), 50, shuffle=True), DataLoader(range(50), 50, shuffle=True), strict=True)
    assert len(orders | {tuple(batch.tolist()) for batch in next(pairs)}) == 5


def test_user_set_epoch_call_is_not_repeated_and_keeps_its_arguments():
    class ShrinkingSampler(ListSampler):
        def set_epoch(self, epoch, item_count=1, shuffle=False):
            self.items = self.items[:-item_count] if not shuffle else np.random.permutation(item_count).tolist()

    user_sampler = ShrinkingSampler(list(range(20)))
    sampler, lengths = DistributedSamplerWrapper(user_sampler), []
    for epoch, item_count, shuffle in [(0, 1, False), (1, 3, False), (2, 7, True)]:
        user_sampler.set_epoch(epoch, item_count, shuffle=shuffle)
        lengths.append(len(list(sampler)))
    assert lengths == [19, 16, 7]
    assert vars(user_sampler).keys() == {"items", "reported_length"}


def test_len_and_epoch_are_constant_during_iteration_and_advance_after_break():
    loader = DataLoader(range(20), batch_sampler=RaggedBatchSampler(20, [3, 7, 4]))
    assert [(loader.epoch, len(loader)) for _ in loader] == [(0, 3)] * 3
    list(islice(loader, 2))
    assert (loader.epoch, len(loader)) == (2, 4)


def test_single_batch_iteration_inside_training_loop_does_not_move_cursor():
    loader, cursors = DataLoader(range(12), 2, shuffle=True), []
    for step, _ in enumerate(loader):
        if step >= 2:
            next(iter(loader))
        cursors.append((loader.state_dict()["epoch"], loader.state_dict()["position"]))
    assert cursors == [(0, 2), (0, 4), (0, 6), (0, 8), (0, 10), (0, 0)]
    assert loader.epoch == 1


def test_set_epoch_discards_single_batch_iteration():
    loader = DataLoader(range(12), 2, shuffle=True)
    next(iter(loader))
    loader.set_epoch(0)
    assert loader.state_dict()["position"] == 0


def test_len_does_not_change_batches_of_token_batch_sampler_subclass():
    class CustomTokenBatchSampler(TokenBatchSampler):
        pass

    sampler, reference_sampler = (
        DistributedSamplerWrapper(CustomTokenBatchSampler(range(1, 60), 99, packed=True), seed=1) for _ in range(2)
    )
    len(sampler)
    sampler.set_epoch(1)
    reference_sampler.set_epoch(1)
    assert list(iter(sampler)) == list(iter(reference_sampler))
