"""Which batches form each step, and which rank gets each. This module is pure, and every rank computes the same."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain, cycle, repeat
from typing import NamedTuple

type BatchKey = tuple[int, int]  # A logical worker's id, and the index of one of its batches in this iteration.


class Assignment(NamedTuple):
    key: BatchKey
    is_padding: bool = False


class SchedulePosition(NamedTuple):
    batch_counts: dict[int, int]  # The batches that each logical worker has contributed.
    active_worker_ids: list[int]  # Those that have more, starting with the one whose batch is next.


class StepSchedule:
    """The batches of one iteration in torch's order, as far as the ranks have reported them."""

    def __init__(self, worker_ids: Sequence[int]) -> None:
        """`worker_ids` has the order of the logical workers within a round."""
        self.worker_ids, self.active_worker_ids = list(worker_ids), list(worker_ids)
        self.round_count = self.taken_count = 0
        self._final_counts: dict[int, int] = {}
        self._pending_keys: deque[BatchKey] = deque()

    @property
    def pending_count(self) -> int:
        return len(self._pending_keys)

    def count_rounds_for(self, batch_count: int) -> int:
        """Return the round count at which `batch_count` more batches exist, unless a logical worker ends."""
        return self.round_count + -(-batch_count // len(self.active_worker_ids))

    def add_rounds(self, round_count: int, final_counts: Mapping[int, int]) -> None:
        """Each logical worker has at least `round_count` batches, unless `final_counts` has ever given its total."""
        self._final_counts = {**self._final_counts, **final_counts} if final_counts else self._final_counts
        for round_index in range(self.round_count, round_count + 1):
            if self._final_counts:
                self.active_worker_ids = _filter_active(self.active_worker_ids, self._final_counts, round_index)
            if round_index < round_count:
                self._pending_keys.extend(zip(self.active_worker_ids, repeat(round_index)))
        self.round_count = round_count

    def take_keys(self, count: int) -> list[BatchKey]:
        keys = [self._pending_keys.popleft() for _ in range(min(count, len(self._pending_keys)))]
        self.taken_count += len(keys)
        return keys

    def locate_position(self, batch_count: int) -> SchedulePosition:
        """Return the position after the first `batch_count` batches, which must have been taken."""
        final_counts, round_index, active_count = self._final_counts, 0, len(self.worker_ids)
        for final_count in sorted(final_counts.values()):
            if batch_count < (final_count - round_index) * active_count:
                break
            batch_count -= (final_count - round_index) * active_count
            round_index, active_count = final_count, active_count - 1
        full_round_count, offset = divmod(batch_count, max(active_count, 1))
        round_index += full_round_count
        active_ids = _filter_active(self.worker_ids, final_counts, round_index)
        counts = {
            worker_id: min(final_counts.get(worker_id, round_index), round_index) for worker_id in self.worker_ids
        }
        counts |= dict.fromkeys(active_ids[:offset], round_index + 1)
        next_ids = active_ids[offset:] + _filter_active(active_ids[:offset], final_counts, round_index + 1)
        return SchedulePosition(counts, next_ids)


def _filter_active(worker_ids: list[int], final_counts: Mapping[int, int], round_index: int) -> list[int]:
    return [worker_id for worker_id in worker_ids if final_counts.get(worker_id, round_index + 1) > round_index]


def assign_workers(worker_ids: Sequence[int], world_size: int, *, dataset_is_sharded: bool) -> dict[int, int]:
    """Return the rank that runs each logical worker. Consecutive ones are on different ranks."""
    indices = worker_ids if dataset_is_sharded else range(len(worker_ids))
    return {worker_id: index % world_size for worker_id, index in zip(worker_ids, indices, strict=True)}


def assign_batches(
    keys: list[BatchKey], owner_ranks: Mapping[int, int], world_size: int, tail: str
) -> dict[int, Assignment]:
    """Return the batch of each rank in the step that consists of `keys`. A rank keeps the first one that it holds."""
    assignments: dict[int, Assignment] = {}
    if tail == "drop" and len(keys) < world_size:
        return assignments
    surplus = []
    for key in keys:
        assignment = Assignment(key)
        if assignments.setdefault(owner_ranks[key[0]], assignment) is not assignment:
            surplus.append(assignment)
    if len(assignments) < world_size:
        padding = cycle([] if tail == "uneven" else [Assignment(key, is_padding=True) for key in keys])
        empty_ranks = [rank for rank in range(world_size) if rank not in assignments]
        assignments.update(zip(empty_ranks, chain(surplus, padding), strict=False))
    return assignments
