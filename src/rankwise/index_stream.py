"""The index stream, which is a sampler's output for one epoch, and operations on its blocks."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_FIRST_BLOCK_SIZE = 16  # The minimum item count of a stream's first block, unless that is its only block.
BLOCK_SIZE = 1 << 15  # The approximate number of samples that exist as Python objects at one time.


@dataclass(frozen=True)
class LazyBlock:
    """A block whose items are `compute(inputs)`, evaluated only at the offsets that are read."""

    inputs: range | NDArray[Any]
    compute: Callable[[NDArray[Any]], NDArray[Any] | list[Any]] = np.asarray
    samples_per_item: int = 1  # Approximate.

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, offsets: slice) -> "LazyBlock":
        return LazyBlock(self.inputs[offsets], self.compute, self.samples_per_item)

    def compute_at(self, offsets: NDArray[Any]) -> NDArray[Any] | list[Any]:
        inputs = self.inputs
        return self.compute(offsets * inputs.step + inputs.start if isinstance(inputs, range) else inputs[offsets])


type Block = list[Any] | LazyBlock


class WindowBounds(NamedTuple):
    """Consecutive positions of a nested sampler's stream, whose indices were grouped into consecutive batches."""

    first_batch_position: int
    source_start: int
    source_stop: int


@dataclass
class IndexStream:
    blocks: Iterable[Block]
    length: int | None  # The sampler's reported length. If `blocks` has another item count, `blocks` is authoritative.
    settings_checksum: int = 0  # A checksum of the inputs that determine lazy items, since no rank computes all items.
    # Returns padding items, for a sampler that defines its own. Call it only after `blocks` is exhausted.
    generate_extra_items: Callable[[int], list[Any]] | None = None
    is_permutation: bool = False  # The items are a permutation of range(length).
    windows: Sequence[WindowBounds] = ()  # If the stream batches another: the latest windows that `blocks` has reached.


class RereadableBlocks:
    """Blocks that can be read from the start again while this object is referenced.

    itertools.tee frees its values in groups of 57, which would retain about two million items.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = iter(blocks)
        self._head: list[Any] = []  # A linked list of [block, next node], which all readers share.

    def __iter__(self) -> Iterator[Block]:
        return _iter_linked_blocks(self._head, self._blocks)


def _iter_linked_blocks(node: list[Any], blocks: Iterator[Block]) -> Iterator[Block]:
    while True:
        if not node:
            node += next(blocks, None), []
        block, node = node
        if block is None:
            return
        yield block


def to_array(values: range | NDArray[Any]) -> NDArray[Any]:
    return np.arange(values.start, values.stop, values.step) if isinstance(values, range) else values


def to_integer_array(values: Sequence[Any]) -> NDArray[np.int64]:
    """Convert `values` to int64 faster than NumPy's constructors do. Raise TypeError where they would truncate."""
    array = np.empty(len(values), np.int64)
    try:
        struct.pack_into(f"{len(values)}q", array.data, 0, *values)
    except struct.error as error:
        raise TypeError(error) from None
    return array


def materialize_block(block: Block) -> list[Any]:
    if isinstance(block, list):
        return block
    values = block.compute(to_array(block.inputs))
    return values if isinstance(values, list) else values.tolist()


def chunk_list(items: list[Any], chunk_size: int) -> list[list[Any]]:
    """Split `items` into lists of `chunk_size` items. The last one may be shorter."""
    # Converting the tuples of itertools.batched to lists is slower than slicing for chunks of 32 items or more.
    return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]


def select_items(block: Block, starts: range, batch_size: int | None) -> list[Any]:
    """Return the items at the offsets `starts` or, with a `batch_size`, the full batches that begin at them."""
    if batch_size is None:
        return materialize_block(block[starts.start : starts.stop : starts.step])
    if isinstance(block, list):
        return [block[start : start + batch_size] for start in starts]
    values = block.compute_at((to_array(starts)[:, None] + np.arange(batch_size)).ravel())
    if isinstance(values, list):
        return chunk_list(values, batch_size)
    batches: list[Any] = values.reshape(-1, batch_size, *values.shape[1:]).tolist()
    return batches


def iter_growing_ranges(block: Block, starts: range, batch_size: int | None = None) -> Iterator[range]:
    """Split `starts` into ranges for `select_items`. Sizes grow geometrically, so the first item has low latency."""
    samples_per_item = block.samples_per_item if isinstance(block, LazyBlock) else 1
    max_size = max(1, BLOCK_SIZE // (batch_size or 1) // samples_per_item)
    size = max(1, max_size // 32)
    while starts:
        yield starts[:size]
        starts, size = starts[size:], min(4 * size, max_size)


def iter_item_lists(blocks: Iterable[Block]) -> Iterator[list[Any]]:
    """Yield all items of `blocks`, in lists of bounded size."""
    for block in blocks:
        for starts in iter_growing_ranges(block, range(len(block))):
            yield select_items(block, starts, None)


def skip_items(blocks: Iterable[Block], skip_count: int) -> Iterator[Block]:
    """Yield `blocks` without their first `skip_count` items."""
    for block in blocks:
        if skip_count < len(block):
            yield block[skip_count:] if skip_count else block
        skip_count = max(0, skip_count - len(block))


def iter_aligned_slices(blocks: Iterable[Block], alignment: int) -> Iterator[tuple[Block, int, int]]:
    """Partition `blocks` into slices (block, start, stop) whose lengths are multiples of `alignment`.

    Only the last slice may be shorter than `alignment`.
    """
    remainder: list[Any] = []
    for block in blocks:
        start = min(-len(remainder) % alignment, len(block))
        if start:
            remainder += materialize_block(block[:start])
        if len(remainder) == alignment:
            yield remainder, 0, alignment
            remainder = []
        stop = len(block) - (len(block) - start) % alignment
        if start < stop:
            yield block, start, stop
        if stop < len(block):
            remainder = materialize_block(block[stop:])
    if remainder:
        yield remainder, 0, len(remainder)


def count_samples(item: Any) -> int:
    """Return the number of samples in `item`, which may be a batch. A tuple or a string is one dataset key."""
    return len(item) if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0 else 1
