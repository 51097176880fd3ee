"""One iteration over one copy of the dataset, which records the points from which it can be resumed."""

import json
import warnings
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..checkpoint.encoding import decode_value, encode_value
from ..rng.handles import create_global_rng_handles
from .sample_summary import compute_sample_checksum

_MIN_SNAPSHOT_INTERVAL = 1000  # In samples.
_CHECKSUM_STRIDE = 32  # The checksum covers every sample up to this position, and then one in this many.


class ResumePoint(NamedTuple):
    """A resume starts from `snapshot`, and trusts it only if it then has `checksum` at `position`."""

    position: int
    checksum: int
    snapshot: str | None  # JSON, from one interval before `position`. None if the dataset has no state_dict.
    rng_checksum: int = 0  # Of the global RNG states at `position`, if there is a snapshot.


def has_rng_states(snapshot: str) -> bool:
    _, _, _, rng_states, _ = json.loads(snapshot)
    return any(state is not None for state in rng_states)


class SampleStream:
    """Create and read it with the logical worker's RNG states and worker info installed."""

    def __init__(self, dataset: Any, window_size: int | None) -> None:
        self.position = self.checksum = 0
        self.samples: Iterator[Any] = iter(())
        self.is_only_reader = False  # The dataset does not shard itself by worker.
        self.resume_points: deque[ResumePoint] = deque(maxlen=32)
        self._dataset, self._next_point_position = dataset, 1
        self._interval = -(-_MIN_SNAPSHOT_INTERVAL // (window_size or 1)) * (window_size or 1)
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._snapshot: str | None = None
        self._rng_handles = create_global_rng_handles()
        self._initial_rng_states = [handle.get_state() for handle in self._rng_handles]

    def load_snapshot(self, snapshot: str, *, restores_rngs: bool) -> None:
        self.position, self.checksum, self.is_only_reader, rng_states, dataset_state = json.loads(snapshot)
        self._dataset.load_state_dict(decode_value(dataset_state))
        for handle, state in zip(self._rng_handles, rng_states, strict=True):
            if state is not None and restores_rngs:
                handle.set_state(handle.import_state(state))
        self._snapshot, self._next_point_position = snapshot, self.position + self._interval

    def read_samples(self, count: int) -> list[Any]:
        """Return the next `count` samples, or fewer at the end."""
        samples: list[Any] = []
        while (chunk_size := min(count - len(samples), self._next_point_position - self.position)) > 0:
            chunk = list(islice(self.samples, chunk_size))
            stride = 1 if self.position < _CHECKSUM_STRIDE else _CHECKSUM_STRIDE
            if selected_samples := chunk[-self.position % stride :: stride]:
                self.checksum = compute_sample_checksum(selected_samples, self.checksum)
            self.position += len(chunk)
            samples += chunk
            if len(chunk) < chunk_size:
                self.samples = iter(())  # An iterator of the user's may restart after StopIteration.
                break
            if self.position == self._next_point_position:
                self._record_resume_point()
        return samples

    def skip_to(self, position: int) -> None:
        while self.position < position and self.read_samples(min(position - self.position, _CHECKSUM_STRIDE)):
            pass

    def _record_resume_point(self) -> None:
        """Points are at 1, 2, 4, ... samples, so that an early resume is verified too, and then at each interval."""
        position, interval = self.position, self._interval
        rng_checksum = self.compute_rng_checksum() if self._snapshot else 0
        self.resume_points.append(ResumePoint(position, self.checksum, self._snapshot, rng_checksum))
        self._next_point_position = min(2 * position, position - position % interval + interval)
        if self._is_stateful and not position % interval:
            self._snapshot = self._create_snapshot()

    def compute_rng_checksum(self) -> int:
        """Equal samples do not show that __iter__ has, for example, shuffled its later files in the same order."""
        return zlib.crc32(json.dumps(self._export_changed_rng_states()).encode())

    def _export_changed_rng_states(self) -> list[Any]:
        pairs = zip(self._rng_handles, self._initial_rng_states, strict=True)
        return [handle.export_if_changed(initial_state) for handle, initial_state in pairs]

    def _create_snapshot(self) -> str | None:
        try:
            dataset_state = encode_value(self._dataset.state_dict())
        except Exception as error:  # litdata's state_dict requires arguments.
            self._is_stateful = False
            warnings.warn(
                f"{type(self._dataset).__name__}.state_dict() gave no plain data ({error}), so a resume will read the "
                "epoch again. Return only numbers, strings, bytes, lists, tuples, dicts, arrays and tensors.",
                stacklevel=1,
            )
            return None
        rng_states = self._export_changed_rng_states()
        return json.dumps([self.position, self.checksum, self.is_only_reader, rng_states, dataset_state])
