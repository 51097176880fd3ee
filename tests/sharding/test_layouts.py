"""Layouts and tails compared with list-based reference models, with ranks simulated in one process."""

from collections import Counter
from itertools import count, cycle, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_samplers import ListSampler, UnsizedSampler
from support.simulation import (
    create_rank_loaders,
    flatten_batches,
    interleave_ranks,
    list_shards,
    read_unpadded_batches,
)
from torch.utils.data import BatchSampler, SequentialSampler, WeightedRandomSampler

from rankwise import DistributedSamplerWrapper, RankwiseError

TAILS = st.sampled_from(["pad", "drop", "uneven"])
WORLD_SIZES = st.integers(1, 9) | st.integers(1, 1024)
ITEM_FACTORIES = st.sampled_from(
    [int, str, lambda i: (i, "key"), lambda i: list(range(i, i + 1 + i % 3)), lambda i: {"index": i}]
)


def compute_expected_shard(stream, world_size, rank, tail, layout):
    if tail == "pad":
        stream = stream + list(islice(cycle(stream), -len(stream) % world_size))
    elif tail == "drop":
        stream = stream[: len(stream) - len(stream) % world_size]
    if layout == "interleaved":
        return stream[rank::world_size]
    return [stream[position] for position in np.array_split(range(len(stream)), world_size)[rank]]


@given(
    st.integers(0, 3000), WORLD_SIZES, st.data(), TAILS, st.sampled_from(["interleaved", "contiguous"]), ITEM_FACTORIES
)
def test_shard_matches_reference_model(size, world_size, data, tail, layout, create_item):
    stream = [create_item(i) for i in range(size)]
    for rank in {0, world_size - 1, data.draw(st.integers(0, world_size - 1))}:
        sampler = DistributedSamplerWrapper(ListSampler(stream), world_size, rank, tail=tail, layout=layout)
        expected = compute_expected_shard(stream, world_size, rank, tail, layout)
        assert len(sampler) == len(expected)
        assert list(sampler) == expected


@given(st.integers(0, 300), st.integers(1, 6), st.integers(1, 7), TAILS, st.sampled_from(["interleaved", "contiguous"]))
def test_loader_shards_whole_batches(size, world_size, batch_size, tail, layout):
    batches = list(BatchSampler(range(size), batch_size, False))
    for rank, loader in enumerate(
        create_rank_loaders(
            size, world_size, sampler=ListSampler(range(size)), batch_size=batch_size, tail=tail, layout=layout
        )
    ):
        expected = compute_expected_shard(batches, world_size, rank, tail, layout)
        assert len(loader) == len(expected)
        assert list(loader) == expected


@pytest.mark.slow
@given(st.integers(0, 300), st.integers(1, 9), st.integers(1, 7), st.sampled_from(["interleaved", "contiguous"]))
def test_torch_sampler_is_padded_only_if_last_step_has_fewer_samples_than_ranks(size, world_size, batch_size, layout):
    loaders = create_rank_loaders(size, world_size, batch_size=batch_size, layout=layout)
    shards = [list(loader) for loader in loaders]
    assert (
        {len(shard) for shard in shards}
        == {len(loader) for loader in loaders}
        == {-(-size // (world_size * batch_size))}
    )
    assert all(0 < len(batch) <= batch_size for shard in shards for batch in shard)
    last_step_size = size % (world_size * batch_size)
    assert len(flatten_batches(interleave_ranks(shards))) == size + (
        world_size - last_step_size if 0 < last_step_size < world_size else 0
    )
    unpadded_shards = [read_unpadded_batches(loader) for loader in loaders]
    assert flatten_batches(
        interleave_ranks(unpadded_shards)
        if layout == "interleaved"
        else [flatten_batches(shard) for shard in unpadded_shards]
    ) == list(range(size))


@pytest.mark.slow
@given(st.lists(st.integers(0, 99), max_size=200), st.integers(1, 4), st.integers(1, 3), TAILS)
def test_node_local_assigns_indices_by_local_rank(extra_indices, local_world_size, node_count, tail):
    stream = extra_indices + list(range(local_world_size))
    indices_by_local_rank = [
        [i for i in stream if i % local_world_size == local_rank] for local_rank in range(local_world_size)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", str(local_world_size))
        for rank in range(local_world_size * node_count):
            sampler = DistributedSamplerWrapper(
                ListSampler(stream), local_world_size * node_count, rank, tail=tail, layout="node_local"
            )
            unpadded_shard = indices_by_local_rank[rank % local_world_size][rank // local_world_size :: node_count]
            step_count = {
                "pad": -(-max(map(len, indices_by_local_rank)) // node_count),
                "drop": min(map(len, indices_by_local_rank)) // node_count,
                "uneven": len(unpadded_shard),
            }[tail]
            assert len(sampler) == step_count
            shard = list(sampler)
            assert len(shard) == step_count
            assert shard[: len(unpadded_shard)] == unpadded_shard[:step_count]
            assert {i % local_world_size for i in shard} <= {rank % local_world_size}


@pytest.mark.slow
@given(st.integers(0, 1500), st.integers(1, 6), TAILS)
def test_balanced_yields_same_items_as_interleaved(size, world_size, tail):
    shards = list_shards(range(size), world_size, tail=tail, layout="balanced", cost=lambda i: i * 7 % 13)
    expected = [
        compute_expected_shard(list(range(size)), world_size, rank, tail, "interleaved") for rank in range(world_size)
    ]
    assert list(map(len, shards)) == list(map(len, expected))
    assert Counter(interleave_ranks(shards)) == Counter(interleave_ranks(expected))


def test_balanced_equalizes_rank_costs_without_correlating_steps():
    rng = np.random.default_rng(0)
    lengths = rng.gamma(4, 100, 40_000).astype(int) + 1
    batches = rng.permutation(lengths.argsort().reshape(-1, 16)).tolist()

    def compute_costs(**options):
        return np.array([[lengths[batch].max() for batch in shard] for shard in list_shards(batches, 8, **options)])

    interleaved_costs, balanced_costs = compute_costs(), compute_costs(layout="balanced", cost=lengths)
    assert 1 - interleaved_costs.mean() / interleaved_costs.max(axis=0).mean() > 0.3
    assert 1 - balanced_costs.mean() / balanced_costs.max(axis=0).mean() < 0.03
    assert abs(np.corrcoef(balanced_costs[0, 1:], balanced_costs[0, :-1])[0, 1]) < 0.15


@given(st.integers(0, 100), st.integers(1, 5), st.integers(1, 9))
def test_split_batches_preserves_global_batch(size, world_size, batch_size):
    loaders = create_rank_loaders(size, world_size, batch_size=batch_size, split_batches=True)
    assert all(batch for loader in loaders for batch in loader)
    steps = zip(*map(read_unpadded_batches, loaders), strict=True)
    assert [flatten_batches(step) for step in steps] == list(BatchSampler(range(size), batch_size, False))
    assert len(loaders[-1]) == -(-size // batch_size)


def test_sharding_preserves_sampler_order():
    assert list_shards([7, 6, 5, 4, 3, 2, 1, 0], 2) == [[7, 5, 3, 1], [6, 4, 2, 0]]


def test_short_and_empty_streams_are_sharded():
    assert interleave_ranks(list_shards(range(4), 9)) == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert list_shards(["alpha", "beta"], 2) == [["alpha"], ["beta"]]
    assert list_shards([(1, "a"), (2, "b")], 2) == [[(1, "a")], [(2, "b")]]
    assert list_shards([], 3) == [[], [], []]


def test_weighted_sampler_stream_is_independent_of_world_size():
    sampler = WeightedRandomSampler([0, 1, 3], 40_000)
    indices = interleave_ranks(list_shards(sampler, 4))
    assert indices == list_shards(sampler, 1)[0]
    assert 0 not in indices
    assert indices.count(2) == pytest.approx(30_000, abs=400)


def test_padding_continues_sampling_with_replacement():
    assert (
        interleave_ranks(list_shards(WeightedRandomSampler([1] * 100, 3), 4))
        == list_shards(WeightedRandomSampler([1] * 100, 4), 1)[0]
    )


def test_repeated_indices_are_preserved():
    shards = [list(loader) for loader in create_rank_loaders(80, 2, sampler=np.repeat(range(80), 3), batch_size=4)]
    assert list(map(len, shards)) == [30, 30]
    assert Counter(flatten_batches(interleave_ranks(shards))) == dict.fromkeys(range(80), 3)


@pytest.mark.slow
def test_unsized_and_infinite_samplers_are_sharded():
    assert list_shards(UnsizedSampler(range(5)), 2) == [[0, 2, 4], [1, 3, 0]]
    with pytest.raises(TypeError, match="no __len__"):
        len(DistributedSamplerWrapper(UnsizedSampler(range(5))))
    for infinite_sampler in (UnsizedSampler(count()), ListSampler(count(), reported_length=10)):
        assert list(islice(DistributedSamplerWrapper(infinite_sampler, 2, 1), 50_000)) == list(range(1, 100_000, 2))


@pytest.mark.parametrize("size", [80, 120])
def test_wrong_reported_length_is_ignored_except_by_contiguous_layout(size):
    assert interleave_ranks(list_shards(ListSampler(range(size), reported_length=100), 4)) == list(range(size))
    with pytest.raises(RankwiseError, match=r"len\(sampler\)=100"):
        list_shards(ListSampler(range(size), reported_length=100), 4, layout="contiguous")


@pytest.mark.parametrize("has_batch_size", [False, True])
def test_custom_batch_sampler_is_sharded_by_batch(has_batch_size):
    sampler = ListSampler([[0, 1], [2], [3, 4], [5]])
    if has_batch_size:
        sampler.batch_size = 2
    expected = [[[0, 1], [3, 4]], [[2], [5]]]
    assert (
        list_shards(sampler, 2)
        == [list(loader) for loader in create_rank_loaders(6, 2, batch_sampler=sampler)]
        == expected
    )


def test_step_count_is_batch_count_divided_by_world_size():
    sampler = BatchSampler(SequentialSampler(range(300)), 3, False)
    assert list(map(len, list_shards(sampler, 4))) == [25] * 4
    assert interleave_ranks(list_shards(sampler, 4)) == list(sampler)


def test_batch_list_reused_by_sampler_is_copied():
    class ListReusingSampler:
        def __iter__(self):
            batch = []
            for start in range(0, 200, 2):
                batch[:] = start, start + 1
                yield batch

    assert flatten_batches(interleave_ranks(list_shards(ListReusingSampler(), 2))) == list(range(200))


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor, lambda order: list(np.array(order))])
def test_wrapper_accepts_sequences_arrays_and_tensors(convert):
    sampler = DistributedSamplerWrapper(convert([4, 2, 0, 1, 3]), np.int64(2), torch.tensor(1), seed=np.int32(1))
    sampler.set_epoch(np.int64(2))
    assert list(sampler) == [2, 1, 4]


def test_shuffle_yields_new_permutation_each_epoch():
    samplers = [DistributedSamplerWrapper(ListSampler(range(60)), 3, rank, shuffle=True) for rank in range(3)]
    first, second = (interleave_ranks([list(sampler) for sampler in samplers]) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(60))
    assert len({tuple(first), tuple(second), tuple(range(60))}) == 3
