"""The time and memory for one rank's epoch, for each type of sampler."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard
from ignite.distributed import DistributedProxySampler
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper as LightningWrapper
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, Sampler, WeightedRandomSampler

import rankwise

from .measure import (
    COMPARISON_COLUMNS,
    Tables,
    consume_items,
    format_comparison,
    log_progress,
    measure_min_times,
    measure_peak_mib,
    run_on_first_rank,
)

BASELINES_BY_INPUT = {
    "shuffled dataset": "torch",
    "RandomSampler": "Ignite, Lightning",
    "WeightedRandomSampler": "Ignite, Lightning",
    "BatchSampler": "Accelerate",
    "custom list": "Ignite, Lightning",
    "custom generator": "Accelerate",
}


class GeneratorSampler(Sampler[int]):
    """A custom sampler whose `__iter__` is a generator. It shuffles within windows, so it needs little memory."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self.size, 10_000):
            yield from (start + np.random.permutation(min(10_000, self.size - start))).tolist()


class ListIteratorSampler(GeneratorSampler):
    """A custom sampler whose `__iter__` returns a list iterator, which is the most common type."""

    @override
    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(self.size).tolist())


def create_wrapper_tasks(sampler: Any) -> list[Callable[[], None]]:
    """Return functions that read one epoch through rankwise's, Ignite's and Lightning's wrapper."""
    return [
        lambda: consume_items(rankwise.DistributedSamplerWrapper(sampler)),
        lambda: consume_items(DistributedProxySampler(sampler)),
        lambda: consume_items(LightningWrapper(sampler, shuffle=False)),  # Preserves the order, as under Fabric.
    ]


def create_batch_wrapper_tasks(sampler: Any) -> list[Callable[[], None]]:
    """Return functions that read one epoch of batches through rankwise's and Accelerate's wrapper."""
    batch_sampler = BatchSampler(sampler, 32, False)
    return [
        lambda: consume_items(rankwise.DistributedSamplerWrapper(batch_sampler)),
        lambda: consume_items(BatchSamplerShard(batch_sampler, dist.get_world_size(), 0)),
    ]


def create_tasks(input_name: str, size: int) -> list[Callable[[], None]]:
    """Return functions that read one epoch: rankwise's first, then the baselines'."""
    dataset = range(size)
    if input_name == "shuffled dataset":
        return [
            lambda: consume_items(rankwise.DistributedSampler(dataset)),
            lambda: consume_items(DistributedSampler(dataset)),
        ]
    if input_name == "BatchSampler":
        return create_batch_wrapper_tasks(RandomSampler(dataset))
    if input_name == "WeightedRandomSampler":
        return create_wrapper_tasks(WeightedRandomSampler(torch.rand(size), size))
    if input_name == "custom generator":
        # Read batches of 32, as a loader does. Without batching, the wrapper reads one item per rank in each step.
        return create_batch_wrapper_tasks(GeneratorSampler(size))
    return create_wrapper_tasks(RandomSampler(dataset) if input_name == "RandomSampler" else ListIteratorSampler(size))


def measure_epochs(size: int) -> list[list[str]]:
    rows, repetitions = [], 3 if size > 10**6 else 30
    for input_name, baselines in BASELINES_BY_INPUT.items():
        rankwise_time, *baseline_times = measure_min_times(*create_tasks(input_name, size), repetitions=repetitions)
        rows.append([input_name, baselines, *format_comparison(rankwise_time, min(baseline_times))])
    return rows


def measure_memory(input_name: str, task_index: int) -> float:
    create_tasks(input_name, 1000)[task_index]()  # Warm up, to exclude one-time allocations.
    return measure_peak_mib(create_tasks(input_name, 10**7)[task_index])


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["items", "ranks", "input", "baseline", *COMPARISON_COLUMNS]]
    for size, world_size in [(10**7, 8), (10**7, 64), (10**5, 8), (10**4, 8), (10**3, 8)]:
        log_progress(f"{size:,} items on {world_size} ranks")
        rows += [[f"{size:,}", str(world_size), *row] for row in run_on_first_rank(world_size, measure_epochs, size)]
    yield "sampling", rows
    log_progress("memory")
    rows = [
        [input_name, *(f"{run_on_first_rank(8, measure_memory, input_name, index):.0f} MiB" for index in (0, 1))]
        for input_name in BASELINES_BY_INPUT
    ]
    yield "memory", [["input", "rankwise", "first baseline"], *rows]
