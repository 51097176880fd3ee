"""The findings for a loader over an iterable dataset, whose samples are identified by their contents."""

from collections.abc import Iterator
from dataclasses import replace
from typing import override

import numpy as np

from .config import CheckConfig
from .findings import TraceAnalyzer
from .report_entries import Finding
from .traces import RankTrace

_LOADER_FIX = (
    "loader = rankwise.DataLoader(dataset, batch_size, num_workers=num_workers)\n"
    "# Use the single-process dataset, with no sharding by rank."
)
_WORKER_FIX = (
    "files = files[info.id :: info.num_workers]  # with info = get_worker_info()\n"
    "# Shuffle after this line, or before it with a seed that all workers share."
)


class IterableTraceAnalyzer(TraceAnalyzer):
    """The reference is the dataset as one worker yields it."""

    def __init__(self, config: CheckConfig, rank_traces: list[RankTrace], reference_trace: RankTrace) -> None:
        super().__init__(config, rank_traces, reference_trace)
        assert self._loader_info.iterable_info and reference_trace.all_workers_epoch
        self._info, self._all_workers_epoch = self._loader_info.iterable_info, reference_trace.all_workers_epoch
        self._single_worker_epoch, self._default_fix = reference_trace.epochs[0], _LOADER_FIX

    @override
    def _has_fixed_samples(self) -> bool:
        """A dataset that packs or batches its samples yields other contents when it is sharded."""
        expected_counts = self._encoder.count_occurrences(self._reference_epochs[0].indices)
        are_known = all(expected_counts[shard.indices].all() for shard in self.shards_by_epoch[0])
        return are_known and super()._has_fixed_samples()

    @override
    def iter_findings(self) -> Iterator[Finding]:
        for epoch in range(len(self.shards_by_epoch)):
            duplication_findings = list(self._check_duplication(epoch))
            yield from duplication_findings or self._check_coverage(epoch)
            yield from self._check_empty_ranks(epoch)
            for finding in self._check_step_counts(epoch):
                if finding.code == "wrong-len":
                    cause = "len() is computed from the dataset's __len__, which ignores ranks and workers."
                    yield replace(finding, cause=cause, fix=self._default_fix)
                else:
                    yield replace(finding, cause=finding.cause.replace("sampler", "dataset"))
        for finding in self._check_resume():
            yield replace(finding, fix="rng = random.Random(get_worker_info().seed)  # in the dataset's __iter__")

    def _check_duplication(self, epoch: int) -> Iterator[Finding]:
        """Each of these findings explains all repeated samples."""
        shards, worker_count = self.shards_by_epoch[epoch], self._info.num_workers
        all_workers, single_worker = self._all_workers_epoch, self._single_worker_epoch
        distinct_count = len(np.unique(single_worker.indices[: all_workers.sample_count]))
        if all_workers.is_truncated:
            is_duplicated = len(np.unique(all_workers.indices)) < distinct_count / (worker_count - 0.25)
        else:
            is_duplicated = all_workers.sample_count > (worker_count - 0.25) * single_worker.sample_count
        if worker_count > 1 and is_duplicated:
            yield Finding(
                "same-worker-data",
                "All workers read the same data",
                f"In one process, each of the {worker_count} workers yields the whole dataset.",
                "The dataset does not shard itself by get_worker_info(), so each sample is repeated.",
                _WORKER_FIX if self._loader_info.is_rankwise_loader else self._default_fix,
            )
        total_count = self.coverages[epoch].total_count
        if shards[0].is_truncated:
            is_unsharded = distinct_count > 3 and all(np.array_equal(s.indices, shards[0].indices) for s in shards)
        else:
            is_unsharded = total_count > (len(shards) - 0.25) * max(all_workers.sample_count, 1)
        if len(shards) > 1 and is_unsharded:
            yield Finding(
                "same-data",
                "All ranks receive the same data",
                f"In epoch {epoch}, each of the {len(shards)} ranks receives the whole dataset.",
                "The dataset is not sharded, so adding ranks does not shorten an epoch.",
                self._default_fix,
            )

    @override
    def _check_coverage(self, epoch: int) -> Iterator[Finding]:
        coverage, info = self.coverages[epoch], self._info
        missed_count, repeated_count = coverage.missed_count, coverage.repeated_count
        # Each worker drops its incomplete batch, and the ranks may drop an incomplete step.
        max_dropped_count = len(self._rank_traces) * (max(info.num_workers, 1) + 1) * info.batch_size
        if missed_count and not repeated_count and info.drop_last and missed_count < max_dropped_count:
            yield Finding("dropped", "The tail is dropped", f"{missed_count:,} samples do not fill a batch or a step.")
        elif missed_count:
            detail = (
                f"No rank receives {missed_count:,} of {coverage.expected_count:,} samples "
                f"({missed_count / coverage.expected_count:.0%}) in epoch {epoch}."
            )
            yield Finding("missed", "Samples are missed", detail, *self._explain_coverage())
        if repeated_count and coverage.is_padding and not missed_count:
            detail = f"{repeated_count:,} samples are repeated to equalize the shards. Exclude them from metrics."
            yield Finding("padding", "The tail is padded", detail)
        elif repeated_count:
            detail = f"{repeated_count:,} samples in epoch {epoch} are repeats that a single worker does not yield."
            yield Finding("repeated", "Samples are repeated", detail, *self._explain_coverage())
        if not self._has_fixed_samples():
            detail = "The samples' contents are random or depend on the sharding, so only their numbers were compared."
            yield Finding("open", "Coverage is inconclusive", detail)

    def _explain_coverage(self) -> tuple[str, str]:
        """Return the cause and the fix. rankwise's ranks only run workers, so there the workers are at fault."""
        _, counts = np.unique(self._all_workers_epoch.indices, return_counts=True)
        _, expected_counts = np.unique(self._single_worker_epoch.indices, return_counts=True)
        do_workers_overlap = counts.max(initial=0) > expected_counts.max(initial=0)
        if do_workers_overlap or self._loader_info.is_rankwise_loader:
            cause = "Each worker has its own seed, so workers that shuffle the files and then slice them overlap."
            return cause, _WORKER_FIX
        return "The ranks' shards of the dataset overlap, or do not add up to it.", self._default_fix

    def _check_empty_ranks(self, epoch: int) -> Iterator[Finding]:
        empty_ranks = [rank for rank, shard in enumerate(self.shards_by_epoch[epoch]) if not shard.step_count]
        if 0 < len(empty_ranks) < len(self._rank_traces):
            yield Finding(
                "empty-rank",
                "A rank receives no data",
                f"In epoch {epoch}, {len(empty_ranks)} of {len(self._rank_traces)} ranks have no batch, "
                f"starting with rank {empty_ranks[0]}.",
                "The dataset assigns whole data files to ranks, and has too few of them.",
                self._default_fix,
            )
