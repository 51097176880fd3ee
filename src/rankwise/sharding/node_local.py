"""The layout that assigns a rank only the indices with `index % local_world_size == local_rank`.

The indices of each local rank are assigned to the nodes round-robin.
"""

from collections.abc import Callable, Iterator
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from ..errors import RankwiseError
from ..index_stream import BLOCK_SIZE, IndexStream, LazyBlock, iter_growing_ranges, to_array
from .layout import FixedLayout, IterationStart
from .spec import PADDING_POSITION, ShardBlock, ShardSpec, get_even_slice

# In a stream with no length, it is an error if a local rank has no index after this many items.
MAX_SCANNED_ITEMS = 1 << 24


class NodeLocal(FixedLayout):
    name = "node_local"
    is_node_local = True
    shape_description = "(world_size, local_world_size)"

    @override
    def iter_shard_blocks(self, stream: IndexStream, spec: ShardSpec, start: IterationStart) -> Iterator[ShardBlock]:
        skip_count = start.position // spec.world_size
        for block in _iter_whole_shard(stream, spec):
            yield ShardBlock(
                block.items[skip_count:], block.positions[skip_count:], peers_continue=block.peers_continue
            )
            skip_count = max(0, skip_count - len(block.items))

    @override
    def count_steps(self, length: int, spec: ShardSpec, open_stream: Callable[[], IndexStream]) -> int:
        """Count the indices of each local rank. This reads the stream, unless it is a permutation."""
        stream, local_world_size = open_stream(), spec.local_world_size
        if stream.is_permutation:
            slices = [get_even_slice(length, local_world_size, local_rank) for local_rank in range(local_world_size)]
            return _count_rank_steps(np.array([rank_slice.stop - rank_slice.start for rank_slice in slices]), spec)
        index_counts = np.zeros(local_world_size, np.int64)
        for indices in _iter_index_arrays(stream):
            index_counts += np.bincount(indices % local_world_size, minlength=local_world_size)
            if index_counts.sum() > 2 * length + BLOCK_SIZE:  # An infinite sampler with a nominal length.
                return spec.count_steps(length)
        return _count_rank_steps(index_counts, spec)

    @override
    def get_shape(self, spec: ShardSpec) -> list[int]:
        return [spec.world_size, spec.local_world_size]


def _count_rank_steps(index_counts: NDArray[Any], spec: ShardSpec) -> int:
    """Return this rank's step count, given the number of indices of each local rank."""
    node_rank, local_rank = divmod(spec.rank, len(index_counts))
    index_count = {"pad": index_counts.max(), "drop": index_counts.min(), "uneven": index_counts[local_rank]}[spec.tail]
    return ShardSpec(node_rank, spec.world_size // len(index_counts), spec.tail).count_steps(int(index_count))


def _iter_whole_shard(stream: IndexStream, spec: ShardSpec) -> Iterator[ShardBlock]:
    local_world_size = spec.local_world_size
    node_rank, local_rank = divmod(spec.rank, local_world_size)
    node_count = spec.world_size // local_world_size
    index_counts = np.zeros(local_world_size, np.int64)
    padding_indices = pending_indices = pending_positions = np.zeros(0, np.int64)
    yielded_count = 0
    for indices in _iter_index_arrays(stream):
        local_rank_offsets = np.flatnonzero(indices % local_world_size == local_rank)
        shard_offsets = local_rank_offsets[(node_rank - index_counts[local_rank]) % node_count :: node_count]
        padding_indices = np.append(padding_indices, indices[local_rank_offsets[: BLOCK_SIZE - len(padding_indices)]])
        pending_indices = np.append(pending_indices, indices[shard_offsets])
        pending_positions = np.append(pending_positions, shard_offsets + index_counts.sum())
        index_counts += np.bincount(indices % local_world_size, minlength=local_world_size)
        if stream.length is None and index_counts.sum() > MAX_SCANNED_ITEMS:
            _validate_index_counts(index_counts)
        ready_count = min(len(pending_indices), _count_rank_steps(index_counts, spec) - yielded_count)
        yield ShardBlock(pending_indices[:ready_count].tolist(), pending_positions[:ready_count])
        pending_indices, pending_positions = pending_indices[ready_count:], pending_positions[ready_count:]
        yielded_count += ready_count
    if spec.tail != "uneven" and index_counts.sum() >= (1 if spec.tail == "pad" else spec.world_size):
        _validate_index_counts(index_counts)
    if padding_count := _count_rank_steps(index_counts, spec) - yielded_count:
        padding_items = padding_indices.take(np.arange(padding_count) * node_count + node_rank, mode="wrap").tolist()
        yield ShardBlock(padding_items, np.full(padding_count, PADDING_POSITION))
    peers_continue = spec.tail == "uneven" and yielded_count * node_count < int(index_counts.max())
    yield ShardBlock([], range(0), peers_continue=peers_continue)


def _validate_index_counts(index_counts: NDArray[Any]) -> None:
    if not index_counts.all():
        local_rank = index_counts.argmin()
        raise RankwiseError(
            f"layout='node_local' has nothing for local rank {local_rank}: the sampler yielded no index with "
            f"index % {len(index_counts)} == {local_rank}. Pass another layout, or tail='uneven'."
        )


def _iter_index_arrays(stream: IndexStream) -> Iterator[NDArray[Any]]:
    for block in stream.blocks:
        for offsets in iter_growing_ranges(block, range(len(block))):
            items = (
                block.compute_at(to_array(offsets))
                if isinstance(block, LazyBlock)
                else block[offsets.start : offsets.stop]
            )
            if not all(hasattr(item, "__index__") and not np.ndim(item) for item in items[:1]):
                raise TypeError(
                    f"layout='node_local' needs integer indices, but the sampler yielded {items[0]!r:.60}. "
                    "Pass another layout."
                )
            yield np.asarray(items, np.int64)
