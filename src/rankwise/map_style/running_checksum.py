"""A running checksum of an index stream, and the stream's most recent items."""

from collections import deque
from typing import Any

from ..distributed.consistency_check import CHECK_INTERVAL_STEPS
from ..errors import RankwiseError
from ..utils.checksums import compute_checksum

_RETAINED_INTERVALS = 4  # Older checksums are kept only at powers of two, for a rank that is far behind.
_PRUNE_INTERVAL_BLOCKS = 64
_MAX_RETAINED_ITEMS = 1 << 16


class RunningChecksum:
    """Retains the blocks that the training loop has not consumed, so the checksum is known at any position in them."""

    def __init__(self, start_position: int, step_size: int) -> None:
        """With a `step_size`, record the checksum 2, 4, 8, ... steps after `start_position`, and at each interval.

        Intervals are counted from the start of the epoch, so that ranks with different start positions share them.
        """
        self.item_count = self.checksum = 0
        self._blocks: deque[tuple[int, int, list[Any]]] = deque()  # Each with the count and the checksum before it.
        self._start_position, self._interval = start_position, CHECK_INTERVAL_STEPS * step_size
        self._next_position = start_position + 2 * step_size if step_size else 0
        self.position_checksums: dict[Any, Any] = {}  # What the ranks compare.

    def add_block(self, block: list[Any]) -> None:
        self._blocks.append((self.item_count, self.checksum, block))
        block_start, offset = self.item_count, 0
        self.item_count += len(block)
        while 0 < (position := self._next_position) <= self.item_count:
            self.checksum = compute_checksum(block[offset : position - block_start], self.checksum)
            self._record_checksum(position)
            offset = position - block_start
        self.checksum = compute_checksum(block[offset:] if offset else block, self.checksum)

    def _record_checksum(self, position: int) -> None:
        self.position_checksums[position] = self.checksum
        interval_index, distance = position // self._interval, position - self._start_position
        if (old_index := interval_index - _RETAINED_INTERVALS) > 0 and old_index.bit_count() > 1:
            self.position_checksums.pop(old_index * self._interval, None)
        self._next_position = min(self._start_position + 2 * distance, (interval_index + 1) * self._interval)

    def record_end(self) -> None:
        self.position_checksums["end"] = [self.item_count, self.checksum]

    @property
    def needs_pruning(self) -> bool:
        blocks = self._blocks
        return len(blocks) % _PRUNE_INTERVAL_BLOCKS == 0 or self.item_count - blocks[0][0] > _MAX_RETAINED_ITEMS

    def prune_before(self, position: int) -> None:
        while len(self._blocks) > 1 and self._blocks[1][0] <= position:
            self._blocks.popleft()

    def get_checksum_before(self, position: int) -> int:
        if position >= self.item_count:
            return self.checksum
        for block_start, checksum, block in reversed(self._blocks):
            if block_start <= position:
                return compute_checksum(block[: position - block_start], checksum)
        raise RankwiseError("two iterators share this iteration, and the other one is further; save from that one")

    def get_items_from(self, position: int) -> list[Any]:
        return [item for block_start, _, block in self._blocks for item in block[max(position - block_start, 0) :]]
