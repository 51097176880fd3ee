"""The recent resume points of all logical workers. They are in the store, so that state_dict needs no collective."""

import json
from collections import defaultdict

from ..distributed.scoped_store import ScopedStore
from ..errors import RankwiseError
from .sample_stream import ResumePoint

_MIN_STEPS_BETWEEN_POINTS = 16
_RETAINED_POINT_COUNT = 8  # With the constant above, a prefetcher may be about 80 steps ahead of the training loop.


class ResumePointLog:
    def __init__(self, store: ScopedStore) -> None:
        self._store = store
        self._positions = defaultdict[int, list[int]](list)  # Of this rank's logical workers.

    def publish_point(self, worker_id: int, point: ResumePoint, samples_per_step: int) -> None:
        """Call this before the batch that contains `point` is reported."""
        positions = self._positions[worker_id]
        min_distance = _MIN_STEPS_BETWEEN_POINTS * samples_per_step
        if positions and point.position < positions[-1] + min(positions[-1], min_distance):
            return
        positions.append(point.position)
        expired_position = positions.pop(0) if len(positions) > _RETAINED_POINT_COUNT else None
        self._store.write(f"point/{worker_id}/{point.position}", json.dumps(point).encode())
        self._store.write(f"points/{worker_id}", json.dumps([expired_position is None, positions]).encode())
        if expired_position is not None:
            self._store.delete_key(f"point/{worker_id}/{expired_position}")

    def find_point(self, worker_id: int, sample_count: int) -> ResumePoint | None:
        """Return the last point of this iteration up to `sample_count`. Every rank finds the same one."""
        is_complete, positions = json.loads(self._store.read(f"points/{worker_id}") or "[true, []]")
        position = max((position for position in positions if position <= sample_count), default=None)
        if position is None and is_complete:
            return None
        if data := self._store.read(f"point/{worker_id}/{position}"):
            return ResumePoint(*json.loads(data))
        raise RankwiseError(
            "the loader has read so far ahead of the training loop that its position is no longer recorded; "
            "let the prefetcher buffer at most 64 batches"
        )
