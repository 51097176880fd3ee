"""The index stream is a function of (seed, epoch): isolated RNGs, fast paths and third-party samplers."""

import json
import tracemalloc
from collections import Counter, deque
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_samplers import ListSampler, Shuffler, UnsizedSampler
from support.rng import get_global_rng_states, seed_all
from support.simulation import create_rank_loaders, flatten_batches, interleave_ranks, list_shards
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

import rankwise
from rankwise import DistributedSamplerWrapper, RankwiseError


@st.composite
def generate_fast_path_samplers(draw):
    size, num_samples = draw(st.integers(1, 300)), draw(st.integers(1, 3000) | st.just(1))
    generator = draw(st.sampled_from([None, torch.Generator(), torch.default_generator]))
    weights = np.random.default_rng(size).random(size) ** draw(st.sampled_from([1, 40]))
    weights[1::3] = 0
    convert = draw(st.sampled_from([list, np.array, torch.tensor, lambda indices: list(map(str, indices))]))
    return draw(
        st.sampled_from(
            [
                SequentialSampler(range(size)),
                RandomSampler(range(size), generator=generator),
                RandomSampler(range(size), num_samples=num_samples, generator=generator),
                RandomSampler(range(size), replacement=True, num_samples=num_samples, generator=generator),
                SubsetRandomSampler(convert(range(5, 5 + 2 * size, 2)), generator=generator),
                WeightedRandomSampler(weights, num_samples, generator=generator),
                WeightedRandomSampler(weights, min(num_samples, size), replacement=False, generator=generator),
                rankwise.ShuffleSampler(size * draw(st.sampled_from([1, 100]))),
                rankwise.WeightedSampler(weights, num_samples),
                rankwise.WeightedSampler(weights, replacement=False),
                rankwise.TokenBatchSampler(np.arange(size) % 17, 40, packed=draw(st.booleans())),
            ]
        )
    )


@pytest.mark.slow
@given(
    generate_fast_path_samplers(),
    st.none() | st.integers(1, 40),
    st.booleans(),
    st.integers(1, 5),
    st.integers(0, 2**40),
)
def test_fast_paths_match_general_path(sampler, batch_size, drop_last, world_size, seed):
    sampler = BatchSampler(sampler, batch_size, drop_last) if batch_size else sampler
    assert list_shards(sampler, world_size, seed=seed, tail="uneven") == list_shards(
        UnsizedSampler(sampler), world_size, seed=seed, tail="uneven"
    )


@pytest.mark.slow
@pytest.mark.parametrize("replacement", [False, True])
def test_fast_paths_match_torch_across_block_boundaries(replacement):
    size = 1_100_000
    weights = torch.rand(size) ** 8
    for sampler in (RandomSampler(range(size), replacement), WeightedRandomSampler(weights, size, replacement)):
        torch.manual_seed(0)
        assert list(sampler)[3::8] == list(DistributedSamplerWrapper(sampler, 8, 3))


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.slow
def test_weighted_fast_path_supports_more_weights_than_multinomial(replacement):
    weights = torch.zeros(2**24 + 10, dtype=torch.float64)
    weights[-4:] = 1
    indices = list_shards(WeightedRandomSampler(weights, 100 if replacement else 4, replacement), 1)[0]
    assert set(indices) == set(range(2**24 + 6, 2**24 + 10))


def test_fast_path_excludes_subclasses_and_rereads_attributes():
    class ReversedSampler(SequentialSampler):
        def __iter__(self):
            return reversed(range(len(self)))

    assert list_shards(ReversedSampler(range(3)), 1) == [[2, 1, 0]]
    sampler = WeightedRandomSampler([1, 0], 2)
    wrapper = DistributedSamplerWrapper(sampler)
    assert list(wrapper) == [0, 0]
    sampler.weights, sampler.num_samples = sampler.weights.flip(0), 3
    assert list(wrapper) == [1, 1, 1]


@pytest.mark.parametrize("rng_name", Shuffler.RNG_NAMES)
def test_stream_is_independent_of_rng_states(rng_name):
    shards = []
    for rank in range(3):
        seed_all(rank)
        np.random.standard_normal()  # Caches a second normal value, which is part of the RNG state.
        sampler = DistributedSamplerWrapper(Shuffler(300, rng_name), 3, rank, seed=5)
        rng_states = get_global_rng_states()
        shards.append([item for item in sampler if get_global_rng_states() == rng_states])
    assert interleave_ranks(shards) == list_shards(Shuffler(300, rng_name), 1, seed=5)[0] != list(range(300))


def test_rng_use_in_training_loop_does_not_change_order():
    expected = list_shards(Shuffler(300, "torch"), 1, seed=1)[0]
    actual = [item for item in DistributedSamplerWrapper(Shuffler(300, "torch"), seed=1) if torch.rand(1) < 2]
    assert actual == expected


def test_seed_zero_matches_manual_seed_of_epoch():
    for sampler in (RandomSampler(range(50)), Shuffler(50, "torch")):
        wrapper = DistributedSamplerWrapper(sampler, seed=0)
        wrapper.set_epoch(3)
        torch.manual_seed(3)
        assert list(sampler) == list(wrapper)


def test_distinct_seed_and_epoch_pairs_give_distinct_orders():
    orders = set()
    for seed, epoch in [(1, 0), (0, 1), (0, 0), (2**32, 0)]:
        sampler = DistributedSamplerWrapper(RandomSampler(range(50)), seed=seed)
        sampler.set_epoch(epoch)
        orders.add(tuple(sampler))
    assert len(orders) == 4


def test_order_depends_on_global_seed_and_sampler_seed():
    def read_order(global_seed, sampler_seed):
        torch.manual_seed(global_seed)
        sampler = Shuffler(50, "held numpy")
        sampler.rng = np.random.default_rng(sampler_seed)
        return tuple(DistributedSamplerWrapper(sampler))

    assert read_order(0, 0) == read_order(0, 0)
    assert len({read_order(0, 0), read_order(1, 0), read_order(0, 1)}) == 3


def test_generator_argument_determines_order_and_advances_as_in_torch():
    def read_orders(seed):
        torch.seed()
        generator = torch.Generator().manual_seed(seed)
        return [
            tuple(flatten_batches(rankwise.DataLoader(range(40), 4, shuffle=True, generator=generator)))
            for _ in range(2)
        ]

    assert read_orders(0) == read_orders(0)
    assert len({*read_orders(0), *read_orders(1)}) == 4


def test_random_len_matches_iteration_length():
    class RandomLengthSampler:
        def __len__(self):
            return np.random.randint(10, 1000)

        def __iter__(self):
            return iter(range(len(self)))

    sampler, rng_states = DistributedSamplerWrapper(RandomLengthSampler()), get_global_rng_states()
    assert all(len(sampler) == len(list(sampler)) for _ in range(3))
    assert get_global_rng_states() == rng_states


def test_sampler_that_reseeds_in_set_epoch_keeps_its_order():
    class ReseedingSampler(Shuffler):
        def set_epoch(self, epoch):
            self.rng = np.random.default_rng(epoch)

    unwrapped_sampler, wrapper = (
        ReseedingSampler(50, "held numpy"),
        DistributedSamplerWrapper(ReseedingSampler(50, "held numpy")),
    )
    for epoch in range(2):
        unwrapped_sampler.set_epoch(epoch)
        assert list(wrapper) == list(unwrapped_sampler)


def test_sampler_exception_leaves_global_rng_states_unchanged():
    class RaisingSampler:
        def __iter__(self):
            yield from torch.randperm(100).tolist()
            raise KeyError(np.random.rand())

    sampler, rng_states = DistributedSamplerWrapper(RaisingSampler()), get_global_rng_states()
    for _ in range(2):
        with pytest.raises(KeyError):
            list(sampler)
    assert get_global_rng_states() == rng_states


def test_exhausted_iterator_raises_in_second_epoch():
    for iterator in ((i for i in range(4)), iter([0, 1, 2, 3])):
        sampler = DistributedSamplerWrapper(iterator)
        assert next(iter(sampler)) == 0
        assert list(sampler) == [0, 1, 2, 3]
        with pytest.raises(RankwiseError, match="exhausted after one epoch"):
            list(sampler)


@pytest.mark.slow
def test_sampler_is_read_lazily_in_bounded_memory():
    read_indices = []
    next(iter(DistributedSamplerWrapper(UnsizedSampler(read_indices.append(i) for i in range(10**6)), 2, 1)))
    assert len(read_indices) <= 16
    tracemalloc.start()
    deque(DistributedSamplerWrapper(ListSampler(range(10**6)), 8, 0), maxlen=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 2**20


METRIC_LEARNING_LABELS = np.repeat(range(16), 8)
METRIC_LEARNING_SAMPLERS = ["MPerClassSampler", "HierarchicalSampler", "FixedSetOfPairs"]


def create_metric_learning_loader(sampler_name, has_generator, world_size=1, rank=0):
    """Return a loader over a pytorch-metric-learning batch sampler that yields 12 batches of 16 indices."""
    from pytorch_metric_learning import samplers

    labels = METRIC_LEARNING_LABELS
    arguments = {
        "MPerClassSampler": {"labels": labels, "m": 4, "num_batches": 12},
        "HierarchicalSampler": {
            "labels": np.stack([labels, labels // 4], axis=1),
            "samples_per_class": 4,
            "batches_per_super_tuple": 2,
        },
        "FixedSetOfPairs": {"labels": labels, "num_pairs": 96},
    }[sampler_name]
    torch.manual_seed(0)  # FixedSetOfPairs selects its pairs in `__init__`, and all ranks need the same pairs.
    generator = torch.Generator().manual_seed(7) if has_generator else None
    sampler = getattr(samplers, sampler_name)(**arguments, batch_size=16, generator=generator)
    return rankwise.DataLoader(range(128), batch_sampler=sampler, num_replicas=world_size, rank=rank, collate_fn=list)


@pytest.mark.slow
@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("sampler_name", METRIC_LEARNING_SAMPLERS)
def test_metric_learning_batches_are_sharded_whole(sampler_name, has_generator):
    rank_loaders = [create_metric_learning_loader(sampler_name, has_generator, 2, rank) for rank in range(2)]
    reference_loader = create_metric_learning_loader(sampler_name, has_generator)
    epochs = []
    for _ in range(2):
        next(iter(rank_loaders[0]))  # A single-batch iteration must not advance the RNG of rank 0.
        batches = interleave_ranks([list(loader) for loader in rank_loaders])
        assert batches == list(reference_loader)
        assert [len(batch) for batch in batches] == [16] * 12
        if sampler_name != "FixedSetOfPairs":
            assert all(list(Counter(METRIC_LEARNING_LABELS[batch]).values()) == [4] * 4 for batch in batches)
        epochs.append(batches)
    assert epochs[0] != epochs[1]


@pytest.mark.slow
@pytest.mark.parametrize("step_count", [0, 4])
@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("sampler_name", METRIC_LEARNING_SAMPLERS)
def test_metric_learning_sampler_resumes_in_later_epoch_on_more_ranks(sampler_name, has_generator, step_count):
    loader = create_metric_learning_loader(sampler_name, has_generator)
    for _ in range(2):
        list(loader)
    iterator = iter(loader)
    list(islice(iterator, step_count))
    state = json.loads(json.dumps(loader.state_dict()))

    resumed_loaders = [create_metric_learning_loader(sampler_name, has_generator, 2, rank) for rank in range(2)]
    for resumed_loader in resumed_loaders:
        resumed_loader.load_state_dict(state)
    for expected in (list(iterator), list(loader)):
        assert interleave_ranks([list(resumed_loader) for resumed_loader in resumed_loaders]) == expected


@pytest.mark.slow
def test_length_grouped_sampler_order_is_preserved():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    sampler = LengthGroupedSampler(4, lengths=np.random.randint(1, 99, 200).tolist())
    indices = flatten_batches(
        interleave_ranks(
            [list(islice(loader, 25)) for loader in create_rank_loaders(200, 2, sampler=sampler, batch_size=4)]
        )
    )
    torch.manual_seed(0)
    assert indices == list(sampler)
