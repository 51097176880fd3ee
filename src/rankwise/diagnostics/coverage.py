"""Compare one epoch of the ranks with the reference process: missed samples, repeated samples and padding.

The functions here take traces whose indices `IndexEncoder` has encoded.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .report_entries import CoverageChart
from .traces import EpochTrace

_MAX_CHART_COLUMNS = 48


class IndexEncoder:
    """Maps indices of any type to IDs in `range(id_count)`, so that counting them takes linear time.

    Dense non-negative integers are their own IDs.
    """

    def __init__(self, index_arrays: list[NDArray[Any]]) -> None:
        total_count = sum(map(len, index_arrays))
        is_integer = all(indices.dtype != object for indices in index_arrays)
        self.id_count = 0
        if is_integer:
            self.id_count = 1 + max((int(indices.max(initial=0)) for indices in index_arrays), default=0)
        is_sparse = self.id_count > 4 * total_count + 1024
        self._ids: dict[Any, int] | None = None
        if not is_integer or is_sparse or any(indices.min(initial=0) < 0 for indices in index_arrays):
            distinct = dict.fromkeys(index for indices in index_arrays for index in indices.tolist())
            self._ids = {index: sample_id for sample_id, index in enumerate(distinct)}
            self.id_count = max(len(distinct), 1)

    def encode_indices(self, indices: NDArray[Any]) -> NDArray[Any]:
        return indices if self._ids is None else np.fromiter(map(self._ids.get, indices.tolist()), np.int64)

    def count_occurrences(self, sample_ids: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(sample_ids, minlength=self.id_count)

    def format_examples(self, id_mask: NDArray[Any]) -> str:
        """Format the original indices of the first three IDs that `id_mask` selects."""
        indices = range(self.id_count) if self._ids is None else list(self._ids)
        examples = [f"{indices[sample_id]!s:.40}" for sample_id in np.flatnonzero(id_mask)[:4]]
        return ", ".join([*examples[:3], "..."] if len(examples) > 3 else examples)


@dataclass
class Coverage:
    expected_count: int  # Samples in the reference process.
    total_count: int  # Samples on all ranks.
    missed_count: int
    repeat_positions: list[NDArray[Any]]  # Per rank, the occurrences in excess of those in the reference process.
    is_padding: bool  # The repeats only complete the ranks' last steps.
    is_dropped_tail: bool  # The missed samples would not fill a step.
    is_inconclusive: bool = False  # Only the totals could be compared.
    missed_examples: str = ""
    repeated_examples: str = ""

    @property
    def repeated_count(self) -> int:
        return sum(map(len, self.repeat_positions))

    @property
    def is_correct(self) -> bool:
        """Whether the only difference from the reference is padding or a dropped tail."""
        if self.repeated_count:
            return self.is_padding and not self.missed_count
        return not self.missed_count or self.is_dropped_tail


def compute_coverage(
    shards: list[EpochTrace], reference: EpochTrace, encoder: IndexEncoder, *, has_fixed_samples: bool
) -> Coverage:
    """Compare the ranks' `shards` with `reference`.

    `has_fixed_samples` means that the reference process yields the same samples in every epoch. Otherwise the ranks
    may legitimately select other samples, and a weaker comparison applies.
    """
    world_size = len(shards)
    expected_counts = encoder.count_occurrences(reference.indices)
    actual_counts = encoder.count_occurrences(np.concatenate([shard.indices for shard in shards]))
    is_truncated = reference.is_truncated or any(shard.is_truncated for shard in shards)
    total_count, expected_count = int(actual_counts.sum()), reference.sample_count
    max_batch_size = int(reference.batch_sizes.max(initial=1))
    samples_per_step = world_size * max_batch_size

    def build_coverage(missed_count: int, repeat_positions: list[NDArray[Any]], **fields: Any) -> Coverage:
        repeated_count = sum(map(len, repeat_positions))
        are_repeats_last = all(
            not len(positions) or positions[0] == shard.sample_count - len(positions)
            for positions, shard in zip(repeat_positions, shards, strict=True)
        )
        # Padding can exceed one step if it extends the shorter shards to the length of the longest.
        extends_short_shards = 2 * repeated_count < expected_count and not all(map(len, repeat_positions))
        is_padding = (
            are_repeats_last and not is_truncated and (repeated_count < samples_per_step or extends_short_shards)
        )
        has_constant_batch_size = bool((reference.batch_sizes[:-1] == max_batch_size).all())
        has_all_full_steps = total_count >= expected_count // samples_per_step * samples_per_step
        is_dropped_tail = missed_count < samples_per_step and (not has_constant_batch_size or has_all_full_steps)
        missed_count = 0 if is_truncated else missed_count
        return Coverage(
            expected_count, total_count, missed_count, repeat_positions, is_padding, is_dropped_tail, **fields
        )

    def compare_counts(allowed_counts: NDArray[Any], missed_count: int, missed_examples: str) -> Coverage:
        return build_coverage(
            missed_count,
            _find_repeat_positions(shards, allowed_counts, actual_counts),
            missed_examples=missed_examples,
            repeated_examples=encoder.format_examples(actual_counts > allowed_counts),
        )

    missed_count = int(np.maximum(expected_counts - actual_counts, 0).sum())
    coverage = compare_counts(expected_counts, missed_count, encoder.format_examples(expected_counts > actual_counts))
    if coverage.is_correct or (has_fixed_samples and not is_truncated):
        return coverage
    if expected_counts.max() <= 1:  # A random subset without replacement: any sample may occur, but only once.
        missed_count = max(expected_count - int(np.count_nonzero(actual_counts)), 0)
        return compare_counts(np.ones_like(expected_counts), missed_count, "")
    # Sampling with replacement: compare the totals, and attribute any excess to the end of the shards.
    excess_per_rank, remainder = divmod(0 if is_truncated else max(total_count - expected_count, 0), world_size)
    repeat_positions = []
    for rank, shard in enumerate(shards):
        excess_count = excess_per_rank + (rank >= world_size - remainder)
        repeat_positions.append(np.arange(shard.sample_count)[shard.sample_count - excess_count :])
    return build_coverage(max(expected_count - total_count, 0), repeat_positions, is_inconclusive=True)


def _find_repeat_positions(
    shards: list[EpochTrace], allowed_counts: NDArray[Any], actual_counts: NDArray[Any]
) -> list[NDArray[Any]]:
    """Return each shard's positions at which a sample exceeds its allowed count, counting in step order."""
    candidates = [np.flatnonzero((actual_counts > allowed_counts)[shard.indices]) for shard in shards]
    shard_candidates = list(zip(shards, candidates, strict=True))
    sample_ids = np.concatenate([shard.indices[positions] for shard, positions in shard_candidates])
    steps = np.concatenate([_map_positions_to_steps(shard, positions) for shard, positions in shard_candidates])
    sort_order = np.argsort(sample_ids * (steps.max(initial=0) + 1) + steps, kind="stable")
    sorted_ids = sample_ids[sort_order]
    is_repeat = np.zeros(len(sort_order), bool)
    earlier_counts = np.arange(len(sorted_ids)) - sorted_ids.searchsorted(sorted_ids)
    is_repeat[sort_order] = earlier_counts >= allowed_counts[sorted_ids]
    masks = np.split(is_repeat, np.cumsum(list(map(len, candidates)))[:-1])
    return [positions[mask] for positions, mask in zip(candidates, masks, strict=True)]


def _map_positions_to_steps(shard: EpochTrace, positions: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(shard.batch_sizes.cumsum().searchsorted(positions, "right"))


def build_coverage_chart(
    epoch: int, shards: list[EpochTrace], coverage: Coverage, reference: EpochTrace
) -> CoverageChart:
    max_step_count = max(shard.step_count for shard in shards)
    steps_per_cell = max(1, -(-max_step_count // _MAX_CHART_COLUMNS))

    def build_row(shard: EpochTrace, repeat_positions: NDArray[Any]) -> str:
        cells = np.full(-(-max_step_count // steps_per_cell), "#")
        cells[_map_positions_to_steps(shard, repeat_positions) // steps_per_cell] = "p" if coverage.is_padding else "x"
        if shard.step_count < max_step_count:
            cells[shard.step_count // steps_per_cell :] = "."
        return "".join(cells)

    return CoverageChart(
        epoch=epoch,
        steps_per_cell=steps_per_cell,
        rows=list(map(build_row, shards, coverage.repeat_positions)),
        steps=[shard.step_count for shard in shards],
        samples=[shard.sample_count for shard in shards],
        single_steps=reference.step_count,
        single_samples=reference.sample_count,
    )
