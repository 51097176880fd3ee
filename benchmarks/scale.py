"""The time and memory of the samplers with no index list, as a function of the dataset size."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from grain.experimental import index_shuffle
from support.simulation import move_state
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from rankwise import DistributedSamplerWrapper, ShuffleSampler, WeightedSampler

from . import ROOT_DIRECTORY
from .measure import (
    COMPARISON_COLUMNS,
    Tables,
    consume_items,
    format_comparison,
    format_duration,
    log_progress,
    measure_min_times,
    measure_peak_mib,
    run_on_first_rank,
)
from .sampling import create_tasks, create_wrapper_tasks

TASK_FACTORIES: dict[str, Callable[[int], Callable[[], None]]] = {
    "rankwise ShuffleSampler": lambda size: create_wrapper_tasks(ShuffleSampler(size))[0],
    "rankwise DistributedSampler": lambda size: create_tasks("shuffled dataset", size)[0],
    "torch DistributedSampler": lambda size: create_tasks("shuffled dataset", size)[1],
    "Ignite, RandomSampler": lambda size: create_wrapper_tasks(RandomSampler(range(size)))[1],
    "Lightning, RandomSampler": lambda size: create_wrapper_tasks(RandomSampler(range(size)))[2],
}


def measure_shuffle_sampler(size: int) -> list[float]:
    return measure_min_times(
        create_wrapper_tasks(ShuffleSampler(size))[0],
        lambda: consume_items(DistributedSampler(range(size))),
        repetitions=2,
    )


def measure_weighted_sampler(size: int, replacement: bool) -> list[float]:
    weights = torch.rand(size, dtype=torch.float64)
    rankwise_time, *baseline_times = measure_min_times(
        lambda: create_wrapper_tasks(WeightedSampler(weights, size, replacement))[0](),
        lambda: create_wrapper_tasks(WeightedRandomSampler(weights, size, replacement))[1](),
        lambda: create_wrapper_tasks(WeightedRandomSampler(weights, size, replacement))[2](),
        repetitions=2,
    )
    return [rankwise_time, min(baseline_times)]


def measure_largest_sizes() -> list[list[str]]:
    def read_first_index(state: dict[str, object] | None = None) -> DistributedSamplerWrapper[int]:
        sampler = DistributedSamplerWrapper(ShuffleSampler(10**12), 1024, 5)
        if state:
            sampler.load_state_dict(state)
        next(iter(sampler))
        return sampler

    late_state = move_state(read_first_index().state_dict(), 9 * 10**11)
    weights = torch.rand(10**8, dtype=torch.float64)
    tasks = {
        "first index of 10^12 on 1,024 ranks": read_first_index,
        "resume 90% into that": partial(read_first_index, late_state),
        "epoch from 100,000,000 weights on 8 ranks": lambda: consume_items(
            DistributedSamplerWrapper(WeightedSampler(weights), 8, 0)
        ),
    }
    return [
        [name, f"{measure_peak_mib(task):.0f} MiB", format_duration(measure_min_times(task)[0])]
        for name, task in tasks.items()
    ]


def measure_memory_and_time(task_name: str, size: int) -> tuple[float, float]:
    TASK_FACTORIES[task_name](1000)()  # Warm up, to exclude one-time allocations.
    task = TASK_FACTORIES[task_name](size)
    return measure_peak_mib(task), measure_min_times(task, repetitions=3 if size < 10**7 else 1)[0]


def write_plot() -> None:
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    sizes = [10**power for power in range(3, 9)]
    for task_name in TASK_FACTORIES:
        log_progress(f"plotting {task_name}")
        points = [run_on_first_rank(8, measure_memory_and_time, task_name, size) for size in sizes]
        peaks, times = zip(*points, strict=True)
        for axis, values in zip(axes, (times, [max(peak, 1) for peak in peaks]), strict=True):
            axis.loglog(sizes, values, "o-" if "rankwise" in task_name else ".--", label=task_name)
    for axis, label in zip(axes, ("seconds", "peak MiB, at least 1"), strict=True):
        axis.set(xlabel="items", ylabel=label)
        axis.grid(alpha=0.3)
    axes[0].legend()
    figure.suptitle("One rank's shuffled epoch, of 8 ranks")
    figure.savefig(ROOT_DIRECTORY / "docs" / "scale.png", dpi=90)


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["task", "baseline", *COMPARISON_COLUMNS]]
    for world_size in (8, 64):
        log_progress(f"ShuffleSampler on {world_size} ranks")
        times = run_on_first_rank(world_size, measure_shuffle_sampler, 10**8)
        rows.append([f"ShuffleSampler, 100,000,000 on {world_size} ranks", "torch", *format_comparison(*times)])
    size = 10**6
    times = measure_min_times(
        lambda: consume_items(ShuffleSampler(size)),
        lambda: consume_items(index_shuffle(index, size - 1, 7, 4) for index in range(size)),
    )
    rows.append([f"ShuffleSampler alone, {size:,}", "Grain's index_shuffle", *format_comparison(*times)])
    for replacement, name in ((True, "WeightedSampler"), (False, "the same without replacement")):
        log_progress(name)
        times = run_on_first_rank(8, measure_weighted_sampler, 10**7, replacement)
        rows.append([f"{name}, 10,000,000 on 8 ranks", "Ignite, Lightning", *format_comparison(*times)])
    yield "scale", rows
    yield "limits", [["task", "peak memory", "time"], *run_on_first_rank(1, measure_largest_sizes)]
    write_plot()
