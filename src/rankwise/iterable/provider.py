"""IterableProvider, the BatchProvider for iterable datasets."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from ..checkpoint.schema import LoaderIdentity
from ..checkpoint.snapshot import Cursor, SamplerSnapshot
from ..errors import StateMismatchError
from ..progress.provider import IterationRequest, ProviderIteration
from ..rng.epoch_seed import EpochSeed
from ..sharding.options import Sharder
from ..sharding.spec import ShardSpec
from .iteration import IterableIteration
from .opener import FirstStepOpener, LoaderConfiguration, LoaderResources
from .options import LoaderSettings, WorkerOptions
from .state import EpochState
from .worker_stream import WorkerStream


class IterableProvider:
    reshuffles = True
    has_set_epoch = False  # Only the copies receive it, when an iteration starts.

    def __init__(self, loader: LoaderConfiguration) -> None:
        self._loader, self._resources = loader, LoaderResources()
        self._dataset = loader.settings.source.dataset
        self.name: str = type(self._dataset).__name__
        self._state_before_load = EpochState(None)
        self._polled_epoch = self._opened_epoch = self._read_dataset_epoch()
        self._has_one_reader: bool | None = None

    def copy_configuration(self) -> Self:
        provider = copy.copy(self)
        provider._resources = LoaderResources(last_state=self._resources.last_state)
        return provider

    def update_settings(self, settings: LoaderSettings) -> None:
        self._loader = replace(self._loader, settings=settings)

    def find_dataset(self) -> None:
        """The ranks compare first samples instead of attributes."""

    def get_identity(self, layout_name: str) -> LoaderIdentity:
        return LoaderIdentity(f"the iterable dataset {self.name}", None, layout_name)

    def listen_for_set_epoch(self, method: Callable[..., None]) -> None:
        """`poll_assigned_epoch` finds the user's own calls."""

    def request_epoch(self, epoch: int, call: Any) -> None:
        self._polled_epoch = self._read_dataset_epoch()

    def apply_epoch(self, epoch_seed: EpochSeed, *, follows_single_batch: bool) -> None:
        """See `has_set_epoch`."""

    def get_first_epoch(self) -> int:
        return self._polled_epoch or 0

    def poll_assigned_epoch(self) -> int | None:
        """A copy's set_epoch also changes an attribute in shared memory, as Hugging Face's datasets have."""
        previous_epoch, self._polled_epoch = self._polled_epoch, self._read_dataset_epoch()
        return None if self._polled_epoch in (previous_epoch, self._opened_epoch) else self._polled_epoch

    def _read_dataset_epoch(self) -> int | None:
        epoch = getattr(self._dataset, "epoch", getattr(self._dataset, "_epoch", None))
        return epoch if hasattr(self._dataset, "set_epoch") and type(epoch) is int and epoch >= 0 else None

    def count(
        self,
        get_request: Callable[[], IterationRequest],
        sharder: Sharder,
        running: ProviderIteration | None,
        unit: str,
    ) -> int:
        settings, tail = self._loader.settings, self._loader.options.tail
        if not hasattr(self._dataset, "__len__"):
            raise TypeError(f"{self.name} has no __len__, so the number of steps is not known")
        state = self._create_epoch_state(sharder.world_size)
        if state.dataset_shard_count > 1:
            raise TypeError("with dataset_is_sharded=True, the number of steps depends on the other ranks' datasets")
        if (settings.batch_size or 1) > 1 and state.worker_count != 1 and not self._detect_one_reader():
            raise TypeError(
                f"each of the {state.worker_count} logical workers of {self.name} may end with an incomplete batch, so "
                "the number of steps is not known; give the training loop its own limit, or pass num_logical_workers=1"
            )
        batch_spec = ShardSpec(0, 1, batch_size=settings.batch_size, drop_last=settings.drop_last)
        position = get_request().start.position if unit == "remaining_steps" else 0
        batch_count = max(batch_spec.count_batches(len(self._dataset)) - position, 0)
        return ShardSpec(sharder.rank, sharder.world_size, "pad" if tail == "fill" else tail).count_steps(batch_count)

    def _detect_one_reader(self) -> bool:
        if self._has_one_reader is None:
            options = WorkerOptions(self._opened_epoch or 0, base_seed=0, worker_count=1, batch_size=None)
            stream = WorkerStream(self._loader.settings.source, options, 0, requires_copy=True)
            self._has_one_reader = stream.stream.is_only_reader
        return self._has_one_reader

    def open_iteration(self, request: IterationRequest) -> IterableIteration:
        start, world_size = request.start, request.sharder.world_size
        state = self._create_epoch_state(world_size)
        self._opened_epoch = start.epoch
        if start.snapshot and start.position:
            state = self._resume_state(EpochState.from_snapshot(start.snapshot), state, start)
        opener = FirstStepOpener(self._loader, self._resources, request, state)
        return IterableIteration(start, state, world_size, opener)

    def _create_epoch_state(self, world_size: int) -> EpochState:
        options, settings, last_state = self._loader.options, self._loader.settings, self._resources.last_state
        shard_count = world_size if options.dataset_is_sharded else 1
        earlier_count = last_state.worker_count if last_state.dataset_shard_count == shard_count else None
        worker_count = options.num_logical_workers or earlier_count or world_size * max(settings.num_workers, 1)
        if worker_count % shard_count:
            raise ValueError(
                f"with dataset_is_sharded=True, num_logical_workers must be a multiple of the world size {world_size}, "
                f"but got {worker_count}"
            )
        return EpochState(worker_count, shard_count, options.shuffle_window_size, settings.batch_size)

    def _resume_state(self, saved_state: EpochState, state: EpochState, start: Cursor) -> EpochState:
        """A change of the batch size is possible wherever the state counts samples."""
        saved_shard_count, shard_count = saved_state.dataset_shard_count, state.dataset_shard_count
        counts_samples = saved_state.position == start.position and saved_state.batch_size and state.batch_size
        if saved_shard_count != shard_count:
            difference = (
                f"{saved_shard_count} dataset shards, but dataset_is_sharded and the world size give {shard_count}"
            )
        elif saved_state.shuffle_window_size != state.shuffle_window_size:
            difference = f"shuffle_window_size={saved_state.shuffle_window_size}, but got {state.shuffle_window_size}"
        elif saved_state.batch_size != state.batch_size and not counts_samples:
            difference = f"batch_size={saved_state.batch_size}, but got {state.batch_size}"
        else:
            return replace(saved_state, batch_size=state.batch_size)
        raise StateMismatchError(
            f"the state was saved within epoch {start.epoch} with {difference}. Restore that value, or load the state "
            "and call set_epoch with the next epoch to discard the rest of this one."
        )

    def create_snapshot(self, seed: int, cursor: Cursor, *, follows_single_batch: bool) -> SamplerSnapshot:
        return self._resources.last_state.to_snapshot()

    def adapt_cursor(self, seed: int, cursor: Cursor, *, strict: bool) -> Cursor:
        """An epoch starts on any data, and continues only on the same."""
        return cursor

    def load_snapshot(self, seed: int, cursor: Cursor) -> None:
        assert cursor.snapshot is not None
        state = EpochState.from_snapshot(cursor.snapshot)
        if state.position > cursor.position:
            raise StateMismatchError("the state is damaged: its 'position' precedes its 'sampler_states'")
        self._state_before_load, self._resources.last_state = self._resources.last_state, state.to_epoch_start()

    def undo_load(self) -> None:
        self._resources.last_state = self._state_before_load
