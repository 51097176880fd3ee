"""The batches of one logical worker."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, NamedTuple

from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate, default_convert, get_worker_info

from ..errors import StateMismatchError
from ..rng.handles import seed_global_rngs
from ..rng.isolation import IsolatedRNG
from ..utils.hashing import hash_values
from .options import DatasetSource, WorkerOptions
from .sample_stream import ResumePoint
from .worker_context import WorkerSeed
from .worker_stream import StreamStart, WorkerProgress, WorkerStream, open_worker_stream

PROBE_WORKER_ID = -1  # Reads the first samples of logical worker 0, so that the ranks can compare their datasets.


@dataclass(frozen=True)
class WorkerTask:
    """The logical workers of one rank in one iteration."""

    options: WorkerOptions
    worker_ids: list[int]
    progress: dict[int, WorkerProgress] = field(default_factory=dict)
    requires_copy: bool = True  # Otherwise a dataset that cannot be copied is read as it is.


class WorkerFailure(NamedTuple):
    error: BaseException | ExceptionWrapper
    message: str
    is_state_mismatch: bool

    @classmethod
    def from_error(cls, error: Exception) -> "WorkerFailure":
        """Call this while `error` is being handled."""
        wrapped_error = ExceptionWrapper(where="in a DataLoader worker process") if get_worker_info() else error
        return cls(wrapped_error, f"{type(error).__name__}: {error}"[:2000], isinstance(error, StateMismatchError))


class BatchInfo(NamedTuple):
    worker_id: int
    is_last: bool
    row_count: int = 0  # 0 if there is no batch.
    padding_count: int = 0  # The last rows, under tail="fill".
    seconds: float = 0.0  # The time that it took to produce.
    resume_point: ResumePoint | None = None
    start: StreamStart | None = None  # With its first batch, unless that follows a snapshot.
    failure: WorkerFailure | None = None


type WorkerOutput = tuple[BatchInfo, Any]


class LogicalWorker:
    """Reads ahead by one sample, or one batch under `drop_last`, so that the last batch is known as such."""

    def __init__(self, source: DatasetSource, task: WorkerTask, worker_id: int, *, is_alone: bool) -> None:
        """`is_alone` means that no other logical worker is in this process."""
        self._source, self._task, self._options, self._id = source, task, task.options, worker_id
        self._requires_copy = task.requires_copy or not is_alone
        self._stream: WorkerStream | None = None
        self._next_samples: list[Any] = []
        self._collate_rng = IsolatedRNG(WorkerSeed(0, 0), [])
        self.is_exhausted = False

    def read_batches(self, count: int) -> list[WorkerOutput]:
        """Return `count` outputs, or fewer if one is the last. An exception becomes the last output."""
        outputs: list[WorkerOutput] = []
        try:
            self._append_batches(outputs, count)
        except Exception as error:
            outputs.append((BatchInfo(self._id, is_last=True, failure=WorkerFailure.from_error(error)), None))
        if outputs[-1][0].is_last:
            self.is_exhausted, self._stream = True, None
        return outputs

    def _append_batches(self, outputs: list[WorkerOutput], count: int) -> None:
        start = None
        if self._stream is None:
            self._stream = open_worker_stream(
                self._source,
                self._options,
                max(self._id, 0),
                self._task.progress.get(self._id),
                requires_copy=self._requires_copy,
            )
            start = self._stream.start
        if self._id == PROBE_WORKER_ID:
            outputs.append((BatchInfo(self._id, is_last=True, start=start), None))
            return
        start_time, sample_lists = time.perf_counter(), list[_SampleList]()
        try:
            self._stream.context.call(self._append_sample_lists, sample_lists, count)
        finally:  # The batches before a failure are still yielded.
            if self._source.collate_fn in (default_collate, default_convert):
                self._collate_sample_lists(sample_lists, outputs, start, start_time, seeds_rngs=False)
            else:
                self._collate_rng.call(self._collate_sample_lists, sample_lists, outputs, start, start_time)

    def _append_sample_lists(self, sample_lists: list["_SampleList"], count: int) -> None:
        assert self._stream is not None
        stream, batch_size = self._stream.stream, self._options.batch_size or 1
        min_size = batch_size if self._options.drop_last else 1
        for _ in range(count):
            samples = self._next_samples + stream.read_samples(batch_size - len(self._next_samples))
            position, point = stream.position, None
            while stream.resume_points:
                point = stream.resume_points.popleft()
            self._next_samples = stream.read_samples(min_size)
            is_last = len(self._next_samples) < min_size
            sample_lists.append(_SampleList(samples if len(samples) >= min_size else [], position, point, is_last))
            if is_last:
                return

    def _collate_sample_lists(
        self,
        sample_lists: list["_SampleList"],
        outputs: list[WorkerOutput],
        start: StreamStart | None,
        start_time: float,
        seeds_rngs: bool = True,
    ) -> None:
        """collate_fn has seeds of its own, so that a resume need not collate the batches that it discards."""
        options, collate_fn = self._options, self._source.collate_fn
        read_seconds = (time.perf_counter() - start_time) / max(len(sample_lists), 1)
        for samples, position, point, is_last in sample_lists:
            batch, row_count, padding_count, start_time = None, 0, 0, time.perf_counter()
            if samples and seeds_rngs:
                seed_global_rngs(hash_values(options.base_seed, self._id, position) % 2**32)
            if samples and options.batch_size is None:
                batch = collate_fn(samples[0])
                row_count = count_rows(batch) or 1
            elif samples and options.batch_size:
                row_count = options.batch_size if options.fills_batches else len(samples)
                padding_count = row_count - len(samples)
                batch = collate_fn(list(islice(cycle(samples), row_count)) if padding_count else samples)
            seconds = read_seconds + time.perf_counter() - start_time
            info = BatchInfo(self._id, is_last, row_count, padding_count, seconds, point, start)
            outputs.append((info, batch))
            start = None


class _SampleList(NamedTuple):
    samples: list[Any]
    end_position: int
    resume_point: ResumePoint | None  # The last one up to `end_position`, if it is new.
    is_last: bool


def count_rows(batch: Any) -> int:
    """Return the length of the first array or list of scalars in a batch that the dataset has built, or else 0."""
    if hasattr(batch, "shape"):
        return int(batch.shape[0]) if len(batch.shape) else 0
    members = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    if members is batch and all(isinstance(member, (str, bytes, int, float)) for member in batch):
        return len(batch)
    return next(filter(None, map(count_rows, members)), 0)
