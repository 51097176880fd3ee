"""The record of recent iterations that a rank publishes.

An iteration has no global ID. It is identified by its metadata, and ordered by the collectives that ran while it was
read. An iteration that is missing from a history proves nothing by itself: that rank may be behind, or so far ahead
that it has evicted the iteration.
"""

import marshal
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from .dataset_check import DatasetFingerprint
from .process_groups import CollectiveCounts

MAX_HISTORY_SIZE = 64  # In distinct metadata hashes.


@dataclass(eq=False)
class IterationRecord:
    """One iteration on one rank."""

    metadata: dict[str, Any]  # Equal on ranks that read the same index stream.
    metadata_hash: int
    loader_index: int  # In order of construction.
    shard_rank: int | None  # The data-parallel rank that this process reads.
    start_positions: list[int]  # That of the interrupted iteration which this one resumes, if any, and its own.
    start_collective_counts: CollectiveCounts
    last_collective_counts: CollectiveCounts  # At the latest check.
    is_in_training_thread: bool  # A prefetch thread runs ahead of the collectives, so its counts are unreliable.
    position_checksums: dict[Any, Any] = field(default_factory=dict)
    dataset_fingerprint: DatasetFingerprint | None = None  # Only in a loader's first iteration.
    batch_count: int = 0  # At the latest check.
    next_check_position: int = 0  # The iteration has not passed this position.
    ordinal: int = 0  # Among this rank's iterations with this hash, from 1. It is 0 until the second batch.
    overlap_ordinal: int = 0  # The same, among those that overlap a collective.
    last_sequence_number: int = 0  # `RankHistory.sequence_number` at the latest check.
    has_other_threads: bool = False  # They may run collectives of their own.
    is_open: bool = True
    is_complete: bool = False
    is_exhausted: bool = False  # A loader raised StopIteration, so its consumer expected all the data.
    may_be_prefetched: bool = False  # Short, and read by a thread that could be an undetected prefetcher.

    @property
    def loader_key(self) -> tuple[Any, ...]:
        """The metadata that is equal in all epochs of a loader."""
        return tuple(self.metadata.get(key) for key in ("sampler", "length", "dataset"))

    @property
    def has_reliable_counts(self) -> bool:
        """Whether the collective counts were read in step with the training loop."""
        return self.is_in_training_thread and not self.may_be_prefetched

    @property
    def overlaps_collective(self) -> bool:
        """Whether a collective ran, or may have run, during this iteration."""
        return self.last_collective_counts != self.start_collective_counts or not self.has_reliable_counts


@dataclass
class RankHistory:
    """The recent iterations of one rank, as published in the store."""

    rank: int
    collective_counts: CollectiveCounts = field(default_factory=dict)
    records: list[IterationRecord] = field(default_factory=list)
    # By metadata hash: the number of iterations, without single-batch iterations.
    iteration_counts: dict[int, int] = field(default_factory=dict)
    # By metadata hash: the `sequence_number` at which such an iteration first overlapped a collective.
    overlap_sequence_numbers: dict[int, int] = field(default_factory=dict)
    overlap_counts: dict[int, int] = field(default_factory=dict)  # By metadata hash: the number of such iterations.
    sequence_number: int = 0
    is_final: bool = False  # The rank has destroyed its process group or exited.
    loader_keys: list[tuple[Any, ...]] = field(default_factory=list)
    evicted_collective_counts: CollectiveCounts | None = None  # At the last check of the latest evicted iteration.

    def has_iteration(self, metadata_hash: int, min_count: int, max_sequence_number: int | None = None) -> bool:
        """Return whether such an iteration is open, or `min_count` of them overlapped a collective.

        With `max_sequence_number`, the first of those must have overlapped one by then.
        """
        if self.overlap_counts.get(metadata_hash, 0) >= min_count:
            return max_sequence_number is None or self.overlap_sequence_numbers[metadata_hash] <= max_sequence_number
        return any(record.metadata_hash == metadata_hash and record.is_open for record in self.records)

    def has_reached(self, metadata_hash: int, ordinal: int, batch_count: int) -> bool:
        """Return whether this rank has read `batch_count` batches of that iteration, or started a later one."""
        return self.iteration_counts.get(metadata_hash, 0) > ordinal or any(
            (record.metadata_hash, record.ordinal) == (metadata_hash, ordinal) and record.batch_count >= batch_count
            for record in self.records
        )

    def find_records(self, metadata_hash: int) -> list[IterationRecord]:
        """Return the records with this hash, without single-batch iterations."""
        return [record for record in self.records if record.metadata_hash == metadata_hash and record.ordinal]

    def serialize(self) -> bytes:
        return marshal.dumps({**vars(self), "records": [vars(record) for record in self.records]}, 2)

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        fields = marshal.loads(data)
        return cls(**{**fields, "records": [IterationRecord(**record) for record in fields["records"]]})


class LocalHistory:
    """This rank's published history and its unpublished counters. A metadata hash is evicted from both together."""

    def __init__(self, rank: int) -> None:
        self.published = RankHistory(rank)
        self.completed_counts = Counter[int]()  # By metadata hash: the number of iterations read to the end.
        self._last_collective_counts: dict[int, CollectiveCounts] = {}

    def update_record(self, record: IterationRecord) -> None:
        """Register a check of `record`, which is not a single-batch iteration."""
        history, metadata_hash = self.published, record.metadata_hash
        iteration_count = history.iteration_counts.pop(metadata_hash, 0)  # Reinserted below, to keep LRU order.
        if not record.ordinal:
            record.ordinal = iteration_count + 1
            other_keys = (key for key in history.loader_keys[-MAX_HISTORY_SIZE:] if key != record.loader_key)
            history.loader_keys = [*other_keys, record.loader_key]
        history.iteration_counts[metadata_hash] = max(iteration_count, record.ordinal)
        self._last_collective_counts[metadata_hash] = record.last_collective_counts
        if record.overlaps_collective:
            overlap_count = history.overlap_counts.get(metadata_hash, 0)
            record.overlap_ordinal = record.overlap_ordinal or overlap_count + 1
            history.overlap_counts[metadata_hash] = max(overlap_count, record.overlap_ordinal)
            if not overlap_count:
                history.sequence_number += 1
                history.overlap_sequence_numbers[metadata_hash] = history.sequence_number
        record.last_sequence_number = history.sequence_number
        if len(history.iteration_counts) > MAX_HISTORY_SIZE:
            self._evict_hash(next(iter(history.iteration_counts)))

    def _evict_hash(self, metadata_hash: int) -> None:
        history = self.published
        history.evicted_collective_counts = self._last_collective_counts.pop(metadata_hash)
        for counts in (
            history.iteration_counts,
            history.overlap_sequence_numbers,
            history.overlap_counts,
            self.completed_counts,
        ):
            counts.pop(metadata_hash, None)
