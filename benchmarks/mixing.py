"""MixtureSampler compared with Grain's `mix` and `datasets.interleave_datasets`, and the time to read a column."""

from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import grain
import numpy as np

from rankwise import DistributedSamplerWrapper, MixtureSampler, TokenBatchSampler

from .measure import (
    COMPARISON_COLUMNS,
    Tables,
    consume_items,
    format_comparison,
    format_duration,
    log_progress,
    measure_min_times,
)

WORLD_SIZE = 8


def measure_mixture(source_count: int, sample_count: int) -> list[str]:
    """Measure the time to generate one rank's indices for one epoch over shuffled sources."""
    sizes = [sample_count // source_count] * source_count
    weights = np.random.default_rng(0).dirichlet([5] * source_count)
    tables = [datasets.Dataset.from_dict({"row": np.arange(size)}) for size in sizes]

    def mix_with_rankwise() -> None:
        consume_items(DistributedSamplerWrapper(MixtureSampler(sizes, weights, sample_count), WORLD_SIZE, 0))

    def mix_with_grain() -> None:
        sources = [grain.MapDataset.range(size).shuffle(seed=seed).repeat() for seed, size in enumerate(sizes)]
        mixture = grain.MapDataset.mix(sources, weights.tolist())
        consume_items(map(mixture.__getitem__, range(0, sample_count, WORLD_SIZE)))

    def mix_with_datasets() -> None:
        # This does less work: it only builds the index table, and stops when the first source is exhausted.
        sources = [table.shuffle(seed=0) for table in tables]
        datasets.interleave_datasets(sources, weights.tolist(), seed=0).shard(WORLD_SIZE, 0, contiguous=False)

    rankwise_time, *baseline_times = measure_min_times(mix_with_rankwise, mix_with_grain, mix_with_datasets)
    baseline = ("Grain", "interleave_datasets")[int(np.argmin(baseline_times))]
    return [f"{sample_count:,}", str(source_count), baseline, *format_comparison(rankwise_time, min(baseline_times))]


def measure_step_time(world_size: int) -> list[str]:
    step_count = 20_000

    def run_steps() -> None:
        sampler = MixtureSampler([10**11] * 16, range(1, 17), 10**12)
        consume_items(islice(DistributedSamplerWrapper(sampler, world_size, 0), 32 * step_count))

    return [f"{world_size:,}", f"{measure_min_times(run_steps)[0] / step_count * 1e6:.1f} µs"]


def measure_schedule(entry_count: int) -> list[str]:
    def read_epoch() -> None:
        schedule = {1000 * index: [1, 2, 3, index] for index in range(entry_count)}
        consume_items(
            DistributedSamplerWrapper(MixtureSampler([10**6] * 4, schedule, 1000 * entry_count), WORLD_SIZE, 0)
        )

    return [f"{entry_count:,}", format_duration(measure_min_times(read_epoch)[0])]


def measure_columns() -> list[list[str]]:
    lengths = np.random.default_rng(0).integers(1, 2048, 2 * 10**6)
    table = datasets.Dataset.from_dict({"length": lengths})
    columns = {
        "a NumPy array": lengths,
        "an Arrow column": table.data.column("length"),
        "a `datasets` column": table["length"],
        "a shuffled `datasets` column": table.shuffle(seed=0)["length"],
    }
    times = measure_min_times(*(partial(TokenBatchSampler, column, 4096) for column in columns.values()))
    return [[name, format_duration(duration)] for name, duration in zip(columns, times, strict=True)]


def run_suite(lengths_directory: Path | None) -> Tables:
    datasets.disable_progress_bars()
    rows = [["samples", "sources", "faster baseline", *COMPARISON_COLUMNS]]
    for sample_count, source_count in [(4 * 10**6, 2), (4 * 10**6, 5), (4 * 10**6, 16), (10**5, 2), (10**5, 16)]:
        log_progress(f"{sample_count:,} samples from {source_count} sources")
        rows.append(measure_mixture(source_count, sample_count))
    yield "mixing", rows
    yield "mixing steps", [["ranks", "time per step of 32"], *map(measure_step_time, (1, 8, 1024, 65_536))]
    yield "mixing schedules", [["entries", "time"], *map(measure_schedule, (100, 1000, 10_000))]
    yield "columns", [["2,000,000 lengths from", "time to build the sampler"], *measure_columns()]
