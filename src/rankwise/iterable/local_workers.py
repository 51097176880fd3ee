"""The logical workers of one rank, which run in its own process or in the worker processes of torch's DataLoader."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..ipc import create_worker_context
from ..utils.finalizers import register_finalizer
from .logical_worker import BatchInfo, LogicalWorker, WorkerFailure, WorkerOutput, WorkerTask
from .options import DatasetSource, LoaderSettings


class LocalWorkers(Protocol):
    def read_outputs(self, counts: dict[int, int]) -> list[WorkerOutput]:
        """Return at least `counts[worker_id]` more outputs of each logical worker, or all that it has left."""


def _create_logical_workers(source: DatasetSource, task: WorkerTask) -> dict[int, LogicalWorker]:
    is_alone = len(task.worker_ids) == 1
    return {worker_id: LogicalWorker(source, task, worker_id, is_alone=is_alone) for worker_id in task.worker_ids}


class InProcessWorkers:
    def __init__(self, source: DatasetSource, task: WorkerTask) -> None:
        self._workers = _create_logical_workers(source, task)

    def read_outputs(self, counts: dict[int, int]) -> list[WorkerOutput]:
        return [
            output for worker_id, count in counts.items() for output in self._workers[worker_id].read_batches(count)
        ]


class _RoundDataset(IterableDataset[list[WorkerOutput]]):
    """What torch's worker processes iterate. An item has one output of each logical worker in the process."""

    def __init__(self, source: DatasetSource, task: WorkerTask, task_queues: list[Any]) -> None:
        """A persistent worker process receives the tasks of later iterations from its queue."""
        self._source, self._task_queues = source, task_queues
        self._first_task: WorkerTask | None = task

    def __iter__(self) -> Iterator[list[WorkerOutput]]:
        info = get_worker_info()
        assert info is not None
        task, self._first_task = self._first_task or self._task_queues[info.id].get(), None
        task = replace(task, worker_ids=task.worker_ids[info.id :: info.num_workers])
        return _iter_rounds(list(_create_logical_workers(self._source, task).values()))


def _iter_rounds(workers: list[LogicalWorker]) -> Iterator[list[WorkerOutput]]:
    while workers := [worker for worker in workers if not worker.is_exhausted]:
        yield [output for worker in workers for output in worker.read_batches(1)]


def _return_unchanged[T](item: T) -> T:
    return item


class WorkerPool:
    """torch's loader with its worker processes, which serve one iteration at a time."""

    def __init__(self, settings: LoaderSettings, task: WorkerTask) -> None:
        options = settings.process_options
        self.is_persistent: bool = options["persistent_workers"]
        process_count = settings.num_workers if self.is_persistent else min(settings.num_workers, len(task.worker_ids))
        context = options["multiprocessing_context"] or torch.multiprocessing
        self._task_queues = [context.Queue() for _ in range(process_count if self.is_persistent else 0)]
        self._loader = DataLoader(
            _RoundDataset(settings.source, task, self._task_queues),
            batch_size=None,
            num_workers=process_count,
            collate_fn=_return_unchanged,
            generator=torch.Generator(torch.get_default_device()),  # Leaves the global RNG alone.
            **options,
        )
        self._loader.multiprocessing_context = create_worker_context(self._loader)
        self.iterator = iter(self._loader)

    def restart(self, task: WorkerTask) -> None:
        for queue in self._task_queues:
            queue.cancel_join_thread()  # Or a process that has died would block this one's exit.
            queue.put(task)
        self.iterator = iter(self._loader)


class SubprocessWorkers:
    def __init__(self, settings: LoaderSettings, task: WorkerTask, idle_pools: list[WorkerPool]) -> None:
        """A persistent pool is taken from `idle_pools`, and returns there when this object is freed."""
        if idle_pools:
            self._pool = idle_pools.pop()
            self._pool.restart(task)
        else:
            self._pool = WorkerPool(settings, task)
        register_finalizer(self, _release_pool, self._pool, idle_pools)

    def read_outputs(self, counts: dict[int, int]) -> list[WorkerOutput]:
        outputs, missing_counts = list[WorkerOutput](), dict(counts)
        while missing_counts:
            try:
                round_outputs = next(self._pool.iterator)
            except Exception as error:  # A worker process has died or timed out, or its batch cannot be pickled.
                self._pool.is_persistent, failure = False, WorkerFailure.from_error(error)
                return outputs + [(BatchInfo(worker_id, True, failure=failure), None) for worker_id in missing_counts]
            for info, batch in round_outputs:
                outputs.append((info, batch))
                if (missing_count := missing_counts.pop(info.worker_id, 0) - 1) > 0 and not info.is_last:
                    missing_counts[info.worker_id] = missing_count
        return outputs


def _release_pool(pool: WorkerPool, idle_pools: list[WorkerPool]) -> None:
    if pool.is_persistent and not idle_pools:
        idle_pools.append(pool)


def start_local_workers(settings: LoaderSettings, task: WorkerTask, idle_pools: list[WorkerPool]) -> LocalWorkers:
    if settings.num_workers and task.worker_ids:
        return SubprocessWorkers(settings, task, idle_pools)
    return InProcessWorkers(settings.source, task)
