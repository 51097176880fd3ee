"""The layout that assigns items of similar cost to the same step.

Items are sorted within windows of `WINDOW_STEP_COUNT` steps. Which items are in the first steps of a window depends
on the world size and the batch size. A resume therefore replays the sharding history of the epoch, and removes the
items that were consumed under each earlier shape.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ..index_stream import Block, IndexStream, chunk_list, iter_aligned_slices, materialize_block, skip_items, to_array
from ..utils.hashing import generate_permutation, generate_random_bits, hash_values
from ..utils.validation import to_number_array
from .batches import expand_positions
from .interleaved import shard_last_step
from .layout import IterationStart, Layout
from .padding import PaddingSupplier
from .spec import PADDING_POSITION, ShardBlock, ShardSpec

WINDOW_STEP_COUNT = 64
# Maps positions in a stream whose consumed items were removed to positions in the stream before the removal.
type PositionMap = Callable[[NDArray[Any]], NDArray[Any]]


class Cost:
    """The `cost` argument: a function of an item or batch, or one length per sample."""

    def __init__(self, cost: Any, *, packed: bool) -> None:
        self._cost = cost if callable(cost) else to_number_array("cost", cost).astype(np.float64)
        self._packed = packed
        self.length_count = None if callable(cost) else len(self._cost)
        self.checksum = 0 if callable(cost) else zlib.crc32(self._cost.data)

    def compute_costs(self, items: list[Any]) -> NDArray[Any]:
        """Return the cost of each of `items`, which are all single indices or all batches."""
        if callable(self._cost):
            return to_number_array("cost", [float(self._cost(item)) for item in items])
        if not hasattr(items[0], "__len__") or not getattr(items[0], "ndim", 1):
            return self._get_lengths(items)
        sizes = np.fromiter(map(len, items), np.int64)
        lengths, starts = self._get_lengths(chain.from_iterable(items)), sizes.cumsum() - sizes
        costs = np.add.reduceat(lengths, starts) if self._packed else np.maximum.reduceat(lengths, starts) * sizes
        return np.asarray(costs)

    def _get_lengths(self, indices: Iterable[Any]) -> NDArray[Any]:
        try:
            return np.asarray(self._cost[np.fromiter(indices, np.int64)])
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"cost has lengths for integer indices below {len(self._cost)}, but the sampler yielded another "
                f"value ({error}). Pass one length per sample, or a function that returns the cost of an item."
            ) from None


class Balanced(Layout):
    name = "balanced"

    def __init__(self, cost: Cost) -> None:
        self._cost = cost
        self.settings_checksum = cost.checksum

    @override
    def iter_shard_blocks(self, stream: IndexStream, spec: ShardSpec, start: IterationStart) -> Iterator[ShardBlock]:
        padding, position_maps = PaddingSupplier(stream, spec), []
        blocks: Iterable[Block] = padding.iter_blocks()
        for (world_size, batch_size, shape_start), (_, _, shape_stop) in pairwise(start.sharding_history):
            previous_spec = ShardSpec(0, world_size, batch_size=batch_size or None)
            blocks, position_map = _remove_consumed_items(
                blocks, previous_spec, shape_stop - shape_start, self._cost, (*start.epoch_seed, shape_start)
            )
            position_maps.append(position_map)
        for shard_block in self._shard_remaining_items(blocks, spec, start, padding):
            yield _restore_positions(shard_block, spec, position_maps) if position_maps else shard_block

    def _shard_remaining_items(
        self, blocks: Iterable[Block], spec: ShardSpec, start: IterationStart, padding: PaddingSupplier
    ) -> Iterator[ShardBlock]:
        """Shard `blocks` with the last shape in the sharding history. Positions are relative to `blocks`."""
        shape_start = start.sharding_history[-1][2]
        window_size = WINDOW_STEP_COUNT * spec.items_per_step
        step_index = (start.position - shape_start) // spec.items_per_step
        window_index, consumed_step_count = divmod(step_index, WINDOW_STEP_COUNT)
        for window in _iter_windows(skip_items(blocks, window_index * window_size), window_size):
            seed = hash_values(*start.epoch_seed, shape_start, window_index)
            batches, order = _balance_window(window, spec, self._cost, seed)
            start.record_order_checksum(zlib.crc32(order.data))
            batch_indices, window_start = order[consumed_step_count:, spec.rank], window_index * window_size
            positions = window_start + batch_indices * spec.items_per_rank
            yield ShardBlock([batches[index] for index in batch_indices.tolist()], positions)
            balanced_count = len(order) * spec.items_per_step
            if remainder := window[balanced_count:]:
                yield shard_last_step(remainder, window_start + balanced_count, spec, padding)
            window_index, consumed_step_count = window_index + 1, 0


def _iter_windows(blocks: Iterable[Block], window_size: int) -> Iterator[list[Any]]:
    for block, start, stop in iter_aligned_slices(blocks, window_size):
        for offset in range(start, stop, window_size):
            yield materialize_block(block[offset : min(offset + window_size, stop)])


def _balance_window(window: list[Any], spec: ShardSpec, cost: Cost, seed: int) -> tuple[list[Any], NDArray[Any]]:
    """Return the batches (or single items) of the window's full steps, and their indices as a [step, rank] array."""
    step_count = len(window) // spec.items_per_step
    items = window[: step_count * spec.items_per_step]
    batches = chunk_list(items, spec.batch_size) if spec.batch_size else items
    order = cost.compute_costs(batches).argsort(kind="stable") if batches else np.zeros(0, np.int64)
    order = order.reshape(step_count, spec.world_size)[generate_permutation(seed, step_count)]
    # Shuffle within each step, or rank `world_size - 1` always gets the highest cost.
    return batches, np.take_along_axis(order, generate_random_bits(seed, order + step_count).argsort(axis=1), axis=1)


def _remove_consumed_items(
    blocks: Iterable[Block], spec: ShardSpec, consumed_count: int, cost: Cost, salt: tuple[int, ...]
) -> tuple[Iterable[Block], PositionMap]:
    """Remove the first `consumed_count` items that `spec` assigned to the ranks. The others stay in stream order."""
    window_index, consumed_step_count = divmod(consumed_count // spec.items_per_step, WINDOW_STEP_COUNT)
    window_size = WINDOW_STEP_COUNT * spec.items_per_step
    blocks = skip_items(blocks, window_index * window_size)
    window: list[Any] = []
    block_remainder: Block = []
    for block in blocks:
        missing_count = window_size - len(window)
        window, block_remainder = window + materialize_block(block[:missing_count]), block[missing_count:]
        if len(window) == window_size:
            break
    _, order = _balance_window(window, spec, cost, hash_values(*salt, window_index))
    is_consumed = np.isin(np.arange(len(window)) // spec.items_per_rank, order[:consumed_step_count])
    remaining_offsets = np.flatnonzero(~is_consumed)

    def map_positions(positions: NDArray[Any]) -> NDArray[Any]:
        clipped_positions = np.minimum(positions, len(remaining_offsets))
        offsets = np.append(remaining_offsets, len(window))[clipped_positions]
        return np.asarray(window_index * window_size + offsets + positions - clipped_positions)

    remaining_items = [window[offset] for offset in remaining_offsets.tolist()]
    return chain([remaining_items, block_remainder], blocks), map_positions


def _restore_positions(shard_block: ShardBlock, spec: ShardSpec, position_maps: list[PositionMap]) -> ShardBlock:
    """Map the positions of `shard_block` to the original stream, where a batch's samples may not be adjacent."""
    shard_block = expand_positions(shard_block) if spec.batch_size else shard_block
    positions = to_array(shard_block.positions)
    if not len(positions) or positions[0] == PADDING_POSITION:
        return shard_block
    for position_map in reversed(position_maps):
        positions = position_map(positions)
    return replace(shard_block, positions=positions)
