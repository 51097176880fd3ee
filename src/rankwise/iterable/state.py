"""What a saved state records about an iterable dataset. docs/iterable.md describes it."""

import json
from dataclasses import dataclass, field, replace
from typing import Self

from ..checkpoint.snapshot import SamplerSnapshot
from ..errors import StateMismatchError
from ..utils.hashing import hash_values
from .sample_stream import ResumePoint
from .step_schedule import SchedulePosition
from .worker_stream import WorkerProgress


@dataclass(frozen=True)
class EpochState:
    """The field names are saved keys."""

    worker_count: int | None  # None before the first iteration.
    dataset_shard_count: int = 1
    shuffle_window_size: int | None = None
    batch_size: int | None = None
    position: int = 0  # A cursor's later batches are read and discarded.
    active_worker_ids: list[int] | None = None  # In the order of their next batches. None at position 0.
    progress: dict[int, WorkerProgress] = field(default_factory=dict)  # Of the active ones that have yielded a batch.

    def list_active_worker_ids(self) -> list[int]:
        return list(range(self.worker_count or 0)) if self.active_worker_ids is None else self.active_worker_ids

    def count_consumed_samples(self, position: SchedulePosition) -> dict[int, int]:
        """Return the totals of the active logical workers that have yielded batches between here and `position`."""
        return {
            worker_id: position.batch_counts[worker_id] * (self.batch_size or 1)
            + (self.progress[worker_id].sample_count if worker_id in self.progress else 0)
            for worker_id in position.active_worker_ids
            if position.batch_counts[worker_id]
        }

    def to_epoch_start(self) -> "EpochState":
        """Return what also holds for later epochs."""
        return EpochState(self.worker_count, self.dataset_shard_count)

    def to_snapshot(self) -> SamplerSnapshot:
        """One string, because torch.distributed.checkpoint would create a key for each entry of a dict."""
        text = json.dumps(vars(self), separators=(",", ":"))
        return SamplerSnapshot(_compute_text_checksum(text), [text])

    @classmethod
    def from_snapshot(cls, snapshot: SamplerSnapshot) -> Self:
        if list(map(_compute_text_checksum, snapshot.sampler_states)) != [snapshot.checksum]:
            raise StateMismatchError(
                "the state is damaged or not from an iterable dataset: its 'sampler_states' do not match its 'head'; "
                "pass what state_dict() returned"
            )
        fields = json.loads(snapshot.sampler_states[0])
        progress = {
            int(worker_id): WorkerProgress(sample_count, ResumePoint(*point))
            for worker_id, (sample_count, point) in fields["progress"].items()
        }
        return replace(cls(**fields), progress=progress)


def _compute_text_checksum(text: str) -> str:
    return f"{hash_values(text):016x}"
