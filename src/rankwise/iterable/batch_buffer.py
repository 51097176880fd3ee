"""The batches that this rank has read and that no step has used yet."""

import time
from typing import Any

from .local_workers import LocalWorkers
from .logical_worker import PROBE_WORKER_ID, BatchInfo, WorkerOutput
from .step_schedule import BatchKey


class BatchBuffer:
    def __init__(self, workers: LocalWorkers, worker_ids: list[int]) -> None:
        self._workers = workers
        self._read_counts = dict.fromkeys(worker_ids, 0)  # For each logical worker that has not ended.
        self._new_infos: list[tuple[int, BatchInfo]] = []
        self.outputs: dict[BatchKey, WorkerOutput] = {}
        self.round_count = 0
        self.wait_seconds = 0.0

    @property
    def is_exhausted(self) -> bool:
        return not self._read_counts

    def read_rounds(self, round_count: int) -> None:
        """Read until each logical worker has `round_count` batches, or has ended."""
        self.round_count = max(self.round_count, round_count)
        counts = {worker_id: round_count - n for worker_id, n in self._read_counts.items() if n < round_count}
        start_time = time.perf_counter()
        for info, batch in self._workers.read_outputs(counts):
            self._add_output(info, batch)
        self.wait_seconds += time.perf_counter() - start_time

    def _add_output(self, info: BatchInfo, batch: Any) -> None:
        batch_index = self._read_counts.pop(info.worker_id)
        if not info.is_last:
            self._read_counts[info.worker_id] = batch_index + 1
        if (info.row_count or info.failure) and info.worker_id != PROBE_WORKER_ID:
            self.outputs[info.worker_id, batch_index] = info, batch
        self._new_infos.append((batch_index, info))

    def take_new_infos(self) -> list[tuple[int, BatchInfo]]:
        """Return the index and the info of each output that was read since the last call."""
        infos, self._new_infos = self._new_infos, []
        return infos
