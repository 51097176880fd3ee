"""Which iteration defines the training loop's progress, and where the next one starts.

| event                                  | effect                                                                    |
| -------------------------------------- | ------------------------------------------------------------------------- |
| set_epoch(e)                           | e is explicit; an assignment to the sampler's epoch is, for one iteration |
| load(c)                                | the next cursor is c; an explicit epoch stays only if it is unused        |
| an iteration starts, no explicit epoch | at the next cursor, or at the epoch after it if that is done              |
| an iteration starts, explicit epoch    | at the next cursor if that is in the epoch, or was loaded and is later;   |
|                                        | otherwise at the start of the explicit epoch                              |
| it finishes, or yields two batches     | the next cursor is the following epoch                                    |
| it yields a single batch               | the next cursor is its own start; the third in a row advances, and warns  |
| steps of it are skipped                | the next cursor is after them, and the next iteration takes over its rest |
| it continues after an inner iteration  | it is the training loop, so later inner iterations get their own seeds    |

The next cursor is never stored. It follows from the primary iteration, which is the one that was read last, unless
that is an inner one.
"""

import threading
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import ref

from ..checkpoint.snapshot import Cursor
from ..errors import RankwiseError
from .iteration_state import IterationState
from .provider import IterationRequest, ProviderIteration

# Held while iterations are reordered, which the training loop and its prefetch thread both do. No sampler executes
# under it, so the training loop never waits for a sampler that may itself be waiting for the training loop.
ORDER_LOCK = threading.RLock()


@dataclass(eq=False)
class _Entry[I: IterationState]:
    iteration: I
    start_index: int  # Orders the entries by when they started.
    preceding_single_batch_count: int = 0
    outer: Self | None = None  # The iteration that was running beyond its first batch when this one started.
    is_nested: bool = False  # `outer` was known to be the training loop.
    follows_set_epoch: bool = False
    is_training_loop: bool = False  # It has continued after a later iteration started.
    seen_progress: tuple[int, bool] = (0, False)
    nested_counts: dict[int, int] = field(default_factory=dict)  # Nested iterations at its current position.

    @property
    def is_looping(self) -> bool:
        iteration = self.iteration
        return (
            iteration.is_open
            and iteration.is_beyond_first_batch
            and not (iteration.is_abandoned or iteration.remainder)
        )


class EpochTracker[I: IterationState]:
    def __init__(self, start: Cursor) -> None:
        self._start = start  # The cursor while there is no iteration.
        self._explicit_epoch: int | None = None
        self._explicit_epoch_is_unused = False
        self._explicit_epoch_lasts = True
        self._entries: list[_Entry[I]] = []  # The one that was read last is last.
        self._get_unread_iterator: Callable[[], Any] = type(None)  # The newest iterator, until its first `next`.

    def copy(self, *, with_iterations: bool) -> Self:
        tracker = type(self)(self._start)
        vars(tracker).update(vars(self), _get_unread_iterator=type(None))
        if not with_iterations:
            tracker._start, tracker._entries = self.get_next_cursor(), []
        return tracker

    def set_epoch(self, epoch: int, *, once: bool = False, buffered: Collection[I] = ()) -> None:
        """If a prefetcher makes the call, the training loop continues with the `buffered` iterations."""
        self._update_order()
        self._explicit_epoch, self._explicit_epoch_is_unused, self._explicit_epoch_lasts = epoch, True, not once
        for iteration in self.list_iterations():
            is_closed_single_batch = (
                iteration.is_single_batch and bool(iteration.stage_counts) and not iteration.is_open
            )
            is_superseded = iteration.start.epoch != epoch or is_closed_single_batch
            iteration.is_abandoned = is_superseded and iteration not in buffered

    def clear_used_explicit_epoch(self, minimum_epoch: int = 0) -> None:
        """Under a framework that advances the epoch itself, an explicit epoch holds for one iteration."""
        if not self._explicit_epoch_is_unused:
            self._explicit_epoch = None
            if minimum_epoch > max(self.get_next_cursor().epoch, 0):
                self.set_epoch(minimum_epoch)

    def load(self, cursor: Cursor) -> None:
        for iteration in self.list_iterations():
            if iteration.is_open:
                iteration.cancel()
            iteration.remainder = None
        self._start, self._entries = cursor, []
        self.clear_used_explicit_epoch()

    def expect_iteration(self, iterator: Any) -> None:
        """`iterator` was created, and its iteration will start at its first `next`."""
        self._get_unread_iterator = ref(iterator)

    def get_next_cursor(self, after: I | None = None) -> Cursor:
        """Return where the next iteration starts. A prefetcher that has read all of `after` continues from that."""
        primary = self._get_primary()
        if after is not None:
            cursor = Cursor(after.start.epoch + 1)
        elif primary is None:
            cursor = self._start
        elif remainder := primary.iteration.remainder:
            cursor = remainder.start
            if self._explicit_epoch is None:  # Even if it is done, so that a loop which skips to the end terminates.
                return cursor
        else:
            cursor = (
                primary.iteration.start if self._is_repeated(primary) else Cursor(primary.iteration.start.epoch + 1)
            )
        epoch = self._explicit_epoch
        if epoch is None:
            return Cursor(cursor.epoch + 1) if cursor.done else cursor
        return cursor if cursor.epoch == epoch or (cursor.snapshot and cursor.epoch > epoch) else Cursor(epoch)

    def take_remainder(self, request: IterationRequest) -> ProviderIteration | None:
        """Forget an iteration that a skip has ended. Return its source if the iteration of `request` continues it."""
        with ORDER_LOCK:
            for entry in self._entries:
                iteration = entry.iteration
                if remainder := iteration.remainder:
                    iteration.remainder, self._start = None, remainder.start
                    self._entries = [other for other in self._entries if other.iteration.is_open]
                    for other in self._entries:
                        other.outer = other.outer if other.outer in self._entries else None
                    is_continued = request.start is remainder.start and request.sharder == iteration.sharder
                    return remainder.create_source() if is_continued else None
        return None

    def has_other_explicit_epoch(self, iteration: I) -> bool:
        """Return whether set_epoch has chosen another epoch for an iteration that is yet to start."""
        return self._explicit_epoch_is_unused and self._explicit_epoch != iteration.start.epoch

    def _is_repeated(self, entry: _Entry[I]) -> bool:
        """Return whether the entry is a single-batch iteration whose epoch the next iteration repeats."""
        iteration = entry.iteration
        is_within_limit = entry.preceding_single_batch_count < (2 if iteration.consumer.batch_size else 1)
        may_repeat = is_within_limit or self._explicit_epoch is not None or not iteration.count_consumed()
        return iteration.is_single_batch and may_repeat

    def follows_single_batch(self) -> bool:
        """Return whether the iteration that was read last, if any, should leave no effect on the sampler."""
        self._update_order()
        latest = next((entry for entry in reversed(self._entries) if not entry.is_nested), None)
        if latest is None:
            return True
        is_left_for_other_epoch = latest.iteration.is_abandoned and self._explicit_epoch != latest.iteration.start.epoch
        return self._is_repeated(latest) and not (latest.follows_set_epoch and is_left_for_other_epoch)

    def reserve_nested_index(self) -> tuple[I, int] | None:
        """If an iteration that starts now is inside the training loop, return that loop's and a counter."""
        outer = self._get_known_training_loop()
        if outer is None:
            return None
        position = outer.iteration.get_position()
        outer.nested_counts = {position: outer.nested_counts.get(position, 0) + 1}
        return outer.iteration, outer.nested_counts[position]

    def _get_known_training_loop(self) -> _Entry[I] | None:
        primary = self._get_primary()
        is_known = primary and primary.is_training_loop and primary.is_looping and not primary.iteration.all_consumed
        return primary if is_known else None

    def add_iteration(self, iteration: I, *, is_nested: bool, is_ahead: bool) -> None:
        """`is_ahead` means that a prefetcher started it while the training loop is in an earlier iteration."""
        primary = self._get_primary()
        entry = _Entry(iteration, 1 + max((entry.start_index for entry in self._entries), default=0))
        entry.is_nested, entry.follows_set_epoch = is_nested, self._explicit_epoch_is_unused
        if primary and not is_ahead:
            entry.outer = primary if primary.is_looping else None
            if primary.iteration.is_single_batch:
                has_batch = bool(primary.iteration.count_consumed())
                entry.preceding_single_batch_count = primary.preceding_single_batch_count + has_batch
                if not self._is_repeated(primary):
                    warnings.warn(
                        "several iterations in a row stopped after one batch, so rankwise advances to a new epoch. If "
                        "not every rank did this, the ranks are now in different epochs. Call set_epoch before each "
                        "iteration to choose the epoch.",
                        stacklevel=2,
                    )
        trainer = None if iteration.consumer.is_trainer else self._get_trainer_entry()
        with ORDER_LOCK:
            kept = [
                old for old in self._entries if old.iteration.is_open or old is trainer or (is_ahead and old is primary)
            ]
            for old in kept:
                old.outer = old.outer if old.outer in kept else None
            self._entries = [entry, *kept] if is_ahead else [*kept, entry]
        if not is_nested:
            is_kept = self._explicit_epoch is not None and self._explicit_epoch_lasts
            self._explicit_epoch, self._explicit_epoch_is_unused = iteration.start.epoch if is_kept else None, False
        self._get_unread_iterator = type(None)

    def release_outer(self, iteration: I) -> None:
        """A variable kept the previous prefetcher's iteration open while the one for `iteration` was built."""
        for entry in self._entries:
            if entry.iteration is iteration and entry.outer and not entry.outer.iteration.is_open:
                entry.outer = None

    def record_read(self, iteration: I) -> bool:
        """Return whether reads of `iteration` alternate with those of another one."""
        if len(self._entries) > 1 and self._entries[-1].iteration is not iteration:
            self._update_order()
            return True
        return False

    def duplicates_training_loop(self, iteration: I) -> bool:
        """Return whether `iteration` yields the same batches as an older one that has continued since it started."""
        self._update_order()
        entry = next((entry for entry in self._entries if entry.iteration is iteration), None)
        return entry is not None and any(
            other.is_training_loop
            and other.is_looping
            and not other.iteration.all_consumed
            and other.start_index < entry.start_index
            and (other.iteration.epoch_seed, other.iteration.start.position)
            == (iteration.epoch_seed, iteration.start.position)
            for other in self._entries
        )

    def _update_order(self) -> None:
        """Of several iterations that were read since the last update, assume that the oldest was read last."""
        with ORDER_LOCK:
            for entry in self._entries[::-1]:
                iteration = entry.iteration
                progress = iteration.count_consumed(), iteration.is_exhausted and bool(iteration.stage_counts)
                if progress != entry.seen_progress:
                    entry.seen_progress, iteration.is_abandoned = progress, False
                    if entry is not self._entries[-1]:
                        entry.is_training_loop |= self._entries[-1].start_index > entry.start_index
                        self._entries = [*(other for other in self._entries if other is not entry), entry]

    def _get_primary(self) -> _Entry[I] | None:
        self._update_order()
        trainer = self._get_trainer_entry()
        if trainer and trainer.iteration.is_open and not trainer.iteration.is_abandoned:
            return trainer
        for entry in self._entries:
            if entry.iteration.remainder:
                return entry
        if not self._entries:
            return None
        latest = self._entries[-1]
        outer = latest.outer
        if outer is None or (latest.iteration.is_beyond_first_batch and not latest.is_nested):
            return latest
        # torch's workers start an iteration inside `iter`, while the variable that it is assigned to holds the old one.
        has_replaced_outer = (
            latest.iteration.is_open and not latest.iteration.stage_counts and not outer.iteration.is_open
        )
        return latest if not latest.is_nested and (has_replaced_outer or outer.iteration.is_abandoned) else outer

    def _get_trainer_entry(self) -> _Entry[I] | None:
        return next((entry for entry in reversed(self._entries) if entry.iteration.consumer.is_trainer), None)

    def discard_all_but_trainer_iteration(self) -> None:
        """Forget the iterations that a trainer's hooks or validation made inside its own."""
        trainer = self._get_trainer_entry()
        if trainer and self._explicit_epoch == trainer.iteration.start.epoch:
            self._entries, self._get_unread_iterator = [trainer], type(None)

    def list_iterations(self) -> list[I]:
        """Return the open iterations and the latest one. The one that was read last is first."""
        self._update_order()
        return [entry.iteration for entry in reversed(self._entries)]

    def get_primary_iteration(self) -> I | None:
        primary = self._get_primary()
        return primary.iteration if primary else None

    def get_running_iteration(self) -> I | None:
        """Return the training loop's open iteration, also after a single-batch iteration inside its first step."""
        primary = self.get_primary_iteration()
        if primary is None or primary.is_running:
            return primary
        same_epoch = (
            it for it in self.list_iterations() if primary.is_single_batch and it.start.epoch == primary.start.epoch
        )
        return next((iteration for iteration in same_epoch if iteration.is_running), None)

    def get_progress_to_save(self, *, prefers_unread_iterator: bool = False) -> I | Cursor:
        """Return the iteration whose progress a state records, or the cursor if the next iteration is yet to start."""
        primary = self._get_primary()
        if primary is None:
            return self._start if self._explicit_epoch is None else self.get_next_cursor()
        iteration, latest = primary.iteration, self._entries[-1]
        has_unread_iterator = self._get_unread_iterator() is not None
        if iteration.is_abandoned or (has_unread_iterator and (prefers_unread_iterator or not iteration.is_open)):
            return self.get_next_cursor()
        rivals = [entry for entry in self._entries if primary not in (entry, entry.outer) and entry.is_looping]
        if latest.is_nested and latest is not primary and (latest.is_looping or latest.iteration.all_consumed):
            rivals.append(latest)
        if not iteration.consumer.is_trainer and any(
            rival.iteration.get_cursor() != iteration.get_cursor() for rival in rivals
        ):
            raise RankwiseError(
                "two iterators of this loader have each yielded several batches, and the older one is still open, so "
                "it is not clear which is the training loop. Save after the training loop's next batch, delete the "
                "iterator that you no longer need, or use a second loader for the other iteration."
            )
        return iteration
