"""Corrections of the Trainer's epoch and loaders after it has loaded a checkpoint."""

from typing import Any

from .loops import get_batch_limit, get_trainer_epoch

# A CombinedLoader repeats its shorter loaders within one Trainer epoch. So that each repetition has its own order,
# repetition n of Trainer epoch e uses the loader epoch e + n * REPETITION_STRIDE.
REPETITION_STRIDE = 1 << 20

type LoaderStates = dict[int, dict[str, Any]]  # By loader index.


def get_saved_trainer_epoch(*states: dict[str, Any]) -> int:
    return max(int(state["epoch"] % REPETITION_STRIDE) for state in states)


def adjust_cycled_state(state: dict[str, Any], epoch: int) -> dict[str, Any]:
    """Return the state from which a cycled loader resumes in Trainer epoch `epoch`.

    A repetition of an earlier Trainer epoch loses its offset, or it would be treated as later than `epoch`.
    A completed repetition of `epoch` advances to the next repetition.
    """
    if (saved_epoch := get_saved_trainer_epoch(state)) < epoch:
        return {**state, "epoch": saved_epoch}
    return {**state, "epoch": state["epoch"] + REPETITION_STRIDE, "done": False} if state["done"] else state


def rewind_epoch_progress(trainer: Any, states: LoaderStates) -> None:
    """Decrement the Trainer's epoch counters if they include an epoch that is not over.

    That is an epoch whose end the Trainer will run again, or one that `max_steps` or `should_stop` interrupted.
    """
    loop = trainer.fit_loop
    batch_progress = loop.epoch_loop.batch_progress
    epoch = get_trainer_epoch(trainer)
    is_interrupted = (
        any(state["position"] and get_saved_trainer_epoch(state) < epoch for state in states.values())
        and not batch_progress.is_last_batch
        and batch_progress.current.processed < get_batch_limit(trainer)
    )
    if is_interrupted or loop.restarted_on_epoch_end:
        for epoch_counts in (loop.epoch_progress.current, loop.epoch_progress.total):
            epoch_counts.processed = epoch_counts.completed = epoch_counts.processed - 1
    if is_interrupted:
        loop.restarting = True
        loop.update_restart_stage()


def get_reload_epoch(trainer: Any, epoch: int) -> int | None:
    """Return the epoch in which an uninterrupted run requests the loaders of `epoch`, or None if it never reloads."""
    interval: int = trainer.reload_dataloaders_every_n_epochs
    return epoch - epoch % interval if interval else None


def reload_loaders(trainer: Any, epoch: int) -> bool:
    """Request the training loaders of `epoch`, and return True, unless the Trainer already has those."""
    loop, reload_epoch = trainer.fit_loop, get_reload_epoch(trainer, epoch)
    if reload_epoch in (None, loop._last_train_dl_reload_epoch):
        return False
    epoch_counts = loop.epoch_progress.current
    current_epoch, epoch_counts.completed = epoch_counts.completed, reload_epoch  # train_dataloader may read it.
    loop._data_fetcher.teardown()
    loop._combined_loader = None
    loop.setup_data()
    epoch_counts.completed = current_epoch
    return True
