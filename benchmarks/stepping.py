"""The per-step overhead of a sampler whose `__iter__` is a generator, and the per-sample overhead of `seed_samples`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import DataLoader

import rankwise

from .measure import Tables, consume_items, log_progress, measure_min_times, run_on_first_rank

ITEMS_PER_STEP, STEP_COUNT = 32, 5000
DATASET = range(ITEMS_PER_STEP * STEP_COUNT)


class ForLoopSampler:
    """Executes Python code for each item."""

    def __iter__(self) -> Iterator[int]:
        for index in np.random.permutation(len(DATASET)).tolist():  # noqa: UP028
            yield index


class AttributeRNGSampler:
    """Calls the RNG in its `rng` attribute at each step."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng()

    def __iter__(self) -> Iterator[int]:
        for _ in range(STEP_COUNT):
            yield from self.rng.integers(len(DATASET), size=ITEMS_PER_STEP).tolist()


class YieldFromSampler:
    def __iter__(self) -> Iterator[int]:
        yield from np.random.permutation(len(DATASET)).tolist()


SAMPLER_CLASSES = {
    "a loop over a permutation": ForLoopSampler,
    "an RNG call at each step": AttributeRNGSampler,
    "`yield from` a list": YieldFromSampler,
}


def measure_overhead(task: Callable[[], Any], baseline_task: Callable[[], Any], operation_count: int) -> str:
    """Return the formatted time that `task` adds to `baseline_task`, per operation."""
    task_time, baseline_time = measure_min_times(task, baseline_task, repetitions=7)
    return f"{(task_time - baseline_time) / operation_count * 1e6:.1f} µs"


def measure_generator_overhead() -> list[list[str]]:
    """The baseline is torch's loader on one rank's batches, plus the unwrapped sampler on all ranks' items."""
    world_size, rows = dist.get_world_size(), []
    batch_size = ITEMS_PER_STEP // world_size
    for name, sampler_cls in SAMPLER_CLASSES.items():

        def run_baseline(sampler_cls: type = sampler_cls) -> None:
            consume_items(sampler_cls())
            consume_items(DataLoader(DATASET, batch_size, sampler=range(batch_size * STEP_COUNT)))

        def run_loader(sampler_cls: type = sampler_cls) -> None:
            consume_items(rankwise.DataLoader(DATASET, batch_size, sampler=sampler_cls()))

        def run_wrapper(sampler_cls: type = sampler_cls) -> None:
            consume_items(DataLoader(DATASET, batch_size, sampler=rankwise.DistributedSamplerWrapper(sampler_cls())))

        overheads = [measure_overhead(task, run_baseline, STEP_COUNT) for task in (run_loader, run_wrapper)]
        rows.append([name, str(world_size), *overheads])
    return rows


def measure_seeding_overhead(batch_size: int) -> list[str]:
    dataset = range(40_000)
    overhead = measure_overhead(
        lambda: consume_items(rankwise.DataLoader(dataset, batch_size, seed_samples=True)),
        lambda: consume_items(rankwise.DataLoader(dataset, batch_size, seed_samples=False)),
        len(dataset),
    )
    return [f"{batch_size:,}", overhead]


def run_suite(lengths_directory: Path | None) -> Tables:
    log_progress("generators")
    rows = [row for world_size in (1, 8) for row in run_on_first_rank(world_size, measure_generator_overhead)]
    yield "stepping", [["the sampler's generator", "ranks", "in the loader", "in the wrapper"], *rows]
    log_progress("seed_samples")
    rows = [run_on_first_rank(1, measure_seeding_overhead, batch_size) for batch_size in (1, 8, 32, 256)]
    yield "seeds", [["batch size", "overhead per sample"], *rows]
