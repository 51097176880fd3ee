"""The distributed samplers' API: compatibility with torch, a missing process group and invalid arguments."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_samplers import ListSampler, Shuffler, UnsizedSampler
from support.rng import get_global_rng_states
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from rankwise import DistributedSampler, DistributedSamplerWrapper, RankwiseError

TorchSampler = torch.utils.data.DistributedSampler


@given(st.integers(0, 2000), st.integers(1, 70), st.data(), st.booleans(), st.integers(-9, 2**40), st.booleans())
def test_indices_and_attributes_match_torch(dataset_size, world_size, data, shuffle, seed, drop_last):
    args = world_size, data.draw(st.integers(0, world_size - 1)), shuffle, seed, drop_last
    dataset = list(range(dataset_size))
    torch_sampler = TorchSampler(dataset, *args)
    for sampler in (DistributedSampler(dataset, *args), DistributedSampler(dataset_size, *args)):
        for epoch in (0, 7, 7, 2):
            sampler.set_epoch(epoch)
            torch_sampler.set_epoch(epoch)
            assert list(sampler) == list(torch_sampler)
        assert len(sampler) == len(torch_sampler)
        assert all(getattr(sampler, name) == value for name, value in vars(torch_sampler).items() if name != "dataset")
    assert isinstance(sampler, TorchSampler)
    assert DistributedSampler(dataset).dataset is dataset


def test_shuffle_defaults_to_true_for_dataset_and_false_for_sampler():
    assert list(DistributedSampler(range(20))) == list(TorchSampler(range(20), 1, 0))
    assert list(DistributedSampler(ListSampler([3, 1, 2, 0]), 2, 0)) == [3, 2]


def test_assigned_attributes_take_effect_as_in_torch():
    rankwise_sampler = DistributedSampler(20, 2, 0, shuffle=False)
    torch_sampler = TorchSampler(range(20), 2, 0, shuffle=False)
    for sampler in (rankwise_sampler, torch_sampler):
        sampler.seed, sampler.epoch, sampler.shuffle, sampler.rank = 4, 2, True, 1
    assert list(rankwise_sampler) == list(torch_sampler)


@pytest.mark.parametrize("args", [(2, 2), (2, -1), (0, 0)])
def test_invalid_rank_raises_same_error_as_torch(args):
    messages = []
    for cls in (TorchSampler, DistributedSampler):
        with pytest.raises(ValueError) as exc_info:
            cls(range(4), *args)
        messages.append(str(exc_info.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize(
    ("sampler", "options", "error", "message"),
    [
        (range(4), {"tail": "wrap"}, ValueError, "tail must be one of"),
        (range(4), {"layout": "striped"}, ValueError, "layout must be one of"),
        (range(4), {"sync": "off"}, ValueError, "sync must be one of"),
        (range(4), {"drop_last": True, "tail": "pad"}, ValueError, "drop_last=True means"),
        (range(4), {"layout": "balanced"}, ValueError, "cost="),
        (range(4), {"cost": [1, 2]}, ValueError, "cost="),
        (range(4), {"seed": 1.5}, TypeError, "seed must be an integer"),
        (range(4), {"group": "dp"}, TypeError, "group must be"),
        (range(4), {"group": list, "rank": 0}, ValueError, "leave out num_replicas"),
        (4, {}, TypeError, "must be iterable"),
        (TorchSampler(range(4), 2, 0), {}, ValueError, "already distributed"),
        (BatchSampler(DistributedSampler(4), 2, False), {}, ValueError, "already distributed"),
        (UnsizedSampler(UnsizedSampler(TorchSampler(range(4), 2, 0))), {}, ValueError, "already distributed"),
        (
            type("ShardedListSampler", (ListSampler,), {"rank": 0, "num_replicas": 2})([]),
            {},
            ValueError,
            "already distributed",
        ),
    ],
)
def test_invalid_arguments_raise_without_advancing_global_rngs(sampler, options, error, message):
    rng_states = get_global_rng_states()
    with pytest.raises(error, match=message):
        DistributedSamplerWrapper(sampler, **options)
    assert get_global_rng_states() == rng_states


@pytest.mark.parametrize(
    ("sampler", "options", "error", "message"),
    [
        (UnsizedSampler(range(4)), {"layout": "contiguous"}, TypeError, "needs a sampler with __len__"),
        (["a", "b"], {"layout": "node_local"}, TypeError, "needs integer indices"),
        ([0, 2, 4], {"layout": "node_local"}, RankwiseError, "nothing for local rank 1"),
        (range(4), {"layout": "balanced", "cost": [1, 2]}, ValueError, "indices below 2"),
        (range(4), {"sync": "broadcast"}, RankwiseError, "needs a process group"),
        (WeightedRandomSampler([1, -1], 4), {}, ValueError, r"weights\[1\] is -1"),
        (WeightedRandomSampler([0, 0], 4), {}, ValueError, "all weights are zero"),
    ],
)
def test_invalid_index_stream_raises(sampler, options, error, message):
    with pytest.raises(error, match=message):
        list(iter(DistributedSamplerWrapper(sampler, 2, 0, **options)))


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_launcher_variable_without_process_group_raises(variable, monkeypatch):
    sampler = DistributedSamplerWrapper(RandomSampler(range(8)))
    assert (sampler.rank, sampler.num_replicas, len(sampler)) == (0, 1, 8)
    monkeypatch.setenv(variable, "2")
    sampler.set_epoch(1)
    with pytest.raises(RankwiseError, match=f"{variable}=2.*init_process_group"):
        next(iter(sampler))


@pytest.mark.parametrize("copy_sampler", [copy.deepcopy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
def test_copy_made_mid_iteration_has_same_state(copy_sampler):
    sampler = DistributedSamplerWrapper(Shuffler(50, "held numpy"))
    iterator = iter(sampler)
    next(iterator), next(iterator)
    sampler_copy = copy_sampler(sampler)
    assert sampler_copy.state_dict() == sampler.state_dict()
    assert list(sampler_copy) == list(sampler)
