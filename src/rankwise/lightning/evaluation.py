"""Hooks that make validation, testing and prediction cover each sample exactly once.

They set private attributes of the loops; tests/frameworks/test_lightning.py covers those.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from ..adapter_api import FrameworkHooksMixin, LoaderHandle
from .loops import (
    count_limited_batches,
    find_loader_handles,
    get_evaluation_loop,
    get_loaders,
    get_trainer_epoch,
    has_next_batch,
    uses_dataloader_iter,
)
from .metrics import correct_metrics


class EvaluationHooks:
    _evaluation_handles: Mapping[int, LoaderHandle] = {}  # By loader index.

    def on_evaluation_start(self, trainer: Any) -> None:
        """Lightning sets the epoch through `loader.sampler`, which does not reach an iterable dataset."""
        self._evaluation_handles = find_loader_handles(get_evaluation_loop(trainer))
        for handle in self._evaluation_handles.values():
            if handle.is_iterable:
                handle.set_epoch(get_trainer_epoch(trainer))

    def on_validation_start(self, trainer: Any) -> None:
        """Set the epoch and update the batch counts, which the Trainer computes only for the first epoch."""
        self.on_evaluation_start(trainer)
        loop = get_evaluation_loop(trainer)
        if not self._evaluation_handles or trainer.sanity_checking or not loop._is_sequential:
            return
        for index, handle in self._evaluation_handles.items():
            handle.set_epoch(get_trainer_epoch(trainer))
            loop.max_batches[index] = count_limited_batches(get_loaders(loop)[index], trainer.limit_val_batches)
        if loop._data_fetcher.length is not None:
            loop._data_fetcher.length = sum(loop.max_batches)

    def on_predict_start(self, trainer: Any) -> None:
        """Make prediction writers skip `write_on_batch_end` for padding batches."""
        self.on_evaluation_start(trainer)
        for writer in _find_prediction_writers(trainer):
            writer.write_on_batch_end = partial(self._write_unless_padding, type(writer).write_on_batch_end, writer)

    def on_predict_end(self, trainer: Any) -> None:
        for writer in _find_prediction_writers(trainer):
            del writer.write_on_batch_end

    def on_evaluation_batch_start(self, trainer: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Add one batch to the loop if the loader yields more batches than its `__len__` reports."""
        handle = self._evaluation_handles.get(dataloader_idx)
        if handle is None or trainer.sanity_checking:
            return
        loop = get_evaluation_loop(trainer)
        limit = getattr(trainer, f"limit_{trainer.state.stage.dataloader_prefix}_batches")
        is_limited = batch_idx + 1 >= limit if isinstance(limit, int) else limit < 1
        is_last_batch = batch_idx + 1 == loop.max_batches[dataloader_idx]
        if is_last_batch and not is_limited and has_next_batch(loop, handle, read_ahead=True):
            loop.max_batches[dataloader_idx] += 1
            loop._data_fetcher.length += 1
            loop._data_fetcher.done = loop.batch_progress.is_last_batch = False

    def exclude_padding(self, trainer: Any, loader_index: int) -> AbstractContextManager[None]:
        """Return a context for one validation or test step, whose padding then does not count in metrics."""
        if (handle := self._evaluation_handles.get(loader_index)) is None:
            return nullcontext()
        return correct_metrics(trainer, handle, self._find_mask(trainer, loader_index))

    def _write_unless_padding(self, write_batch: Any, writer: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        mask = self._find_mask(trainer, kwargs.get("dataloader_idx", args[-1]))
        if mask is None or mask.any():
            write_batch(writer, trainer, *args, **kwargs)

    def _find_mask(self, trainer: Any, loader_index: int) -> torch.Tensor | None:
        """Return the mask of the current batch, if that is from the rankwise loader at `loader_index`."""
        handle, loop = self._evaluation_handles.get(loader_index), get_evaluation_loop(trainer)
        is_fetched = getattr(loop, "_is_sequential", True) and not uses_dataloader_iter(loop)
        if handle and is_fetched and isinstance(get_loaders(loop)[loader_index], FrameworkHooksMixin):
            return handle.get_mask()
        return None


def _find_prediction_writers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if hasattr(callback, "write_on_batch_end")]
