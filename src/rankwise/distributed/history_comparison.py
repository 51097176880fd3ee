"""What the histories of two ranks prove about an iteration.

Logical time is the sum of the collective counts of the groups that have both ranks. Sends and other threads also
advance it, so equal times never prove a mismatch by themselves: each rank must also lack what the other one read.
"""

from collections.abc import Iterator
from typing import Any

from .dataset_check import DatasetFingerprint
from .process_groups import CollectiveCounts
from .rank_history import IterationRecord, RankHistory

_MAX_SHORT_EPOCH_BATCHES = 4


def _can_lag_between_collectives(*records: IterationRecord) -> bool:
    """Return whether a valid program can be in these two iterations during a collective of another thread.

    That is possible in two different loaders, and in two epochs that fit into one step of gradient accumulation.
    """
    return len({record.loader_key for record in records}) > 1 or (
        any(record.has_other_threads for record in records)
        and any(record.is_complete and record.batch_count <= _MAX_SHORT_EPOCH_BATCHES for record in records)
    )


class HistoryComparison:
    def __init__(self, local_history: RankHistory, remote_history: RankHistory) -> None:
        self._local, self._remote = local_history, remote_history
        self._common_groups = local_history.collective_counts.keys() & remote_history.collective_counts.keys()
        # Up to this time, an iteration can be missing from a history because it was evicted.
        self._eviction_time = max(
            -1 if history.evicted_collective_counts is None else self._get_time(history.evicted_collective_counts)
            for history in (local_history, remote_history)
        )

    def _get_time(self, collective_counts: CollectiveCounts) -> int:
        return sum(collective_counts.get(group, 0) for group in self._common_groups)

    def _are_concurrent(self, *records: IterationRecord) -> bool:
        """Return whether the same collective ran during all `records`."""
        start_time = max(self._get_time(record.start_collective_counts) for record in records)
        end_time = min(self._get_time(record.last_collective_counts) for record in records)
        return max(start_time, self._eviction_time) < end_time

    def _started_together(self, *records: IterationRecord) -> bool:
        """Return whether training loops started `records` between the same two collectives, and ran one since."""
        start_times = {self._get_time(record.start_collective_counts) for record in records}
        are_reliable = all(record.overlap_ordinal and record.has_reliable_counts for record in records)
        return are_reliable and len(start_times) == 1 and min(start_times) > self._eviction_time

    def find_conflicting_record(self, local_record: IterationRecord) -> IterationRecord | None:
        """Return a concurrent remote iteration, if each rank lacks the other's iteration."""
        local_hash = local_record.metadata_hash
        # Ranks that are an epoch apart eventually reach each other's iterations, so only earlier ones count.
        max_sequence_number = local_record.last_sequence_number if local_record.has_reliable_counts else None
        for remote_record in self._remote.records:
            remote_hash = remote_record.metadata_hash
            if remote_hash == local_hash or not self._are_concurrent(local_record, remote_record):
                continue
            is_lag = local_hash in self._remote.iteration_counts or remote_hash in self._local.iteration_counts
            if is_lag and _can_lag_between_collectives(local_record, remote_record):
                continue
            # Counting repetitions detects a rank that goes back to an epoch that both ranks have read.
            local_count, remote_count = (1, 1)
            if self._started_together(local_record, remote_record):
                local_count, remote_count = local_record.overlap_ordinal, remote_record.overlap_ordinal
            if not self._remote.has_iteration(local_hash, local_count) and not self._local.has_iteration(
                remote_hash, remote_count, max_sequence_number
            ):
                return remote_record
        return None

    def _iter_concurrent_records(self, local_record: IterationRecord) -> Iterator[IterationRecord]:
        for remote_record in self._remote.find_records(local_record.metadata_hash):
            if self._are_concurrent(local_record, remote_record):
                yield remote_record

    def find_position_mismatch(self, local_record: IterationRecord) -> IterationRecord | None:
        """Return a concurrent remote iteration of the same stream, if neither rank has the other's start position."""

        def has_start_position(history: RankHistory, record: IterationRecord) -> bool:
            positions = set(record.start_positions)
            return any(
                positions.intersection(each.start_positions) for each in history.find_records(record.metadata_hash)
            )

        for remote_record in self._iter_concurrent_records(local_record):
            if not has_start_position(self._remote, local_record) and not has_start_position(
                self._local, remote_record
            ):
                return remote_record
        return None

    def has_duplicate_shard(self, local_record: IterationRecord) -> bool:
        """Return whether the remote rank trains on the same shard, and this rank reads no other shard."""
        return (
            local_record.shard_rank is not None
            and any(each.shard_rank == local_record.shard_rank for each in self._iter_concurrent_records(local_record))
            and len({each.shard_rank for each in self._local.find_records(local_record.metadata_hash)}) == 1
        )

    def find_remote_fingerprint(self, local_record: IterationRecord) -> DatasetFingerprint | None:
        """Return the dataset fingerprint of the same iteration on the remote rank, unless it equals a local one."""
        local_fingerprints = [record.dataset_fingerprint for record in self._local.records]
        for remote_record in self._remote.find_records(local_record.metadata_hash):
            fingerprint = remote_record.dataset_fingerprint
            are_complete = local_record.is_complete and remote_record.is_complete
            if (fingerprint is not None and fingerprint not in local_fingerprints) and (
                self._started_together(local_record, remote_record)
                or (
                    local_record.ordinal == remote_record.ordinal
                    and (are_complete or self._are_concurrent(local_record, remote_record))
                )
            ):
                return fingerprint
        return None

    def find_checksum_mismatch(self, local_record: IterationRecord) -> tuple[Any, Any, Any] | None:
        """Return (position, local checksum, remote checksum) if the same remote iteration has other items."""
        local_checksums = local_record.position_checksums.copy()  # A prefetch thread can add and remove entries.
        for remote_record in self._remote.find_records(local_record.metadata_hash) if local_checksums else ():
            if self._is_same_iteration(local_record, remote_record) and not self._matches_other_loader(
                local_record, remote_record
            ):
                for position, checksum in local_checksums.items():
                    if remote_record.position_checksums.get(position, checksum) != checksum:
                        return position, checksum, remote_record.position_checksums[position]
        return None

    def _is_same_iteration(self, local_record: IterationRecord, remote_record: IterationRecord) -> bool:
        records = local_record, remote_record
        if local_record.ordinal != remote_record.ordinal:  # One rank has read a few batches alone.
            return local_record.overlap_ordinal == remote_record.overlap_ordinal and self._started_together(*records)
        if local_record.start_positions != remote_record.start_positions:  # One record may predate a rollback.
            return self._are_concurrent(*records)
        return local_record.overlaps_collective == remote_record.overlaps_collective or all(
            record.is_open or record.overlaps_collective for record in records
        )

    def _matches_other_loader(self, local_record: IterationRecord, remote_record: IterationRecord) -> bool:
        """Return whether `remote_record` matches an iteration of another local loader with the same metadata."""
        return any(
            record.loader_index != local_record.loader_index
            and all(
                record.position_checksums.get(position, checksum) == checksum
                for position, checksum in remote_record.position_checksums.items()
            )
            for record in self._local.find_records(local_record.metadata_hash)
        )

    def is_missing_on_remote(self, local_record: IterationRecord, expected_count: int) -> bool:
        """Return whether the remote rank is known to have started fewer than `expected_count` such iterations."""
        if self._get_time(local_record.start_collective_counts) <= self._eviction_time:
            return False
        if local_record.may_be_prefetched:
            return local_record.loader_key not in self._remote.loader_keys
        return self._remote.iteration_counts.get(local_record.metadata_hash, 0) < expected_count

    def is_remote_past(self, local_record: IterationRecord) -> bool:
        """Return whether the remote history was written after a collective that followed this iteration."""
        return self._get_time(self._remote.collective_counts) > self._get_time(local_record.last_collective_counts)

    def find_substitute_record(self, local_record: IterationRecord) -> IterationRecord | None:
        """Return a complete iteration that only the remote rank read, between the same two collectives."""
        start_time = self._get_time(local_record.start_collective_counts)
        for remote_record in self._remote.records:
            if (
                remote_record.is_complete
                and remote_record.metadata_hash not in self._local.iteration_counts
                and remote_record.has_reliable_counts
                and self._get_time(remote_record.start_collective_counts) == start_time
            ):
                return remote_record
        return None
