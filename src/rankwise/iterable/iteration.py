"""One iteration over an iterable dataset, as the coordinator sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, override
from weakref import ref

import numpy as np

from ..checkpoint.snapshot import Cursor, SamplerSnapshot
from ..distributed.store import StoreClosedError
from ..errors import RankwiseError
from ..progress.provider import IterationProgress
from ..sharding.spec import PADDING_POSITION, ShardBlock
from .dataset_checks import BottleneckMonitor
from .first_step import FirstStep
from .resume_points import ResumePointLog
from .state import EpochState
from .step_reader import RankBatch, StepReader
from .step_schedule import StepSchedule
from .worker_stream import WorkerProgress


class BatchItem(list[None]):
    """Has one element for each row, in place of the indices of a map-style batch."""

    __slots__ = ("rank_batch",)
    rank_batch: RankBatch

    def take_batch(self) -> RankBatch:
        """The batch log retains this item, and must not retain the batch."""
        rank_batch = self.rank_batch
        del self.rank_batch
        return rank_batch


class IterationOpener(Protocol):
    def open_first_step(self) -> FirstStep: ...

    def continue_iteration(self, first_step: FirstStep) -> StepReader: ...

    def create_monitor(self, reader: StepReader) -> BottleneckMonitor: ...


@contextmanager
def _explain_closed_store() -> Iterator[None]:
    try:
        yield
    except StoreClosedError as error:
        raise _create_closed_store_error() from error


def _create_closed_store_error() -> RankwiseError:
    return RankwiseError(
        "rank 0, which hosts the store, has died or exited, or the process group was destroyed, while this rank was in "
        "an iteration over an iterable dataset. After a loop that ends early, call state_dict and then "
        "torch.distributed.barrier() before any rank exits."
    )


class _BlockIterator(Iterator[ShardBlock]):
    """Yields one block for each step. Only this holds the workers and the connections, so `close` frees them."""

    def __init__(self, opener: IterationOpener, get_iteration: Callable[[], "IterableIteration | None"]) -> None:
        self._opener: IterationOpener | None = opener
        self._get_iteration = get_iteration
        self.first_step: FirstStep | None = None
        self._reader: StepReader | None = None
        self._monitor: BottleneckMonitor | None = None
        self._worker_indices: dict[int, int] = {}
        self._step_count = 0
        self.schedule: StepSchedule | None = None
        self.resume_points: ResumePointLog | None = None

    def close(self) -> None:
        self._opener = self.first_step = self._reader = None

    @override
    def __next__(self) -> ShardBlock:
        try:
            return self._read_block()
        except BaseException as error:
            self.close()
            if isinstance(error, StoreClosedError):
                raise _create_closed_store_error() from error
            raise

    def _read_block(self) -> ShardBlock:
        if self._opener is None:
            raise StopIteration
        if self.schedule is None:
            self.first_step = self._opener.open_first_step()
            reader, batch = self.first_step.reader, self.first_step.get_batch()
            self.schedule, self.resume_points = reader.schedule, reader.resume_points
            self._worker_indices = {worker_id: index for index, worker_id in enumerate(reader.plan.owner_ranks)}
            is_last = reader.exchange.group.size == 1 and reader.is_at_end  # A rank that has not waited cannot know.
        else:
            reader = self._reader or self._continue_iteration(self._opener)
            if reader.is_at_end:
                reader.exchange.finish()
                raise StopIteration
            batch, is_last = reader.read_step(), reader.is_at_end
            reader.report_ahead()
            if self._monitor:
                self._monitor.record_wait(reader.buffer.wait_seconds)
        if batch is None:
            return ShardBlock([], range(0), peers_continue=reader.plan.tail == "uneven")
        self._step_count += 1
        if is_last and (iteration := self._get_iteration()):
            iteration.reported_item_count = self._step_count
        return self._create_block(batch, has_sample_positions=reader.plan.tail == "fill")

    def _continue_iteration(self, opener: IterationOpener) -> StepReader:
        assert self.first_step is not None
        first_step, self.first_step = self.first_step, None
        self._reader = reader = opener.continue_iteration(first_step)
        self._monitor = opener.create_monitor(reader)
        return reader

    def _create_block(self, batch: RankBatch, *, has_sample_positions: bool) -> ShardBlock:
        """A position here only orders the batches for `gather`. It leaves gaps for logical workers that have ended."""
        item = BatchItem([None] * batch.row_count)
        item.rank_batch, position = batch, PADDING_POSITION
        if batch.key:
            position = batch.key[1] * len(self._worker_indices) + self._worker_indices[batch.key[0]]
        if not has_sample_positions:
            return ShardBlock([item], range(position, position + 1))
        positions = np.arange(position * batch.row_count, (position + 1) * batch.row_count)
        positions[batch.row_count - batch.padding_count if batch.key else 0 :] = PADDING_POSITION
        return ShardBlock([item], positions, has_sample_positions=True)


class IterableIteration:
    position_checksums: dict[Any, Any] | None = None
    can_read_ahead = False
    waits_for_ranks = True

    def __init__(self, start: Cursor, state: EpochState, world_size: int, opener: IterationOpener) -> None:
        self.start, self._state, self._world_size = start, state, world_size
        self.metadata: dict[str, Any] = {"length": None, "items": f"from {state.worker_count} logical workers"}
        self.reported_item_count: int | None = None
        self._blocks = _BlockIterator(opener, ref(self))
        self.blocks: Iterator[ShardBlock] = self._blocks

    def close(self) -> None:
        self._blocks.close()

    def attach(self, progress: IterationProgress) -> None:
        """A copy of the dataset is independent of the training loop."""

    def update(self, *, is_exhausted: bool) -> None:
        """See `attach`."""

    def mark_overtaken(self) -> None:
        """See `attach`."""

    def get_cursor(self, item_count: int) -> Cursor:
        start = self.start
        return Cursor(start.epoch, start.position + item_count * self._world_size) if item_count else start

    def create_snapshot(self, cursor: Cursor) -> SamplerSnapshot:
        if cursor.done:
            return self._state.to_epoch_start().to_snapshot()
        with _explain_closed_store():
            return self._advance_state(cursor.position - self._state.position).to_snapshot()

    def _advance_state(self, batch_count: int) -> EpochState:
        """Return the state after `batch_count` batches, or after as many of them as are known."""
        state, schedule, resume_points = self._state, self._blocks.schedule, self._blocks.resume_points
        if first_step := self._blocks.first_step:
            first_step.wait_if_all_arrived()
        if schedule is None or resume_points is None or not (batch_count := min(batch_count, schedule.taken_count)):
            return state
        position = schedule.locate_position(batch_count)
        active_ids = position.active_worker_ids
        progress = {worker_id: state.progress[worker_id] for worker_id in active_ids if worker_id in state.progress}
        for worker_id, sample_count in state.count_consumed_samples(position).items():
            point = resume_points.find_point(worker_id, sample_count) or progress[worker_id].resume_point
            progress[worker_id] = WorkerProgress(sample_count, point)
        return replace(state, position=state.position + batch_count, active_worker_ids=active_ids, progress=progress)
