"""ShuffleSampler, WeightedSampler and TokenBatchSampler. Statistical tests are seeded."""

import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_samplers import UnsizedSampler
from support.simulation import flatten_batches, interleave_ranks, list_shards, move_state

from rankwise import DataLoader, DistributedSamplerWrapper, ShuffleSampler, TokenBatchSampler, WeightedSampler


def assert_counts_match_distribution(counts, expected):
    """Apply a two-sided chi-square test, with a tolerance of four standard deviations."""
    counts, expected = np.ravel(counts), np.broadcast_to(expected, np.shape(counts)).ravel()
    degrees_of_freedom = len(counts) - 1
    cube_root = (((counts - expected) ** 2 / expected).sum() / degrees_of_freedom) ** (1 / 3)
    assert abs(cube_root - 1 + 2 / (9 * degrees_of_freedom)) < 4 * (2 / (9 * degrees_of_freedom)) ** 0.5


@pytest.mark.parametrize("size", [0, 1, 2, *(2**bits + offset for bits in (3, 14, 15, 18) for offset in (-1, 0, 1))])
def test_shuffle_yields_permutation(size):
    sampler = ShuffleSampler(range(size))
    assert len(sampler) == size
    assert sorted(sampler) == list(range(size))


def test_permutations_of_five_items_are_equally_likely():
    sampler = ShuffleSampler(5)
    counts = Counter(tuple(sampler) for _ in range(12_000))
    assert len(counts) == 120
    assert_counts_match_distribution(list(counts.values()), 100)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**14 + 1, 2**17 - 1, 2**17, 2**28 - 1, 2**28 + 1, 10**12, 2**62 - 1, 2**62])
def test_shuffled_indices_are_uncorrelated(size):
    sampler, sample_count = ShuffleSampler(size), min(size, 100_000)
    first, second = (np.array(list(islice(sampler, sample_count))) for _ in range(2))
    assert len(set(first.tolist())) == sample_count
    assert 0 <= first.min() <= first.max() < size
    normalized = first / size, second / size
    row_size = 1 << min(size.bit_length() // 2, 14)
    pairs = [
        (np.arange(sample_count) / sample_count, normalized[0]),
        normalized,
        *((normalized[0][:-lag], normalized[0][lag:]) for lag in (1, 8, row_size)),
    ]
    pairs += [(first[:-1] % 16 / 16, first[1:] % 16 / 16), (np.arange(sample_count) % 16 / 16, first % 16 / 16)]
    for x_values, y_values in pairs:
        assert abs(np.corrcoef(x_values, y_values)[0, 1]) < 4 / len(x_values) ** 0.5
        assert_counts_match_distribution(np.histogram2d(x_values, y_values, 16, [(0, 1)] * 2)[0], len(x_values) / 256)


def test_shuffle_resume_seeks_in_constant_memory():
    sampler, peer_sampler = (DistributedSamplerWrapper(ShuffleSampler(10**12), 1024, rank) for rank in (5, 4))
    next(iter(sampler))
    state = sampler.state_dict()
    tracemalloc.start()
    sampler.load_state_dict(move_state(state, 10**12 - 2048))
    peer_sampler.load_state_dict(move_state(state, 10**12 - 2047))
    last_indices = list(iter(sampler))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(last_indices) == 2
    assert last_indices == list(iter(peer_sampler))
    assert peak_bytes < 16 * 2**20


@pytest.mark.parametrize("scale", [1, 1e-300, 1e307])
@pytest.mark.parametrize("size", [12, 3000])
def test_weighted_frequencies_match_weights(scale, size):
    weights = np.tile([0, 1, 2, 0, 9, 0], size // 6)
    counts = np.bincount(list(WeightedSampler(weights * scale, 200_000)), minlength=size)
    assert not counts[weights == 0].any()
    assert_counts_match_distribution(counts[weights > 0], 200_000 * weights[weights > 0] / weights.sum())


def test_weighted_without_replacement_matches_sequential_sampling():
    sampler = WeightedSampler([1, 0, 2, 5], 2, replacement=False)
    counts = Counter(tuple(sampler) for _ in range(6000))
    probabilities = {
        (first, second): first_weight / 8 * second_weight / (8 - first_weight)
        for first, first_weight in ((0, 1), (2, 2), (3, 5))
        for second, second_weight in ((0, 1), (2, 2), (3, 5))
        if first != second
    }
    assert counts.keys() == probabilities.keys()
    assert_counts_match_distribution(
        [counts[pair] for pair in probabilities], 6000 * np.array(list(probabilities.values()))
    )
    assert list(WeightedSampler([1e-290, 0, 1e290, 1], replacement=False)) == [2, 3, 0]


def test_weighted_padding_is_newly_sampled_and_weights_are_assignable():
    assert (
        interleave_ranks(list_shards(WeightedSampler([1] * 100, 3), 4))
        == list_shards(WeightedSampler([1] * 100, 4), 1)[0]
    )
    sampler = WeightedSampler([1, 0])
    sampler.weights = [0, 0, 1]
    assert list(sampler) == [2, 2, 2]


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_from_labels_scales_class_frequencies_by_power(power):
    labels = np.repeat([0, 1, 2], [27_000, 2700, 300])
    class_weights = np.bincount(labels) ** (1.0 - power)
    assert_counts_match_distribution(
        np.bincount(labels[list(WeightedSampler.from_labels(labels, power))]),
        30_000 * class_weights / class_weights.sum(),
    )


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-7, -7, 5]),
        torch.tensor([3, 3, 9]),
        list(torch.tensor([3, 3, 9])),
        np.array(["cat", "cat", "dog"]),
        np.array([[0, 1], [0, 1], [1, 1]]),
        ["1", "1", 1],
        [(1, "a"), (1, "a"), None],
        [float("nan"), float("nan"), 1.0],
        iter("aab"),
    ],
)
def test_from_labels_accepts_arrays_tensors_and_hashable_labels(labels):
    assert WeightedSampler.from_labels(labels).weights.tolist() == [0.5, 0.5, 1]


@given(
    st.integers(1, 300).flatmap(lambda max_length: st.lists(st.integers(0, max_length), max_size=400)),
    st.integers(300, 3000),
    st.booleans(),
    st.none() | st.integers(1, 20),
)
def test_token_batches_contain_each_sample_once_within_max_tokens(lengths, max_tokens, packed, max_batch_size):
    sampler = TokenBatchSampler(lengths, max_tokens, packed=packed, max_batch_size=max_batch_size)
    for _ in range(2):
        batch_count, batches = len(sampler), list(sampler)
        assert len(batches) == batch_count
        assert sorted(flatten_batches(batches)) == list(range(len(lengths)))
        for batch in batches:
            batch_lengths = [lengths[i] for i in batch]
            assert 0 < len(batch) <= (max_batch_size or max_tokens)
            assert (sum(batch_lengths) if packed else len(batch_lengths) * max(batch_lengths)) <= max_tokens


def test_nested_token_batch_sampler_ignores_seed_generated_by_earlier_len():
    lengths = np.arange(200) % 17 + 1
    sampler, reference_sampler = (TokenBatchSampler(lengths, 40, packed=True) for _ in range(2))
    len(sampler)  # Generates the next seed from this process's global RNG, which differs between ranks.
    assert list_shards(UnsizedSampler(sampler), 1, seed=1) == list_shards(reference_sampler, 1, seed=1)


def test_short_samples_are_not_batched_with_long_sample():
    assert sorted(map(sorted, TokenBatchSampler([1, 1, 1, 7], 10))) == [[0, 1, 2], [3]]


@pytest.mark.parametrize("packed", [False, True])
def test_token_batches_are_efficient_uncorrelated_and_differ_between_epochs(packed):
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 10_000).astype(int).clip(1, 4096)
    wrapper = DistributedSamplerWrapper(TokenBatchSampler(lengths, 8192, packed=packed))
    batch_count, first, second = len(wrapper), list(wrapper), list(wrapper)
    assert batch_count == len(first)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 4
    padded_token_count = 8192 * len(first) if packed else sum(len(batch) * lengths[batch].max() for batch in first)
    assert lengths.sum() / padded_token_count > (0.995 if packed else 0.97)
    mean_lengths = [lengths[batch].mean() for batch in first]
    assert abs(np.corrcoef(mean_lengths[1:], mean_lengths[:-1])[0, 1]) < 0.15
    assert abs(np.corrcoef(mean_lengths, range(len(mean_lengths)))[0, 1]) < 0.15


@pytest.mark.parametrize(("low", "high"), [(1, 2048), (1000, 2000)])
def test_packing_million_lengths_wastes_under_half_percent(low, high):
    lengths = np.random.default_rng(0).integers(low, high, 10**6)
    assert lengths.sum() / len(TokenBatchSampler(lengths, 32_768, packed=True)) / 32_768 > 0.995


@pytest.mark.parametrize(
    ("create_sampler", "error", "message"),
    [
        (lambda: ShuffleSampler(2**62 + 1), ValueError, r"up to 2\*\*62"),
        (lambda: ShuffleSampler(-1), ValueError, "at least 0"),
        (lambda: WeightedSampler([1, -2]), ValueError, r"weights\[1\] is -2"),
        (lambda: WeightedSampler([1, 1, np.nan]), ValueError, r"weights\[2\] is nan"),
        (lambda: WeightedSampler(torch.tensor([np.inf])), ValueError, r"weights\[0\] is inf"),
        (lambda: WeightedSampler([0, 0]), ValueError, r"weights\[0\] to weights\[1\] are all zero"),
        (lambda: WeightedSampler([]), ValueError, "weights is empty"),
        (lambda: WeightedSampler([[1, 2]]), ValueError, "one number for each sample"),
        (lambda: WeightedSampler(["a"]), TypeError, "sequence of numbers"),
        (lambda: WeightedSampler([1, 0, 1], 3, False), ValueError, "2 weights are positive"),
        (lambda: WeightedSampler.from_labels([1], power=2), ValueError, "from 0 to 1"),
        (lambda: WeightedSampler.from_labels([{"a": 1}]), TypeError, "hashable"),
        (lambda: TokenBatchSampler([3, 11, 4], 10), ValueError, "sample 1 has length 11"),
        (lambda: TokenBatchSampler([3, 1.5], 10), ValueError, r"lengths\[1\] is 1.5"),
        (lambda: TokenBatchSampler([3], 0), ValueError, "max_tokens must be at least 1"),
    ],
)
def test_invalid_arguments_raise(create_sampler, error, message):
    with pytest.raises(error, match=message):
        create_sampler()


def test_table_argument_requires_exactly_one_column():
    import pandas
    import pyarrow

    labels = {"y": ["a", "a", "a", "b"]}
    for table in (labels, pandas.DataFrame(labels), pyarrow.table(labels), pyarrow.table(labels)["y"]):
        assert WeightedSampler.from_labels(table).weights.tolist() == [1 / 3] * 3 + [1]
    with pytest.raises(ValueError, match="pass the one column"):
        WeightedSampler.from_labels({**labels, "x": [1, 2, 3, 4]})
    assert TokenBatchSampler(pyarrow.chunked_array([[1, 2], [3]]), 9).lengths.tolist() == [1, 2, 3]


@pytest.mark.parametrize("packed", [False, True])
def test_unshuffled_token_batches_have_fixed_order_longest_first(packed):
    lengths = np.random.randint(1, 99, 500)
    loader = DataLoader(
        range(500), batch_sampler=TokenBatchSampler(lengths, 300, packed=packed, shuffle=False), collate_fn=list
    )
    batches = list(loader)
    max_lengths = [lengths[batch].max() for batch in batches]
    assert (len(loader), list(loader), max_lengths) == (len(batches), batches, sorted(max_lengths, reverse=True))
    assert sorted(flatten_batches(batches)) == list(range(500))
    assert all((lengths[batch].sum() if packed else len(batch) * lengths[batch].max()) <= 300 for batch in batches)


def test_attention_cost_equals_balanced_layout_with_squared_lengths():
    lengths = np.random.randint(1, 99, 3000)
    sampler = TokenBatchSampler(lengths, 400, packed=True)
    assert list_shards(sampler, 4, cost="attention") == list_shards(sampler, 4, layout="balanced", cost=lengths**2)
    with pytest.raises(ValueError, match="lengths"):
        list_shards(range(9), 2, cost="attention")
