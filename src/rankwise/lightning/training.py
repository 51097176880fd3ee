"""Hooks that keep the Trainer's progress counters consistent with the loaders' cursors.

The Trainer reads a loader's length only once, loads a loader's state only from some checkpoints, and keeps the saved
batch count when it resumes on a different number of devices. No public API changes that, so this module sets private
attributes of the loops; tests/frameworks/test_lightning.py covers those.
"""

from typing import Any

from torch.utils.data import BatchSampler

from ..adapter_api import LoaderHandle, ShardedMixin, get_reported_length
from .callback import CHECKPOINT_KEY, callback_by_trainer
from .loops import (
    count_limited_batches,
    find_loader_handles,
    get_batch_limit,
    get_loaders,
    get_trainer_epoch,
    has_next_batch,
)
from .resume import (
    REPETITION_STRIDE,
    LoaderStates,
    adjust_cycled_state,
    get_reload_epoch,
    get_saved_trainer_epoch,
    reload_loaders,
    rewind_epoch_progress,
)


class TrainingHooks:
    def __init__(self) -> None:
        self._training_handles: dict[int, LoaderHandle] = {}  # By loader index.
        self._single_handle: LoaderHandle | None = None  # Set if there is exactly one training loader.
        self._cycled_handles: list[LoaderHandle] = []

    def on_train_loaders_prepared(self, trainer: Any) -> bool:
        """Load the saved states before Lightning starts the workers, whose prefetching mutates a stateful sampler.

        Return False, and load nothing, if `train_dataloader` was called for another epoch than the saved one.
        """
        self._training_handles = handles = find_loader_handles(trainer.fit_loop)
        self._single_handle = handles.get(0) if len(get_loaders(trainer.fit_loop)) == 1 else None
        self._cycled_handles = [handle for handle in handles.values() if _is_cycled(trainer, handle)]
        states = callback_by_trainer[trainer].checkpoint_states
        if not states:
            self._set_epoch(trainer)
        elif get_reload_epoch(trainer, get_saved_trainer_epoch(*states.values())) not in (None, trainer.current_epoch):
            return False
        for index in handles.keys() & states.keys():
            handles[index].load_state_dict(states[index])
        return True

    def on_save_checkpoint(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        if handles := self._training_handles:
            batch_counts = trainer.fit_loop.epoch_loop.batch_progress.current
            unprocessed_batch_count = batch_counts.ready - batch_counts.processed  # 1 if the training step raised.
            for handle in handles.values():
                handle.mark_training_iteration()
            checkpoint[CHECKPOINT_KEY] = {
                index: handle.state_dict(unprocessed_batch_count)
                for index, handle in handles.items()
                if handle.is_resumable
            }

    def on_train_start(self, trainer: Any) -> None:
        loop, callback = trainer.fit_loop, callback_by_trainer[trainer]
        states = callback.checkpoint_states if self._training_handles else {}
        if states:
            rewind_epoch_progress(trainer, states)
            reload_loaders(trainer, get_saved_trainer_epoch(*states.values()))
        callback.checkpoint_states, epoch = {}, get_trainer_epoch(trainer)
        handles = self._training_handles
        has_stale_iterator = any(handle.has_started and handle.epoch != epoch for handle in handles.values())
        for index in handles.keys() & states.keys():
            is_cycled = handles[index] in self._cycled_handles
            handles[index].load_state_dict(adjust_cycled_state(states[index], epoch) if is_cycled else states[index])
        if states:
            loop._combined_loader_states_to_load = []
        if not (states and reload_loaders(trainer, epoch)):
            self._set_epoch(trainer)
            if states or has_stale_iterator:  # Prefetching started before the epoch and the state were known.
                iter(loop._data_fetcher)
        self._update_epoch_length(trainer)
        if states:
            self._restore_batch_progress(trainer, states)

    def on_train_epoch_start(self, trainer: Any) -> None:
        if not trainer.fit_loop.epoch_loop.restarting:
            self._set_epoch(trainer)
            self._update_epoch_length(trainer)

    def on_train_batch_start(self, trainer: Any, batch: Any, batch_idx: int) -> None:
        """Tell the Trainer whether this is the last batch, if `__len__` is missing or too low."""
        loop = trainer.fit_loop
        if loop._data_fetcher.length is None:
            self._detect_last_batch(trainer)
        elif self._single_handle is not None:
            self._correct_epoch_length(trainer, read_ahead=batch_idx + 1 >= loop.max_batches)

    def end_epoch_if_exhausted(self, trainer: Any) -> None:
        """End the epoch if the sampler yields fewer items than its `__len__` reports.

        Reading ahead is safe here, because the training step has already made its updates to the sampler.
        """
        loop = trainer.fit_loop.epoch_loop
        if not self._training_handles or loop.done or loop.batch_progress.is_last_batch:
            return
        if trainer.fit_loop._data_fetcher.length is None:  # Lightning calls no hook for a batch that is None.
            has_ended = self._detect_last_batch(trainer)
        else:
            has_ended = self._single_handle is not None and self._correct_epoch_length(trainer, read_ahead=True)
        if has_ended:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def start_repetitions(self, trainer: Any) -> None:
        """Choose the epoch of each cycled loader that has just yielded its last batch."""
        if self._cycled_handles and not trainer.fit_loop.epoch_loop.done:
            for handle in self._cycled_handles:
                handle.mark_training_iteration()
                if handle.has_next() is False:
                    handle.set_epoch(handle.last_epoch + REPETITION_STRIDE)

    def _set_epoch(self, trainer: Any) -> None:
        for handle in self._training_handles.values():
            handle.set_epoch(get_trainer_epoch(trainer))

    def _detect_last_batch(self, trainer: Any) -> bool:
        """End the epoch after the current batch, and return True, if the loaders have no more batches for it.

        This replaces the prefetching by which the Trainer finds the end of loaders without a length.
        """
        loop = trainer.fit_loop
        if getattr(loop._data_fetcher, "prefetch_batches", None) != 0:
            return False
        have_ended = [self._has_loader_ended(loop, index) for index in range(len(get_loaders(loop)))]
        is_last = any(have_ended) if loop._combined_loader._mode == "min_size" else all(have_ended)
        loop._data_fetcher.done = loop.epoch_loop.batch_progress.is_last_batch = is_last
        return is_last

    def _has_loader_ended(self, loop: Any, index: int) -> bool:
        """Return whether the loader at `index` has yielded its last batch at least once in this Trainer epoch."""
        loader, handle = get_loaders(loop)[index], self._training_handles.get(index)
        limit = loop._combined_loader.limits[index]
        if handle is None or (limit != float("inf") and get_reported_length(loader) is not None):
            return bool(loop.epoch_loop.batch_progress.current.ready >= limit)
        handle.mark_training_iteration()
        is_repetition = handle.last_epoch >= REPETITION_STRIDE
        was_exhausted = index in _list_cycled_indices(loop._combined_loader)
        return is_repetition or was_exhausted or handle.has_next() is False

    def _correct_epoch_length(self, trainer: Any, *, read_ahead: bool) -> bool:
        """Make the epoch length agree with whether another batch follows, and return whether the length changed."""
        assert self._single_handle is not None
        loop = trainer.fit_loop
        batch_count = loop.epoch_loop.batch_progress.current.ready
        is_below_limit = batch_count < get_batch_limit(trainer)
        self._single_handle.mark_training_iteration()
        has_next = has_next_batch(loop, self._single_handle, read_ahead=read_ahead and is_below_limit)
        if has_next is None or has_next == (batch_count < loop.max_batches) or not is_below_limit:
            return False
        _set_epoch_length(trainer, batch_count + has_next)
        loop._data_fetcher.done = loop.epoch_loop.batch_progress.is_last_batch = not has_next
        return True

    def _update_epoch_length(self, trainer: Any) -> None:
        """Set the epoch length from the loaders' current lengths."""
        loop = trainer.fit_loop
        if self._training_handles and loop._data_fetcher.length is not None:
            combined_loader, limit = loop._combined_loader, trainer.limit_train_batches
            combined_loader.limits[:] = [count_limited_batches(loader, limit) for loader in combined_loader.flattened]
            _set_epoch_length(trainer, len(combined_loader))

    def _restore_batch_progress(self, trainer: Any, states: LoaderStates) -> None:
        """Make the Trainer's batch counts agree with the loaded `states`, which may be from another world size."""
        loop = trainer.fit_loop
        batch_counts, loader = loop.epoch_loop.batch_progress.current, get_loaders(loop)[0]
        if get_trainer_epoch(trainer) > get_saved_trainer_epoch(*states.values()):
            if loop.epoch_loop.restarted_on_train_batch_end:
                batch_counts.completed = loop.max_batches  # The Trainer then treats the saved epoch as complete.
            else:
                loop.epoch_loop.batch_progress.reset_on_run()
        elif self._single_handle is not None and batch_counts.processed and get_reported_length(loader) is not None:
            remaining_count = _count_remaining_batches(loader, self._single_handle)
            _set_epoch_length(trainer, min(batch_counts.processed + remaining_count, get_batch_limit(trainer)))


def _is_cycled(trainer: Any, handle: LoaderHandle) -> bool:
    """Return whether each repetition of the handle's loader gets its own loader epoch.

    A sampler that has `set_epoch` must receive the Trainer's epoch, so it repeats its order, as in torch.
    """
    combined_loader = trainer.fit_loop._combined_loader
    can_repeat = len(combined_loader.flattened) > 1 and combined_loader._mode == "max_size_cycle"
    return can_repeat and not handle.sampler_has_set_epoch


def _list_cycled_indices(combined_loader: Any) -> list[int]:
    """Return the indices of the loaders that have been restarted in this process and Trainer epoch."""
    return [index for index, is_cycled in enumerate(getattr(combined_loader._iterator, "_consumed", ())) if is_cycled]


def _count_remaining_batches(loader: Any, handle: LoaderHandle) -> int:
    item_count, batch_sampler = handle.count_steps(remaining=True), loader.batch_sampler
    wraps_rankwise_sampler = isinstance(getattr(batch_sampler, "sampler", None), ShardedMixin)
    if (
        not wraps_rankwise_sampler
        or isinstance(batch_sampler, ShardedMixin)
        or not hasattr(batch_sampler, "batch_size")
    ):
        return item_count
    return len(BatchSampler(range(item_count), batch_sampler.batch_size, batch_sampler.drop_last))


def _set_epoch_length(trainer: Any, batch_count: int | float) -> None:
    loop = trainer.fit_loop
    loop.max_batches = loop._data_fetcher.length = batch_count
    loop._data_fetcher.done = not batch_count
    interval = getattr(trainer, "val_check_interval", None)  # Lightning does not set it for a duration.
    if isinstance(interval, float) and trainer.val_check_batch not in (None, float("inf")):
        trainer.val_check_batch = max(1, int(batch_count * interval))
