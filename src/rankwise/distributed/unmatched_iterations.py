"""Detect an iteration that this rank completes and another rank never starts, such as validation on rank 0 only.

The other rank may only be late. It has certainly skipped the iteration once it has read a batch that this rank read
afterwards, and has run a later collective. Neither suffices alone: other threads run collectives, and a rank that logs
a few batches appears to be further ahead than it is.
"""

import warnings
from dataclasses import dataclass, field

from ..errors import RanksDisagreeError
from . import mismatch_errors
from .history_comparison import HistoryComparison
from .loader_ids import are_sizes_close
from .process_groups import CollectiveCounts
from .rank_history import IterationRecord, LocalHistory, RankHistory

_MAX_ENTRIES = 4  # Of unmatched iterations, and of the later iterations that each one tracks.


@dataclass
class _Entry:
    record: IterationRecord
    completed_count: int  # Of iterations with this metadata hash, including this one.
    # By metadata hash: the (ordinal, batch_count) of the first check after this iteration.
    later_batches: dict[int, tuple[int, int]] = field(default_factory=dict)


class UnmatchedIterations:
    """The completed iterations of this rank that the previous rank has not published yet."""

    def __init__(self, local_history: LocalHistory) -> None:
        self._local_history = local_history
        self._entries: list[_Entry] = []

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add_record(self, record: IterationRecord) -> None:
        entry = _Entry(record, self._local_history.completed_counts[record.metadata_hash])
        self._entries = [*self._entries[-_MAX_ENTRIES:], entry]

    def record_progress(self, record: IterationRecord) -> None:
        """Register that `record` has read more batches."""
        for entry in self._entries:
            if len(entry.later_batches) < _MAX_ENTRIES:
                entry.later_batches.setdefault(record.metadata_hash, (record.ordinal, record.batch_count))

    def check(self, remote_history: RankHistory, final_counts: CollectiveCounts | None = None) -> None:
        """Raise or warn for each iteration that the remote rank has skipped. Pass `final_counts` at exit."""
        history = self._local_history.published
        comparison = HistoryComparison(history, remote_history)
        self._entries = [
            each for each in self._entries if comparison.is_missing_on_remote(each.record, each.completed_count)
        ]
        for entry in self._entries.copy():
            record = entry.record
            has_later_batch = any(remote_history.has_reached(key, *batch) for key, batch in entry.later_batches.items())
            if final_counts is None:
                is_skipped = has_later_batch and comparison.is_remote_past(record)
            else:  # The remote rank may publish nothing more, so weaker evidence must do for a warning.
                last_counts = record.last_collective_counts
                has_later_collective = any(count > last_counts.get(key, 0) for key, count in final_counts.items())
                is_skipped = has_later_batch or has_later_collective or remote_history.is_final
            remote_record = comparison.find_substitute_record(record)
            if remote_record and (is_skipped or _are_corresponding_loaders(record, remote_record)):
                self._entries.remove(entry)
                raise mismatch_errors.build_metadata_error(history.rank, record, remote_history.rank, remote_record)
            if is_skipped:
                self._entries.remove(entry)
                self._local_history.completed_counts[record.metadata_hash] -= 1
                message = mismatch_errors.format_unmatched_iteration(history.rank, record, remote_history.rank)
                if record.is_exhausted and final_counts is None:
                    raise RanksDisagreeError(message)
                warnings.warn(message, stacklevel=2)


def _are_corresponding_loaders(local_record: IterationRecord, remote_record: IterationRecord) -> bool:
    """Return whether two loaders have the same sampler type and construction index, and similar lengths."""
    local_metadata, remote_metadata = local_record.metadata, remote_record.metadata
    return (
        local_record.loader_index == remote_record.loader_index
        and local_metadata["sampler"] == remote_metadata["sampler"]
        and are_sizes_close(local_metadata["length"] or 0, remote_metadata["length"] or 0)
    )
