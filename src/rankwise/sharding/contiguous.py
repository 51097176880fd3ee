"""The layout that assigns each rank one contiguous slice of the index stream."""

from collections.abc import Iterator
from dataclasses import replace
from typing import override

import numpy as np

from ..errors import RankwiseError
from ..index_stream import (
    Block,
    IndexStream,
    iter_aligned_slices,
    iter_growing_ranges,
    materialize_block,
    select_items,
    skip_items,
)
from .layout import FixedLayout, IterationStart
from .padding import PaddingSupplier
from .spec import PADDING_POSITION, ShardBlock, ShardSpec, get_even_slice


class Contiguous(FixedLayout):
    name = "contiguous"

    @override
    def iter_shard_blocks(self, stream: IndexStream, spec: ShardSpec, start: IterationStart) -> Iterator[ShardBlock]:
        length = stream.length
        if length is None:
            raise TypeError(
                "layout='contiguous' needs a sampler with __len__. Define __len__ or pass layout='interleaved'."
            )
        spec = replace(spec, splits_last_step=spec.splits_last_step and spec.batch_size is not None)
        items_per_rank = spec.items_per_rank
        padding = PaddingSupplier(stream, spec)
        shard_range, padding_range = _get_shard_ranges(spec, length)
        consumed_count = start.position // spec.world_size
        position = shard_range.start + consumed_count

        blocks = skip_items(_iter_truncated_blocks(padding, shard_range.stop, length), position)
        for block, slice_start, slice_stop in iter_aligned_slices(blocks, items_per_rank):
            if slice_stop - slice_start < items_per_rank:
                yield ShardBlock([materialize_block(block)], np.array([position]))
                continue
            for starts in iter_growing_ranges(block, range(slice_start, slice_stop, items_per_rank), spec.batch_size):
                item_count = len(starts) * items_per_rank
                positions = range(position, position + item_count, items_per_rank)
                yield ShardBlock(select_items(block, starts, spec.batch_size), positions)
                position += item_count

        unpadded_step_count = -(-len(shard_range) // items_per_rank)
        padding_range = padding_range[max(0, consumed_count // items_per_rank - unpadded_step_count) :]
        if padding_range:
            padding_items = padding.get_items(padding_range.start, padding_range.stop)
            yield ShardBlock(padding_items, np.full(len(padding_range), PADDING_POSITION))
        max_step_count = replace(spec, rank=0).count_steps(length)
        yield ShardBlock([], range(0), peers_continue=spec.count_steps(length) < max_step_count)


def _iter_truncated_blocks(padding: PaddingSupplier, stop: int, reported_length: int) -> Iterator[Block]:
    """Yield the items before position `stop`. Read the whole stream, so that every rank validates its length."""
    for block in padding.iter_blocks():
        if padding.item_count > reported_length:
            break
        yield block[: max(0, stop - padding.item_count + len(block))]
    if padding.item_count != reported_length:
        yielded_count = "more" if padding.item_count > reported_length else padding.item_count
        raise RankwiseError(
            f"layout='contiguous' requires an exact length, but len(sampler)={reported_length} and it yielded "
            f"{yielded_count} items. Fix __len__ or pass layout='interleaved'."
        )


def _get_shard_ranges(spec: ShardSpec, length: int) -> tuple[range, range]:
    """Return this rank's positions, and the indices of the padding items that follow them."""
    rank, items_per_rank = spec.rank, spec.items_per_rank
    if spec.splits_last_step:
        step_count, remainder = divmod(length, spec.items_per_step)
        last_step_slice = get_even_slice(remainder, spec.world_size, rank)
        shard_range = range(
            rank * step_count * items_per_rank + last_step_slice.start,
            (rank + 1) * step_count * items_per_rank + last_step_slice.stop,
        )
        return shard_range, range(rank - remainder, rank - remainder + 1) if 0 < remainder <= rank else range(0)
    batch_count = spec.count_batches(length)
    sharded_batch_count = batch_count if spec.tail == "uneven" else spec.count_steps(length) * spec.world_size
    batch_slice = get_even_slice(sharded_batch_count, spec.world_size, rank)
    end = min(length, batch_count * items_per_rank)
    shard_range = range(min(batch_slice.start * items_per_rank, end), min(batch_slice.stop * items_per_rank, end))
    return shard_range, range(max(batch_slice.start - batch_count, 0), max(batch_slice.stop - batch_count, 0))
