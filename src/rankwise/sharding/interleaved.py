"""The default layout: consecutive items or batches are assigned to the ranks round-robin."""

from collections.abc import Iterator
from heapq import heapreplace
from typing import Any, override

import numpy as np

from ..index_stream import (
    IndexStream,
    chunk_list,
    iter_aligned_slices,
    iter_growing_ranges,
    materialize_block,
    select_items,
    skip_items,
)
from .layout import IterationStart, Layout
from .padding import PaddingSupplier
from .spec import PADDING_POSITION, ShardBlock, ShardSpec, get_even_slice


class Interleaved(Layout):
    name = "interleaved"
    reads_ahead = False

    @override
    def iter_shard_blocks(self, stream: IndexStream, spec: ShardSpec, start: IterationStart) -> Iterator[ShardBlock]:
        padding, position = PaddingSupplier(stream, spec), start.position
        stride, batch_size, rank_offset = spec.items_per_step, spec.batch_size, spec.rank * spec.items_per_rank
        for block, slice_start, slice_stop in iter_aligned_slices(skip_items(padding.iter_blocks(), position), stride):
            if slice_stop - slice_start < stride:
                yield shard_last_step(materialize_block(block), position, spec, padding)
                return
            block_position, all_starts = position - slice_start, range(slice_start + rank_offset, slice_stop, stride)
            for starts in [all_starts] if len(all_starts) == 1 else iter_growing_ranges(block, all_starts, batch_size):
                positions = range(block_position + starts.start, block_position + starts.stop, stride)
                yield ShardBlock(select_items(block, starts, batch_size), positions)
            position += slice_stop - slice_start

    @override
    def get_shape(self, spec: ShardSpec) -> None:
        return None


def shard_last_step(items: list[Any], position: int, spec: ShardSpec, padding: PaddingSupplier) -> ShardBlock:
    """Shard the last `items` of the stream, which start at `position` and are too few for a full step."""
    batches = chunk_list(items, spec.batch_size)[: spec.count_batches(len(items))] if spec.batch_size else items
    unpadded_rank_count = len(batches)
    if not batches or (spec.tail == "drop" and unpadded_rank_count < spec.world_size):
        return ShardBlock([], range(0))
    if spec.splits_last_step:
        batches = [items] if spec.batch_size else batches
        splits = _split_largest_batches(batches, spec.world_size)
        unpadded_rank_count = len(splits)
        if spec.rank < unpadded_rank_count:
            batch_index, rank_slice = splits[spec.rank]
            positions = np.array([position + batch_index])
            return ShardBlock([batches[batch_index][rank_slice]], positions, [rank_slice.start])
    elif spec.rank < unpadded_rank_count:
        return ShardBlock([batches[spec.rank]], np.array([position + spec.rank * spec.items_per_rank]))
    if spec.tail == "uneven":
        return ShardBlock([], range(0), peers_continue=True)
    padding_index = spec.rank - unpadded_rank_count
    return ShardBlock(padding.get_items(padding_index, padding_index + 1), np.array([PADDING_POSITION]))


def _split_largest_batches(batches: list[list[Any]], world_size: int) -> list[tuple[int, slice]]:
    """Split the largest batches until there are `world_size` slices, or until each slice has one sample.

    Returns (batch index, slice) for each rank that gets a slice.
    """
    sizes = [len(batch) for batch in batches]
    slice_counts = [1] * len(sizes)
    heap = sorted((-float(size), batch_index) for batch_index, size in enumerate(sizes))  # Largest slice size first.
    for _ in range(min(world_size, sum(sizes)) - len(batches)):
        batch_index = heap[0][1]
        slice_counts[batch_index] += 1
        heapreplace(heap, (-sizes[batch_index] / slice_counts[batch_index], batch_index))
    return [
        (batch_index, get_even_slice(size, slice_count, slice_index))
        for batch_index, (size, slice_count) in enumerate(zip(sizes, slice_counts, strict=True))
        for slice_index in range(slice_count)
    ]
