"""Makes the base class's evaluation loop count each sample once, on any number of ranks.

That loop assumes that every batch has `eval_batch_size` rows, and averages the batches' mean losses.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import transformers

from ..adapter_api import LoaderHandle
from .batch_rows import exclude_padding, has_token_labels, select_rows
from .resume import find_rankwise_handle


class EvaluationMixin(transformers.Trainer):  # type: ignore[misc]
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = {
            "description": description,
            "prediction_loss_only": prediction_loss_only,
            "ignore_keys": ignore_keys,
            "metric_key_prefix": metric_key_prefix,
        }
        handle = find_rankwise_handle(dataloader)
        if handle is None:
            return super().evaluation_loop(dataloader, **options)
        evaluation = _Evaluation(self, dataloader, handle)
        # Instance attributes, because a subclass may override `prediction_step`.
        with (
            patch.object(self, "prediction_step", evaluation.run_prediction_step),
            patch.object(self, "gather_function", evaluation.gather_output),
            patch.object(self.accelerator, "pad_across_processes", evaluation.pad_output),
        ):
            output = super().evaluation_loop(dataloader, **options)
        sample_count, mean_loss = evaluation.reduce_totals()
        if mean_loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = mean_loss
        return output._replace(num_samples=sample_count)


class _Evaluation:
    """One run of `evaluation_loop`. For each batch, that calls `run_prediction_step` and then gathers the outputs."""

    def __init__(self, trainer: Any, loader: Any, handle: LoaderHandle) -> None:
        self._trainer, self._loader, self._handle = trainer, loader, handle
        self._prediction_step: Callable[..., Any] = trainer.prediction_step
        self._count_base_tokens: Callable[..., Any] = trainer._get_num_items_in_batch
        self._pad_across_processes: Callable[..., Any] = trainer.accelerator.pad_across_processes
        self._sample_count = 0
        self._losses: list[torch.Tensor] = []  # For each batch that is not all padding, its mean loss and weight.
        self._token_count: torch.Tensor | None = None  # Of the current batch, if the Trainer counts tokens.
        self._sample_losses: torch.Tensor | None = None  # Of the current batch, until they are gathered.
        self._list_labels: Any = None  # The current batch's labels, if they have a list entry for each sample.

    def run_prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        mask, trainer, self._token_count = self._handle.get_mask(), self._trainer, None
        sample_count = int(mask.sum())
        is_partly_padding = 0 < sample_count < len(mask)
        # Without the other ranks' token counts, which include their padding, the loss is this batch's own mean.
        with (
            patch.object(trainer.args, "average_tokens_across_devices", False),
            patch.object(trainer, "_get_num_items_in_batch", self._count_tokens),
        ):
            unpadded_inputs = exclude_padding(inputs, mask) if is_partly_padding else inputs
            loss, logits, labels = self._prediction_step(model, unpadded_inputs, *args, **kwargs)
        if is_partly_padding and not has_token_labels(inputs, len(mask)):  # `gather_step` expects the removed rows.
            row_indices = (mask.cumsum(0) - 1).clamp(min=0).tolist()
            logits, labels = select_rows((logits, labels), row_indices, sample_count)
        self._sample_count += sample_count
        if loss is not None:
            mean_loss = loss.detach().float().mean()
            self._sample_losses = mean_loss.repeat(len(mask))
            if sample_count:
                weight = mean_loss.new_tensor(sample_count) if self._token_count is None else self._token_count.sum()
                self._losses.append(torch.stack([mean_loss, weight.to(mean_loss)]))
        columns = labels if isinstance(labels, tuple) else (labels,)
        has_list = any(isinstance(column, list) and len(column) == len(mask) for column in columns)
        self._list_labels = labels if has_list else None
        return loss, logits, labels

    def _count_tokens(self, batch_samples: list[Any], device: Any) -> Any:
        """The base class divides by the tensor-parallel size, which is correct only for a sum over all ranks."""
        token_count = self._count_base_tokens(batch_samples, device)
        self._token_count = None if token_count is None else token_count * self._trainer.get_tp_size()
        return self._token_count

    def pad_output(self, output: Any, **options: Any) -> Any:
        """Accelerate runs a collective for each entry of a list, whose length may differ between the ranks."""
        return output if output is self._list_labels else self._pad_across_processes(output, **options)

    def gather_output(self, output: Any) -> Any:
        if self._sample_losses is not None:  # The first output is the loss, repeated `eval_batch_size` times.
            sample_losses, self._sample_losses = self._sample_losses, None
            return self._loader.gather_step(sample_losses)
        if output is self._list_labels:
            return self._loader.gather_step(output)
        trainer = self._trainer
        return trainer.accelerator.gather_for_metrics(output, use_gather_object=trainer.args.eval_use_gather_object)

    def reduce_totals(self) -> tuple[int, float | None]:
        """Return the number of samples on all ranks, and their mean loss if they have one."""
        accelerator, args = self._trainer.accelerator, self._trainer.args
        losses, weights = (torch.stack(self._losses) if self._losses else torch.zeros(0, 2)).cpu().double().T
        is_counted = (weights > 0) & (losses.isfinite() | (not args.logging_nan_inf_filter))
        losses, weights = losses[is_counted], weights[is_counted]
        totals = torch.tensor([self._sample_count, losses @ weights, weights.sum()], dtype=torch.float64)
        if accelerator.num_processes > 1:
            totals = accelerator.reduce(totals.to(args.device), "sum")
        sample_count, loss_sum, weight_sum = totals.tolist()
        replica_count = accelerator.num_processes // self._handle.world_size  # These ranks have the same batches.
        return round(sample_count / replica_count), loss_sum / weight_sum if weight_sum else None
