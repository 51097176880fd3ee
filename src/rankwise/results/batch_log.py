"""Record the sizes, positions, padding and indices of the batches of one iteration."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import RankwiseError
from ..index_stream import count_samples, to_array, to_integer_array
from ..sharding.batches import get_batch_sizes
from ..sharding.spec import ShardBlock

_MAX_PACKED_BYTES = 1 << 27  # Above this, the log discards the indices, and then all packed batches.
_MAX_UNPACKED_SAMPLES = 1 << 16  # Consumed samples that are kept as Python objects.
_BLOCK_OVERHEAD_SAMPLES = 64  # A ShardBlock uses about as much memory as this many samples.


class BatchPositions(NamedTuple):
    """Consecutive batches. Their samples form slices, each with a position in the index stream."""

    batch_sizes: NDArray[Any]
    slice_sizes: NDArray[Any]
    slice_positions: NDArray[Any]  # Negative for padding.
    indices: NDArray[Any] | None  # One for each sample, if they are integers and were requested.

    def truncate_batches(self, batch_count: int) -> "BatchPositions":
        batch_sizes = self.batch_sizes[:batch_count]
        sample_count = int(batch_sizes.sum())
        slice_count = sample_count if len(self.slice_sizes) != len(self.batch_sizes) else len(batch_sizes)
        indices = None if self.indices is None else self.indices[:sample_count]
        return BatchPositions(batch_sizes, self.slice_sizes[:slice_count], self.slice_positions[:slice_count], indices)

    @property
    def nbytes(self) -> int:
        arrays = self[1:] if self.slice_sizes is self.batch_sizes else self
        return sum(values.nbytes for values in arrays if values is not None)


class FailedSample(NamedTuple):
    """A sample that failed to load."""

    index: Any  # As the sampler yielded it.
    message: str


class BatchLog:
    def __init__(self, *, batched: bool) -> None:
        self._batched = batched
        self.get_consumed_count: Callable[[], int] = int  # The number of batches that the training loop has received.
        self._recent_blocks: deque[tuple[int, ShardBlock]] = deque()  # Each with the index of its first batch.
        self._batch_count = self._unpacked_sample_count = 0
        # The batches before `_recent_blocks`, or None once they exceed _MAX_PACKED_BYTES.
        self._packed_positions: list[BatchPositions] | None = []
        self._packed_bytes = 0
        self._has_indices = True
        self._collated_identities = array("q")
        self.failed_samples: list[FailedSample] = []
        self._failed_offsets: dict[int, list[int]] = {}  # By batch index.
        self._lock = threading.Lock()  # A prefetch thread can add blocks while the training loop reads the log.

    def add_block(self, block: ShardBlock) -> ShardBlock:
        if items := block.items:
            if self._batched:
                get_batch_sizes(items)
            with self._lock:
                self._recent_blocks.append((self._batch_count, block))
                self._batch_count += len(items)
                self._unpacked_sample_count += _BLOCK_OVERHEAD_SAMPLES + len(items) * self._count_samples(items[0])
                if self._unpacked_sample_count > 2 * _MAX_UNPACKED_SAMPLES:
                    self._pack_consumed_blocks()
        return block

    def _count_samples(self, item: Any) -> int:
        return len(item) if self._batched else count_samples(item)

    def _pack_consumed_blocks(self) -> None:
        """Convert the blocks before the training loop's current batch to arrays."""
        consumed_blocks, current_batch_index, recent_blocks = [], self.get_consumed_count() - 1, self._recent_blocks
        while len(recent_blocks) > 1 and recent_blocks[1][0] <= current_batch_index:
            consumed_blocks.append(recent_blocks.popleft()[1])
        self._unpacked_sample_count = _MAX_UNPACKED_SAMPLES
        if self._packed_positions is None:
            del self._collated_identities[:]
        elif consumed_blocks:
            self._packed_positions.append(self._build_positions(consumed_blocks, with_indices=self._has_indices))
            self._packed_bytes += self._packed_positions[-1].nbytes
            if self._packed_bytes > _MAX_PACKED_BYTES and self._has_indices:
                self._packed_positions = [positions._replace(indices=None) for positions in self._packed_positions]
                self._has_indices = False
                self._packed_bytes = sum(positions.nbytes for positions in self._packed_positions)
            if self._packed_bytes > _MAX_PACKED_BYTES:
                self._packed_positions = None

    def get_batch(self, batch_index: int) -> ShardBlock:
        """Return a block with only the given batch, which must not be packed yet."""
        with self._lock:
            first_index, block = next(entry for entry in reversed(self._recent_blocks) if entry[0] <= batch_index)
        index = batch_index - first_index
        item, offsets = block.items[index], block.offsets and block.offsets[index : index + 1]
        if block.has_sample_positions:
            start = index * len(block.items[0])  # Only the last batch of such a block can be smaller.
            return ShardBlock([item], block.positions[start : start + len(item)], has_sample_positions=True)
        return ShardBlock([item], block.positions[index : index + 1], offsets)

    def get_mask(self, batch_index: int) -> NDArray[np.bool_]:
        block = self.get_batch(batch_index)
        if block.has_sample_positions:
            mask = to_array(block.positions) >= 0
        else:
            mask = np.full(self._count_samples(block.items[0]), block.positions[0] >= 0)
        if offsets := self._failed_offsets.get(batch_index):
            mask[offsets] = False
        return mask

    def add_failures(self, batch_index: int, failed_samples: dict[int, FailedSample]) -> None:
        """Make padding of the samples at the given offsets in a batch."""
        with self._lock:
            self._failed_offsets[batch_index] = list(failed_samples)
            self.failed_samples += failed_samples.values()

    def _clear_failed_positions(self, positions: BatchPositions, first_batch_index: int) -> BatchPositions:
        """If a sample of these batches has failed, return one slice for each sample, with that one as padding."""
        batch_sizes, stop_index = positions.batch_sizes, first_batch_index + len(positions.batch_sizes)
        if not self._failed_offsets:
            return positions
        starts = batch_sizes.cumsum() - batch_sizes
        failed_rows = [
            starts[batch_index - first_batch_index] + offset
            for batch_index in range(first_batch_index, stop_index)
            for offset in self._failed_offsets.get(batch_index, ())
        ]
        if not failed_rows:
            return positions
        sample_positions = np.repeat(positions.slice_positions, positions.slice_sizes)
        sample_positions[failed_rows] = -1
        return positions._replace(
            slice_sizes=np.ones(len(sample_positions), np.int32), slice_positions=sample_positions
        )

    def get_batch_positions(self, batch_index: int) -> BatchPositions:
        positions = self._build_positions([self.get_batch(batch_index)], with_indices=False)
        return self._clear_failed_positions(positions, batch_index)

    def get_leading_positions(self, batch_count: int, *, with_indices: bool) -> BatchPositions:
        """Return the positions of the first `batch_count` batches."""
        with self._lock:
            if self._packed_positions is None or (with_indices and not self._has_indices):
                raise RankwiseError(
                    f"this iteration has {self._batch_count:,} batches, whose positions exceed the limit of "
                    f"{_MAX_PACKED_BYTES:,} bytes; split the evaluation into several smaller datasets"
                )
            recent_blocks = [block for _, block in self._recent_blocks]
            chunks = [*self._packed_positions, self._build_positions(recent_blocks, with_indices=with_indices)]
        indices = [chunk.indices for chunk in chunks if chunk.indices is not None]
        positions = BatchPositions(
            np.concatenate([chunk.batch_sizes for chunk in chunks]),
            np.concatenate([chunk.slice_sizes for chunk in chunks]),
            np.concatenate([chunk.slice_positions for chunk in chunks]),
            np.concatenate(indices) if with_indices and len(indices) == len(chunks) else None,
        )
        return self._clear_failed_positions(positions.truncate_batches(batch_count), 0)

    def _build_positions(self, blocks: list[ShardBlock], *, with_indices: bool) -> BatchPositions:
        items = list(chain.from_iterable(block.items for block in blocks))
        batch_sizes = np.fromiter(map(len if self._batched else count_samples, items), np.int32, len(items))
        positions = np.concatenate([np.zeros(0, np.int64), *(to_array(block.positions) for block in blocks)])
        has_sample_positions = any(block.has_sample_positions for block in blocks)
        slice_sizes = np.ones(len(positions), np.int32) if has_sample_positions else batch_sizes
        is_flat = not self._batched and len(items) == batch_sizes.sum() and not (items and isinstance(items[0], list))
        indices = _convert_integer_indices(items if is_flat else chain.from_iterable(items)) if with_indices else None
        return BatchPositions(batch_sizes, slice_sizes, positions, indices)

    def record_collated(self, batch: Any) -> None:
        """Record the identity of a batch from the default collate function, without keeping it alive."""
        self._collated_identities.append(_hash_identity(batch))

    def are_collated(self, results: list[Any], first_batch_index: int) -> bool:
        """Return whether `results` are the loader's own batches, starting at `first_batch_index`."""
        identities = self._collated_identities[first_batch_index : first_batch_index + len(results)]
        return len(identities) == len(results) > 0 and all(map(int.__eq__, identities, map(_hash_identity, results)))


def _hash_identity(batch: Any) -> int:
    if type(batch) is list or isinstance(batch, (Mapping, tuple)):
        return hash(tuple(map(id, batch.values() if isinstance(batch, Mapping) else batch)))
    return 0


def _convert_integer_indices(indices: Iterable[Any]) -> NDArray[Any] | None:
    """Return an array, or None if an index is not an integer."""
    try:
        return to_integer_array(list(indices))
    except TypeError:
        return None
