"""The rest of an iteration after skipped steps.

A skip ends the iteration as a load does, and the next one starts at a later cursor. It continues reading the same
blocks, because a sampler that iteration mutates would not yield them a second time.
"""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import override

from ..checkpoint.snapshot import Cursor
from ..errors import RankwiseError
from ..sharding.spec import ShardBlock
from .provider import ProviderIteration


class _BlockQueue(Iterator[ShardBlock]):
    """Yields the blocks in `pending`, and then those of `blocks`."""

    def __init__(self, blocks: Iterator[ShardBlock]) -> None:
        self._blocks, self.pending = blocks, deque[ShardBlock]()

    @override
    def __next__(self) -> ShardBlock:
        return self.pending.popleft() if self.pending else next(self._blocks)


class Remainder:
    """What an iteration has not yielded to the training loop, and the cursor from which the next one yields it."""

    def __init__(self, source: ProviderIteration, item_count: int, loaded_blocks: list[ShardBlock] | None) -> None:
        """`loaded_blocks` were read from `source` and follow its first `item_count` items.

        If they are None, no block is read, and the provider opens the next iteration at `start`.
        """
        self._source = source
        self.item_count = item_count  # This rank's items that were consumed or skipped.
        self.start = source.start  # The cursor of the next iteration.
        self._blocks: _BlockQueue | None = None
        if loaded_blocks is not None:
            self._blocks = source.blocks if isinstance(source.blocks, _BlockQueue) else _BlockQueue(source.blocks)
            self._blocks.pending.extendleft(reversed(loaded_blocks))

    def skip_items(self, count: int) -> None:
        if self.start.done:
            return
        source, stop = self._source, self.item_count + count
        is_done = False
        try:
            if self._blocks is None:
                self.item_count = stop
            else:
                is_done = self._discard_items(self._blocks, stop)
        finally:  # If the sampler raises, the items before that stay skipped.
            self.start = Cursor(source.start.epoch, done=True) if is_done else source.get_cursor(self.item_count)
        source.update(is_exhausted=is_done)
        with suppress(RankwiseError):  # This prevents a save, but not the next iteration.
            self.start = replace(self.start, snapshot=copy.deepcopy(source.create_snapshot(self.start)))

    def _discard_items(self, blocks: _BlockQueue, stop: int) -> bool:
        """Advance `item_count` to `stop`. Return whether the epoch is known to have ended on all ranks by then."""
        source, peers_continue = self._source, False
        while self.item_count < stop or blocks.pending or source.can_read_ahead or stop == source.reported_item_count:
            if (block := next(blocks, None)) is None:
                if self.item_count < stop or not peers_continue:
                    return True
                break
            peers_continue |= block.peers_continue
            count = min(len(block.items), stop - self.item_count)
            self.item_count += count
            if count < len(block.items):
                blocks.pending.appendleft(_remove_first_items(block, count))
                break
        if peers_continue:
            blocks.pending.appendleft(ShardBlock([], range(0), peers_continue=True))
        return False

    def create_source(self) -> ProviderIteration | None:
        """Return the source of an iteration that begins at `start`, or None if the provider must open one."""
        if self._blocks is None or self.start.done:
            return None
        source = copy.copy(self._source)
        source.start, source.blocks = self.start, self._blocks
        if source.reported_item_count is not None:
            source.reported_item_count -= self.item_count
        return source


def _remove_first_items(block: ShardBlock, count: int) -> ShardBlock:
    position_count = sum(map(len, block.items[:count])) if block.has_sample_positions else count
    offsets = block.offsets and block.offsets[count:]
    return replace(block, items=block.items[count:], positions=block.positions[position_count:], offsets=offsets)
