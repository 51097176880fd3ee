"""Transformations of a rank's shard: splitting batches across the ranks, filling them, and batching single items."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import numpy as np

from ..index_stream import chunk_list, to_array
from .spec import PADDING_POSITION, ShardBlock, get_even_slice


def get_batch_sizes(batches: list[Any]) -> list[int]:
    try:
        sizes = list(map(len, batches))
    except TypeError:
        raise TypeError(
            f"batch_sampler and split_batches need lists of indices, but the sampler yielded {batches[0]!r:.60}. "
            "Pass a sampler of single indices as sampler=, with a batch_size."
        ) from None
    if not all(sizes):
        raise ValueError(
            "batch_sampler yielded an empty batch, so one rank would have no samples in that step. "
            "Yield only non-empty batches."
        )
    return sizes


def split_batches(blocks: Iterable[ShardBlock], rank: int, world_size: int) -> Iterator[ShardBlock]:
    """Yield this rank's slice of each batch. A batch of fewer than `world_size` samples is padded by repetition."""
    for block in blocks:
        sizes = get_batch_sizes(block.items)
        slices_by_size = {size: get_even_slice(size, world_size, rank) for size in set(sizes)}
        items = [
            batch[slices_by_size[size]] if size > rank else [batch[rank % size]]
            for batch, size in zip(block.items, sizes, strict=True)
        ]
        positions = block.positions
        if min(sizes, default=world_size) <= rank:
            positions = np.where(np.array(sizes) > rank, to_array(positions), PADDING_POSITION)
        yield ShardBlock(items, positions, [slices_by_size[size].start for size in sizes])


def expand_positions(block: ShardBlock) -> ShardBlock:
    """Return `block`, whose batches each consist of consecutive positions, with a position for each sample."""
    if block.has_sample_positions:
        return block
    sizes = np.fromiter(map(len, block.items), np.int64, len(block.items))
    batch_positions = to_array(block.positions)
    shifts = batch_positions + (block.offsets or 0) - (sizes.cumsum() - sizes)
    positions = np.repeat(shifts, sizes) + np.arange(sizes.sum())
    positions[np.repeat(batch_positions == PADDING_POSITION, sizes)] = PADDING_POSITION
    return replace(block, positions=positions, offsets=None, has_sample_positions=True)


def fill_batches(
    blocks: Iterable[ShardBlock], batch_size: int, get_padding: Callable[[list[Any]], list[Any]]
) -> Iterator[ShardBlock]:
    """Extend each incomplete batch to `batch_size` samples, with those of `get_padding(batch)`."""
    for block in map(expand_positions, blocks):  # A BatchLog needs the same kind of positions in all blocks.
        if len(block.positions) < batch_size * len(block.items):
            is_filled = np.arange(batch_size) >= np.array(list(map(len, block.items)))[:, None]
            positions = np.full(is_filled.size, PADDING_POSITION)
            positions[~is_filled.ravel()] = block.positions
            items = [[*batch, *islice(cycle(get_padding(batch)), batch_size - len(batch))] for batch in block.items]
            block = replace(block, items=items, positions=positions)
        yield block


def batch_items(blocks: Iterable[ShardBlock], batch_size: int, *, drop_last: bool) -> Iterator[ShardBlock]:
    """Group the single items of this rank's shard into batches."""
    items: list[Any] = []
    pending_positions = np.zeros(0, np.int64)
    peers_continue = False
    for block in blocks:
        peers_continue |= block.peers_continue
        positions = np.append(pending_positions, to_array(block.positions)) if items else block.positions
        items += block.items
        stop = len(items) - len(items) % batch_size
        yield ShardBlock(chunk_list(items[:stop], batch_size), positions[:stop], has_sample_positions=True)
        items, pending_positions = items[stop:], to_array(positions[stop:])
    if items and not drop_last:
        yield ShardBlock([items], pending_positions, has_sample_positions=True)
    else:
        is_one_item_short = len(items) == (batch_size - 1 if drop_last else 0)  # One more item would add a batch.
        yield ShardBlock([], range(0), peers_continue=peers_continue and is_one_item_short)
