"""Turn traces into findings. Each states the observed values, the likely cause and a fix."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .config import CheckConfig
from .coverage import IndexEncoder, compute_coverage
from .dataset_findings import iter_dataset_findings
from .order_analysis import (
    compute_inversion_rate,
    count_preserved_batches,
    has_recurring_groups,
    is_interleaved_by_sample,
)
from .report_entries import Finding
from .traces import EpochTrace, RankTrace


class TraceAnalyzer:
    """Compares the ranks with each other and with the reference process. A shard is one rank's trace of one epoch."""

    def __init__(self, config: CheckConfig, rank_traces: list[RankTrace], reference_trace: RankTrace) -> None:
        self._config, self._rank_traces, self._loader_info = config, rank_traces, rank_traces[0].loader_info
        fixed_order = reference_trace.fixed_order
        index_arrays = [epoch.indices for trace in (*rank_traces, reference_trace) for epoch in trace.epochs]
        self._encoder = encoder = IndexEncoder(index_arrays if fixed_order is None else [*index_arrays, fixed_order])
        self._fixed_order = None if fixed_order is None else encoder.encode_indices(fixed_order)

        def encode_epochs(trace: RankTrace) -> list[EpochTrace]:
            return [replace(epoch, indices=encoder.encode_indices(epoch.indices)) for epoch in trace.epochs]

        self._reference_epochs = encode_epochs(reference_trace)
        self.shards_by_epoch = [list(shards) for shards in zip(*map(encode_epochs, rank_traces), strict=True)]
        has_fixed_samples = self._has_fixed_samples()
        self.coverages = [
            compute_coverage(shards, reference, encoder, has_fixed_samples=has_fixed_samples)
            for shards, reference in zip(self.shards_by_epoch, self._reference_epochs, strict=False)
        ]
        self._default_fix = f"loader = rankwise.DataLoader(dataset, {self._loader_info.suggested_arguments})"
        if self._loader_info.is_sharded:  # rankwise would use a self-sharding sampler unchanged.
            self._default_fix += "\n# Use the single-process sampler: no wrapper, rank or num_replicas."
        if self._loader_info.is_rankwise_loader:  # Then the defect is in the loader's arguments.
            self._default_fix = (
                "sampler = ...  # a single-process sampler: no rank, num_replicas or wrapper, here or in the loader"
            )

    def _has_fixed_samples(self) -> bool:
        first_epoch, second_epoch = self._reference_epochs[:2]
        count_occurrences = self._encoder.count_occurrences
        return np.array_equal(count_occurrences(first_epoch.indices), count_occurrences(second_epoch.indices))

    def iter_findings(self) -> Iterator[Finding]:
        """Yield findings and notes. A note has no `cause`."""
        for epoch in range(len(self.shards_by_epoch)):
            if sharding_finding := self._check_sharding(epoch):
                yield sharding_finding
            else:
                yield from self._check_coverage(epoch)
                yield from self._check_order_and_batches(epoch)
            yield from self._check_step_counts(epoch)
        yield from self._check_reshuffling()
        yield from self._check_global_rngs()
        yield from self._check_resume()
        yield from iter_dataset_findings(self._rank_traces)

    def _check_sharding(self, epoch: int) -> Finding | None:
        """Detect a wrong `num_replicas`, and missing or double sharding. Each explains all coverage errors."""
        shards, coverage, loader_info = self.shards_by_epoch[epoch], self.coverages[epoch], self._loader_info
        world_size, expected_count, total_count = len(shards), coverage.expected_count, coverage.total_count
        if world_size == 1 or not expected_count:
            return None
        if loader_info.rank_and_world_size and (num_replicas := loader_info.rank_and_world_size[1]) > world_size:
            return Finding(
                "missed",
                "Samples are missed",
                f"The sampler has num_replicas={num_replicas}, but the world size is {world_size}, "
                f"so no rank receives {1 - world_size / num_replicas:.0%} of the samples.",
                "num_replicas does not equal the world size.",
                self._default_fix,
            )
        first_shard = shards[0]
        are_shards_equal = all(np.array_equal(shard.indices, first_shard.indices) for shard in shards)
        # Correct shards can be equal if the sampler has few distinct samples.
        may_be_coincidence = (
            coverage.is_correct
            and loader_info.is_sharded
            and not (coverage.is_inconclusive and len(set(first_shard.indices[:99])) > 3)
        )
        if not first_shard.is_truncated:
            is_unsharded = total_count > (world_size - 0.25) * expected_count and not coverage.is_correct
        else:  # Only the reported lengths can be compared.
            is_unsharded = (
                not loader_info.is_sharded
                and first_shard.reported_length is not None
                and first_shard.reported_length == self._reference_epochs[epoch].reported_length
            )
        if (are_shards_equal and not may_be_coincidence) or is_unsharded:
            description = "the same" if are_shards_equal else "its own permutation of all"
            return Finding(
                "same-data",
                "All ranks receive the same data",
                f"In epoch {epoch}, each of the {world_size} ranks receives {description} "
                f"{first_shard.sample_count:,} samples. A single process receives {expected_count:,}.",
                "Every process passes the same rank to the sampler, or the sampler ignores its rank."
                if loader_info.is_sharded
                else "The sampler is not sharded, so adding ranks does not shorten an epoch.",
                self._default_fix,
            )
        tolerance = max(expected_count / 4, world_size * world_size)
        is_total_one_shard = (
            4 * total_count < 3 * expected_count and abs(total_count * world_size - expected_count) <= tolerance
        )
        if is_total_one_shard and coverage.missed_count and not coverage.is_correct:
            return Finding(
                "sharded-twice",
                "The data is sharded twice",
                f"In epoch {epoch}, the {world_size} ranks together receive {total_count:,} of {expected_count:,} "
                f"samples, and miss {coverage.missed_count / expected_count:.0%}.",
                "A sampler that is already sharded is sharded again, for example by accelerator.prepare.",
                self._default_fix,
            )
        return None

    def _check_coverage(self, epoch: int) -> Iterator[Finding]:
        coverage = self.coverages[epoch]
        missed_count, repeated_count = coverage.missed_count, coverage.repeated_count
        cause = (
            "Each rank generates a different order and takes a slice of it, so the shards overlap."
            if missed_count and repeated_count
            else "The shards do not add up to the epoch. The sampler's __len__ may be wrong."
        )
        if missed_count and coverage.is_dropped_tail and not repeated_count:
            yield Finding("dropped", "The tail is dropped", f"{missed_count:,} samples do not fill a step.")
        elif missed_count:
            detail = _append_examples(
                f"No rank receives {missed_count:,} of {coverage.expected_count:,} samples "
                f"({missed_count / coverage.expected_count:.0%}) in epoch {epoch}",
                coverage.missed_examples,
            )
            yield Finding("missed", "Samples are missed", detail, cause, self._default_fix)
        if repeated_count and coverage.is_padding:
            detail = f"{repeated_count:,} samples are repeated to equalize the shards. Exclude them from metrics."
            yield Finding("padding", "The tail is padded", detail)
        elif repeated_count:
            detail = _append_examples(
                f"{repeated_count:,} samples in epoch {epoch} are repeats that a single process does not yield",
                coverage.repeated_examples,
            )
            yield Finding("repeated", "Samples are repeated", detail, cause, self._default_fix)
        if coverage.is_inconclusive:
            detail = (
                "Sampling is with replacement, and the ranks and a single process select different samples. "
                "Only the totals were compared, so missed or repeated samples cannot be ruled out."
            )
            yield Finding("open", "Coverage is inconclusive", detail)
        elif self._encoder.count_occurrences(self._reference_epochs[epoch].indices).max() > 1:
            yield Finding("on-purpose", "The sampler repeats samples by design", "It does so in a single process too.")

    def _check_order_and_batches(self, epoch: int) -> Iterator[Finding]:
        shards, reference, fixed_order = self.shards_by_epoch[epoch], self._reference_epochs[epoch], self._fixed_order
        repeat_positions = self.coverages[epoch].repeat_positions
        if fixed_order is not None and (
            inversion_rate := compute_inversion_rate(shards, repeat_positions, fixed_order, self._encoder)
        ):
            yield Finding(
                "order",
                "The sampler's order is not preserved",
                f"The sampler has a fixed order, but in epoch {epoch}, {inversion_rate:.0%} of the pairs of "
                "consecutive samples on a rank are out of order.",
                "A wrapper shuffles the sampler's output.",
                self._default_fix,
            )
        elif self._loader_info.has_custom_sampler and (
            fixed_order is not None or is_interleaved_by_sample(shards, reference)
        ):
            preserved_count, batch_count = count_preserved_batches(shards, reference)
            if 2 * preserved_count >= batch_count or shards[0].step_count < 2:
                return
            detail = (
                f"{preserved_count:,} of the ranks' {batch_count:,} batches in epoch {epoch} "
                "match a batch of a single process."
            )
            first_epoch, second_epoch = self._reference_epochs[:2]
            if self._loader_info.has_grouped_batches or has_recurring_groups(first_epoch, second_epoch, self._encoder):
                cause = "The sampler groups related samples into batches, but it is sharded by sample."
                yield Finding("batches", "Batches are not preserved", detail, cause, self._default_fix)
            else:
                detail += " This matters only if the sampler groups related samples into batches."
                yield Finding("regrouped", "Batches are regrouped", detail)

    def _check_step_counts(self, epoch: int) -> Iterator[Finding]:
        shards = self.shards_by_epoch[epoch]
        step_counts = [shard.step_count for shard in shards]
        if len(set(step_counts)) > 1:
            shortest_rank, longest_rank = int(np.argmin(step_counts)), int(np.argmax(step_counts))
            yield Finding(
                "unequal-steps",
                "Step counts differ between ranks, so training would hang",
                f"In epoch {epoch}, rank {longest_rank} has {step_counts[longest_rank]:,} steps "
                f"and rank {shortest_rank} has {step_counts[shortest_rank]:,}.",
                "The tail is neither padded nor dropped. That is safe only if no step calls a collective.",
                'tail="pad"  # instead of tail="uneven"' if self._loader_info.is_rankwise_loader else self._default_fix,
            )
        for rank, shard in enumerate(shards):
            length = shard.reported_length
            if length is not None and (shard.step_count > length if shard.is_truncated else shard.step_count != length):
                yield Finding(
                    "wrong-len",
                    "len() is wrong",
                    f"On rank {rank}, len() returns {length:,}, but epoch {epoch} has "
                    f"{'at least ' if shard.is_truncated else ''}{shard.step_count:,} steps.",
                    "__len__ does not match __iter__. Frameworks and learning rate schedulers rely on len().",
                    "def __len__(self): return ...  # the number of items that __iter__ yields",
                )
        if not any(step_counts):
            detail = f"Every rank has 0 steps in epoch {epoch}."
            yield Finding("empty", "An epoch is empty", detail, "The sampler is empty or exhausted.")
        if shards[0].is_truncated and self._config.max_steps:
            detail = f"Only {step_counts[0]:,} steps were read, so missed samples cannot be counted."
            yield Finding("cut", "Epochs were truncated", detail)

    def _check_reshuffling(self) -> Iterator[Finding]:
        first_shards, *later_epochs = self.shards_by_epoch
        differences = np.diff(first_shards[0].indices[:-1])
        is_shuffled = not np.array_equal(self._reference_epochs[0].indices, self._reference_epochs[1].indices) or (
            self._loader_info.uses_rng and (differences > 0).any() and (differences < 0).any()
        )
        # With few distinct samples, two random orders can be equal by chance.
        has_enough_samples = len(set(np.concatenate([shard.indices[:99] for shard in first_shards]))) > 6
        are_epochs_equal = all(
            np.array_equal(first_shard.indices, later_shard.indices)
            for later_shards in later_epochs
            for first_shard, later_shard in zip(first_shards, later_shards, strict=True)
        )
        if later_epochs and is_shuffled and has_enough_samples and are_epochs_equal:
            yield Finding(
                "same-order",
                "Every epoch has the same order",
                "The sampler shuffles, but each rank receives the same sequence "
                f"in all {len(self.shards_by_epoch)} epochs.",
                "Its seed ignores the epoch, or the loader's sampler or batch sampler does not forward set_epoch.",
                "generator.manual_seed(seed + epoch)  # in the sampler, with the epoch from set_epoch",
            )

    def _check_global_rngs(self) -> Iterator[Finding]:
        traces = self._rank_traces
        reseeded_libraries = [
            library
            for library in traces[0].initial_rng_checksums
            if len({trace.initial_rng_checksums[library] for trace in traces}) > 1
            and len({trace.epochs[0].rng_checksums[library] for trace in traces}) == 1
        ]
        if reseeded_libraries:
            yield Finding(
                "generators",
                "Iteration makes a global RNG state equal on all ranks",
                f"The global RNG state of {' and '.join(reseeded_libraries)} differed between ranks, "
                f"but is equal on all {len(traces)} ranks after one epoch.",
                "The sampler reseeds the global RNG, so dropout and augmentation are the same on every rank.",
                self._default_fix,
            )

    def _check_resume(self) -> Iterator[Finding]:
        for rank, trace in enumerate(self._rank_traces):
            if trace.resume_error:
                yield Finding(
                    "resume",
                    "A resume is not exact",
                    f"On rank {rank}, {trace.resume_error}.",
                    "The saved state omits a value that determines the order, such as a seed or the sampler's state.",
                    "def state_dict(self): ...  # in the sampler, with load_state_dict, for all of its mutable state"
                    if self._loader_info.is_rankwise_loader
                    else self._default_fix,
                )


def _append_examples(detail: str, examples: str) -> str:
    return f"{detail}: {examples}" if examples else f"{detail}."
