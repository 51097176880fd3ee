"""The load on the store: 1,024 clients of one TCPStore, each making the calls of one rank."""

import resource
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.distributed import process_groups
from rankwise.distributed.consistency_check import ConsistencyChecker, IterationInfo
from rankwise.distributed.loader_ids import LoaderId, LoaderIdRegistry, LoaderSignature
from rankwise.distributed.store import RankStore

from .measure import Tables, format_duration, run_on_first_rank

CLIENT_COUNT = 1024


class CountingStore:
    call_count = 0

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        CountingStore.call_count += 1
        return getattr(self._store, name)


def measure_store_load() -> list[list[str]]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = [dist.TCPStore("127.0.0.1", server.port) for _ in range(CLIENT_COUNT)]
    stores = [RankStore(client, rank, CLIENT_COUNT, outlives_job=True) for rank, client in enumerate(clients)]
    checkers = [ConsistencyChecker(store, tuple(range(CLIENT_COUNT))) for store in stores]
    for store in stores:
        store._store = CountingStore(store._store)
    collective_counts = {"world": 0}  # Incremented at each step, as in training.
    process_groups.get_collective_counts = collective_counts.copy

    def join_attempt(epoch: int) -> None:
        for store in stores:
            store._attempt = -1
            store.join_current_attempt()

    def sync_seed(epoch: int) -> None:
        for store in stores:
            loader_id = LoaderId("loader", epoch, type(None))
            LoaderIdRegistry(store).sync_seed(loader_id, 1, LoaderSignature("", "", [], 0), needs_seed=True)

    def run_epoch(epoch: int, step_count: int, has_checksums: bool) -> None:
        metadata = {"epoch": epoch, "step_count": step_count, "has_checksums": has_checksums}
        info = IterationInfo(metadata, 1, lambda: False, has_position_checksums=has_checksums)
        iteration_checkers = [checker.start_iteration(info) for checker in checkers]
        for step in range(1, step_count + 1):
            collective_counts["world"] += 1
            if step >= iteration_checkers[0].next_check_batch_count or step == step_count:
                for iteration_checker in iteration_checkers:
                    iteration_checker.check(step, is_end=step == step_count)

    tasks = {
        "joining, once per process": (join_attempt, 1),
        "synchronizing a seed, once per loader": (sync_seed, 30),
        "an epoch of a torch sampler, 1,000 steps": (lambda epoch: run_epoch(epoch, 1000, False), 30),
        "an epoch of a custom sampler, a million items in 30 steps": (lambda epoch: run_epoch(epoch, 30, True), 30),
        "the same in 1,000 steps": (lambda epoch: run_epoch(epoch, 1000, True), 10),
    }
    rows = []
    for name, (task, repetition_count) in tasks.items():
        CountingStore.call_count, start_time = 0, time.perf_counter()
        for epoch in range(repetition_count):
            task(epoch)
        mean_seconds = (time.perf_counter() - start_time) / repetition_count
        calls_per_rank = f"{CountingStore.call_count / repetition_count / CLIENT_COUNT:.1f}"
        rows.append(
            [
                name,
                calls_per_rank,
                format_duration(mean_seconds),
                f"{server.num_keys():,}",
                format_duration(16 * mean_seconds),
            ]
        )
    return rows


def run_suite(lengths_directory: Path | None) -> Tables:
    header = ["task", "calls per rank", "all 1,024 ranks", "keys afterwards", "16,384 ranks (16 x)"]
    yield "store", [header, *run_on_first_rank(1, measure_store_load)]
