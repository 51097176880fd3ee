"""The parameters that define one rank's shard, and the blocks in which a layout yields that shard."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

TAILS = ("pad", "fill", "drop", "uneven")
PADDING_POSITION = -1  # The position of a padding item, which only equalizes the step counts of the ranks.


@dataclass(frozen=True)
class ShardSpec:
    rank: int
    world_size: int
    tail: str = "pad"  # Never "fill", which completes the batches that a layout yields under "pad".
    batch_size: int | None = None  # Shard batches of this many items. None shards single items.
    drop_last: bool = False  # Drop the last batch if it is incomplete.
    splits_last_step: bool = False  # Batch boundaries are arbitrary, so the last step may be split across the ranks.
    local_world_size: int = 1  # The number of ranks per node. Only node-local layouts use it.

    @property
    def items_per_rank(self) -> int:
        return self.batch_size or 1

    @property
    def items_per_step(self) -> int:
        """The number of positions that all ranks together consume in one step."""
        return self.world_size * self.items_per_rank

    def count_batches(self, length: int) -> int:
        """Return the number of batches (items, if `batch_size` is None) in a stream of `length` items."""
        return length // self.items_per_rank if self.drop_last else -(-length // self.items_per_rank)

    def count_steps(self, length: int) -> int:
        """Return this rank's step count for a stream of `length` items."""
        step_count, remainder = divmod(self.count_batches(length), self.world_size)
        return step_count + (remainder > {"pad": 0, "uneven": self.rank, "drop": remainder}[self.tail])


@dataclass
class ShardBlock:
    """Consecutive steps of one rank."""

    items: list[Any]
    # The position of each item, or of a batch's first item. Sorting by (position, rank) restores the stream order.
    positions: range | NDArray[Any]
    offsets: list[int] | None = None  # For batches that are split across ranks: the start of this rank's slice of each.
    has_sample_positions: bool = False  # `positions` has one entry per sample instead of one per item.
    peers_continue: bool = False  # This rank has no more steps, but a peer rank does.


def get_even_slice(total: int, slice_count: int, index: int) -> slice:
    """Split range(total) into `slice_count` near-equal slices, longest first, and return the one at `index`."""
    size, remainder = divmod(total, slice_count)
    start = index * size + min(index, remainder)
    return slice(start, start + size + (index < remainder))
