"""Excludes padding from the gradient, from the logged loss and from the Trainer's token count.

A batch that is all padding still runs forward and backward, which have collectives, with its loss multiplied by 0.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ..adapter_api import LoaderHandle
from .batch_rows import exclude_padding, ignore_labels


class TrainingPaddingMixin(transformers.Trainer):  # type: ignore[misc]
    _rankwise_handle: LoaderHandle | None
    _padding_batches: Sequence[Any] = ()  # Those of the current optimizer step that are all padding.
    _loss_multipliers: deque[float] | None = None  # For the remaining batches of the current optimizer step.

    def _run_epoch(self, **kwargs: Any) -> None:
        # An instance attribute, because a subclass may override `training_step` or call it twice for one batch.
        with patch.object(self, "training_step", partial(self._run_weighted_training_step, self.training_step)):
            super()._run_epoch(**kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        handle, self._loss_multipliers = self._rankwise_handle, None
        if handle is None or self.get_sp_size() > 1:  # Sequence parallelism exchanges the batches between ranks.
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        padding_flags: list[bool] = []
        padding_batches = self._padding_batches = []

        def record_padding(batch: Any) -> Any:
            mask = handle.get_mask()
            padding_flags.append(not mask.any())
            if padding_flags[-1]:
                padding_batches.append(batch)
            return batch if padding_flags[-1] or mask.all() else exclude_padding(batch, mask)

        batches, num_items_in_batch = super().get_batch_samples(map(record_padding, epoch_iterator), *args, **kwargs)
        self._padding_batches = ()
        if padding_flags:
            multiplier = self._compute_loss_multiplier(padding_flags, counts_tokens=num_items_in_batch is not None)
            self._loss_multipliers = deque(0.0 if is_padding else multiplier for is_padding in padding_flags)
        return batches, num_items_in_batch

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        padding_ids = set(map(id, self._padding_batches))
        batches = [ignore_labels(batch) if id(batch) in padding_ids else batch for batch in batch_samples]
        token_count = super()._get_num_items_in_batch(batches, device)
        # A division by 0 would make the loss infinite, and its product with 0 NaN.
        return token_count.clamp(min=1) if padding_ids and torch.is_tensor(token_count) else token_count

    def _compute_loss_multiplier(self, padding_flags: list[bool], *, counts_tokens: bool) -> float:
        """Return the factor that turns a mean over all batches or ranks into one over those that are not padding."""
        if counts_tokens and getattr(self, "loss_is_scaled_for_ga", None) is not False:
            if self.args.average_tokens_across_devices:
                return 1.0
            padding_flags = [all(padding_flags)]  # Each rank divides by its own token count.
        counts = torch.tensor([len(padding_flags), sum(padding_flags)], dtype=torch.float32, device=self.args.device)
        total_count, padding_count = self.accelerator.reduce(counts, "sum").tolist()
        return float(total_count / max(total_count - padding_count, 1))

    def _run_weighted_training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        multiplier = self._loss_multipliers.popleft() if self._loss_multipliers else 1.0
        if multiplier == 1:
            return training_step(*args, **kwargs)
        backward = self.accelerator.backward
        with patch.object(self.accelerator, "backward", lambda loss, **options: backward(loss * multiplier, **options)):
            return training_step(*args, **kwargs) * multiplier
