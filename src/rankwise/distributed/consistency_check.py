"""Verify that all ranks of a group read the same index streams over the same dataset.

After 2, 4, 8, ... batches, then every `CHECK_INTERVAL_STEPS`, and at the end of an iteration, a rank writes its
`RankHistory` to the store and reads that of the previous rank. It never blocks, so a single-batch iteration or a rank
that is ahead causes no false positive. The store calls are skipped while they cannot provide new information.
"""

import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..errors import RanksDisagreeError
from ..utils.hashing import hash_values
from . import mismatch_errors, process_groups
from .dataset_check import DatasetCheck
from .history_comparison import HistoryComparison
from .process_groups import CollectiveCounts
from .rank_history import IterationRecord, LocalHistory, RankHistory
from .store import RankStore, StoreClosedError
from .unmatched_iterations import UnmatchedIterations

CHECK_INTERVAL_STEPS = 256
_MAX_CLOSED_RECORDS = 4
# By this batch, two ranks have both read each other's first history, so they raise at the same step.
_MIN_BATCHES_TO_RAISE = 4
# An iteration without collectives that is shorter than this is checked only at its end.
_FIRST_CHECK_DELAY_SECONDS = 0.02
# A prefetch thread can read an iteration of this many batches between two collectives.
_MAX_PREFETCHED_BATCHES = 32


@dataclass(frozen=True)
class IterationInfo:
    """What the consistency check needs to know about an iteration."""

    metadata: dict[str, Any]  # Must be equal on all ranks.
    loader_index: int
    is_open: Callable[[], bool]
    shard_rank: int | None = None
    start_position: int = 0
    step_size: int = 1  # The positions that all ranks together read in one step.
    is_read_by_loader: bool = True  # Otherwise each item counts as a step.
    is_in_training_thread: bool = True
    has_position_checksums: bool = False
    position_checksums: dict[Any, Any] = field(default_factory=dict)  # Filled as the iteration is read.
    dataset_check: DatasetCheck | None = None


class ConsistencyChecker:
    """Compares this rank's iterations with those of its neighbors in one process group."""

    def __init__(self, store: RankStore, group_ranks: tuple[int, ...]) -> None:
        self._store, self._group_ranks = store, group_ranks
        self._key_prefix = f"histories/{hash_values(group_ranks):016x}"
        group_rank = group_ranks.index(store.rank)
        self._previous_rank = group_ranks[group_rank - 1]
        self._next_rank = group_ranks[(group_rank + 1) % len(group_ranks)]
        self._local_history = LocalHistory(store.rank)
        self._history = self._local_history.published
        self._is_open_callbacks: dict[IterationRecord, Callable[[], bool]] = {}
        # Referenced weakly, so that a history does not keep a dataset alive.
        self._dataset_checks = WeakKeyDictionary[IterationRecord, ref[DatasetCheck]]()
        self._warned_paths: set[str] = set()
        self.unmatched_iterations = UnmatchedIterations(self._local_history)
        # Not reported again, because a program that catches the error may continue with other iterations.
        self._reported_record: IterationRecord | None = None
        self.lock = threading.RLock()

    def start_iteration(self, info: IterationInfo) -> "IterationChecker":
        counts = process_groups.get_collective_counts()
        record = IterationRecord(
            metadata=info.metadata,
            metadata_hash=hash_values(info.metadata),
            loader_index=info.loader_index,
            shard_rank=info.shard_rank,
            start_positions=[info.start_position],
            start_collective_counts=counts,
            last_collective_counts=counts,
            is_in_training_thread=info.is_in_training_thread,
            position_checksums=info.position_checksums,
            has_other_threads=threading.active_count() > 1,
        )
        with self.lock:
            self._inherit_from_interrupted_record(record)
            for earlier_record in list(self._is_open_callbacks):
                if earlier_record.loader_index == info.loader_index and not earlier_record.overlaps_collective:
                    self._close_record(earlier_record)  # The user read a few batches and still holds the iterator.
            self._prune_records()
            self._is_open_callbacks[record] = info.is_open
            self._history.records.append(record)
            if info.dataset_check:
                self._dataset_checks[record] = ref(info.dataset_check)
        return IterationChecker(self, record, info)

    def _inherit_from_interrupted_record(self, record: IterationRecord) -> None:
        """Count an iteration that resumes this rank's previous one as the same iteration, since other ranks may."""
        for previous in reversed(self._history.records):
            if previous.metadata_hash == record.metadata_hash:
                [position] = record.start_positions
                if not previous.is_complete and previous.start_positions[0] < position < previous.next_check_position:
                    record.start_positions = [previous.start_positions[0], position]
                    record.ordinal, record.overlap_ordinal = previous.ordinal, previous.overlap_ordinal
                return

    def _close_record(self, record: IterationRecord) -> None:
        record.is_open = False
        del self._is_open_callbacks[record]

    def _prune_records(self) -> None:
        for record in [record for record, is_open in self._is_open_callbacks.items() if not is_open()]:
            self._close_record(record)
        records = self._history.records
        recent_records = [record for record in records if record.ordinal and not record.is_open][-_MAX_CLOSED_RECORDS:]
        self._history.records = [record for record in records if record.is_open or record in recent_records]

    def update_record(self, record: IterationRecord, batch_count: int) -> None:
        """Record that an iteration is being read, and is not a single-batch iteration."""
        history = self._history
        record.last_collective_counts = history.collective_counts = (
            process_groups.get_collective_counts() or record.last_collective_counts
        )
        record.has_other_threads |= threading.active_count() > 1
        self._local_history.update_record(record)
        if record not in history.records:
            history.records.append(record)
        if batch_count > record.batch_count:
            record.batch_count = batch_count
            self.unmatched_iterations.record_progress(record)

    def record_completion(self, record: IterationRecord, *, is_confirmed: bool) -> None:
        record.is_complete = True
        self._local_history.completed_counts[record.metadata_hash] += 1
        # A prefetch thread can complete an iteration that the training loop never consumes.
        if record.is_in_training_thread and not is_confirmed:
            self.unmatched_iterations.add_record(record)

    def exchange_histories(self, record: IterationRecord, *, is_first: bool, reads_next_rank: bool) -> bool:
        """Publish this rank's history and compare it. Return whether the previous rank trains on `record` too.

        With `reads_next_rank`, the later of any two neighbors reads the history of the earlier one.
        """
        remote_ranks = {self._next_rank} if reads_next_rank else set()
        if record.shard_rank is not None and record.shard_rank < len(self._group_ranks):
            remote_ranks.add(self._group_ranks[record.shard_rank])  # By default, that rank reads this shard.
        with suppress(StoreClosedError):
            if is_first:
                self._store.join_current_attempt()
            self._prune_records()
            self._write_history()
            is_consistent = True
            for remote_rank in (*remote_ranks - {self._store.rank, self._previous_rank}, self._previous_rank):
                remote_history = self._read_history(remote_rank)
                is_consistent &= self._compare_histories(remote_history, record)
                is_consistent &= (
                    0 < record.overlap_ordinal <= remote_history.overlap_counts.get(record.metadata_hash, 0)
                )
            if self.unmatched_iterations:
                self.unmatched_iterations.check(remote_history)
            return is_consistent
        return True

    def _write_history(self) -> None:
        self._store.write(f"{self._key_prefix}/{self._store.rank}", self._history.serialize())

    def _read_history(self, rank: int) -> RankHistory:
        data = self._store.read(f"{self._key_prefix}/{rank}")
        return RankHistory(rank) if data is None else RankHistory.deserialize(data)

    def _compare_histories(self, remote_history: RankHistory, current_record: IterationRecord) -> bool:
        """Raise for a mismatch, or return False if it is too early to raise for one in `current_record`."""
        comparison, is_consistent = HistoryComparison(self._history, remote_history), True
        for record in self._history.records:
            if not record.ordinal or record is self._reported_record:
                continue
            if error := self._find_error(comparison, record, remote_history.rank):
                if record is current_record and record.batch_count < _MIN_BATCHES_TO_RAISE and not record.is_complete:
                    is_consistent = False
                else:
                    self._reported_record = record
                    raise error
        return is_consistent

    def _find_error(
        self, comparison: HistoryComparison, record: IterationRecord, remote_rank: int
    ) -> RanksDisagreeError | None:
        rank = self._store.rank
        if remote_record := comparison.find_conflicting_record(record):
            return mismatch_errors.build_metadata_error(rank, record, remote_rank, remote_record)
        if remote_record := comparison.find_position_mismatch(record):
            return mismatch_errors.build_position_error(rank, record, remote_rank, remote_record)
        if comparison.has_duplicate_shard(record):
            return mismatch_errors.build_shard_error(rank, record, remote_rank)
        if record.dataset_fingerprint and (remote_fingerprint := comparison.find_remote_fingerprint(record)):
            dataset_check = self._dataset_checks[record]() or DatasetCheck(lambda: None)
            mismatch = dataset_check.find_mismatch(record.dataset_fingerprint, remote_fingerprint)
            if mismatch and mismatch.cause != "rows":
                return RanksDisagreeError(mismatch_errors.format_dataset_mismatch(rank, remote_rank, mismatch))
            if mismatch and mismatch.path not in self._warned_paths:
                self._warned_paths.add(mismatch.path)
                warnings.warn(mismatch_errors.format_dataset_mismatch(rank, remote_rank, mismatch), stacklevel=1)
        if checksum_mismatch := comparison.find_checksum_mismatch(record):
            return mismatch_errors.build_checksum_error(rank, record, remote_rank, *checksum_mismatch)
        return None

    def close(self, final_counts: CollectiveCounts) -> None:
        """Run the last check. It only warns, because an exception in a finalizer cannot stop the program."""
        if self._store.outlives_job:  # Otherwise rank 0 may have exited, and a failed call prints a C++ backtrace.
            self._history.is_final = True
            self._write_history()
        try:
            if self.unmatched_iterations:
                self.unmatched_iterations.check(self._read_history(self._previous_rank), final_counts)
        except RanksDisagreeError as error:
            warnings.warn(str(error), stacklevel=1)


class IterationChecker:
    """Schedules the consistency checks of one iteration."""

    def __init__(self, checker: ConsistencyChecker, record: IterationRecord, info: IterationInfo) -> None:
        self._checker, self._record, self._info = checker, record, info
        self._is_confirmed = False  # The previous rank is known to train on this iteration too.
        self._is_first_exchange = True
        self._first_check_time = time.monotonic() + _FIRST_CHECK_DELAY_SECONDS
        self._schedule_check(2)

    def _schedule_check(self, batch_count: int) -> None:
        self.next_check_batch_count = batch_count
        self._record.next_check_position = self._info.start_position + batch_count * self._info.step_size

    def check(self, batch_count: int, *, is_end: bool = False, is_exhausted: bool = False) -> None:
        """Run a check. The end may be reported twice: with the last batch, and when a loader `is_exhausted`."""
        checker, record, info = self._checker, self._record, self._info
        # Periodic checks are aligned to the epoch, like the position checksums, whatever the start position is.
        steps_since_interval = (info.start_position // info.step_size + batch_count) % CHECK_INTERVAL_STEPS
        is_periodic = not steps_since_interval
        next_power_of_two = 1 << batch_count.bit_length() if batch_count < CHECK_INTERVAL_STEPS else sys.maxsize
        self._schedule_check(min(next_power_of_two, batch_count + CHECK_INTERVAL_STEPS - steps_since_interval))
        with checker.lock:
            overlapped_collective, was_complete = record.overlaps_collective, record.is_complete
            record.may_be_prefetched = is_end and batch_count <= _MAX_PREFETCHED_BATCHES and not _is_main_thread()
            record.is_exhausted = is_exhausted
            checker.update_record(record, batch_count)
            overlaps_collective = record.overlaps_collective
            if is_periodic and not (overlaps_collective or info.is_read_by_loader):
                # As in list(sampler), these are no training steps, and the checks would cost more than the items.
                self._schedule_check(batch_count + max(batch_count // CHECK_INTERVAL_STEPS, 1) * CHECK_INTERVAL_STEPS)
            if was_complete:
                needs_exchange = overlaps_collective and not overlapped_collective
            else:
                if is_end:
                    checker.record_completion(record, is_confirmed=self._is_confirmed)
                is_due = is_end or overlaps_collective or time.monotonic() > self._first_check_time
                has_update = not self._is_confirmed and (overlaps_collective or is_end or self._is_first_exchange)
                # A periodic check publishes this rank's progress, which another rank's unmatched iterations need.
                needs_progress = overlaps_collective and (is_periodic or bool(checker.unmatched_iterations))
                needs_exchange = is_due and (has_update or info.has_position_checksums or needs_progress)
            if needs_exchange:
                if info.dataset_check and record.dataset_fingerprint is None:
                    record.dataset_fingerprint = info.dataset_check.compute_fingerprint()
                if info.dataset_check and (overlaps_collective or is_end):
                    info.dataset_check.is_done = True
                is_first, self._is_first_exchange = self._is_first_exchange, False
                reads_next_rank = (is_end or is_periodic) and info.has_position_checksums
                self._is_confirmed = checker.exchange_histories(
                    record, is_first=is_first, reads_next_rank=reads_next_rank
                )


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
