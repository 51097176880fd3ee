"""MixtureSampler: exact proportions, sampling without replacement, schedules, and equal proportions on every rank."""

import math
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_samplers import UnsizedSampler
from support.simulation import create_rank_loaders, flatten_batches, interleave_ranks, list_shards, move_state
from torch.utils.data import ConcatDataset

from rankwise import DataLoader, DistributedSamplerWrapper, MixtureSampler, RankwiseError, StateMismatchError
from rankwise.samplers import allocation


def get_source_ids(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), indices, "right")


def read_epochs(sampler, epoch_count, **options):
    wrapper = DistributedSamplerWrapper(sampler, **{"seed": 1, **options})
    return [np.array(list(wrapper), np.int64) for _ in range(epoch_count)]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(1, 90), st.sampled_from([0, 1e-3, 0.1, 0.7, 1, 3, 50])), min_size=1, max_size=16),
    st.integers(1, 700),
    st.sampled_from([1, 1, 3, 8]),
    st.integers(0, 99),
)
def test_proportions_are_exact_and_sources_repeat_only_when_exhausted(sizes_and_weights, length, run, seed):
    sizes, weights = map(np.array, zip(*sizes_and_weights, (5, 1.0), strict=True))
    epochs = read_epochs(MixtureSampler(sizes, weights, length, run=run), 3, seed=seed)
    for indices in epochs:
        sources = get_source_ids(indices, sizes)
        assert len(indices) == length
        assert np.abs(np.bincount(sources, minlength=len(sizes)) - length * weights / weights.sum()).max() < 4 * run
        assert all(len(set(sources[start : start + run])) == 1 for start in range(0, length, run))
    indices = np.concatenate(epochs)
    for source, size in enumerate(sizes):
        source_indices = indices[get_source_ids(indices, sizes) == source]
        assert weights[source] or not len(source_indices)
        assert all(
            len(set(source_indices[start : start + size])) == len(source_indices[start : start + size])
            for start in range(0, len(source_indices), size)
        )


def test_default_epoch_is_new_permutation_of_all_indices():
    first, second = read_epochs(MixtureSampler(ConcatDataset([range(700), range(9), range(91)])), 2)
    assert sorted(first) == sorted(second) == list(range(800))
    assert (first != second).mean() > 0.9


@pytest.mark.parametrize("size", [3, 31, 32, 100])
def test_each_repetition_of_source_is_new_uniform_permutation(size):
    [indices] = read_epochs(MixtureSampler([size], num_samples=size * 6000), 1)
    first_index_counts = np.bincount(indices[::size], minlength=size)
    assert np.abs(first_index_counts - 6000 / size).max() < 5 * math.sqrt(6000 / size)
    assert len({tuple(permutation) for permutation in indices.reshape(-1, size)}) == min(6000, math.factorial(size))


@pytest.mark.parametrize("world_size", [2, 4, 5, 8, 64])
@pytest.mark.parametrize("weights", [[1, 1], [1, 3], [2, 3], [1, 1, 1, 1], [1, 7, 56]])
def test_every_rank_gets_configured_proportions(weights, world_size):
    sizes, step_count = [1000] * len(weights), 3000
    [indices] = read_epochs(MixtureSampler(sizes, weights, step_count * world_size), 1)
    for rank_sources in get_source_ids(indices, sizes).reshape(step_count, world_size).T:
        assert np.bincount(rank_sources, minlength=len(sizes)) / step_count == pytest.approx(
            np.divide(weights, sum(weights)), abs=0.04
        )


def test_schedule_positions_count_across_epochs():
    sizes = [50, 50]
    indices = np.concatenate(
        read_epochs(MixtureSampler(sizes, {130: [0, 1], 0: [1, 0], np.int64(250): [1, 4]}, 100), 4)
    )
    sources = get_source_ids(indices, sizes)
    assert (sources[:130].sum(), sources[130:250].sum(), sources[250:].sum()) == (0, 120, 120)
    assert sorted(indices[sources == 0][100:150]) == list(range(50))


def test_order_is_consistent_when_unwrapped_nested_sharded_or_resumed():
    def create_sampler():
        return MixtureSampler([40, 7], {0: [1, 1], 70: [3, 1]}, 60, run=4)

    expected_epochs = read_epochs(create_sampler(), 3)
    assert all(map(np.array_equal, expected_epochs, read_epochs(UnsizedSampler(create_sampler()), 3)))
    assert interleave_ranks(list_shards(create_sampler(), 3, seed=1)) == expected_epochs[0].tolist()
    loader, resumed_loader = (
        DataLoader(range(47), 4, sampler=create_sampler(), seed=1),
        DataLoader(range(47), 3, sampler=create_sampler()),
    )
    list(loader), list(islice(loader, 5))
    resumed_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(resumed_loader) + flatten_batches(resumed_loader) == [
        *expected_epochs[1][20:],
        *expected_epochs[2],
    ]
    mismatched_loader = DataLoader(range(47), 3, sampler=MixtureSampler([40, 7], {0: [1, 1], 110: [3, 1]}, 60, run=4))
    with pytest.raises(StateMismatchError):
        mismatched_loader.load_state_dict(loader.state_dict())
    unwrapped_sampler = MixtureSampler([30], num_samples=10)
    assert sorted([*unwrapped_sampler, *unwrapped_sampler, *unwrapped_sampler]) == list(range(30))


@pytest.mark.parametrize("length", [10**12, math.inf])
def test_resume_seeks_in_constant_memory(length):
    def create_sampler():
        return DistributedSamplerWrapper(MixtureSampler([10**12, 10**9, 5], [5, 4, 1], length), 1024, 3, seed=0)

    sampler, resumed_sampler = create_sampler(), create_sampler()
    next(iter(sampler))
    tracemalloc.start()
    resumed_sampler.load_state_dict(move_state(sampler.state_dict(), 9 * 10**11))
    indices = list(islice(resumed_sampler, 5000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * 2**20
    assert np.bincount(get_source_ids(indices, [10**12, 10**9, 5])) / 5000 == pytest.approx([0.5, 0.4, 0.1], abs=0.03)


def test_infinite_sampler_with_schedule_rejects_second_epoch():
    sampler = DistributedSamplerWrapper(MixtureSampler([5, 5], {0: [1, 0], 9: [0, 1]}, math.inf))
    assert get_source_ids(list(islice(sampler, 12)), [5, 5]).tolist() == [0] * 9 + [1] * 3
    sampler.set_epoch(1)
    with pytest.raises(RankwiseError, match="keep one iterator"):
        next(iter(sampler))


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor])
def test_arguments_accept_tuples_arrays_and_tensors(convert):
    [expected] = read_epochs(MixtureSampler([range(9), range(4)], [1, 3], 20), 1)
    assert np.array_equal(
        read_epochs(MixtureSampler(convert([9, 4]), convert([0.25, 0.75]), np.int64(20)), 1)[0], expected
    )


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((5,), TypeError, "sources must be"),
        (([],), ValueError, "all sources are empty"),
        (([3, 4], [1]), ValueError, "2 sources, but 1 weights"),
        (([3, 4], [1, -1]), ValueError, r"weights\[1\] is -1"),
        (([3, 0], [1, 1]), ValueError, "source 1 is empty"),
        (([3, 4], {5: [1, 1]}), ValueError, "position 0"),
        (([3, 4], {"web": 1, "code": 2}), ValueError, "weights"),
        (([3, 4], None, 0), ValueError, "at least 1"),
        (([2**51],), ValueError, r"2\*\*50"),
    ],
)
def test_invalid_arguments_raise(args, error, message):
    with pytest.raises(error, match=message):
        MixtureSampler(*args)


def test_resume_between_epochs_accepts_new_weights_only_as_schedule():
    def create_loader(weights, num_samples=400):
        return DataLoader(range(2000), 10, sampler=MixtureSampler([1000, 1000], weights, num_samples), seed=0)

    loader = create_loader([1, 1])
    consumed_indices, state = flatten_batches(loader) + flatten_batches(loader), loader.state_dict()
    for mismatched_loader in (create_loader([4, 1]), create_loader([1, 1], 200)):
        with pytest.raises(StateMismatchError, match="pass a schedule"):
            mismatched_loader.load_state_dict(state)
    loader = create_loader({0: [1, 1], 800: [4, 1]})
    loader.load_state_dict(state)
    assert len({*consumed_indices, *flatten_batches(loader)}) == 1200


@pytest.mark.parametrize("tail", ["pad", "fill"])
@pytest.mark.parametrize("num_samples", [73, 77, 3])
def test_every_step_has_one_source_if_run_is_global_batch_size(num_samples, tail):
    sizes = [41, 23, 9]
    sampler = MixtureSampler(sizes, num_samples=num_samples, run=8)
    loaders = create_rank_loaders(73, 4, batch_size=2, sampler=sampler, seed=0, tail=tail)
    steps = [flatten_batches(batches) for _ in range(6) for batches in zip(*loaders, strict=True)]
    assert {len(set(get_source_ids(step, sizes))) for step in steps} == {1}


def test_each_schedule_entry_is_allocated_a_constant_number_of_times(monkeypatch):
    calls, allocate_slots = [], allocation.allocate_slots
    monkeypatch.setattr(allocation, "allocate_slots", lambda *args: calls.append(args) or allocate_slots(*args))
    sampler = MixtureSampler([50, 50], {10 * index: [1, index] for index in range(100)}, 1000)
    assert len(read_epochs(sampler, 1)[0]) == 1000
    assert len(calls) < 20 * 100
