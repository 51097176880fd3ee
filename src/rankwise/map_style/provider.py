"""MapStyleProvider, which opens the sampler's index stream for each iteration and shards it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from ..checkpoint.schema import LoaderIdentity
from ..checkpoint.snapshot import MIXTURE_KEY, Cursor, SamplerSnapshot, create_stream_mismatch_error
from ..distributed.seed_sync import SeedSync
from ..errors import RankwiseError, StateMismatchError
from ..index_stream import BLOCK_SIZE, IndexStream
from ..progress.provider import IterationRequest, ProviderIteration
from ..rng.epoch_seed import EpochSeed
from ..rng.isolation import SAMPLER_LOCK
from ..sampler_state.epoch_applier import EpochApplier
from ..sampler_state.introspection import find_nested_samplers, get_reported_length
from ..sampler_state.sampler_iteration import IterationOptions
from ..sampler_state.user_sampler import UserSampler
from ..samplers.base import SeededSampler
from ..samplers.mixture_progress import (
    SCHEDULE_ADVICE,
    adapt_progress,
    record_progress,
    restart_sampler,
    resume_sampler,
)
from ..samplers.token_batch import TokenBatchSampler
from ..samplers.torch_fast_paths import DatasetIndices, find_fast_path
from ..sharding.options import Sharder
from ..utils.checksums import get_attributes
from .epoch_stream import EpochStream, StreamOptions
from .iteration import MapStyleIteration
from .sampler_description import SamplerDescription, list_epoch_start_checksums
from .sampler_session import SamplerSession


class MapStyleProvider:
    def __init__(self, description: SamplerDescription, dataset: Any, seed_sync: SeedSync) -> None:
        """`dataset` is the loader's, and None for a distributed sampler."""
        self.description, self._dataset, self._seed_sync = description, dataset, seed_sync
        self._session = SamplerSession(EpochApplier(UserSampler(description.sampler)))
        self._cached_counts: dict[Any, int] = {}
        # What a fast path reads. After a load, a copy of a mixture that continues from the loaded state.
        self._resumed_sampler = self._sampler_before_load = description.sampler

    def copy_configuration(self) -> Self:
        provider = copy.copy(self)
        provider._session = self._session.copy_configuration()
        return provider

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def sampler(self) -> Any:
        return self.description.sampler

    @property
    def reshuffles(self) -> bool:
        return self.description.is_random and not isinstance(self.description.sampler, DatasetIndices)

    @property
    def has_set_epoch(self) -> bool:
        return self._session.user_sampler.has_set_epoch

    def find_dataset(self) -> Any:
        if self._dataset is not None:
            return self._dataset
        attributes = get_attributes(self.description.sampler)  # A distributed sampler has no loader to ask.
        return attributes.get("dataset", attributes.get("data_source"))

    def get_identity(self, layout_name: str) -> LoaderIdentity:
        size = self.description.dataset_size if self._dataset is None else get_reported_length(self._dataset)
        return LoaderIdentity(self.name, size, layout_name)

    def listen_for_set_epoch(self, method: Callable[..., None]) -> None:
        self._session.user_sampler.add_listener(method)

    def get_first_epoch(self) -> int:
        return self._session.user_sampler.get_first_epoch()

    def poll_assigned_epoch(self) -> int | None:
        return self._session.user_sampler.poll_assigned_epoch()

    def request_epoch(self, epoch: int, call: Any) -> None:
        self._cached_counts = {}
        self._session.applier.request_epoch(epoch, call)

    def apply_epoch(self, epoch_seed: EpochSeed, *, follows_single_batch: bool) -> None:
        if not self.description.has_fast_path:
            with SAMPLER_LOCK:
                self._session.apply_epoch(epoch_seed, follows_single_batch=follows_single_batch)

    def count(
        self,
        get_request: Callable[[], IterationRequest],
        sharder: Sharder,
        running: ProviderIteration | None,
        unit: str,
    ) -> int:
        length = self._get_length(get_request, running)
        batched_length = self.description.get_batched_length() if length is None else None
        if length is None and batched_length is None:
            raise TypeError(f"{self.name} has no __len__, or one that raises, so the number of steps is not known")

        def open_stream() -> IndexStream:
            request = get_request()
            if running or request.start.done:
                request = replace(request, start=Cursor(request.start.epoch))
            if running and not self.description.has_fast_path and not self._session.can_reread_while_running:
                raise RankwiseError(
                    f"under layout='node_local', or for token batches over a custom sampler, len(loader) iterates "
                    f"{self.name}, which would change it during its running iteration. Call len(loader) once before "
                    "each epoch's training loop."
                )
            return self._open_stream(replace(request, outer=running)).read()

        position = get_request().start.position if unit == "remaining_steps" else 0

        def compute_count() -> int:
            item_count = _count_batches(open_stream(), batched_length or 0) if length is None else length
            if unit == "samples":
                return sharder.count_samples(item_count, open_stream)
            return sharder.count_steps(item_count, open_stream, position)

        if length is not None and not sharder.options.layout.is_node_local:
            return compute_count()
        # Counting reads the whole epoch. A new attribute, such as new weights, invalidates the count.
        key = get_request().epoch_seed, length, sharder.description, unit, position
        attribute_ids = _list_attribute_ids(self.description.sampler)
        if (key if running else (key, attribute_ids)) not in self._cached_counts:
            count = compute_count()
            attribute_ids = _list_attribute_ids(self.description.sampler)
            self._cached_counts |= {key: count, (key, attribute_ids): count}
        return self._cached_counts[key if running else (key, attribute_ids)]

    def _get_length(self, get_request: Callable[[], IterationRequest], running: ProviderIteration | None) -> int | None:
        sampler = self.description.sampler
        if self.description.has_fast_path:
            if isinstance(sampler, SeededSampler) and not sampler.has_fixed_length:
                return _compute_stream(self._get_sampler(get_request()), get_request().epoch_seed).length
            return get_reported_length(sampler)
        if running:
            length: int | None = running.metadata["length"]
            return length
        if type(sampler) in (list, tuple, range) or not hasattr(sampler, "__len__"):
            return get_reported_length(sampler)
        request = get_request()
        with SAMPLER_LOCK:
            self._session.apply_epoch(request.epoch_seed, follows_single_batch=request.follows_single_batch)
            return self._session.user_sampler.get_length(request.epoch_seed)

    def open_iteration(self, request: IterationRequest) -> MapStyleIteration:
        start, sharder = request.start, request.sharder
        start = replace(start, sharding_history=sharder.extend_history(start.sharding_history, start.position))
        if request.outer is None:  # Weights may have changed in place. A user's sampler is reread as it was counted.
            is_kept = not self.description.has_fast_path
            counts = self._cached_counts.items()
            self._cached_counts = {key: count for key, count in counts if is_kept and key[0] == request.epoch_seed}
        request = replace(request, start=start)
        create_snapshot = partial(self._create_snapshot, self._get_sampler(request), request.seed)
        return MapStyleIteration(request, self._open_stream(request), self.name, self._dataset, create_snapshot)

    def _get_sampler(self, request: IterationRequest) -> Any:
        sampler = self._resumed_sampler
        return sampler if request.start.position else restart_sampler(sampler, request.epoch_seed)

    def _open_stream(self, request: IterationRequest) -> EpochStream:
        description, layout = self.description, request.sharder.options.layout
        iteration_options = IterationOptions(
            start=request.start,
            step_size=request.sharder.stride * request.batch_size,
            reads_ahead=layout.reads_ahead or description.shuffle or description.is_broadcast,
            is_prefix=layout.is_prefix and not description.shuffle,
            has_training_loop=request.has_training_loop,
        )
        options = StreamOptions(request.epoch_seed, iteration_options, description.shuffle, layout.settings_checksum)
        if description.has_fast_path:
            stream = EpochStream(_compute_stream(self._get_sampler(request), request.epoch_seed), options)
            _validate_loaded_position(request, stream.length)
            return stream
        options = replace(
            options,
            is_compared=self._seed_sync.get_context() is not None,
            broadcast=self._seed_sync.broadcast_stream if description.is_broadcast else None,
            training_thread_id=request.training_thread_id,
        )
        with SAMPLER_LOCK:
            if isinstance(request.outer, MapStyleIteration):
                return self._session.open_nested_stream(options, request.outer.stream)
            return self._session.open_stream(options, follows_single_batch=request.follows_single_batch)

    def create_snapshot(self, seed: int, cursor: Cursor, *, follows_single_batch: bool) -> SamplerSnapshot:
        if not cursor.done and not self.description.has_fast_path:
            self._session.leave_other_epochs(EpochSeed(seed, cursor.epoch), follows_single_batch=follows_single_batch)
        return self._create_snapshot(self._resumed_sampler, seed, cursor, None)

    def _create_snapshot(self, sampler: Any, seed: int, cursor: Cursor, stream: EpochStream | None) -> SamplerSnapshot:
        epoch_seed, extra_state = EpochSeed(seed, cursor.epoch + cursor.done), dict[str, Any]()
        if self.description.has_fast_path:
            snapshot = SamplerSnapshot(stream.head_checksum if stream and cursor.position else "")
            # Where the consumed items are no prefix of the stream, only the start of the epoch can be described.
            position = cursor.position if stream and not stream.options.iteration.reads_ahead else 0
            if progress := record_progress(sampler, epoch_seed, position, stream.windows if stream else ()):
                extra_state[MIXTURE_KEY] = progress
        else:
            snapshot = self._session.create_snapshot(cursor, stream)
        # No checksum covers an epoch that has not started, so record where the sources of a mixture are at its start.
        if not cursor.position and (checksums := list_epoch_start_checksums(sampler, epoch_seed.epoch)):
            extra_state["origins"] = checksums
        return replace(snapshot, extra_state=snapshot.extra_state | extra_state) if extra_state else snapshot

    def adapt_cursor(self, seed: int, cursor: Cursor, *, strict: bool) -> Cursor:
        snapshot, sampler = cursor.snapshot, self.description.sampler
        if snapshot is None or MIXTURE_KEY not in snapshot.extra_state or not self.description.has_fast_path:
            return cursor
        epoch_seed, saved = EpochSeed(seed, cursor.epoch + cursor.done), snapshot.extra_state[MIXTURE_KEY]
        progress = adapt_progress(sampler, saved, epoch_seed, cursor.position, strict=strict)
        if progress is saved:
            return cursor
        sampler = resume_sampler(sampler, progress, epoch_seed)
        extra_state = {**snapshot.extra_state, MIXTURE_KEY: progress}
        if cursor.position:
            options = StreamOptions(epoch_seed, IterationOptions(Cursor(cursor.epoch)))
            snapshot = replace(
                snapshot, checksum=EpochStream(_compute_stream(sampler, epoch_seed), options).head_checksum
            )
        elif "origins" in extra_state:
            extra_state["origins"] = list_epoch_start_checksums(sampler, epoch_seed.epoch)
        return replace(cursor, snapshot=replace(snapshot, extra_state=extra_state))

    def load_snapshot(self, seed: int, cursor: Cursor) -> None:
        assert cursor.snapshot is not None
        snapshot, sampler = cursor.snapshot, self.description.sampler
        epoch_seed, checksums = EpochSeed(seed, cursor.epoch + cursor.done), snapshot.extra_state.get("origins")
        if MIXTURE_KEY in snapshot.extra_state and self.description.has_fast_path:
            sampler = resume_sampler(sampler, snapshot.extra_state[MIXTURE_KEY], epoch_seed)
        if checksums and checksums != list_epoch_start_checksums(sampler, epoch_seed.epoch):
            raise StateMismatchError(
                "the mixture would repeat or skip samples, because its settings differ from those of the saved epochs. "
                f"Keep the sources, num_samples and run. {SCHEDULE_ADVICE}"
            )
        self._cached_counts = {}
        if not self.description.has_fast_path or snapshot.sampler_states:
            context = self._seed_sync.get_context() if self.description.is_broadcast else None
            if context and context.store.rank:  # This rank never iterates the sampler, so it has nothing to replay.
                extra_state = {key: value for key, value in snapshot.extra_state.items() if key == "start_states"}
                cursor = replace(cursor, snapshot=replace(snapshot, extra_state=extra_state))
            self._session.load(seed, cursor, is_reproducible=not self.description.is_broadcast)
        self._sampler_before_load, self._resumed_sampler = self._resumed_sampler, sampler

    def undo_load(self) -> None:
        self._session.undo_load()
        self._resumed_sampler = self._sampler_before_load


def _compute_stream(sampler: Any, epoch_seed: EpochSeed) -> IndexStream:
    fast_path = find_fast_path(sampler)
    assert fast_path is not None
    return fast_path(sampler, epoch_seed)


def _validate_loaded_position(request: IterationRequest, length: int | None) -> None:
    start, sharder = request.start, request.sharder
    if start.snapshot is None or length is None:
        return
    # The positions of a layout that fixes the shards also count padding.
    max_position = length if sharder.options.layout.is_prefix else (length + sharder.stride) * sharder.local_world_size
    if start.position > max_position:
        raise create_stream_mismatch_error(
            start.epoch, f"has {length} items, but the state is at position {start.position}"
        )


def _list_attribute_ids(sampler: Any) -> tuple[int, ...]:
    """A TokenBatchSampler assigns only its caches."""
    samplers = (nested for nested in find_nested_samplers(sampler) if type(nested) is not TokenBatchSampler)
    return tuple(id(value) for nested in samplers for value in get_attributes(nested).values())


def _count_batches(stream: IndexStream, reported_sample_count: int) -> int:
    batch_count = sample_count = 0
    for block in stream.blocks:
        batch_count += len(block)
        sample_count += sum(map(len, block)) if isinstance(block, list) else 0  # A resume skips the other blocks.
        if sample_count > 2 * reported_sample_count + BLOCK_SIZE:
            raise TypeError(
                f"the sampler of a TokenBatchSampler has length {reported_sample_count}, but yielded over "
                f"{sample_count:,} indices, so the number of steps is not known"
            )
    return batch_count
