"""Exclusion of padding from the values that an evaluation step logs, and from its torchmetrics metrics.

Neither library can undo an update, so this module sets their private attributes; tests/frameworks covers those.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from ..adapter_api import LoaderHandle
from .loops import get_evaluation_loop

type Totals = dict[str, tuple[Any, Any]]  # The `value` and `cumulated_batch_size` of each logged value.


@contextmanager
def correct_metrics(trainer: Any, handle: LoaderHandle, mask: torch.Tensor | None) -> Iterator[None]:
    """Enclose the step of the batch that has `mask`."""
    with ExitStack() as stack:
        if mask is not None and not mask.all():
            stack.enter_context(_reweight_logged_values(trainer, mask))
            if mask.any():
                stack.enter_context(_warn_unless_masked(trainer, handle, mask))
            else:
                for metric in _find_torchmetrics(trainer):
                    stack.enter_context(_revert_updates(metric))
        yield
    for result in _find_synced_results(trainer).values():
        if result.meta.is_mean_reduction:
            # Lightning averages the sample counts over the ranks, and would round an integer average down.
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)


@contextmanager
def _reweight_logged_values(trainer: Any, mask: torch.Tensor) -> Iterator[None]:
    """Make the weight of the batch its number of samples that are not padding."""
    previous_totals, sample_count = _get_totals(trainer), int(mask.sum())
    yield
    for name, result in _find_synced_results(trainer).items():
        zero = torch.zeros_like(result.value)
        value, weight = previous_totals.get(name, (zero, zero))
        if not sample_count:
            result.value = value
            if result.meta.is_mean_reduction:
                result.cumulated_batch_size = weight
        elif result.meta.is_mean_reduction and result.cumulated_batch_size - weight == len(mask):
            result.value = value + (result.value - value) * sample_count / len(mask)
            result.cumulated_batch_size = weight + sample_count


@contextmanager
def _warn_unless_masked(trainer: Any, handle: LoaderHandle, mask: torch.Tensor) -> Iterator[None]:
    """Only the step can exclude single rows, since it reduces them to one value."""
    mask_read_count, previous_totals = handle.mask_read_count, _get_totals(trainer)
    update_counts = [(metric, metric._update_count) for metric in _find_torchmetrics(trainer)]
    yield
    names = [type(metric).__name__ for metric, update_count in update_counts if metric._update_count != update_count]
    for name, result in _find_synced_results(trainer).items():
        if result.value is not previous_totals.get(name, (None,))[0]:
            names.append(repr(result.meta.name))
    if names and handle.mask_read_count == mask_read_count:
        warnings.warn(
            f"the batch has padding rows from tail='fill' or max_failed_samples, which count in {', '.join(names)} "
            "because the step did not read loader.mask. Select the rows with it, as in losses[loader.mask].mean().",
            stacklevel=1,
        )


@contextmanager
def _revert_updates(metric: Any) -> Iterator[None]:
    """The updates still run, since `forward` computes a value from them and may call a collective."""
    states, update_count, update = metric._copy_state_dict(), metric._update_count, metric.update
    metric.update = partial(_update_with_any_rows, update)
    try:
        yield
    finally:
        metric.update = update
    for name, state in states.items():
        if isinstance(state, list) and not state and metric._reductions[name] is not None:
            # A rank that has only padding must still contribute tensors with the right number of dimensions.
            state = [rows[:0] for rows in getattr(metric, name) if isinstance(rows, torch.Tensor) and rows.ndim]
        setattr(metric, name, state)
    metric._update_count, metric._computed = update_count or metric._update_count, None


def _update_with_any_rows(update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """The mask of a padding batch selects no rows, which many metrics reject. The update is reverted in any case."""

    def add_row(value: Any) -> Any:
        is_empty = isinstance(value, torch.Tensor) and value.shape[:1] == (0,)
        return value.new_zeros(1, *value.shape[1:]) if is_empty else value

    with suppress(RuntimeError, ValueError):
        update(*map(add_row, args), **{name: add_row(value) for name, value in kwargs.items()})


def _get_totals(trainer: Any) -> Totals:
    results = _find_synced_results(trainer)
    return {name: (result.value, getattr(result, "cumulated_batch_size", None)) for name, result in results.items()}


def _find_synced_results(trainer: Any) -> dict[str, Any]:
    """Return the logged sums and means that Lightning reduces over the ranks at the end of the epoch."""
    return {
        name: result
        for name, result in get_evaluation_loop(trainer)._results.items()
        if result.is_tensor and result.meta.on_epoch and result.meta.sync.should
        if result.meta.is_mean_reduction or result.meta.is_sum_reduction
    }


def _find_torchmetrics(trainer: Any) -> list[Any]:
    """Return the metrics that the module and the callbacks hold."""
    owners = [trainer.lightning_module]
    owners += [value for callback in trainer.callbacks for value in (callback, *vars(callback).values())]
    modules = {
        id(module): module for owner in owners if isinstance(owner, torch.nn.Module) for module in owner.modules()
    }
    return [module for module in modules.values() if hasattr(module, "_copy_state_dict")]
