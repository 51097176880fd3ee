"""`rankwise.DataLoader` as a replacement for torch's loader."""

import multiprocessing

import pytest
import torch
from support.fake_samplers import ListSampler, Shuffler, UnsizedSampler
from support.rng import get_global_rng_states, seed_all
from support.simulation import (
    create_rank_loaders,
    flatten_batches,
    interleave_ranks,
    list_shards,
    read_unpadded_batches,
)
from torch.utils.data import BatchSampler, SequentialSampler

import rankwise
from rankwise import DataLoader, DistributedSampler, RankwiseError


@pytest.mark.slow
@pytest.mark.parametrize(
    "worker_options",
    [
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 4},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_batches_do_not_depend_on_workers(worker_options):
    reference_loader, loader = (
        create_rank_loaders(21, 2, sampler=Shuffler(21), batch_size=2, **options)[1] for options in ({}, worker_options)
    )
    for step_count in (None, 3, None):
        assert read_unpadded_batches(loader, step_count) == read_unpadded_batches(reference_loader, step_count)


def test_workers_start_at_first_next_call():
    loader, reference_loader = (
        DataLoader(range(20), 2, True, num_workers=num_workers, seed=0) for num_workers in (1, 0)
    )
    initial_children = set(multiprocessing.active_children())
    iterator = iter(loader)
    assert set(multiprocessing.active_children()) <= initial_children
    loader.set_epoch(3)
    reference_loader.set_epoch(3)
    assert flatten_batches(iterator) == flatten_batches(reference_loader)


def test_batch_size_none_shards_sampler_items():
    assert list(DataLoader("abcde", batch_size=None, num_replicas=2, rank=1)) == ["b", "d", "a"]
    sampler = BatchSampler(range(5), 2, False)
    loader = DataLoader(torch.arange(5), None, sampler=sampler, num_replicas=2, rank=1)
    assert read_unpadded_batches(loader) == [[2, 3], []]


def test_drop_last_drops_short_batch_and_incomplete_step():
    assert [list(loader) for loader in create_rank_loaders(11, 2, batch_size=2, drop_last=True)] == [
        [[0, 1], [4, 5]],
        [[2, 3], [6, 7]],
    ]
    loaders = create_rank_loaders(7, 2, batch_sampler=BatchSampler(SequentialSampler(range(7)), 2, True))
    assert [list(loader) for loader in loaders] == [[[0, 1], [4, 5]], [[2, 3], [0, 1]]]


def test_global_rngs_advance_as_with_torch_loader():
    rng_states = []
    for loader in (DataLoader(range(20), 2, sampler=Shuffler(20)), torch.utils.data.DataLoader(range(20), 2)):
        seed_all(1)
        list(loader)
        rng_states.append(get_global_rng_states())
    assert rng_states[0] == rng_states[1]


def test_loader_uses_sharding_of_rankwise_distributed_sampler():
    def create_loader(rank, loader_cls=DataLoader):
        sampler = DistributedSampler(11, 2, rank)
        sampler.set_epoch(2)
        return loader_cls(range(11), 2, sampler=sampler, collate_fn=list)

    assert list(create_loader(1)) == list(create_loader(1, torch.utils.data.DataLoader))
    batches = read_unpadded_batches(create_loader(0)) + read_unpadded_batches(create_loader(1))
    assert sorted(flatten_batches(batches)) == list(range(11))
    loader, resumed_loader = create_loader(0), create_loader(0)
    consumed_batches = read_unpadded_batches(loader, 2)
    resumed_loader.load_state_dict(loader.state_dict())
    assert consumed_batches + read_unpadded_batches(resumed_loader) == read_unpadded_batches(create_loader(0))
    batch_sampler = rankwise.DistributedSamplerWrapper([[0, 1], [2], [3, 4]], 2, 1)
    assert read_unpadded_batches(DataLoader(range(5), batch_sampler=batch_sampler)) == [[2], []]


@pytest.mark.parametrize("wrap_sampler", [lambda sampler: sampler, UnsizedSampler])
def test_torch_distributed_sampler_is_not_sharded_again(wrap_sampler):
    sampler = torch.utils.data.DistributedSampler(range(8), 2, 1)
    loader = DataLoader(range(8), 2, sampler=wrap_sampler(sampler))
    loader.set_epoch(3)
    assert sampler.epoch == 3
    assert flatten_batches(loader) == list(sampler)
    for unsupported_call in (lambda: loader.mask, lambda: loader.gather([]), loader.state_dict):
        with pytest.raises(RankwiseError, match="does its own sharding"):
            unsupported_call()


def test_iteration_continues_after_sample_raises():
    loader = DataLoader({0: 0, 1: 1, 3: 3, 4: 4}, sampler=ListSampler(range(5)))
    iterator = iter(loader)
    next(iterator), next(iterator)
    with pytest.raises(KeyError):
        next(iterator)
    assert loader.state_dict()["position"] == 2
    assert next(iterator) == 3
    assert loader.state_dict()["position"] == 4


def test_token_batches_are_split_to_fill_last_step():
    sampler = rankwise.TokenBatchSampler([5] * 20, 20)
    shards = [list(loader) for loader in create_rank_loaders(20, 4, batch_sampler=sampler)]
    assert list(map(len, shards)) == [2] * 4
    assert flatten_batches(interleave_ranks(shards)) == flatten_batches(list_shards(sampler, 1)[0])


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (range(4), {"in_order": False}, ValueError, "not a prefix"),
        (range(4), {"drop_last": True, "tail": "uneven"}, ValueError, "drop_last=True means"),
        (range(4), {"split_batches": True, "layout": "contiguous"}, ValueError, "split_batches"),
        (range(4), {"split_batches": True, "batch_size": None}, TypeError, "need lists"),
        (range(4), {"shuffle": True, "sampler": range(4)}, ValueError, "mutually exclusive"),
        (range(4), {"sampler": DistributedSampler(4), "seed": 1}, ValueError, "seed= would have no effect"),
        (range(4), {"batch_sampler": range(4)}, TypeError, "need lists"),
        (range(4), {"batch_sampler": [[0], []]}, ValueError, "empty batch"),
        (range(4), {"batch_sampler": [[0], []], "split_batches": True}, ValueError, "empty batch"),
    ],
)
def test_invalid_arguments_raise(dataset, options, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(dataset, **options))


def test_changes_to_batch_sampler_and_dataset_take_effect():
    dataset = list(range(4))
    batch_sampler = BatchSampler(SequentialSampler(dataset), 2, False)
    loader = DataLoader(dataset, batch_sampler=batch_sampler, collate_fn=list)
    batch_sampler.batch_size = 3
    dataset += [4, 5]
    assert list(loader) == [[0, 1, 2], [3, 4, 5]]
    assert loader.state_dict()["dataset_size"] == 6
    loader.batch_sampler.batch_size = 4
    assert (batch_sampler.batch_size, list(loader)) == (4, [[0, 1, 2, 3], [4, 5]])
