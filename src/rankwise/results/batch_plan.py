"""Assign the batches of an epoch that have no committed result to the ranks.

A sample's position here is its number in the epoch's concatenated batches, as one process yields them. It does not
depend on the world size or the batch size.
"""

import copyreg
import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray

from ..index_stream import IndexStream, to_array
from ..sharding.batches import get_batch_sizes
from ..sharding.layout import IterationStart, Layout
from ..sharding.spec import ShardBlock, ShardSpec
from ..utils.checksums import compute_checksum
from .position_ranges import PositionRanges, split_missing_ranges

_MAX_IN_MEMORY_BYTES = 1 << 24  # A larger plan is kept in a temporary file.


class BatchPlan:
    """One rank's batches. Every rank reads the whole epoch, and takes every `world_size`-th missing batch."""

    def __init__(self, rank: int, world_size: int, *, is_batched: bool, split_batches: bool) -> None:
        self.rank, self.world_size, self._is_batched = rank, world_size, is_batched
        self._slice_count = world_size if split_batches else 1
        self._file = SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._block_offsets: list[int] = []
        self.sample_count = self.checksum = 0  # Of the whole epoch.
        self._missing_batch_count = 0  # Of all ranks.
        self.batch_count = 0

    def close(self) -> None:
        self._file.close()

    def list_samples(self, item: Any) -> Any:
        """Return the dataset keys in one item of the index stream. Without batching, a tuple or a string is one key."""
        if getattr(item, "ndim", 0) > 0:
            return item.tolist()
        return item if self._is_batched or isinstance(item, (list, range)) else [item]

    def add_block(self, block: ShardBlock, committed_ranges: PositionRanges) -> None:
        """`block` has the next items of the epoch."""
        if not block.items:
            return
        batches = list(map(self.list_samples, block.items))
        sizes = np.array(get_batch_sizes(batches))
        starts = self.sample_count + sizes.cumsum() - sizes
        self.sample_count += int(sizes.sum())
        self.checksum = compute_checksum(list(chain.from_iterable(batches)), self.checksum)
        slice_starts = starts[:, None] + sizes[:, None] * np.arange(self._slice_count) // self._slice_count
        missing_ranges = split_missing_ranges(np.append(slice_starts, self.sample_count), committed_ranges)
        ranges = missing_ranges[(self.rank - self._missing_batch_count) % self.world_size :: self.world_size]
        self._missing_batch_count += len(missing_ranges)
        if len(ranges):
            self._store_block(_select_ranges(block, starts, sizes, ranges), ranges[:, 0].tolist())

    def _store_block(self, block: ShardBlock, sample_positions: list[int]) -> None:
        self._block_offsets.append(self._file.tell())
        pickler = pickle.Pickler(self._file, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_index_tensor}
        pickler.dump((block, sample_positions))
        self.batch_count += len(block.items)

    def iter_blocks(self) -> Iterator[tuple[ShardBlock, list[int]]]:
        """Yield this rank's blocks, each with the position of the first sample of each of its items."""
        for offset in self._block_offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def iter_batches(self) -> Iterator[tuple[Any, int]]:
        """Yield the dataset keys of each of this rank's batches, and the position of the first."""
        for block, sample_positions in self.iter_blocks():
            yield from zip(map(self.list_samples, block.items), sample_positions, strict=True)


def _select_ranges(block: ShardBlock, starts: NDArray[Any], sizes: NDArray[Any], ranges: PositionRanges) -> ShardBlock:
    """Each range is within one item. The result keeps the items' positions, which determine the samples' seeds."""
    item_indices = np.searchsorted(starts, ranges[:, 0], side="right") - 1
    offsets, counts = (ranges[:, 0] - starts[item_indices]).tolist(), ranges[:, 1] - ranges[:, 0]
    slices: Iterable[Any] = zip(item_indices.tolist(), offsets, counts.tolist(), strict=True)
    items = [
        block.items[index] if count == sizes[index] else block.items[index][offset : offset + count]
        for index, offset, count in slices
    ]
    return ShardBlock(items, to_array(block.positions)[item_indices], offsets)


def _reduce_index_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """torch would pickle the whole storage of a view."""
    return torch.from_numpy, (tensor.cpu().numpy(),)


class PlannedLayout(Layout):
    """Yields the batches of a plan in place of a shard of the index stream."""

    name = "result_writer"
    reads_ahead = False

    def __init__(self, plan: BatchPlan) -> None:
        self._plan = plan

    @override
    def iter_shard_blocks(self, stream: IndexStream, spec: ShardSpec, start: IterationStart) -> Iterator[ShardBlock]:
        return (block for block, _ in self._plan.iter_blocks())

    @override
    def get_shape(self, spec: ShardSpec) -> None:
        return None
