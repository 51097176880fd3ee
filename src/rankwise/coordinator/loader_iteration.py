"""An iteration together with its batch log and its checks."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, override
from weakref import ref

from ..checkpoint.snapshot import Cursor
from ..distributed.consistency_check import IterationChecker, IterationInfo
from ..distributed.dataset_check import DatasetCheck
from ..distributed.drift_check import DriftCheck
from ..distributed.seed_sync import SeedSync
from ..distributed.topology import Topology
from ..errors import RankwiseError
from ..progress.epoch_tracker import EpochTracker
from ..progress.iteration_state import IterationState
from ..progress.provider import IterationRequest, ProviderIteration
from ..results.batch_log import BatchLog
from .call_stack import CallStackInfo

_FIRST_CHECK_BATCH_COUNT = 2  # A single-batch iteration has no effect, and may happen on one rank only.


class LoaderIteration(IterationState):
    def __init__(
        self,
        request: IterationRequest,
        source: ProviderIteration | None,
        stack: CallStackInfo,
        batch_log: BatchLog | None,
    ) -> None:
        super().__init__(
            source.start if source else request.start, request.seed, request.sharder, source, stack.consumer
        )
        self.batch_log = batch_log
        self._seed_sync: SeedSync | None = None
        self._checker: IterationChecker | None = None
        self._drift_check: DriftCheck | None = None
        self._step_size = request.sharder.stride * request.batch_size
        self._get_epochs: Callable[[], EpochTracker[Any] | None] = type(None)
        if batch_log and self.blocks:
            self.blocks = map(batch_log.add_block, self.blocks)
            batch_log.get_consumed_count = partial(_count_consumed, ref(self))
        if stack.buffers_one_batch:
            self.consumer.buffer_counters.append(partial(_count_unless_exhausted, ref(self)))

    def create_is_open_callback(self) -> Callable[[], bool]:
        return partial(_is_open, ref(self))

    def start_checks(
        self,
        seed_sync: SeedSync,
        topology: Topology,
        epochs: EpochTracker[Any] | None,
        dataset_check: DatasetCheck,
        *,
        is_random: bool,
        is_in_training_thread: bool,
    ) -> None:
        """`epochs` is given if two iterations of one epoch must not yield the same batches."""
        assert self.source is not None
        self._seed_sync, self.next_check_batch_count = seed_sync, _FIRST_CHECK_BATCH_COUNT
        self._get_epochs = ref(epochs) if epochs else type(None)
        context = seed_sync.get_context()
        if context is None:
            return
        rank, world_size = topology.get_rank_and_world_size()
        self._drift_check = DriftCheck(rank, world_size)
        # Explicit ranks that are not the world's may be several jobs side by side, each with its own data.
        if (group := topology.get_group()) is not None and group.size() > 1 and not self.source.waits_for_ranks:
            position_checksums = self.source.position_checksums
            info = IterationInfo(
                metadata=self.source.metadata | (self.epoch_seed._asdict() if is_random else {}),
                loader_index=seed_sync.signature.loader_index,
                is_open=self.create_is_open_callback(),
                shard_rank=rank,
                start_position=self.start.position,
                step_size=self._step_size,
                is_read_by_loader=self.consumer.batch_size is not None,
                is_in_training_thread=is_in_training_thread,
                has_position_checksums=position_checksums is not None,
                position_checksums={} if position_checksums is None else position_checksums,
                dataset_check=None if dataset_check.is_done else dataset_check,
            )
            self._checker = context.get_checker(group).start_iteration(info)

    @override
    def check(self, batch_count: int, *, is_end: bool = False) -> None:
        if self.source and self._seed_sync and self.next_check_batch_count == _FIRST_CHECK_BATCH_COUNT:
            self._seed_sync.finalize_loader_id()
            self.source.update(is_exhausted=False)
            self.require_distinct_batches()
        self.next_check_batch_count = sys.maxsize
        if self._checker:
            self._checker.check(batch_count, is_end=is_end, is_exhausted=self._is_exhausted_by_loop(batch_count))
            self.next_check_batch_count = self._checker.next_check_batch_count

    def _is_exhausted_by_loop(self, batch_count: int) -> bool:
        """The workers of torch's loader also exhaust a short sampler when the user only inspects a few batches."""
        is_read_by_loader = self.exhausted_stage_count > 0 and self.consumer.batch_size is not None
        return is_read_by_loader and batch_count > self.consumer.count_buffered_batches()

    def require_distinct_batches(self) -> None:
        if (epochs := self._get_epochs()) and epochs.duplicates_training_loop(self):
            raise RankwiseError(
                f"two iterators of one loader are read alternately in epoch {self.start.epoch}, as in "
                "zip(loader, loader), and would yield the same batches. Use two loaders."
            )

    def finish(self) -> None:
        """The consumer has requested an item after the last one."""
        self.exhausted_stage_count = max(self.exhausted_stage_count, 1)
        if self.source:
            self.source.update(is_exhausted=True)
            if self.item_count is not None:
                self.check(self.count_consumed_batches(), is_end=True)

    def add_snapshot(self, cursor: Cursor) -> Cursor:
        """Return `cursor`, which is in this iteration, with its snapshot."""
        if cursor.snapshot or not self.source:
            return cursor
        cursor = replace(cursor, snapshot=self.source.create_snapshot(cursor))
        return self._drift_check.record_saving_rank(cursor) if self._drift_check else cursor


def _is_open(get_iteration: Callable[[], LoaderIteration | None]) -> bool:
    iteration = get_iteration()
    return iteration is not None and iteration.is_open


def _count_consumed(get_iteration: Callable[[], Any]) -> int:
    return int(get_iteration().count_consumed())


def _count_unless_exhausted(get_iteration: Callable[[], Any]) -> int:
    return int(not get_iteration().exhausted_stage_count)
