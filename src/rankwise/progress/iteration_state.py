"""One iteration on one rank, and how much of it the training loop has consumed."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from operator import length_hint
from typing import Any
from weakref import ref

from ..checkpoint.snapshot import Cursor
from ..rng.epoch_seed import EpochSeed
from ..sharding.options import Sharder
from ..sharding.spec import ShardBlock
from .consumer_info import ConsumerInfo
from .provider import ProviderIteration
from .remainder import Remainder


class IterationState:
    """Yields a rank's items, and computes the cursor from how many have reached the training loop.

    Items pass through the loader and then possibly a prefetcher. The BatchCounter of each has an entry in
    `stage_counts`. For any other consumer, `consumer` says how many batches it buffers.
    """

    def __init__(
        self, start: Cursor, seed: int, sharder: Sharder, source: ProviderIteration | None, consumer: ConsumerInfo
    ) -> None:
        """`source` is None if the epoch is done."""
        self.start, self.epoch_seed = start, EpochSeed(seed, start.epoch)
        self.sharder, self.source, self.consumer = sharder, source, consumer
        self.blocks: Iterator[ShardBlock] | None = source.blocks if source else iter(())
        self.stage_counts: list[int] = []
        self.exhausted_stage_count = 0  # How many stages have requested an item after the last one.
        self.item_count: int | None = None  # This rank's total, once the end is known.
        self.failed_batch_count = 0  # Batches that raised, after the last consumed one.
        self.is_abandoned = False  # set_epoch chose another epoch, and this iteration has not been read since.
        self.is_cancelled = False  # After a load or a skip, its consumer must start another iteration.
        self.remainder: Remainder | None = None  # From a skip until the next iteration starts.
        self.reading_thread = self.consuming_thread = threading.current_thread()
        self.next_check_batch_count = sys.maxsize
        self.batch_log: Any = None
        self.get_owner: Callable[[], Any] = lambda: None
        self._get_loader_iterator: Callable[[], Any] = lambda: None  # The owner of the first stage.
        self._current_items: Iterator[Any] = iter(())
        self._next_items: list[Any] = []  # The block after the current one, once it has been read.
        self._loaded_count = 0  # The items up to the end of the current block.
        self._peers_continue = False
        if source:
            source.attach(self)

    def check(self, batch_count: int, *, is_end: bool = False) -> None:
        """Called after `next_check_batch_count` batches, and at the end."""

    def add_stage(self, owner: Any) -> int:
        """Return the index in `stage_counts` at which `owner` counts."""
        if not self.stage_counts:
            self._get_loader_iterator = ref(owner)
        self.stage_counts.append(0)
        self.set_owner(owner)
        return len(self.stage_counts) - 1

    def set_owner(self, owner: Any) -> None:
        """The iteration is open for as long as `owner` is alive."""
        self.get_owner = ref(owner)

    def iter_item_chunks(self, *, runs_checks: bool) -> Iterator[Iterator[Any]]:
        """Yield the items as iterators to be chained, so that no Python code executes for most items."""
        batch_size = self.consumer.batch_size or 1
        while not self.is_cancelled and self._read_next_block():
            self._current_items, self._next_items = iter(self._next_items), []
            items = self._current_items
            self._loaded_count += length_hint(items)
            while runs_checks and not self.is_cancelled:
                batch_count = self.count_consumed_batches()
                count_until_check = (self.next_check_batch_count - batch_count) * batch_size
                if count_until_check >= length_hint(items):
                    break
                if count_until_check > 0:
                    yield islice(items, count_until_check)
                else:
                    self.check(batch_count)
            source = self.source
            if source and (self._loaded_count == source.reported_item_count or source.can_read_ahead):
                # The last item of the iteration should be known as such when it is yielded.
                yield islice(items, max(length_hint(items) - 1, 0))
                if not self.is_cancelled:
                    self._read_next_block()
            yield items

    def cancel(self) -> None:
        self.is_cancelled = True
        if not self.stage_counts:  # The consumer is torch's loader, which must not get the rest of the block.
            deque(self._current_items, maxlen=0)

    def skip_items(self, count: int, *, reads_blocks: bool) -> None:
        """Cancel this iteration, and prepare the next one to start `count` items later. See Remainder."""
        assert self.source is not None
        if self.remainder is None:
            consumed_count = self.count_consumed() + self.failed_batch_count
            loaded_blocks = self._list_loaded_blocks(consumed_count) if reads_blocks else None
            self.remainder = Remainder(self.source, consumed_count, loaded_blocks)
            self.cancel()
        self.remainder.skip_items(count)

    def _list_loaded_blocks(self, start: int) -> list[ShardBlock]:
        """Return the items from index `start` on that have been read from `blocks`."""
        indices = range(start, self._loaded_count + len(self._next_items))
        return [*map(self.batch_log.get_batch, indices), ShardBlock([], range(0), peers_continue=self._peers_continue)]

    def _read_next_block(self) -> bool:
        """Read the items after the current ones, unless they have been read already."""
        if not self._next_items and self.item_count is None and self.blocks is not None:
            blocks, self.blocks = self.blocks, None  # After an error, the end stays unknown.
            for block in blocks:
                self._peers_continue |= block.peers_continue
                if block.items:
                    self._next_items, self.blocks = block.items, blocks
                    break
            else:
                self.item_count = self._loaded_count
        return bool(self._next_items)

    def has_next(self, *, read_ahead: bool) -> bool | None:
        """Return whether a batch follows the current one, or None if that requires `read_ahead`."""
        if self.count_consumed() < self._loaded_count or self._next_items or self.item_count is not None:
            return not self.all_consumed
        return self._read_next_block() if read_ahead else None

    def count_yielded(self) -> int:
        """Return the number of items that were given to torch."""
        return self._loaded_count - length_hint(self._current_items)

    def count_consumed(self, *, with_buffers: bool = False) -> int:
        """Return the number of items that have reached the training loop or, `with_buffers`, the consumer's buffers."""
        count = self.stage_counts[-1] if self.stage_counts else self.count_yielded()
        buffered_count = 0 if with_buffers else self.consumer.count_buffered_batches()
        return self._subtract_batches(count, buffered_count) if buffered_count else count

    def count_consumed_batches(self) -> int:
        return self._to_batch_count(self.count_consumed())

    def _to_batch_count(self, item_count: int) -> int:
        batch_size = self.consumer.batch_size or 1
        return item_count // batch_size if self.consumer.drop_last else -(-item_count // batch_size)

    def _subtract_batches(self, item_count: int, batch_count: int) -> int:
        return max(self._to_batch_count(item_count) - batch_count, 0) * (self.consumer.batch_size or 1)

    def count_consumed_or_skipped(self) -> int:
        return self.remainder.item_count if self.remainder else self.count_consumed()

    def get_position(self) -> int:
        return self.start.position + self.count_consumed_or_skipped() * self.sharder.stride

    @property
    def all_yielded(self) -> bool:
        return self.item_count is not None and self.count_yielded() >= self.item_count

    @property
    def all_loaded(self) -> bool:
        """The loader has output its last batch, which a prefetcher may still buffer."""
        return self.exhausted_stage_count > 0 or self.stage_counts[0] == self.item_count

    @property
    def all_consumed(self) -> bool:
        return self.item_count is not None and self.count_consumed() >= self.item_count

    @property
    def is_exhausted(self) -> bool:
        """The training loop has requested an item after the last one."""
        return self.exhausted_stage_count >= max(len(self.stage_counts), 1)

    @property
    def is_open(self) -> bool:
        """The training loop may still read more."""
        if self.is_cancelled:
            return self.remainder is not None
        if self.is_exhausted:
            consumer = self.consumer
            return not self.all_consumed and consumer.count_buffered_batches() > 0 and consumer.is_attached()
        # Workers may start an iteration during one prefetcher's epoch, and the next prefetcher reads it.
        is_unread = self._get_loader_iterator() is not None and not self.stage_counts[0]
        return is_unread or self.get_owner() is not None

    @property
    def is_running(self) -> bool:
        """Only a BatchCounter shows that the training loop is still processing the last batch."""
        return not self.is_abandoned and self.is_open and (bool(self.stage_counts) or not self.all_consumed)

    @property
    def may_be_saved(self) -> bool:
        return not (self.is_abandoned or self.is_cancelled) and (self.is_open or not self.all_consumed)

    @property
    def is_beyond_first_batch(self) -> bool:
        return self.all_consumed or self.count_consumed_batches() > 1 or self.remainder is not None

    @property
    def is_single_batch(self) -> bool:
        """If the training loop's batches are unknown, any unfinished iteration may be a single-batch one."""
        return not (self.is_beyond_first_batch if self.consumer.batch_size else self.all_consumed)

    def get_cursor(self, unprocessed_batch_count: int = 0, *, with_buffers: bool = False) -> Cursor:
        """Return the cursor as it was `unprocessed_batch_count` batches ago."""
        count = self.count_consumed(with_buffers=with_buffers)
        if self.remainder:  # A training loop may have updated the sampler since the skip's snapshot.
            return replace(self.remainder.start, snapshot=None) if count else self.remainder.start
        if unprocessed_batch_count:
            count = self._subtract_batches(count, unprocessed_batch_count)
        if self.source is None:
            return self.start
        if self.item_count is not None and count >= self.item_count and (self.is_exhausted or not self._peers_continue):
            return Cursor(self.start.epoch, done=True)
        return self.source.get_cursor(count)
