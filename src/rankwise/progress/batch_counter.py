"""Counting the batches that leave a loader or a prefetcher, which may buffer those of several iterations."""

import threading
from collections import deque
from typing import Any
from weakref import ref

from .epoch_tracker import EpochTracker
from .iteration_state import IterationState


class BatchCounter[I: IterationState]:
    """Adds one stage to each iteration that passes through it. Batches leave in the order in which they entered."""

    def __init__(self, owner: Any, epochs: EpochTracker[I]) -> None:
        self._get_owner, self._epochs = ref(owner), epochs
        self.thread = threading.current_thread()
        self.stages: deque[tuple[I, int]] = deque()  # Each iteration, with this counter's index in `stage_counts`.

    def append(self, iteration: I) -> None:
        self.stages.append((iteration, iteration.add_stage(self._get_owner())))

    def prepend(self, iteration: I) -> None:
        """Add an iteration that started before this counter existed. Continue the count of an earlier prefetcher."""
        stage_index = 1 if len(iteration.stage_counts) > 1 else iteration.add_stage(self._get_owner())
        iteration.set_owner(self._get_owner())
        self.stages.appendleft((iteration, stage_index))
        self._epochs.release_outer(iteration)

    @property
    def newest(self) -> I | None:
        return self.stages[-1][0] if self.stages else None

    def count_buffered(self) -> int:
        return sum(count_buffered(*stage) for stage in list(self.stages))

    def has_valid_batches(self) -> bool:
        """Return whether batches are buffered, apart from those that a load has invalidated."""
        return any(count_buffered(*stage) and not stage[0].is_cancelled for stage in list(self.stages))

    def count_batch(self) -> I | None:
        """Count a batch that has left. Return its iteration, or None if no iteration had a buffered batch."""
        stages = self.stages
        while len(stages) > 1 and not count_buffered(*stages[0]):
            self._mark_exhausted(*stages.popleft())
        if not stages or not count_buffered(*stages[0]):
            return None
        iteration, stage_index = stages[0]
        iteration.stage_counts[stage_index] += 1
        return iteration

    def mark_exhausted(self) -> None:
        for stage in self.stages:
            if stage[0].all_loaded and not count_buffered(*stage):
                self._mark_exhausted(*stage)

    def _mark_exhausted(self, iteration: I, stage_index: int) -> None:
        iteration.exhausted_stage_count = stage_index + 1
        self._epochs.list_iterations()  # Now, or this would appear to be later than the next iteration's first batch.


def count_buffered(iteration: IterationState, stage_index: int) -> int:
    counts = iteration.stage_counts
    return (counts[stage_index - 1] if stage_index else iteration.count_yielded()) - counts[stage_index]
