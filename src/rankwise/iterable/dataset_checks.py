"""Detecting a dataset that shards itself by rank, or that limits the speed of all ranks."""

import time
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..errors import RanksDisagreeError, RankwiseError
from ..utils.checksums import get_attributes

_WORLD_SIZE_NAMES = ("world_size", "num_replicas", "num_processes")
_MAX_SEARCH_DEPTH = 3
_MAX_SEARCHED_MEMBERS = 32
_SHARDING_ADVICE = (
    "rankwise shards the dataset, so remove its own sharding by rank (for webdataset, pass nodesplitter=None), and "
    "give it the same files, order and seed on every rank. If each rank has its own data, pass dataset_is_sharded=True."
)
_MIN_MEASURED_SECONDS = 3.0


def check_first_samples(dataset: Any, probe_checksums: dict[int, int | None], worker_checksums: dict[int, int]) -> None:
    """Compare the first samples of logical worker 0 on each rank, by global rank, and those of each logical worker."""
    name, checksums = type(dataset).__name__, list(probe_checksums.values())
    if 0 in worker_checksums and worker_checksums[0] not in checksums:  # Two reads on its own rank differ.
        if evidence := next(_iter_sharding_evidence(dataset, _MAX_SEARCH_DEPTH), None):
            raise RanksDisagreeError(f"{name} has {evidence}, so it shards itself by rank. {_SHARDING_ADVICE}")
        warnings.warn(
            f"{name} yields other samples each time it is read, so it cannot resume within an epoch, and the ranks "
            "cannot compare it. Seed its RNGs from the epoch or get_worker_info().seed. If it shards itself by rank, "
            "pass dataset_is_sharded=True, or samples are lost.",
            stacklevel=1,
        )
    elif len(set(checksums)) > 1:
        first_rank = next(iter(probe_checksums))
        other_rank = next(rank for rank, checksum in probe_checksums.items() if checksum != checksums[0])
        raise RanksDisagreeError(
            f"{name} starts with other samples on rank {other_rank} than on rank {first_rank}, so sharding it would "
            f"lose data. If it creates an RNG in __init__, seed that. Otherwise: {_SHARDING_ADVICE}"
        )
    elif len(worker_checksums) > 1 and len(set(worker_checksums.values())) == 1:
        warnings.warn(
            f"all {len(worker_checksums)} logical workers of {name} start with the same samples. If it does not shard "
            "itself by get_worker_info().id and .num_workers, pass num_logical_workers=1.",
            stacklevel=1,
        )


def check_worker_sharding(shards_by_worker: dict[int, bool]) -> None:
    """A mixture's first sample may come from a source that shards itself by worker, or from one that does not."""
    if len(set(shards_by_worker.values())) > 1:
        worker_id = next(worker_id for worker_id, is_sharded in shards_by_worker.items() if not is_sharded)
        raise RankwiseError(
            f"logical worker {worker_id} yielded a sample without using get_worker_info(), but others used it, so "
            "samples would be lost or repeated. Shard every source of the dataset by worker, or pass "
            "num_logical_workers=1."
        )


def _iter_sharding_evidence(value: Any, depth: int) -> Iterator[str]:
    if getattr(value, "__name__", None) == "split_by_node":  # webdataset's.
        yield "split_by_node in its pipeline"
    attributes = get_attributes(value)
    for name, attribute in attributes.items():
        if name.lstrip("_") in _WORLD_SIZE_NAMES and type(attribute) is int and attribute > 1:
            yield f"{name}={attribute}"
    members = value if isinstance(value, (list, tuple)) else attributes.values()
    for member in islice(members, _MAX_SEARCHED_MEMBERS if depth else 0):
        yield from _iter_sharding_evidence(member, depth - 1)


class BottleneckMonitor:
    """Warns once if this rank mostly waits for its readers, while other processes have nothing to read."""

    def __init__(self, dataset_name: str, reader_count: int, process_count: int, wait_seconds: float) -> None:
        self._message = (
            f"only {reader_count} of {process_count} processes can read {dataset_name}, and the training loop spends "
            "most of its time waiting for it. Shard the dataset by get_worker_info().id and .num_workers, with at "
            f"least {process_count} data files, and use num_logical_workers={process_count}."
        )
        self._start_time, self._start_wait_seconds = time.perf_counter(), wait_seconds
        self._is_done = reader_count >= process_count

    def record_wait(self, wait_seconds: float) -> None:
        """`wait_seconds` is the total so far."""
        if not self._is_done and (elapsed_seconds := time.perf_counter() - self._start_time) > _MIN_MEASURED_SECONDS:
            self._is_done = True
            if wait_seconds - self._start_wait_seconds > elapsed_seconds / 2:
                warnings.warn(self._message, stacklevel=1)
