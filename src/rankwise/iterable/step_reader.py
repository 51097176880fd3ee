"""One rank's part in each step: read its logical workers, report them, and send or receive a batch."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch._utils import ExceptionWrapper

from ..errors import RankwiseError, StateMismatchError
from .batch_buffer import BatchBuffer
from .batch_transfer import BatchTransfer
from .logical_worker import PROBE_WORKER_ID, BatchInfo
from .report_exchange import ReportExchange
from .resume_points import ResumePointLog
from .step_schedule import Assignment, BatchKey, StepSchedule, assign_batches

# If every rank produces a step's batches in less time, the store calls would matter, so a report covers several steps.
_MAX_CHEAP_STEP_SECONDS = 0.001
_CHEAP_STEPS_PER_REPORT = 8


class RankBatch(NamedTuple):
    batch: Any
    row_count: int
    padding_count: int
    key: BatchKey | None  # None if the whole batch is padding.
    is_local: bool = True  # It has come from this rank's workers as it is.


@dataclass(frozen=True)
class StepPlan:
    owner_ranks: dict[int, int]  # By logical worker, in the order of a round.
    tail: str
    batch_size: int
    skipped_batch_count: int  # These precede the first step.
    check_first_samples: Callable[[dict[int, int | None], dict[int, int]], None] | None


class StepReader:
    def __init__(self, plan: StepPlan, buffer: BatchBuffer, exchange: ReportExchange) -> None:
        self.plan, self.buffer, self.exchange = plan, buffer, exchange
        self.schedule, self.resume_points = StepSchedule(list(plan.owner_ranks)), ResumePointLog(exchange.store)
        self._rank, self._world_size, self._transfer = exchange.group.rank, exchange.group.size, BatchTransfer(exchange)
        self._reported_round_count = 0  # Above the schedule's while the reports are yet to be collected.
        self._is_cheap = False
        self._next_batches: deque[RankBatch | None] = deque()  # Of the steps that were taken from the schedule.
        self._failures: dict[BatchKey, tuple[str, bool]] = {}  # The message, and whether a state does not match.

    @property
    def is_at_end(self) -> bool:
        """Whether it is known that no step follows. This is equal on all ranks."""
        min_count = self._world_size if self.plan.tail == "drop" else 1
        return not (self._next_batches or self.schedule.active_worker_ids or self.schedule.pending_count >= min_count)

    def read_step(self) -> RankBatch | None:
        """Return this rank's batch of the next step, or None if it has none."""
        if not self._next_batches:
            is_first_step, world_size = not self.schedule.taken_count, self._world_size
            self._skip_batches(self.plan.skipped_batch_count - self.schedule.taken_count)
            steps = [self._take_keys(world_size)]
            if self._is_cheap and not is_first_step and not self._failures:  # One transfer then serves several steps.
                steps += [self._take_keys(world_size) for _ in range(self.schedule.pending_count // world_size)]
            self._next_batches.extend(self._collect_batches(steps))
        return self._next_batches.popleft()

    def _collect_batches(self, steps: list[list[BatchKey]]) -> list[RankBatch | None]:
        """Send this rank's surplus in `steps`, and return its batch of each."""
        owner_ranks, outputs = self.plan.owner_ranks, self.buffer.outputs
        batches_by_rank, source_ranks = defaultdict[int, list[RankBatch]](list), list[int | None]()
        for keys in steps:
            assignments = assign_batches(keys, owner_ranks, self._world_size, self.plan.tail)
            source_ranks.append(owner_ranks[assignments[self._rank].key[0]] if self._rank in assignments else None)
            for rank, assignment in assignments.items():
                if assignment.key in outputs:
                    batches_by_rank[rank].append(self.get_local_batch(assignment, is_local=rank == self._rank))
            self._discard_batches(keys)
        local_batches = batches_by_rank.pop(self._rank, [])
        sending_ranks = {rank for rank in source_ranks if rank is not None and rank != self._rank}
        received = self._transfer.exchange_values(batches_by_rank, sending_ranks) | {self._rank: local_batches}
        return [None if rank is None else received[rank].pop(0) for rank in source_ranks]

    def _skip_batches(self, batch_count: int) -> None:
        while batch_count > 0 and (keys := self._take_keys(min(batch_count, self._world_size))):
            self._discard_batches(keys)
            self.report_ahead()
            batch_count -= len(keys)

    def report_ahead(self) -> None:
        """Report the next step's batches before this step's computation, so that no rank waits for a report."""
        schedule = self.schedule
        if schedule.active_worker_ids and self._reported_round_count == schedule.round_count:
            batch_count = self._world_size * (_CHEAP_STEPS_PER_REPORT if self._is_cheap else 1)
            if schedule.pending_count < batch_count:
                self._post_report(batch_count if self._is_cheap else batch_count - schedule.pending_count)

    def get_local_batch(self, assignment: Assignment, *, is_local: bool = True) -> RankBatch:
        info, batch = self.buffer.outputs[assignment.key]
        key = None if assignment.is_padding else assignment.key
        return RankBatch(batch, info.row_count, info.padding_count, key, is_local)

    def _discard_batches(self, keys: list[BatchKey]) -> None:
        for key in keys:
            self.buffer.outputs.pop(key, None)

    def _take_keys(self, count: int) -> list[BatchKey]:
        schedule = self.schedule
        while schedule.pending_count < count and schedule.active_worker_ids:
            if self._reported_round_count == schedule.round_count:
                self._post_report(count - schedule.pending_count)
            self._collect_reports()
        keys = schedule.take_keys(count)
        if self._failures and (failed_keys := [key for key in keys if key in self._failures]):
            self._raise_failure(failed_keys)
        return keys

    def _raise_failure(self, failed_keys: list[BatchKey]) -> None:
        """A rank on which the dataset has raised re-raises that, as torch does. The others name that rank."""
        for key in failed_keys:
            if key in self.buffer.outputs and (failure := self.buffer.outputs[key][0].failure):
                if isinstance(failure.error, ExceptionWrapper):
                    failure.error.reraise()
                else:
                    raise failure.error
        message, is_state_mismatch = self._failures[failed_keys[0]]
        raise (StateMismatchError if is_state_mismatch else RankwiseError)(message)

    def _post_report(self, batch_count: int) -> None:
        """Read enough rounds for `batch_count` more batches from all ranks together, and report them."""
        self._reported_round_count = self.schedule.count_rounds_for(batch_count)
        self.buffer.read_rounds(self._reported_round_count)
        active_count, events, seconds = len(self.schedule.active_worker_ids), [], 0.0
        samples_per_step = self.plan.batch_size * -(-self._world_size // active_count)
        for batch_index, info in self.buffer.take_new_infos():
            seconds += info.seconds
            if info.resume_point:
                self.resume_points.publish_point(info.worker_id, info.resume_point, samples_per_step)
            if info.is_last or info.first_checksum is not None:
                events += self._list_events(batch_index, info)
        step_count = (self._reported_round_count - self.schedule.round_count) * active_count / self._world_size
        self.exchange.post_report(events, is_expensive=seconds > _MAX_CHEAP_STEP_SECONDS * step_count)

    def _list_events(self, batch_index: int, info: BatchInfo) -> list[list[Any]]:
        global_rank, worker_id = self.exchange.group.global_ranks[self._rank], info.worker_id
        if worker_id == PROBE_WORKER_ID:
            return [["probe", global_rank, info.first_checksum]]
        events: list[list[Any]] = []
        if self.plan.check_first_samples and info.first_checksum is not None and info.row_count:
            events.append(["first", worker_id, info.first_checksum])
        if info.is_last:  # A failure counts as a batch, so that all ranks raise in the step that has it.
            events.append(["count", worker_id, batch_index + bool(info.row_count or info.failure)])
        if info.failure:
            message = f"logical worker {worker_id} failed on rank {global_rank} with {info.failure.message}"
            events.append(["failure", worker_id, [batch_index, message, info.failure.is_state_mismatch]])
        return events

    def _collect_reports(self) -> None:
        reports, values = self.exchange.collect_reports(), defaultdict[str, dict[int, Any]](dict)
        for event_type, subject, value in reports.events:
            values[event_type][subject] = value
        for worker_id, (batch_index, message, is_state_mismatch) in values["failure"].items():
            self._failures[worker_id, batch_index] = message, is_state_mismatch
        if values["probe"] and self.plan.check_first_samples and not self._failures:
            self.plan.check_first_samples(values["probe"], values["first"])
        self._is_cheap = not reports.is_expensive
        self.schedule.add_rounds(self._reported_round_count, values["count"])
