"""Saves the loader's state in each checkpoint, and starts each epoch at the loader's position and with its length.

Most methods override Trainer internals, which have no public hooks.
"""

import math
import warnings
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ..adapter_api import FrameworkHooksMixin, LoaderHandle, allow_numpy_unpickling, find_loader_handle
from ..errors import RankwiseError, StateMismatchError
from .schedule import fit_schedule

_STATE_FILE_NAME = "rankwise.pt"


def has_loader_state(checkpoint: str) -> bool:
    return Path(checkpoint, _STATE_FILE_NAME).exists()


def find_rankwise_handle(loader: Any) -> LoaderHandle | None:
    """Return None if the base class shards and resumes the data of `loader`."""
    return find_loader_handle(loader) if isinstance(loader, FrameworkHooksMixin) else None


class ResumeMixin(transformers.Trainer):  # type: ignore[misc]
    _train_loader_options: dict[str, Any]
    _rankwise_handle: LoaderHandle | None = None
    _has_restored_rng_state = False
    _resumes_within_epoch = False
    _scheduled_step_count = 0
    # Sequence parallelism turns each loader batch into `get_sp_size()` sub-batches. This counts those that were read,
    # from the start of the loader batch at which the iteration began.
    _read_sub_batch_count = 0
    # `global_step` when the last sub-batches were read, and their number. They are untrained until it advances.
    _last_read = (-1, 0)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip only the consumed sub-batches of one loader batch. The loaded state skips all earlier batches."""
        if self._rankwise_handle is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        skip_count = self._read_sub_batch_count
        return islice(dataloader, skip_count, None) if skip_count else dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, num_items_in_batch = super().get_batch_samples(*args, **kwargs)
        if batches:
            self._read_sub_batch_count += len(batches)
            self._last_read = self.state.global_step, len(batches)
        return batches, num_items_in_batch

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        # Not stored in `get_train_dataloader`, which callbacks may call to create other loaders.
        self._rankwise_handle = find_rankwise_handle(dataloader)
        num_epochs, *other_values = super().set_initial_training_values(args, dataloader)
        if self._rankwise_handle and args.max_steps > 0:
            num_epochs = args.max_steps  # The base class's count is too low if later epochs are shorter than the first.
        return (num_epochs, *other_values)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (handle := self._rankwise_handle) and self.args.should_save:
            read_step, last_read_count = self._last_read
            # With enable_jit_checkpoint=True, the base class may save before the optimizer step.
            trained_count = self._read_sub_batch_count - (last_read_count if read_step == self.state.global_step else 0)
            trained_batch_count, sub_batch_count = divmod(trained_count, self.get_sp_size())
            read_batch_count = math.ceil(self._read_sub_batch_count / self.get_sp_size())
            handle.mark_training_iteration()
            loader_state = handle.state_dict(unprocessed_batch_count=read_batch_count - trained_batch_count)
            state = {"loader": loader_state, "ranks": self.args.world_size, "parts": sub_batch_count}
            # The base class uploads the checkpoint and deletes older ones, so the state must be written before that.
            directory = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            directory.mkdir(parents=True, exist_ok=True)
            torch.save(state, directory / _STATE_FILE_NAME)
        super()._save_checkpoint(model, trial)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Restore the RNG states, unless `_run_epoch` already has.

        The base class restores them only after it has loaded the first batches, which use the RNGs.
        """
        if not self._has_restored_rng_state:
            super()._load_rng_state(checkpoint)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, num_epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Load the loader's state, and return its epoch and 1 if it is mid-epoch or else 0.

        The base class computes the epoch from its step count, which assumes equal epochs and a constant world size.
        """
        epoch, batch_count = super()._init_training_state(max_steps, steps_per_epoch, num_epochs, checkpoint, trial)
        self._read_sub_batch_count, self._last_read, self._scheduled_step_count = 0, (-1, 0), max_steps
        self._has_restored_rng_state = self._resumes_within_epoch = False
        handle = self._rankwise_handle
        if handle is None or checkpoint is None or self.args.ignore_data_skip:
            return epoch, batch_count
        if not has_loader_state(checkpoint):
            raise StateMismatchError(
                f"checkpoint {checkpoint} has no {_STATE_FILE_NAME}, so the loader's position is unknown. It was saved "
                "by another trainer. Set ignore_data_skip=True to restart its epoch."
            )
        allow_numpy_unpickling()
        state = torch.load(Path(checkpoint, _STATE_FILE_NAME), weights_only=True)
        if state["ranks"] != self.args.world_size and self.args.max_steps < 0:
            raise StateMismatchError(
                f"the checkpoint was saved with world_size={state['ranks']}, but the Trainer would compute the "
                f"learning rate schedule as if all steps had run with world_size={self.args.world_size}. "
                "Set max_steps to the total number of optimizer steps."
            )
        handle.load_state_dict(state["loader"])
        self._read_sub_batch_count = state.get("parts", 0)
        self._resumes_within_epoch = state["loader"]["position"] > 0 or self._read_sub_batch_count > 0
        return handle.epoch, int(self._resumes_within_epoch)

    def _run_epoch(self, *, epoch: int, steps_trained_in_current_epoch: int, **kwargs: Any) -> None:
        handle = self._rankwise_handle
        if handle is None:
            super()._run_epoch(epoch=epoch, steps_trained_in_current_epoch=steps_trained_in_current_epoch, **kwargs)
            return
        if 0 < self.args.max_steps <= self.state.global_step:
            self.control.should_training_stop = True
            return
        handle.set_epoch(epoch)
        trained_count, total_count = self._compute_epoch_progress(handle, epoch, kwargs["steps_in_epoch"])
        update_count = math.ceil(total_count / self.args.gradient_accumulation_steps)
        kwargs |= {"steps_in_epoch": total_count, "num_update_steps_per_epoch": update_count}
        if self.args.max_steps < 0:
            trained_update_count = trained_count // self.args.gradient_accumulation_steps
            remaining_update_count = update_count * (self.args.num_train_epochs - epoch) - trained_update_count
            self.state.max_steps = self.state.global_step + math.ceil(remaining_update_count)
            fit_schedule(self, self._scheduled_step_count)
        if trained_count and kwargs["resume_from_checkpoint"]:
            self._load_rng_state(kwargs["resume_from_checkpoint"])
            self._has_restored_rng_state = True
        # Older versions of transformers call `skip_first_batches` directly instead of `get_resumed_dataloader`.
        with patch.object(transformers.trainer, "skip_first_batches", self.get_resumed_dataloader):
            super()._run_epoch(epoch=epoch, steps_trained_in_current_epoch=trained_count, **kwargs)
        handle.mark_training_iteration()
        if not (self.control.should_training_stop or self.control.should_epoch_stop) and handle.has_next():
            self._report_truncated_epoch(epoch, total_count)
        self._read_sub_batch_count, self._last_read, self._resumes_within_epoch = 0, (-1, 0), False

    def _compute_epoch_progress(self, handle: LoaderHandle, epoch: int, default_count: int) -> tuple[int, int]:
        """Return the trained and total batch counts of `epoch`.

        The base class uses the first epoch's total for every epoch. `default_count` applies to a loader with no length.
        It also accumulates gradients by batch index, so an epoch must resume at a multiple of `accumulation_steps`.
        """
        accumulation_steps, sp_size = self.args.gradient_accumulation_steps, self.get_sp_size()
        try:
            total_count = handle.count_steps() * sp_size
            remaining_count = handle.count_steps(remaining=True) * sp_size - self._read_sub_batch_count
        except TypeError:  # The Trainer iterates until the loader is exhausted.
            if not self._resumes_within_epoch:
                return 0, default_count
            # The count must be positive: the base class stops the training after an epoch in which it is 0 at the end.
            trained_update_count = round((self.state.epoch - epoch) * default_count / accumulation_steps)
            return max(min(trained_update_count, self.state.global_step), 1) * accumulation_steps, default_count
        trained_count = math.ceil((total_count - remaining_count) / accumulation_steps) * accumulation_steps
        return trained_count, trained_count + remaining_count

    def _report_truncated_epoch(self, epoch: int, batch_count: int) -> None:
        """Raise only for a sampler that the user has passed. That of another trainer relies on the truncation."""
        message = (
            f"the sampler or dataset yields more items than its __len__ reports, so the Trainer ended epoch {epoch} "
            f"early, after {batch_count} batches."
        )
        if self._train_loader_options.keys() & {"sampler", "batch_sampler"}:
            raise RankwiseError(f"{message} Fix __len__.")
        warnings.warn(message, stacklevel=2)
