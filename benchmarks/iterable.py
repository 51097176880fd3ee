"""Iterable datasets: throughput and resume against Accelerate, the cost of a step, and the store calls of a rank."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from support.processes import run_on_ranks
from torch.utils.data import IterableDataset, get_worker_info

import rankwise
from rankwise.distributed.scoped_store import ScopedStore
from rankwise.distributed.store import RankStore
from rankwise.iterable.batch_buffer import BatchBuffer
from rankwise.iterable.logical_worker import BatchInfo
from rankwise.iterable.report_exchange import RankGroup, ReportExchange
from rankwise.iterable.sample_stream import ResumePoint
from rankwise.iterable.step_reader import StepPlan, StepReader
from rankwise.iterable.step_schedule import assign_workers

from .measure import COMPARISON_COLUMNS, Tables, consume_items, format_comparison

BATCH_SIZE = 32


class SyntheticDataset(IterableDataset):
    """Each sample costs `work` iterations of a Python loop."""

    def __init__(self, size: int, work: int, length: int = 0) -> None:
        self.size, self.work, self.length, self.position = size, work, length, 0

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        indices = range(info.id, self.size, info.num_workers) if info else range(self.size)
        for index in indices[self.position :]:
            if self.work:
                sum(value * value for value in range(self.work))
            self.position += 1
            yield torch.full((self.length,), index) if self.length else index
        self.position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def measure_on_all_ranks(*functions: Callable[[], Any], repetitions: int = 3) -> list[float]:
    """Return each function's minimum time from one barrier to the next."""
    min_times = [float("inf")] * len(functions)
    for _ in range(repetitions):
        for index, function in enumerate(functions):
            dist.barrier()
            start_time = time.perf_counter()
            function()
            dist.barrier()
            min_times[index] = min(min_times[index], time.perf_counter() - start_time)
    return min_times


def prepare_with_accelerate(dataset: Any) -> Any:
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(dataset, BATCH_SIZE))


def measure_throughput(rank: int) -> list[float]:
    def run_epoch(loader: Any) -> None:
        for _ in loader:
            dist.all_reduce(torch.zeros(1))

    dataset, half = (SyntheticDataset(size, 30_000, 512) for size in (3200, 1600))
    loader, baseline = rankwise.DataLoader(dataset, BATCH_SIZE), prepare_with_accelerate(dataset)
    loaders = loader, baseline, torch.utils.data.DataLoader(half, BATCH_SIZE)
    return measure_on_all_ranks(*(partial(run_epoch, each) for each in loaders), repetitions=4)


def measure_resume(rank: int) -> list[float]:
    from accelerate import skip_first_batches

    dataset, step_count = SyntheticDataset(256_000, 400, 512), 3600
    loader = rankwise.DataLoader(dataset, BATCH_SIZE)
    consume_items(islice(loader, step_count))
    dist.barrier()
    state = loader.state_dict()

    def resume_rankwise() -> None:
        resumed_loader = rankwise.DataLoader(dataset, BATCH_SIZE)
        resumed_loader.load_state_dict(state)
        next(iter(resumed_loader))

    def resume_accelerate() -> None:
        dataset.position = 0
        next(iter(skip_first_batches(prepare_with_accelerate(dataset), step_count)))
        dataset.position = 0

    return measure_on_all_ranks(resume_rankwise, resume_accelerate, repetitions=2)


def measure_step_cost(rank: int, collate_fn: Any, worker_count: int) -> list[str]:
    """The baseline is torch's loader over this rank's half, with no communication."""
    step_count = 5000
    dataset, half = (SyntheticDataset(factor * step_count * BATCH_SIZE, 0) for factor in (2, 1))
    loader = rankwise.DataLoader(dataset, BATCH_SIZE, collate_fn=collate_fn, num_logical_workers=worker_count)
    baseline = torch.utils.data.DataLoader(half, BATCH_SIZE, collate_fn=collate_fn)
    times = measure_on_all_ranks(lambda: consume_items(loader), lambda: consume_items(baseline))
    return [f"{seconds / step_count * 1e6:.0f} µs" for seconds in (*times, times[0] - times[1])]


class SimulatedWorkers:
    """Infinite and expensive, so that each report covers one step. A resume point follows each 1,000 samples."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def read_outputs(self, counts: dict[int, int]) -> list[Any]:
        outputs = []
        for worker_id in Counter(counts).elements():
            self._counts[worker_id] += BATCH_SIZE
            position = self._counts[worker_id]
            point = ResumePoint(position, 0, None) if position % 1000 < BATCH_SIZE else None
            outputs.append((BatchInfo(worker_id, False, BATCH_SIZE, seconds=1, resume_point=point), None))
        return outputs


class CountingRankStore(RankStore):
    call_counts: ClassVar = Counter[int]()

    def _call_store(self, method: str, *args: Any) -> Any:
        self.call_counts[self.rank] += 1
        return super()._call_store(method, *args)


def count_store_calls(world_size: int, step_count: int = 64) -> list[str]:
    """The ranks take each step in turn in one thread, as after a collective, so no call is a repeated poll."""
    store, readers = dist.HashStore(), []
    owner_ranks = assign_workers(range(world_size), world_size, dataset_is_sharded=False)
    for rank in range(world_size):
        scoped_store = ScopedStore(CountingRankStore(store, rank, world_size, outlives_job=False), "", world_size)
        exchange = ReportExchange(scoped_store, RankGroup(rank, tuple(range(world_size)), 1), "")
        plan = StepPlan(owner_ranks, "pad", BATCH_SIZE, 0, None)
        readers.append(StepReader(plan, BatchBuffer(SimulatedWorkers(), [rank]), exchange))
        readers[-1].report_ahead()
    CountingRankStore.call_counts.clear()
    for _ in range(step_count):
        for reader in readers:
            reader.read_step()
            reader.report_ahead()
    counts = [count / step_count for count in CountingRankStore.call_counts.values()]
    return [f"{world_size:,}", f"{sum(counts) / world_size:.2f}", f"{max(counts):.2f}"]


def run_suite(lengths_directory: Path | None) -> Tables:
    rankwise_time, baseline_time, limit_time = run_on_ranks(2, measure_throughput, timeout=900)[0]
    rows = [
        ["an epoch of an expensive dataset", *format_comparison(rankwise_time, baseline_time)],
        ["the limit: torch's loader over half of it on each rank", *format_comparison(limit_time, baseline_time)],
        ["a resume at 90% of an epoch", *format_comparison(*run_on_ranks(2, measure_resume, timeout=900)[0])],
    ]
    yield "iterable", [["on two ranks, against Accelerate", *COMPARISON_COLUMNS], *rows]
    cases = {"default collate_fn": (None, 2), "custom collate_fn": (torch.tensor, 2), "8 logical workers": (None, 8)}
    cases["one reader, so half of the batches are transferred"] = None, 1
    rows = [[name, *run_on_ranks(2, measure_step_cost, *case)[0]] for name, case in cases.items()]
    yield "iterable-step", [["a step of a cheap dataset", "rankwise", "torch, unsharded", "difference"], *rows]
    rows = list(map(count_store_calls, (2, 16, 128, 1024)))
    yield "iterable-store", [["ranks", "mean store calls of a rank in a step", "the busiest rank"], *rows]
