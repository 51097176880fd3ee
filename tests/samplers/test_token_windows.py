"""TokenBatchSampler over another sampler, and MixtureSampler with token weights."""

import json
import math
import pickle
import tracemalloc
from collections import Counter, deque
from itertools import count, cycle, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_samplers import ListSampler, Shuffler, UnsizedSampler
from support.processes import run_on_ranks
from support.sampler_catalog import DETERMINISTIC_SAMPLERS, INFINITE_SAMPLERS, SIZE, Hidden, LossDrivenSampler
from support.simulation import (
    create_rank_loaders,
    flatten_batches,
    interleave_ranks,
    list_shards,
    read_unpadded_batches,
)
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from rankwise import (
    DataLoader,
    DistributedSampler,
    DistributedSamplerWrapper,
    MixtureSampler,
    RankwiseError,
    ShuffleSampler,
    StateMismatchError,
    TokenBatchSampler,
    WeightedSampler,
)
from rankwise.samplers import token_windows

LENGTHS = np.arange(SIZE) * 7 % 11 + 1
SAMPLER_FACTORIES = {
    "random": lambda: RandomSampler(range(SIZE), num_samples=150),
    "subset": lambda: SubsetRandomSampler(range(5, 40)),
    "multinomial": lambda: WeightedRandomSampler(LENGTHS, 120),
    "weighted": lambda: WeightedSampler(LENGTHS, 120),
    "shuffle": lambda: ShuffleSampler(SIZE),
    "mixture": lambda: MixtureSampler([40, 7], [1, 1], 90),
    "list": lambda: [3, 3, 9, 1] * 20,
    "tensor": lambda: torch.arange(SIZE).repeat(2),
    "range": lambda: range(0, SIZE, 2),
    "custom": lambda: Shuffler(SIZE),
}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(token_windows, "_WINDOW_BATCH_COUNT", 4)


def create_loader(sampler, **options):
    batch_sampler = TokenBatchSampler(LENGTHS, 24, sampler=sampler)
    return DataLoader(range(SIZE), batch_sampler=batch_sampler, collate_fn=list, **{"seed": 3, **options})


@pytest.mark.usefixtures("small_windows")
@settings(max_examples=40)
@given(
    st.lists(st.integers(0, SIZE - 1), max_size=150), st.integers(11, 60), st.booleans(), st.none() | st.integers(1, 5)
)
def test_batches_have_each_index_as_often_as_yielded_within_budget(indices, max_tokens, packed, max_batch_size):
    options = {"packed": packed, "max_batch_size": max_batch_size}
    batches = list(TokenBatchSampler(LENGTHS, max_tokens, sampler=UnsizedSampler(indices), **options))
    assert Counter(flatten_batches(batches)) == Counter(indices)
    for batch in batches:
        assert 0 < len(batch) <= (max_batch_size or max_tokens)
        assert (LENGTHS[batch].sum() if packed else len(batch) * LENGTHS[batch].max()) <= max_tokens


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("name", SAMPLER_FACTORIES)
def test_sharded_batches_equal_those_of_iterated_sampler(name):
    create_sampler = SAMPLER_FACTORIES[name]
    loader, iterated_loader = create_loader(create_sampler()), create_loader(ListSampler(create_sampler()))
    index_loader = DataLoader(range(SIZE), 1, sampler=create_sampler(), seed=3)
    epochs = []
    for _ in range(2):
        batch_count, batches = len(loader), list(loader)
        assert (batch_count, batches) == (len(iterated_loader), list(iterated_loader))
        assert batch_count == len(batches)
        assert Counter(flatten_batches(batches)) == Counter(flatten_batches(index_loader))
        epochs.append(batches)
    assert epochs[0] != epochs[1]
    shards = list_shards(TokenBatchSampler(LENGTHS, 24, sampler=create_sampler()), 3, seed=3, tail="uneven")
    assert interleave_ranks(shards) == epochs[0]


def test_unwrapped_sampler_batches_what_its_sampler_would_yield():
    sampler = WeightedRandomSampler(LENGTHS, 300)
    torch.manual_seed(1)
    expected_counts = Counter(sampler)
    torch.manual_seed(1)
    batch_sampler = TokenBatchSampler(LENGTHS, 24, sampler=sampler, packed=True)
    batch_count = len(batch_sampler)
    batches = list(pickle.loads(pickle.dumps(batch_sampler)))
    assert (len(batches), Counter(flatten_batches(batches))) == (batch_count, expected_counts)
    sampler.weights[1:] = 0
    assert set(flatten_batches(batch_sampler)) == {0}


@pytest.mark.usefixtures("small_windows")
def test_order_of_sampler_is_kept_between_windows():
    batches = list(TokenBatchSampler([1] * 400, 5, sampler=range(400)))
    assert np.abs(np.array(flatten_batches(batches)) - np.arange(400)).max() < 30


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("name", ["multinomial", "mixture", "custom"])
@pytest.mark.parametrize("options", [{}, {"layout": "balanced", "cost": LENGTHS}])
def test_resume_at_other_world_size_yields_remaining_batches(name, options):
    def create_loaders(world_size):
        batch_sampler = TokenBatchSampler(LENGTHS, 24, sampler=SAMPLER_FACTORIES[name]())
        return create_rank_loaders(SIZE, world_size, batch_sampler=batch_sampler, seed=3, tail="uneven", **options)

    loaders = create_loaders(2)
    batches = interleave_ranks([read_unpadded_batches(loader, 3) for loader in loaders])
    state = json.loads(json.dumps(loaders[0].state_dict()))
    for loader in create_loaders(3):
        loader.load_state_dict(state)
        batches += read_unpadded_batches(loader)
    assert sorted(batches) == sorted(create_loader(SAMPLER_FACTORIES[name]()))


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("sampler_class", DETERMINISTIC_SAMPLERS)
def test_resume_restores_stateful_sampler(sampler_class):
    step_limit = 20 if sampler_class in INFINITE_SAMPLERS else None
    loader, resumed_loader = create_loader(sampler_class()), create_loader(sampler_class())
    list(islice(loader, step_limit))
    iterator = iter(loader)
    list(islice(iterator, 6))
    resumed_loader.load_state_dict(loader.state_dict())
    assert list(islice(resumed_loader, step_limit)) == list(islice(iterator, step_limit))
    assert list(islice(resumed_loader, step_limit)) == list(islice(loader, step_limit))


def test_len_does_not_advance_stateful_sampler():
    class SizedHidden(Hidden):
        def __len__(self):
            return SIZE

    loader, reference_loader = create_loader(SizedHidden()), create_loader(Hidden())
    for _ in range(3):
        batch_count = len(loader)
        assert [(batch, len(loader)) for batch in loader] == [(batch, batch_count) for batch in reference_loader]


@pytest.mark.usefixtures("small_windows")
def test_resume_raises_if_pending_batches_depend_on_training_loop():
    sampler = LossDrivenSampler()
    loader, resumed_loader = create_loader(sampler), create_loader(LossDrivenSampler())
    for batch in islice(loader, 8):
        sampler.update(batch)
    resumed_loader.load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError):
        list(resumed_loader)


@pytest.mark.parametrize("packed", [False, True])
def test_batches_are_over_90_percent_full_if_sampler_prefers_short_samples(packed):
    lengths = np.concatenate([np.random.lognormal(3, 0.7, 500).astype(int).clip(1, 200), [2048] * 4500])
    sampler = MixtureSampler([500, 4500], [1, 0], 30_000)
    assert lengths[:500].sum() * 60 / len(TokenBatchSampler(lengths, 2048, sampler=sampler, packed=packed)) > 0.9 * 2048


@pytest.mark.parametrize("reported_length", [10, 2**40])
def test_infinite_sampler_is_read_one_window_ahead_and_has_no_length(reported_length):
    counter = count()
    sampler = ListSampler((index % SIZE for index in counter), reported_length)
    sample_count = len(flatten_batches(islice(TokenBatchSampler(LENGTHS, 24, sampler=sampler), 3000)))
    assert next(counter) < sample_count + 1200 * 24 / LENGTHS.mean()
    with pytest.raises(TypeError, match="not known"):
        len(create_loader(ListSampler(cycle(range(SIZE)), reported_length)))


@pytest.mark.slow
def test_memory_does_not_grow_with_batches_of_infinite_mixture():
    batch_sampler = TokenBatchSampler(LENGTHS, 1000, sampler=MixtureSampler([40, 7], num_samples=math.inf))
    batches = iter(DistributedSamplerWrapper(batch_sampler, 64, 0))
    tracemalloc.start()
    deque(islice(batches, 480), maxlen=0)  # 30 windows, with 20 MB of indices.
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16 * 2**20


def read_mixture_with_workers(rank):
    loader = create_loader(MixtureSampler([40, 7]), seed=None, num_workers=1)
    return sorted(loader.gather(list(loader)))


@pytest.mark.slow
def test_real_ranks_with_workers_read_each_sample_once():
    assert run_on_ranks(2, read_mixture_with_workers) == [list(range(SIZE))] * 2


def test_mixture_weights_with_lengths_are_token_proportions():
    lengths = np.concatenate([np.random.randint(5, 15, 3000), np.random.randint(20, 60, 3000)])
    mixture = MixtureSampler([3000, 3000], [0.5, 0.5], 3000, lengths=lengths)
    batches = list(DataLoader(range(6000), batch_sampler=TokenBatchSampler(lengths, 256, sampler=mixture)))
    indices = np.array(flatten_batches(batches))
    assert len(indices) == len(set(indices)) == 3000
    assert lengths[indices].sum() / sum(len(batch) * lengths[batch].max() for batch in batches) > 0.9
    assert lengths[indices[indices < 3000]].sum() / lengths[indices].sum() == pytest.approx(0.5, abs=0.02)
    assert sorted(MixtureSampler([3000, 3000], lengths=lengths)) == list(range(6000))
    schedule = MixtureSampler([2, 0, 2], {0: [1, 0, 1], 40: [1, 0, 9]}, 80, lengths=[1, 1, 3, 3])
    assert np.array([index < 2 for index in schedule]).reshape(2, 40).sum(axis=1).tolist() == [30, 10]


@pytest.mark.parametrize(
    ("sampler", "error", "message"),
    [
        (5, TypeError, "iterable of integer indices"),
        (BatchSampler(range(9), 2, False), TypeError, r"single integer indices, but it yielded \[0, 1\]"),
        ([1, 2.5], TypeError, "yielded 2.5"),
        ([1, SIZE], ValueError, "index 47, but TokenBatchSampler has 47 lengths"),
        (UnsizedSampler([-1]), ValueError, "index -1"),
        (ShuffleSampler(99), ValueError, "99 samples, but got 47 lengths"),
        (DistributedSampler(SIZE), ValueError, "different numbers of batches"),
        (iter([]), RankwiseError, "exhausted after one epoch"),
    ],
)
def test_invalid_sampler_raises(sampler, error, message):
    with pytest.raises(error, match=message):
        next(iter(TokenBatchSampler(LENGTHS, 24, sampler=sampler)))
