"""Implements `loader.skip_steps` and `loader.num_remaining_steps`."""

import threading
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from ..coordinator import call_stack, usage_checks
from ..coordinator.call_stack import ShardedMixin
from ..coordinator.coordinator import LoaderCoordinator
from ..coordinator.loader_iteration import LoaderIteration
from ..errors import RankwiseError
from ..progress.prefetch_tracking import TrackedIterator
from ..results.batch_log import BatchLog
from ..rng.isolation import SAMPLER_LOCK
from ..utils.validation import validate_integer


def skip_steps(loader: Any, num_steps: int) -> None:
    coordinator: LoaderCoordinator = loader._required_coordinator
    if not (step_count := validate_integer("num_steps", num_steps, minimum=0)):
        return
    is_iterable = isinstance(loader.dataset, IterableDataset)
    if not is_iterable and not isinstance(loader._outer_sampler, ShardedMixin):
        raise RankwiseError(
            f"{type(loader).__name__} reads its batches through a {type(loader._outer_sampler).__name__}, which would "
            "not count skipped steps; call skip_steps on a rankwise.DataLoader whose batch sampler is not replaced"
        )
    iteration = _find_running_iteration(coordinator)
    if (iteration.start if iteration else coordinator.live.epochs.get_next_cursor()).done:
        return
    iteration = iteration or _start_iteration(loader)
    # A thread or an exhausted iterator cannot be moved, and a new iteration would replay an iterable dataset.
    is_fixed = iteration.reading_thread is not threading.current_thread() or iteration.exhausted_stage_count > 0
    if iteration.stage_counts and not iteration.remainder and (is_fixed or is_iterable):
        _discard_batches(iteration, step_count)
    else:
        coordinator.seed_sync.finalize_loader_id()
        with SAMPLER_LOCK:
            iteration.skip_items(step_count, reads_blocks=not is_iterable)


def _discard_batches(iteration: LoaderIteration, count: int) -> None:
    """Read the training loop's iterator `count` times, or until `iteration` ends."""
    batches = iteration.get_owner()
    with suppress(StopIteration):
        for _ in range(count):
            if iteration.all_consumed or (isinstance(batches, TrackedIterator) and not batches.has_next_in(iteration)):
                return
            next(batches)


def _find_running_iteration(coordinator: LoaderCoordinator) -> LoaderIteration | None:
    coordinator.get_epoch()  # This applies an epoch that was assigned to the sampler's attribute.
    coordinator.live.epochs.get_progress_to_save()  # This raises if either of two iterators may be the training loop's.
    if (iteration := coordinator.live.epochs.get_running_iteration()) is None:
        return None
    usage_checks.require_known_progress(iteration)
    if not iteration.remainder and (not iteration.stage_counts or iteration.consumer.count_buffered_batches()):
        raise RankwiseError(
            "skip_steps cannot discard the batches that another loader or a prefetcher has read from this loader; "
            f"call it before the iteration. {usage_checks.TRACK_ADVICE}"
        )
    return iteration


def _start_iteration(loader: Any) -> LoaderIteration:
    """Open the next iteration without torch's iterator, so that no sample is loaded."""
    stack, batch_log = call_stack.inspect_call_stack(None), BatchLog(batched=loader.batch_sampler is not None)
    coordinator: LoaderCoordinator = loader._coordinator
    return coordinator.start_iteration(loader._sharding_options, stack, loader, None, batch_log)


def count_remaining_steps(loader: Any) -> int | None:
    coordinator: LoaderCoordinator = loader._required_coordinator
    options, iteration = loader._sharding_options, coordinator.live.epochs.get_running_iteration()
    try:
        if iteration is None:
            return coordinator.count(options, "remaining_steps")
        if not (options.layout.is_prefix and iteration.start.position):
            # `len` caches this count. Computing another may iterate the sampler, which is in use.
            step_count = coordinator.count(options, "steps") - iteration.start.position // iteration.sharder.stride
        else:
            step_count = coordinator.count(options, "remaining_steps")
    except TypeError:  # The data has no length.
        return None
    return max(step_count - iteration.count_consumed_or_skipped(), 0)
