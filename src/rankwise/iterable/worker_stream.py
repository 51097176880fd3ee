"""The samples of one logical worker: a copy of the dataset, opened as torch's worker would open it, or resumed."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from types import MethodType
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset

from ..errors import RankwiseError, StateMismatchError
from ..utils.iterators import prevent_restart
from .dataset_copy import copy_dataset
from .options import DatasetSource, WorkerOptions
from .sample_stream import ResumePoint, SampleStream
from .sample_summary import compute_sample_checksum
from .window_shuffle import shuffle_windows
from .worker_context import TrackedWorkerInfo, WorkerContext, WorkerSeed

_FIRST_SAMPLE_COUNT = 4  # These identify a stream when ranks and logical workers are compared.


class WorkerProgress(NamedTuple):
    sample_count: int
    resume_point: ResumePoint  # At or before `sample_count`.


class WorkerStream:
    def __init__(
        self,
        source: DatasetSource,
        options: WorkerOptions,
        worker_id: int,
        *,
        requires_copy: bool,
        snapshot: str | None = None,
    ) -> None:
        self._options, self._seed = options, WorkerSeed(options.base_seed, worker_id)
        self._visible_id = worker_id // options.dataset_shard_count
        self.first_checksum: int | None = None  # Of the first samples, unless it starts from a snapshot.
        dataset, init_fn = _copy_source_dataset(source.dataset, requires_copy=requires_copy), source.worker_init_fn
        visible_count = options.worker_count // options.dataset_shard_count
        info = TrackedWorkerInfo(id=self._visible_id, num_workers=visible_count, seed=sum(self._seed), dataset=dataset)
        if isinstance(init_fn, MethodType) and init_fn.__self__ is source.dataset:
            init_fn = MethodType(init_fn.__func__, dataset)
            info.read_names.add("dataset")
        self.context = WorkerContext(self._seed, info)
        self.stream = self.context.call(self._open_stream, dataset, init_fn, snapshot)

    def _open_stream(self, dataset: Any, init_fn: Any, snapshot: str | None) -> SampleStream:
        info, window_size = self.context.info, self._options.shuffle_window_size
        stream = SampleStream(dataset, window_size)
        _set_epoch(dataset, self._options.epoch)
        if init_fn is not None:
            init_fn(self._visible_id)
            info.read_names &= {"dataset"}  # Without the dataset, worker_init_fn can only seed.
        if snapshot is None:
            samples = self._start_samples(dataset, stream)
        else:
            stream.load_snapshot(snapshot)
            if stream.is_only_reader:
                info.set_only_worker()
            samples = prevent_restart(iter(dataset))
        if window_size:
            samples = shuffle_windows(samples, window_size, sum(self._seed), stream.position)
        stream.samples = samples
        return stream

    def _start_samples(self, dataset: Any, stream: SampleStream) -> Iterator[Any]:
        samples, info = prevent_restart(iter(dataset)), self.context.info
        first_samples = list(islice(samples, 1))
        if not info.read_names:  # Every logical worker would yield the whole dataset.
            if self._visible_id:
                return iter(())
            stream.is_only_reader = True
            info.set_only_worker()
        first_samples += islice(samples, _FIRST_SAMPLE_COUNT - 1) if first_samples else ()
        self.first_checksum = compute_sample_checksum(first_samples)
        return chain(iter(first_samples), samples if len(first_samples) == _FIRST_SAMPLE_COUNT else ())

    def advance_to(self, progress: WorkerProgress) -> bool:
        """Discard the samples that were consumed. Return whether they are those of the run that saved `progress`."""
        stream, point = self.stream, progress.resume_point
        self.context.call(stream.skip_to, point.position)
        if (stream.position, stream.checksum) != (point.position, point.checksum):
            return False
        self.context.call(stream.skip_to, progress.sample_count)
        stream.resume_points.clear()
        return stream.position == progress.sample_count


def open_worker_stream(
    source: DatasetSource,
    options: WorkerOptions,
    worker_id: int,
    progress: WorkerProgress | None,
    *,
    requires_copy: bool,
) -> WorkerStream:
    """A snapshot may omit something, such as a shuffle buffer. The epoch is then read again from its start."""
    if progress and (snapshot := progress.resume_point.snapshot):
        reason = "other samples"
        try:
            stream = WorkerStream(source, options, worker_id, requires_copy=requires_copy, snapshot=snapshot)
            if stream.advance_to(progress):
                return stream
        except Exception as error:  # Hugging Face's datasets can raise after loading their own state.
            reason = repr(error)
        logging.getLogger("rankwise").warning(
            "rankwise: logical worker %d reads its first %d samples again, because load_state_dict led to %s",
            *(worker_id, progress.sample_count, reason),
        )
    stream = WorkerStream(source, options, worker_id, requires_copy=requires_copy)
    if progress and not stream.advance_to(progress):
        raise StateMismatchError(
            f"logical worker {worker_id} had yielded {progress.sample_count} samples of epoch {options.epoch} when the "
            "state was saved, and now yields other samples. Build the dataset as the saving run did, and seed any RNG "
            "of its own from the epoch or get_worker_info().seed. To discard the rest of this epoch instead, load the "
            "state and call set_epoch with the next epoch."
        )
    return stream


def _set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, ChainDataset):
        for member in dataset.datasets:
            _set_epoch(member, epoch)


def _copy_source_dataset(dataset: Any, *, requires_copy: bool) -> Any:
    try:
        return copy_dataset(dataset)
    except Exception as error:
        if not requires_copy:
            return dataset
        raise RankwiseError(
            f"each logical worker reads its own copy of the dataset, but {type(dataset).__name__} cannot be copied: "
            f"{error}. Open files, connections and generators in __iter__. If each rank has its own stream, pass "
            "dataset_is_sharded=True, and omit num_logical_workers."
        ) from error
