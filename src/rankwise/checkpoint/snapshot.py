"""A position in a training run, and the data that restores the sampler to it."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from ..errors import StateMismatchError
from ..sharding.layout import ShardingHistory

# In `extra_state`: the [rank, world_size] that saved a state which does not stand for the other ranks.
SAVING_RANK_KEY = "saving_rank"
MIXTURE_KEY = "mixture"  # In `extra_state`: the progress of a mixture's sources.


@dataclass(frozen=True)
class SamplerSnapshot:
    checksum: str = ""  # Of the stream's length, settings and items. Empty at position 0.
    sampler_states: list[Any] = field(default_factory=list)  # From the start of the epoch.
    extra_state: dict[str, Any] = field(default_factory=dict)  # Usually empty. See docs/resume.md.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle tensors by value. multiprocessing would share them, and they are freed before a worker starts."""
        return _unpickle_snapshot, (pickle.dumps(vars(self)),)


def _unpickle_snapshot(data: bytes) -> SamplerSnapshot:
    return SamplerSnapshot(**pickle.loads(data))


@dataclass(frozen=True)
class Cursor:
    epoch: int
    position: int = 0  # The number of stream positions that all ranks together have consumed.
    done: bool = False
    sharding_history: ShardingHistory = field(default_factory=list)
    snapshot: SamplerSnapshot | None = None  # Only a cursor that is being saved or was loaded has one.


def create_stream_mismatch_error(epoch: int, difference: str) -> StateMismatchError:
    return StateMismatchError(
        f"epoch {epoch} {difference}. Build the dataset and sampler as the saving run did, with the same torch and "
        "NumPy versions, and load the state before anything iterates them. A sampler that the training loop updates, "
        "or that cannot be seeded, needs state_dict and load_state_dict to resume within an epoch. To discard the rest "
        "of this epoch instead, load the state and call set_epoch with the next epoch."
    )
