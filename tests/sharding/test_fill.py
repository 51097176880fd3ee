"""tail="fill": every batch has `batch_size` rows, and `mask` clears the padding."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_samplers import ListSampler, UnsizedSampler
from support.processes import run_on_ranks
from support.simulation import (
    create_rank_loaders,
    flatten_batches,
    interleave_ranks,
    list_shards,
    read_unpadded_batches,
)
from torch.utils.data import BatchSampler

from rankwise import DataLoader, DistributedSampler, DistributedSamplerWrapper, TokenBatchSampler


@settings(max_examples=40)
@given(
    st.integers(4, 60),
    st.integers(1, 4),
    st.integers(1, 6),
    st.sampled_from(["interleaved", "contiguous", "balanced", "node_local"]),
    st.booleans(),
)
def test_every_batch_is_full_and_each_sample_is_unmasked_once(size, world_size, batch_size, layout, is_custom):
    options = {"layout": layout, "cost": np.arange(size) % 5 if layout == "balanced" else None}
    options |= {"sampler": ListSampler(range(size))} if is_custom else {"shuffle": True, "seed": 0}
    unmasked_indices = []
    for rank, loader in enumerate(create_rank_loaders(size, world_size, batch_size=batch_size, tail="fill", **options)):
        assert len(loader) == -(-size // (world_size * batch_size))
        assert len(loader.sampler) == len(loader) * batch_size
        steps = [(batch, loader.mask.tolist()) for batch in loader]
        assert [(len(batch), len(mask)) for batch, mask in steps] == [(batch_size, batch_size)] * len(loader)
        assert layout != "node_local" or {index % world_size for batch, _ in steps for index in batch} == {rank}
        unmasked_indices += [index for batch, mask in steps for index, keep in zip(batch, mask, strict=True) if keep]
    assert sorted(unmasked_indices) == list(range(size))


@pytest.mark.parametrize("sampler", [None, UnsizedSampler(range(19))])
def test_last_step_has_distinct_samples_and_ends_with_its_padding(sampler):
    shards = [list(loader) for loader in create_rank_loaders(19, 2, batch_size=4, sampler=sampler, tail="fill")]
    assert [shard[-1] for shard in shards] == [[16, 17, 18, 4], [0, 1, 2, 3]]
    wrapped_shards = list_shards(BatchSampler(sampler or range(19), 4, False), 2, tail="fill")
    assert wrapped_shards == shards


def test_stream_shorter_than_batch_is_filled():
    loaders = create_rank_loaders(2, 3, batch_size=5, tail="fill")
    assert [list(loader) for loader in loaders] == [[[0, 1, 0, 1, 0]]] * 3
    assert [read_unpadded_batches(loader) for loader in loaders] == [[[0, 1]], [[]], [[]]]
    assert [list(loader) for loader in create_rank_loaders(0, 2, batch_size=5, tail="fill")] == [[], []]


def test_split_batches_fills_global_batch():
    loaders = create_rank_loaders(13, 3, batch_size=6, tail="fill", split_batches=True)
    assert {len(batch) for loader in loaders for batch in loader} == {2}
    assert flatten_batches(interleave_ranks(list(map(read_unpadded_batches, loaders)))) == list(range(13))
    with pytest.raises(ValueError, match="multiple of the world size 4"):
        list(create_rank_loaders(13, 4, batch_size=6, tail="fill", split_batches=True)[0])


@pytest.mark.parametrize("options", [{}, {"layout": "balanced", "cost": np.arange(37) % 5}])
def test_resume_at_other_world_size_and_batch_size(options):
    options = {"sampler": ListSampler(range(37)), "tail": "fill", "seed": 0, **options}
    loaders = create_rank_loaders(37, 2, batch_size=3, **options)
    indices = flatten_batches(interleave_ranks([read_unpadded_batches(loader, 2) for loader in loaders]))
    for loader in create_rank_loaders(37, 3, batch_size=4, **options):
        loader.load_state_dict(loaders[0].state_dict())
        for batch in loader:
            assert len(batch) == 4
            indices += np.array(batch)[loader.mask.numpy()].tolist()
    assert sorted(indices) == list(range(37))


class RandomValues:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.rand(())


def test_seed_samples_gives_same_values_as_without_fill():
    loaders = [DataLoader(RandomValues(), 4, seed=0, seed_samples=True, tail=tail) for tail in ("fill", "pad")]
    assert torch.equal(*(loader.gather(list(loader)) for loader in loaders))


def gather_filled_batches(rank):
    loader, rows = DataLoader(range(19), 4, tail="fill", num_workers=1), []
    for batch in loader:
        rank_batches = [torch.empty_like(batch) for _ in range(2)]
        torch.distributed.all_gather(rank_batches, batch)
        rows += torch.cat(rank_batches).tolist()
    return rows[:19], loader.gather(list(loader)).tolist()


def gather_after_balanced_resize(rank):
    options = {"sampler": ListSampler(range(23)), "layout": "balanced", "cost": range(23), "seed": 0}
    earlier_loader, loader = DataLoader(range(23), 3, num_replicas=1, **options), DataLoader(range(23), 2, **options)
    indices = flatten_batches(islice(earlier_loader, 2))
    loader.load_state_dict(earlier_loader.state_dict())
    return sorted(indices + loader.gather(list(loader)).tolist())


@pytest.mark.slow
def test_all_gather_of_user_and_gather_work_on_real_ranks():
    assert run_on_ranks(2, gather_filled_batches) == [(list(range(19)), list(range(19)))] * 2
    assert run_on_ranks(2, gather_after_balanced_resize) == [list(range(23))] * 2


@pytest.mark.parametrize(
    ("create_loader", "message"),
    [
        (lambda: DataLoader(range(9), None, tail="fill"), "no batch_size"),
        (lambda: DataLoader(range(9), batch_sampler=TokenBatchSampler([1] * 9, 4), tail="fill"), "no batch_size"),
        (lambda: DistributedSampler(9, tail="fill"), "no batch_size"),
        (lambda: DistributedSamplerWrapper(range(9), tail="fill"), "no batch_size"),
        (lambda: DataLoader(range(9), 2, drop_last=True, tail="fill"), "drop_last=True"),
    ],
)
def test_fill_is_refused_without_batch_size(create_loader, message):
    with pytest.raises(ValueError, match=message):
        create_loader()
