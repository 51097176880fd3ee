"""The settings of a loader over an iterable dataset, and those of one iteration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class IterableOptions:
    """rankwise's own arguments. docs/iterable.md describes them."""

    num_logical_workers: int | None
    dataset_is_sharded: bool
    shuffle_window_size: int | None
    tail: str


@dataclass(frozen=True)
class DatasetSource:
    """The user's objects, which a worker process receives once."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None


@dataclass(frozen=True)
class LoaderSettings:
    """torch's arguments. They are read for each iteration, because frameworks assign them after construction."""

    source: DatasetSource
    batch_size: int | None
    drop_last: bool
    num_workers: int
    process_options: dict[str, Any]  # The remaining arguments of the torch loader that runs the worker processes.

    @classmethod
    def from_loader(cls, loader: Any) -> "LoaderSettings":
        names = "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers"
        return cls(
            DatasetSource(loader.dataset, loader.collate_fn, loader.worker_init_fn),
            loader.batch_size,
            loader.drop_last,
            loader.num_workers,
            {name: getattr(loader, name) for name in names},
        )


@dataclass(frozen=True)
class WorkerOptions:
    """What all logical workers of one iteration have in common."""

    epoch: int
    base_seed: int
    worker_count: int
    batch_size: int | None
    drop_last: bool = False
    fills_batches: bool = False
    shuffle_window_size: int | None = None
    dataset_shard_count: int = 1  # The world size if the dataset is sharded by rank.
