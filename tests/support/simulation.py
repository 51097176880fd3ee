"""Ranks that are simulated in one process."""

from dataclasses import replace

import rankwise
from rankwise.checkpoint.schema import LoaderIdentity, parse_state, serialize_state


def list_shards(sampler, world_size, **options):
    return [
        list(rankwise.DistributedSamplerWrapper(sampler, world_size, rank, **options)) for rank in range(world_size)
    ]


def create_rank_loaders(dataset_size, world_size, **options):
    return [
        rankwise.DataLoader(range(dataset_size), num_replicas=world_size, rank=rank, collate_fn=list, **options)
        for rank in range(world_size)
    ]


def interleave_ranks(shards):
    """Return the items of all shards, ordered by step and then by rank."""
    return [shard[step] for step in range(max(map(len, shards))) for shard in shards if step < len(shard)]


def flatten_batches(batches):
    return [int(sample) for batch in batches for sample in batch]


def read_unpadded_batches(loader, step_count=None):
    """Return the first `step_count` batches (default: all) of a new iteration of a rankwise loader, without padding."""
    steps = zip(range(10**9 if step_count is None else step_count), loader, strict=False)
    return [[int(sample) for sample, keep in zip(batch, loader.mask, strict=True) if keep] for _, batch in steps]


def move_state(state, position):
    """Return the state of a torch or rankwise sampler as it would be at another position of its epoch."""
    identity = LoaderIdentity(state["sampler"], state["dataset_size"], state["layout"])
    cursor, seed = parse_state(state, identity, has_sharding_history=bool(state["shapes"]))
    return serialize_state(replace(cursor, position=position), seed, identity)
