"""What a loader knows about the prefetcher around it, and about the thread of the training loop."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, override
from weakref import ref

from ..errors import RankwiseError
from ..utils.pickling import ProcessLocalIterator
from .batch_counter import BatchCounter, count_buffered
from .epoch_tracker import ORDER_LOCK, EpochTracker
from .iteration_state import IterationState

_MAX_PREFETCH_DEPTH = 8  # Of a prefetcher with no thread. More untracked batches were consumed by the training loop.


class PrefetchTracker[I: IterationState]:
    def __init__(self, epochs: EpochTracker[I]) -> None:
        self._epochs = epochs
        self.training_thread_id: int | None = threading.get_ident()  # The last thread that did more than iterate.
        self._get_iterator: Callable[[], TrackedIterator[I] | None] = type(None)
        # Many prefetchers start reading in their constructor, before `track` is called.
        self._recent_iterations: list[I] = []

    def record_calling_thread(self) -> None:
        """The caller is the training loop, unless `track` has shown that to be another thread."""
        primary, iterator = self._epochs.get_primary_iteration(), self._get_iterator()
        if self.training_thread_id is None or not (primary and primary.is_running):
            self.training_thread_id = iterator.counter.thread.ident if iterator else threading.get_ident()

    def is_in_prefetch_thread(self) -> bool:
        return self.training_thread_id not in (None, threading.get_ident())

    def get_counter_of_caller(self) -> BatchCounter[I] | None:
        """Return the tracked prefetcher's counter if that prefetcher is the caller."""
        iterator = self._get_iterator()
        is_caller = iterator and (iterator.is_reading or threading.current_thread() is not iterator.counter.thread)
        return iterator.counter if iterator and is_caller else None

    def list_buffered_iterations(self) -> list[I]:
        """Return the iterations that the training loop has yet to finish, if the caller is its prefetcher."""
        counter = self.get_counter_of_caller()
        return [iteration for iteration, _ in list(counter.stages) if iteration.is_open] if counter else []

    def add_iteration(self, iteration: I) -> None:
        recent = [old for old in self._recent_iterations if _may_be_buffered(old, self.training_thread_id)]
        outdated = [old for old in recent if old.stage_counts[0] or not old.is_open][:-2]
        self._recent_iterations = [*(old for old in recent if old not in outdated), iteration]

    def track(self, batches: Iterable[Any]) -> Iterator[Any]:
        with ORDER_LOCK:
            self.training_thread_id = threading.get_ident()
            iterator = TrackedIterator(batches, self._epochs, list(map(_Progress.record, self._recent_iterations)))
            self._get_iterator = ref(iterator)
        return iterator


def _count_untracked(iteration: IterationState) -> int:
    return iteration.stage_counts[0] - sum(iteration.stage_counts[1:])


def _may_be_buffered(iteration: IterationState, training_thread_id: int | None) -> bool:
    is_threaded = iteration.reading_thread.ident != training_thread_id
    count = _count_untracked(iteration)
    return not iteration.is_cancelled and (
        iteration.is_open or (count > 0 and (is_threaded or count <= _MAX_PREFETCH_DEPTH))
    )


def _create_extra_batch_error() -> RankwiseError:
    return RankwiseError(
        "the argument of track yielded more batches than the loader has; "
        "pass an iterable that yields each of this loader's batches once, in order"
    )


class _Progress(NamedTuple):
    """An iteration as it was when `track` was called."""

    iteration: Any
    loaded_count: int
    was_exhausted: bool
    was_tracked: bool

    @classmethod
    def record(cls, iteration: IterationState) -> "_Progress":
        counts = iteration.stage_counts
        return cls(iteration, counts[0], iteration.exhausted_stage_count > 0, len(counts) > 1)


class TrackedIterator[I: IterationState](ProcessLocalIterator):
    """Yields the batches of a prefetcher, and counts each as consumed when the training loop receives it."""

    def __init__(self, batches: Iterable[Any], epochs: EpochTracker[I], earlier: list[_Progress]) -> None:
        self._batches, self._epochs, self._earlier = batches, epochs, earlier
        self._iterator: Iterator[Any] | None = None
        self.counter = BatchCounter(self, epochs)
        self.is_reading = False
        self._read_ahead_batches = deque[Any]()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    @override
    def __next__(self) -> Any:
        while True:
            batch = self._read_ahead_batches.popleft() if self._read_ahead_batches else self._read_batch()
            iteration = self.counter.count_batch()
            if iteration is None:
                raise _create_extra_batch_error()
            if not iteration.is_cancelled:  # Batches that were buffered before a load are discarded.
                self._epochs.record_read(iteration)
                iteration.consuming_thread, iteration.consumer.buffer_counters = self.counter.thread, []
                return batch

    def read_ahead(self) -> Any:
        """Return a batch that a later `next` will return again. It does not count as consumed until then."""
        self._read_ahead_batches.append(batch := self._read_batch())
        return batch

    def find_newest_batch(self) -> tuple[I, int]:
        """Return the iteration and the index of the last batch that the loader has output, which must be buffered."""
        for iteration, stage_index in reversed(self.counter.stages):
            if count_buffered(iteration, stage_index):
                return iteration, iteration.stage_counts[0] - 1
        raise _create_extra_batch_error()

    @property
    def is_cancelled(self) -> bool:
        """A load or a skip has ended the latest iteration that passed through this iterator."""
        return self.counter.newest is not None and self.counter.newest.is_cancelled

    def discard_read_ahead_batches(self) -> None:
        while self._read_ahead_batches:
            next(self)

    def has_next_in(self, iteration: I) -> bool:
        """Return whether the next batch belongs to `iteration`. A prefetcher may continue into the next epoch."""
        if not self._read_ahead_batches:
            with suppress(StopIteration):
                self.read_ahead()
        return count_buffered(iteration, 1) > 0

    def _read_batch(self) -> Any:
        self.is_reading = True
        try:
            if self._iterator is None:
                self._iterator = iter(self._batches)
            batch = next(self._iterator)
        except StopIteration:
            self.counter.mark_exhausted()
            for iteration in [*(stage[0] for stage in self.counter.stages), *(old.iteration for old in self._earlier)]:
                if iteration.item_count == 0:  # It has no batch that would show the consuming thread.
                    iteration.consuming_thread = self.counter.thread
            raise
        finally:
            self.is_reading = False
        if self._earlier:
            with ORDER_LOCK:
                self._adopt_earlier_iterations()
        return batch

    def _adopt_earlier_iterations(self) -> None:
        """Find the iteration of the first batch. It is the newest that had output when `track` was called, or later."""
        later = [_Progress(iteration, 0, False, False) for iteration, _ in self.counter.stages]
        candidates = [*self._earlier, *later]
        with_output = [progress for progress in candidates if progress.iteration.stage_counts[0]]
        if not with_output:
            return
        reading_thread = with_output[-1].iteration.reading_thread
        same_thread = [progress for progress in with_output if progress.iteration.reading_thread is reading_thread]
        advanced = (progress for progress in same_thread if progress.iteration.stage_counts[0] > progress.loaded_count)
        first = next(advanced, same_thread[-1])
        if first is not same_thread[0] and self._may_precede(same_thread[same_thread.index(first) - 1], first):
            raise RankwiseError(
                "the loader output the last batches of an epoch just before track was called, so rankwise cannot tell "
                "whether the training loop consumed them or the prefetcher buffers them. Read every epoch through "
                "track, and pass it a generator that builds the prefetcher: "
                "`def batches(): yield from Prefetcher(loader)`"
            )
        for progress in reversed(self._earlier[candidates.index(first) :]):
            self.counter.prepend(progress.iteration)
        self._earlier = []

    def _may_precede(self, previous: _Progress, first: _Progress) -> bool:
        """Return whether the prefetcher may have crossed from `previous` to `first`, and still buffers its batches."""
        iteration = previous.iteration
        if not (iteration.all_loaded and _count_untracked(iteration)):
            return False
        if iteration.reading_thread is not self.counter.thread:
            return True
        crossed_before_track = first.loaded_count > 0 and previous.was_tracked == first.was_tracked
        crossed_since = not previous.was_exhausted and (iteration.exhausted_stage_count or not previous.was_tracked)
        return _count_untracked(iteration) <= _MAX_PREFETCH_DEPTH and bool(crossed_before_track or crossed_since)
