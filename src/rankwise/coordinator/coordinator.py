"""LoaderCoordinator, which decides where each iteration starts and which progress a state records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ..checkpoint.schema import parse_state, serialize_state
from ..checkpoint.snapshot import Cursor
from ..distributed.dataset_check import DatasetCheck
from ..distributed.drift_check import validate_saving_rank
from ..distributed.seed_sync import SeedSync
from ..distributed.topology import Topology, find_launcher_without_group
from ..errors import RankwiseError, StateMismatchError
from ..progress.batch_counter import BatchCounter
from ..progress.epoch_tracker import ORDER_LOCK, EpochTracker
from ..progress.prefetch_tracking import PrefetchTracker
from ..progress.provider import BatchProvider, IterationRequest
from ..results.batch_log import BatchLog
from ..rng.epoch_seed import EpochSeed
from ..rng.isolation import SAMPLER_LOCK
from ..sharding.options import Sharder, ShardingOptions
from ..utils.hashing import hash_values
from ..utils.validation import validate_integer
from . import call_stack, usage_checks
from .adapter_activation import activate_adapters
from .call_stack import CallStackInfo
from .loader_iteration import LoaderIteration


@dataclass
class LiveState:
    """All that refers to open iterations. A pickled coordinator has a new one, at the cursor of the next iteration."""

    provider: BatchProvider
    epochs: EpochTracker[LoaderIteration]
    prefetch: PrefetchTracker[LoaderIteration]
    dataset_check: DatasetCheck
    before_load: tuple[EpochTracker[LoaderIteration], int | None] | None = None  # Until an iteration has started.
    progress_when_pickled: Cursor | RankwiseError | None = None
    mask_read_count: int = 0
    # Set while a loader reads through a wrapper of its batch sampler. It starts an iteration for that loader.
    start_wrapped_iteration: Callable[[], LoaderIteration] | None = None


class LoaderCoordinator:
    """The object behind one loader or distributed sampler. A loader that adopts such a sampler shares its own."""

    def __init__(self, provider: BatchProvider, topology: Topology, seed_sync: SeedSync, *, is_random: bool) -> None:
        self.topology, self.seed_sync, self.is_random = topology, seed_sync, is_random
        self.strict_resume = True
        self._create_live_state(provider, EpochTracker(Cursor(provider.get_first_epoch())))

    def _create_live_state(self, provider: BatchProvider, epochs: EpochTracker[LoaderIteration]) -> None:
        self.live = LiveState(provider, epochs, PrefetchTracker(epochs), DatasetCheck(provider.find_dataset))
        provider.listen_for_set_epoch(self._receive_set_epoch)
        activate_adapters()

    def __getstate__(self) -> dict[str, Any]:
        live = self.live
        with SAMPLER_LOCK:
            try:
                progress = live.epochs.get_progress_to_save()
                if isinstance(progress, LoaderIteration) and progress.count_consumed():
                    usage_checks.require_known_buffers(progress, is_done=progress.get_cursor().done)
                    saved_progress: Any = progress.add_snapshot(progress.get_cursor())
                else:
                    saved_progress = live.progress_when_pickled
            except RankwiseError as error:  # This must not prevent a worker from starting.
                saved_progress = error
            epochs = live.epochs.copy(with_iterations=False)
            return {**vars(self), "live": (live.provider.copy_configuration(), epochs, saved_progress)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        provider, epochs, progress = state["live"]
        self._create_live_state(provider, epochs)
        self.live.progress_when_pickled, self.live.prefetch.training_thread_id = progress, None

    def set_epoch(self, epoch: Any) -> None:
        self._set_epoch(validate_integer("epoch", epoch), None, applies=True)

    def _receive_set_epoch(self, call: Any, *, applies: bool) -> None:
        self._set_epoch(int(call.epoch), call, applies=applies)

    def _set_epoch(self, epoch: int, call: Any, *, applies: bool) -> None:
        if call_stack.is_framework_counting():
            return
        live = self.live
        self._observe_caller()
        buffered_iterations = live.prefetch.list_buffered_iterations()
        live.epochs.set_epoch(epoch, buffered=buffered_iterations)
        live.provider.request_epoch(epoch, call)
        if isinstance(live.progress_when_pickled, Cursor) and live.progress_when_pickled.epoch != epoch:
            live.progress_when_pickled = None
        if applies and live.provider.has_set_epoch and not buffered_iterations and not find_launcher_without_group():
            running, cursor = self._get_current_epoch()
            if running is None or running.is_single_batch:  # Otherwise the next iteration applies it.
                epoch_seed = EpochSeed(self.seed_sync.get_seed(), cursor.epoch)
                live.provider.apply_epoch(epoch_seed, follows_single_batch=live.epochs.follows_single_batch())

    def _observe_caller(self, *, is_training_loop: bool = True) -> None:
        """Record the calling thread, and an epoch that the user has assigned to the sampler's attribute."""
        live = self.live
        with ORDER_LOCK:
            if is_training_loop:
                live.prefetch.record_calling_thread()
            if (epoch := live.provider.poll_assigned_epoch()) is not None:
                live.epochs.set_epoch(epoch, once=True, buffered=live.prefetch.list_buffered_iterations())

    def _get_current_epoch(self) -> tuple[LoaderIteration | None, Cursor]:
        """Return the running iteration and its start, or None and the next start. A prefetcher may be epochs ahead."""
        epochs = self.live.epochs
        with ORDER_LOCK:
            for newest in self.live.prefetch.list_buffered_iterations()[-1:]:
                has_ended = newest.exhausted_stage_count and self.live.prefetch.is_in_prefetch_thread()
                if has_ended or epochs.has_other_explicit_epoch(newest):
                    return None, epochs.get_next_cursor(newest if newest.all_yielded else None)
                if not newest.exhausted_stage_count and newest.stage_counts[0]:
                    return newest, newest.start
            primary = epochs.get_primary_iteration()
            return (primary, primary.start) if primary and primary.is_running else (None, epochs.get_next_cursor())

    def get_epoch(self) -> int:
        """Return the epoch of the running iteration, or else of the next one."""
        self._observe_caller()
        return self._get_current_epoch()[1].epoch

    def get_next_epoch(self) -> int:
        self._observe_caller(is_training_loop=False)
        return self.live.epochs.get_next_cursor().epoch

    def count(self, options: ShardingOptions, unit: str, sampler: Any = None) -> int:
        """Return this rank's "steps", "remaining_steps" or "samples" in the current epoch."""
        self._observe_caller()
        stack, (running, cursor) = call_stack.inspect_call_stack(sampler), self._get_current_epoch()
        if unit == "remaining_steps" and cursor.done:
            return 0
        sharder = self._create_sharder(options, stack)
        get_request = cache(lambda: self._create_request(self.seed_sync.get_seed(), cursor, sharder, stack))
        return self.live.provider.count(get_request, sharder, running.source if running else None, unit)

    def _create_sharder(self, options: ShardingOptions, stack: CallStackInfo) -> Sharder:
        if stack.accelerate_world_size > 1:
            return usage_checks.create_passthrough_sharder(options)
        local_world_size = self.topology.get_local_world_size() if options.layout.is_node_local else 1
        return options.create_sharder(*self.topology.get_rank_and_world_size(), local_world_size)

    def _create_request(self, seed: int, start: Cursor, sharder: Sharder, stack: CallStackInfo) -> IterationRequest:
        consumer = stack.consumer
        return IterationRequest(
            seed,
            start,
            sharder,
            batch_size=stack.batch_size,
            has_training_loop=consumer.batch_size is not None or consumer.unknown_buffer_name is not None,
            follows_single_batch=self.live.epochs.follows_single_batch(),
            training_thread_id=self.live.prefetch.training_thread_id,
        )

    def start_iteration(
        self,
        options: ShardingOptions,
        stack: CallStackInfo,
        owner: Any,
        loader_counter: BatchCounter[LoaderIteration] | None = None,
        batch_log: BatchLog | None = None,
    ) -> LoaderIteration:
        """Start an iteration that is open while `owner` is alive. A loader counts its batches in `loader_counter`."""
        live, sharder = self.live, self._create_sharder(options, stack)
        seed = self.seed_sync.get_seed(starts_iteration=True)
        with SAMPLER_LOCK:
            self._observe_caller(is_training_loop=False)
            if stack.counts_epochs:
                live.epochs.clear_used_explicit_epoch(getattr(stack.accelerate_loader, "iteration", 0))
            with ORDER_LOCK:
                newest = (counter.newest for counter in self._list_counters(loader_counter))
                previous = next((it for it in newest if it and it.all_yielded and not it.is_cancelled), None)
                request = self._create_request(seed, live.epochs.get_next_cursor(previous), sharder, stack)
                nested = None if previous or stack.consumer.is_trainer else live.epochs.reserve_nested_index()
            if previous:
                if previous.source:
                    previous.source.mark_overtaken()
                request = replace(request, follows_single_batch=False)
            elif nested:
                request = self._nest_request(request, *nested)
            iteration = self._open_iteration(request, stack, batch_log)
            iteration.set_owner(owner)
            with ORDER_LOCK:  # The training loop may have called `track` meanwhile.
                counters = self._list_counters(loader_counter)
                is_ahead = previous is not None or any(counter.has_valid_batches() for counter in counters)
                for counter in counters:
                    counter.append(iteration)
                live.epochs.add_iteration(iteration, is_nested=nested is not None, is_ahead=is_ahead)
                if counters:
                    live.prefetch.add_iteration(iteration)
        live.before_load = live.progress_when_pickled = None
        self.seed_sync.is_being_read = iteration.create_is_open_callback()
        return iteration

    def _list_counters(
        self, loader_counter: BatchCounter[LoaderIteration] | None
    ) -> list[BatchCounter[LoaderIteration]]:
        counters = (loader_counter, self.live.prefetch.get_counter_of_caller()) if loader_counter else ()
        return [counter for counter in counters if counter]

    def _nest_request(self, request: IterationRequest, outer: LoaderIteration, index: int) -> IterationRequest:
        """An iteration inside the training loop, as in mixup, reads the same epoch in an order of its own."""
        seed = outer.epoch_seed.seed
        if self.live.provider.reshuffles:
            seed = hash_values(*outer.epoch_seed, outer.get_position(), index) % 2**53
        return replace(request, seed=seed, start=Cursor(outer.start.epoch), outer=outer.source)

    def _open_iteration(
        self, request: IterationRequest, stack: CallStackInfo, batch_log: BatchLog | None
    ) -> LoaderIteration:
        live = self.live
        usage_checks.check_frameworks(stack, request.start)
        try:
            source = live.epochs.take_remainder(request)
            if source is None and not request.start.done:
                source = live.provider.open_iteration(request)
            iteration = LoaderIteration(request, source, stack, batch_log)
            # A state that does not fit must fail here, where it can be undone. No rank may wait under SAMPLER_LOCK.
            iteration.has_next(read_ahead=not (source and source.waits_for_ranks))
        except StateMismatchError:
            if live.before_load:
                (epochs, seed), live.before_load = live.before_load, None
                vars(live.epochs).update(vars(epochs))
                self.seed_sync.replace_seed(seed)
                live.provider.undo_load()
            raise
        if source:
            usage_checks.check_trainer_step_count(stack, request.sharder, source.metadata["length"])
            iteration.start_checks(
                self.seed_sync,
                self.topology,
                live.epochs if live.provider.reshuffles else None,
                live.dataset_check,
                is_random=self.is_random,
                is_in_training_thread=not live.prefetch.is_in_prefetch_thread(),
            )
        return iteration

    def track(self, batches: Iterable[Any]) -> Iterator[Any]:
        self._observe_caller(is_training_loop=False)
        return self.live.prefetch.track(batches)

    def state_dict(self, options: ShardingOptions, unprocessed_batch_count: int = 0) -> dict[str, Any]:
        """`unprocessed_batch_count` batches have reached the training loop, but were not trained on."""
        live, is_torchdata, seed = self.live, call_stack.is_torchdata_snapshot(), self.seed_sync.get_seed()
        self.seed_sync.finalize_loader_id()
        with SAMPLER_LOCK:
            self._observe_caller(is_training_loop=False)
            progress = live.progress_when_pickled or live.epochs.get_progress_to_save(
                prefers_unread_iterator=is_torchdata
            )
            if isinstance(progress, RankwiseError):
                raise progress
            if isinstance(progress, Cursor):
                cursor = progress
            else:
                cursor = progress.get_cursor(unprocessed_batch_count, with_buffers=is_torchdata)
                usage_checks.require_known_progress(progress, is_done=cursor.done)
                cursor, seed = progress.add_snapshot(cursor), progress.epoch_seed.seed
            if cursor.snapshot is None:
                follows_single_batch = live.epochs.follows_single_batch()
                snapshot = live.provider.create_snapshot(seed, cursor, follows_single_batch=follows_single_batch)
                cursor = replace(cursor, snapshot=snapshot)
            return serialize_state(cursor, seed, live.provider.get_identity(options.layout.name))

    def load_state_dict(self, options: ShardingOptions, state: Any) -> None:
        live, has_sharding_history = self.live, options.create_sharder(0, 1).extend_history([], 0) != []
        identity = live.provider.get_identity(options.layout.name)
        cursor, seed = parse_state(
            state, identity, has_sharding_history=has_sharding_history, strict=self.strict_resume
        )
        cursor = live.provider.adapt_cursor(seed, cursor, strict=self.strict_resume)
        provider_cursor = validate_saving_rank(cursor, self.topology)
        self._observe_caller()
        with SAMPLER_LOCK:
            live.provider.load_snapshot(seed, provider_cursor)
            live.before_load = live.epochs.copy(with_iterations=True), self.seed_sync.replace_seed(seed)
            live.epochs.load(cursor)
            live.progress_when_pickled = None
