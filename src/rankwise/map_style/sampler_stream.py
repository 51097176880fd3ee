"""The index stream of a sampler that must be iterated."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, override
from weakref import WeakSet

from ..checkpoint.snapshot import Cursor, SamplerSnapshot, create_stream_mismatch_error
from ..errors import RankwiseError
from ..index_stream import Block, IndexStream, LazyBlock, RereadableBlocks
from ..progress.provider import IterationProgress
from ..rng.isolation import SAMPLER_LOCK
from ..sampler_state.epoch_applier import EpochApplier
from ..sampler_state.replay import ResumeCheck
from ..sampler_state.sampler_iteration import SamplerCapture, SamplerIteration, create_snapshot
from ..utils.hashing import hash_values
from .epoch_stream import EpochStream, StreamOptions
from .running_checksum import RunningChecksum

_MAX_PREFETCHED_STEPS = 256  # An iteration that has read more steps is not a single-batch one.


@dataclass(frozen=True)
class _Suspension:
    """A sampler's state from just before it was used for another epoch while this one could still be saved."""

    mid_epoch: SamplerCapture | RankwiseError
    at_end: SamplerCapture | RankwiseError
    change_count: int


class SamplerStream(EpochStream):
    """After a single batch, the next iteration can reread this stream instead of iterating the sampler again."""

    def __init__(
        self,
        applier: EpochApplier,
        iteration: SamplerIteration,
        options: StreamOptions,
        check: ResumeCheck | None,
    ) -> None:
        self._applier, self._history, self.iteration = applier, applier.user_sampler.history, iteration
        self._readers: WeakSet[IterationProgress] = WeakSet()
        self._rereadable: RereadableBlocks | None = None
        self._suspension: _Suspension | None = None
        self._is_exhausted = False
        self.is_preview = True  # It was opened to count its items, and no iteration has read it.
        start, step_size = options.iteration.start, options.iteration.step_size
        self._checksum = RunningChecksum(start.position, step_size if options.is_compared else 0)
        self.position_checksums = self._checksum.position_checksums

        def open_stream() -> IndexStream:
            return IndexStream(iteration.iter_blocks(check), iteration.length)

        stream = options.broadcast(start.epoch, open_stream) if options.broadcast else open_stream()
        super().__init__(replace(stream, blocks=self._iter_checked_blocks(iter(stream.blocks))), options)
        self._rereadable, self._stream = RereadableBlocks(self._stream.blocks), replace(self._stream, blocks=[])

    @override
    def _validates_head(self) -> bool:
        start = self.options.iteration.start
        covers_first_block = start.snapshot is not None and "checksum_covers_first_block" in start.snapshot.extra_state
        return covers_first_block or not self.options.iteration.is_prefix

    @property
    @override
    def can_read_ahead(self) -> bool:
        return self.iteration.reader.is_exhausted or not self.iteration.is_stepwise

    @override
    def read(self) -> IndexStream:
        assert self._rereadable is not None
        return replace(self._stream, blocks=iter(self._rereadable))

    @override
    def attach(self, progress: IterationProgress) -> None:
        self._readers.add(progress)
        self.is_preview = False

    @property
    def is_rereadable(self) -> bool:
        if self._rereadable is not None:
            self.update()
        return self._rereadable is not None and self._history.iteration is self.iteration.record

    @property
    def is_finished(self) -> bool:
        """Whether all was read and logged, so that a state from its end describes the sampler as it is now."""
        return self._is_exhausted and self._suspension is None

    @property
    def has_open_reader(self) -> bool:
        return any(reader.is_open for reader in self._readers)

    @override
    def update(self, *, is_exhausted: bool = False) -> None:
        with SAMPLER_LOCK:
            if not self.iteration.record.is_confirmed and (is_exhausted or self._is_beyond_first_batch()):
                self.confirm()
            if is_exhausted and not self._is_exhausted:
                self._is_exhausted, self._suspension = True, None
                if self._history.iteration is self.iteration.record:
                    self._history.record_changes(self._applier.user_sampler.compute_fingerprint())

    @override
    def mark_overtaken(self) -> None:
        self.confirm()
        self._is_exhausted = True

    def _is_beyond_first_batch(self) -> bool:
        options = self.options.iteration
        limit = options.start.position + _MAX_PREFETCHED_STEPS * options.step_size
        return any(not reader.is_single_batch or reader.get_position() >= limit for reader in self._readers)

    def confirm(self) -> None:
        """The iteration counts, so the sampler keeps its changes and the next iteration starts anew."""
        self._rereadable, self.iteration.record.is_confirmed = None, True
        if self._history.iteration is self.iteration.record:
            self._applier.consume_epoch()

    def suspend(self) -> None:
        """The sampler is about to be used for another iteration or epoch. Revert the effects of a single batch."""
        is_needed = self._suspension is None and any(reader.may_be_saved for reader in self._readers)
        captures = (self._try_capture(is_done=False), self._try_capture(is_done=True)) if is_needed else None
        if self.is_rereadable:
            self.iteration.revert_first_read()
            self._rereadable = None
        if captures:
            self._history.record_changes(self._applier.user_sampler.compute_fingerprint())
            self._suspension = _Suspension(*captures, self._history.change_count)

    def _try_capture(self, *, is_done: bool) -> SamplerCapture | RankwiseError:
        try:
            capture = self.iteration.capture_state(is_done=is_done)
        except RankwiseError as error:  # This prevents a save, but not the next iteration.
            return error
        return replace(capture, states=copy.deepcopy(capture.states))

    def resume(self) -> None:
        """The training loop has returned to this iteration, after another one or a call of `len`."""
        if self._suspension is not None:
            self._suspension = None
            self._applier.revert_last_call(only_if_implicit=True)
            self._history.iteration = self.iteration.record
            if self.iteration.record.is_confirmed:
                self._applier.consume_epoch()

    def _iter_checked_blocks(self, blocks: Iterator[Any]) -> Iterator[Block]:
        options, checksum, iteration = self.options.iteration, self._checksum, self.iteration
        start_position, record = options.start.position, iteration.record
        is_validated = not start_position or not options.is_prefix
        while True:
            with SAMPLER_LOCK:
                if self._suspension is not None:
                    self.resume()
                block = self._read_block(blocks) if record.is_confirmed else self._read_unconfirmed_block(blocks)
            if not is_validated and (block is None or checksum.item_count >= start_position):
                is_validated = True
                if checksum.item_count < start_position:
                    difference = f"has {checksum.item_count} items, but the state is at position {start_position}"
                    raise create_stream_mismatch_error(options.start.epoch, difference)
                if not iteration.was_updated and not self._validates_head():
                    self._require_saved_checksum(self._get_checksum_at(start_position))
            if block is None:
                return
            if checksum.needs_pruning:
                checksum.prune_before(self._get_oldest_needed_position())
            is_skipped = options.step_size + len(block) <= checksum.item_count <= start_position
            # A resume must not retain the items that it skips.
            yield LazyBlock(range(len(block))) if is_skipped and not options.reads_ahead else block

    def _read_block(self, blocks: Iterator[Any]) -> Any:
        block = next(blocks, None)
        self._checksum.record_end() if block is None else self._checksum.add_block(block)
        self.iteration.update_record(self._checksum.checksum)
        return block

    def _read_unconfirmed_block(self, blocks: Iterator[Any]) -> Any:
        self.update()
        record = self.iteration.record
        # Workers prefetch several steps for a single batch. Their changes are not the training loop's.
        tracks_changes = bool(record.first_read_names) and not record.is_confirmed and self._history.iteration is record
        if tracks_changes and self._applier.user_sampler.was_changed_externally():
            self.confirm()
        rereadable, self._rereadable = self._rereadable, None  # A sampler that raises must not appear to have ended.
        block = self._read_block(blocks)
        self._rereadable = rereadable
        if tracks_changes and not record.is_confirmed:
            self.iteration.record_own_changes()
        return block

    def _get_oldest_needed_position(self) -> int:
        """A save may go back by one step, to a batch that the training loop did not finish."""
        options = self.options.iteration
        if not options.is_prefix:
            return self._checksum.item_count
        positions = (reader.get_position() - options.step_size for reader in self._readers)
        return max(positions, default=options.start.position)

    def _get_checksum_at(self, position: int) -> str:
        if not self.options.iteration.is_prefix:
            return self.head_checksum
        checksum = self._checksum.get_checksum_before(position)
        return f"{hash_values(checksum, self.length, self.options.layout_checksum):016x}"

    def create_snapshot(self, cursor: Cursor, *, has_open_successor: bool) -> SamplerSnapshot:
        iteration = self.iteration
        if not cursor.position and not cursor.done:
            return iteration.create_start_snapshot()
        capture = self._get_capture(is_done=cursor.done, has_open_successor=has_open_successor)
        if cursor.done:
            return create_snapshot(self._applier, "", capture.states, capture.extra_state)
        unused_items = self._checksum.get_items_from(cursor.position) if iteration.is_stepwise else []
        return iteration.create_mid_epoch_snapshot(capture, self._get_checksum_at(cursor.position), unused_items)

    def _get_capture(self, *, is_done: bool, has_open_successor: bool) -> SamplerCapture:
        suspension, user_sampler = self._suspension, self._applier.user_sampler
        if suspension is not None:
            # Only a prefetcher starts another iteration between the end of this one and its last batch.
            is_overtaken = has_open_successor or self._is_exhausted
            was_updated = suspension.change_count != self._history.change_count or user_sampler.was_changed_externally()
            if not was_updated or (is_overtaken and not user_sampler.has_state_dict):
                capture = suspension.at_end if is_done else suspension.mid_epoch
                if isinstance(capture, RankwiseError):
                    raise capture
                return capture
            if is_overtaken:
                raise RankwiseError(
                    f"{type(user_sampler.sampler).__name__} has changed since the next epoch began to be read ahead, "
                    "so its state at this batch is unknown. Use a new iterator and prefetcher for each epoch, or save "
                    "once the training loop is in the next epoch too."
                )
            self.resume()
        return self.iteration.capture_state(is_done=is_done)
