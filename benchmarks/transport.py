"""The rate of batches from two workers, and the time of a short epoch including the workers' start."""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

import rankwise

from .measure import COMPARISON_COLUMNS, Tables, consume_items, format_comparison, log_progress, measure_min_times
from .transport_workloads import ROW_COUNT, WORKLOAD_FACTORIES, Workload

type Batches = Generator[Any]

WORKER_COUNT, START_METHOD = 2, "forkserver"
ROUND_COUNT, ROUND_SECONDS = 3, 0.3
WARM_UP_STEP_COUNT = 12  # More than any of the loaders prefetches.
SHORT_EPOCH_STEP_COUNT = 20
THREAD_LOADER_NAME = "torchdata, threads"


def create_loader(cls: Any, workload: Workload, dataset: Any, start_method: str = START_METHOD) -> Any:
    options = {"num_workers": WORKER_COUNT, "multiprocessing_context": start_method}
    return cls(dataset, workload.batch_size, collate_fn=workload.collate_fn, **options)


def iter_loader_batches(cls: Any, workload: Workload) -> Batches:
    yield from create_loader(cls, workload, workload.dataset)


def iter_torchdata_batches(method: str, workload: Workload) -> Batches:
    from torchdata import nodes

    steps = nodes.IterableWrapper(range(ROW_COUNT))
    options = {"method": method, "multiprocessing_context": START_METHOD}
    yield from nodes.Loader(nodes.ParallelMapper(steps, workload.load_batch, WORKER_COUNT, **options))


def iter_grain_batches(workload: Workload) -> Batches:
    """Grain uses shared memory only for NumPy arrays."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.range(ROW_COUNT).map(workload.load_arrays).to_iter_dataset(grain.ReadOptions(0, 0))
    with closing(iter(batches.mp_prefetch(grain.MultiprocessingOptions(WORKER_COUNT, 2)))) as iterator:
        yield from iterator


def iter_spdl_batches(workload: Workload) -> Batches:
    """Each subprocess has its own arena, whose batches are views."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    iterables = [
        iterate_in_subprocess(
            partial(workload.iter_batches, worker_id, WORKER_COUNT),
            mp_context=START_METHOD,
            daemon=True,
            arena=SharedMemorySegmentPool(20 << 20, 5),
        )
        for worker_id in range(WORKER_COUNT)
    ]
    yield from map(next, cycle(map(iter, iterables)))


BATCH_SOURCES: dict[str, Callable[[Workload], Batches]] = {
    "rankwise": partial(iter_loader_batches, rankwise.DataLoader),
    "torch": partial(iter_loader_batches, DataLoader),
    "Grain": iter_grain_batches,
    "torchdata, processes": partial(iter_torchdata_batches, "process"),
    "SPDL": iter_spdl_batches,
    THREAD_LOADER_NAME: partial(iter_torchdata_batches, "thread"),
}


def measure_rate(batches: Batches, batch_size: int) -> float:
    """Return the batches per second. As in a training loop, each is referenced until the next has arrived."""
    for batch in islice(batches, WARM_UP_STEP_COUNT):
        first_index = int(batch[-1][0])
    step_count, start_time = 0, time.perf_counter()
    while (duration := time.perf_counter() - start_time) < ROUND_SECONDS or step_count < WARM_UP_STEP_COUNT:
        batch, step_count = next(batches), step_count + 1
    assert int(batch[-1][0]) == first_index + step_count * batch_size
    return step_count / duration


def measure_rates(workload: Workload) -> dict[str, float]:
    """The loaders take turns, so that noise affects all equally. The others are idle, with full queues."""
    with ExitStack() as stack:
        sources = {name: stack.enter_context(closing(create(workload))) for name, create in BATCH_SOURCES.items()}
        for batches in sources.values():
            consume_items(islice(batches, WARM_UP_STEP_COUNT))
        rounds = [[measure_rate(each, workload.batch_size) for each in sources.values()] for _ in range(ROUND_COUNT)]
    gc.collect()  # torchdata's iterators stop their workers only then.
    return dict(zip(sources, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def format_rates(rates: dict[str, float]) -> list[str]:
    best_peer_rate = max(rate for name, rate in rates.items() if name not in ("rankwise", THREAD_LOADER_NAME))
    ratios = rates["rankwise"] / rates["torch"], rates["rankwise"] / best_peer_rate
    return [*(f"{rate:,.0f}" for rate in rates.values()), *(f"{ratio:.1f}x" for ratio in ratios)]


def measure_short_epoch(workload: Workload, start_method: str) -> list[str]:
    dataset = Subset(workload.dataset, range(SHORT_EPOCH_STEP_COUNT * workload.batch_size))
    loaders = [create_loader(cls, workload, dataset, start_method) for cls in (rankwise.DataLoader, DataLoader)]
    return format_comparison(*measure_min_times(*(partial(consume_items, each) for each in loaders), repetitions=4))


def run_suite(lengths_directory: Path | None) -> Tables:
    torch.set_num_threads(1)
    # By default the fork server imports the training script, and with it these modules.
    multiprocessing.set_forkserver_preload(["rankwise", Workload.__module__])
    rows = [["20 batches of", *COMPARISON_COLUMNS]]
    for name, create_workload in WORKLOAD_FACTORIES.items():
        rows.append([name, *measure_short_epoch(create_workload(), START_METHOD)])
    yield "transport-start", rows
    rows = [["batches per second", *BATCH_SOURCES, "against torch", "against the best with processes"]]
    for name, create_workload in WORKLOAD_FACTORIES.items():
        rows.append([name, *format_rates(measure_rates(create_workload()))])
        log_progress(", ".join(rows[-1]))
    yield "transport", rows
