"""Implements `loader.iter_optimizer_steps`: gradient accumulation whose result does not depend on the world size.

The loss of each microbatch is divided by the total weight of its optimizer step. So a step's batches are read ahead,
through `loader.track`, and each counts as consumed when the training loop receives it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parallel import DistributedDataParallel

from ..coordinator.coordinator import LoaderCoordinator
from ..coordinator.loader_iteration import LoaderIteration
from ..errors import RankwiseError
from ..progress.prefetch_tracking import TrackedIterator
from ..utils.pickling import ProcessLocalChain, ProcessLocalIterator
from ..utils.validation import validate_integer
from .gradient_sync import disable_gradient_sync, find_parallel_modules
from .loss_weights import select_unpadded, sum_loss_weights, sum_over_ranks


@dataclass(frozen=True)
class _StepOptions:
    microbatch_count: int
    model: torch.nn.Module | None
    parallel_modules: list[Any]
    loss_weight_fn: Callable[[Any], Any] | None
    group: Any  # The ranks whose gradients are averaged, or None for one rank.


class _Microbatch(NamedTuple):
    batch: Any
    mask: NDArray[np.bool_]


class _StepReader:
    """Reads the batches of one optimizer step ahead, and then advances the loader over them."""

    def __init__(self, batches: TrackedIterator[LoaderIteration]) -> None:
        self._batches = batches
        self._batch_indices = deque[tuple[LoaderIteration, int]]()  # Of the batches that are not consumed yet.

    def read_microbatches(self, count: int) -> deque[_Microbatch]:
        microbatches = deque[_Microbatch]()
        with suppress(StopIteration):
            while len(microbatches) < count:
                batch = self._batches.read_ahead()
                iteration, batch_index = self._batches.find_newest_batch()
                microbatches.append(_Microbatch(batch, iteration.batch_log.get_mask(batch_index)))
                self._batch_indices.append((iteration, batch_index))
        return microbatches

    def consume_batch(self) -> None:
        iteration, batch_index = self._batch_indices.popleft()
        if iteration.is_cancelled or iteration.stage_counts[-1] != batch_index:
            raise RankwiseError(
                "load_state_dict or skip_steps was called before the last microbatch of this optimizer step, whose "
                "total_loss_weight includes batches that no longer follow; call them after optimizer.step()"
            )
        next(self._batches)


class OptimizerStep:
    """The microbatches of one optimizer step on this rank. Iterate it once. docs/training.md describes it."""

    total_loss_weight: torch.Tensor  # The sum of the samples' weights over all ranks and microbatches.
    loss_multiplier: torch.Tensor  # world_size / total_loss_weight, or 0 if that weight is 0.

    __reduce__ = ProcessLocalIterator.__reduce__

    def __init__(self, reader: _StepReader, microbatches: deque[_Microbatch], options: _StepOptions) -> None:
        # Weak, because the training loop's variable outlives the loop, and must not keep the iteration open.
        self._get_reader = ref(reader)
        self._microbatches, self._microbatch_count = microbatches, len(microbatches)
        self._parallel_modules, self._has_loss_weights = options.parallel_modules, options.loss_weight_fn is not None
        self._mask: NDArray[np.bool_] | None = None
        self.total_loss_weight = total = _compute_total_loss_weight(microbatches, options)
        world_size = 1 if options.group is None else options.group.size()
        self.loss_multiplier = (world_size / total).masked_fill(total == 0, 0)

    def __len__(self) -> int:
        return self._microbatch_count

    def __iter__(self) -> Iterator[Any]:
        if not self._microbatches:
            raise RankwiseError(
                "this optimizer step has yielded all of its batches; to use them again, store them in the first loop"
            )
        while self._microbatches:
            if reader := self._get_reader():
                reader.consume_batch()
            batch, self._mask = self._microbatches.popleft()
            with disable_gradient_sync(self._parallel_modules if self._microbatches else []):
                yield batch
        self._mask = None

    def reduce_loss(self, losses: torch.Tensor) -> torch.Tensor:
        """Return the sum of the current batch's `losses` without padding, times `loss_multiplier`."""
        if self._mask is None:
            raise RankwiseError("there is no current batch; call reduce_loss inside `for batch in optimizer_step`")
        if not isinstance(losses, torch.Tensor):
            raise TypeError(f"losses must be a tensor with one row for each sample, but got {losses!r:.60}")
        if not self._has_loss_weights and losses.ndim and len(losses) != len(self._mask):
            raise ValueError(
                f"losses has shape {tuple(losses.shape)}, but the batch has {len(self._mask)} samples, each of weight "
                "1. Pass one row for each sample, or pass loss_weight_fn to count what the losses are averaged over."
            )
        dtype = torch.promote_types(losses.dtype, torch.float32)  # A sum in half precision can overflow.
        return select_unpadded("losses", losses, self._mask).sum(dtype=dtype) * self.loss_multiplier.to(dtype)

    def _require_synchronized_gradients(self) -> None:
        consumed_count = self._microbatch_count - len(self._microbatches)
        if self._parallel_modules and 0 < consumed_count < self._microbatch_count:
            raise RankwiseError(
                f"the training loop left an optimizer step after {consumed_count} of its {self._microbatch_count} "
                "microbatches, but the gradients are synchronized only on the last one, so the ranks' weights would "
                "diverge. Iterate all microbatches, or omit model= to synchronize on each."
            )


def _compute_total_loss_weight(microbatches: deque[_Microbatch], options: _StepOptions) -> torch.Tensor:
    if options.loss_weight_fn is None:
        sample_count = sum(int(mask.sum()) for _, mask in microbatches)
        weight = torch.tensor(sample_count, dtype=torch.float64, device="cpu")
    else:
        weights = [sum_loss_weights(options.loss_weight_fn(batch), mask) for batch, mask in microbatches]
        weight = torch.stack(weights).sum()
    return weight if options.group is None else sum_over_ranks(weight, options.group, options.model)


def iter_optimizer_steps(
    loader: Any, num_microbatches: int, model: torch.nn.Module | None, loss_weight_fn: Callable[[Any], Any] | None
) -> Iterator[OptimizerStep]:
    microbatch_count = validate_integer("num_microbatches", num_microbatches, minimum=1)
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or None, but got {model!r:.60}")
    if loss_weight_fn is not None and not callable(loss_weight_fn):
        raise TypeError(f"loss_weight_fn must be a function of a batch or None, but got {loss_weight_fn!r:.60}")
    parallel_modules = [] if model is None else find_parallel_modules(model)
    group = _find_gradient_group(loader._required_coordinator, parallel_modules)
    if group is not None and model is not None and not parallel_modules:
        raise ValueError(
            f"model is a {type(model).__name__}, which does not synchronize gradients over the {group.size()} ranks; "
            "pass the DistributedDataParallel or FSDP module, or omit model"
        )
    if group is not None and loader._sharding_options.tail == "uneven":
        raise ValueError(
            "with tail='uneven' the ranks run different numbers of steps, so the gradient synchronization would hang; "
            "iter_optimizer_steps needs another tail, such as the default"
        )
    options = _StepOptions(microbatch_count, model, parallel_modules, loss_weight_fn, group)
    return ProcessLocalChain(_iter_steps(loader, options))


def _find_gradient_group(coordinator: LoaderCoordinator, parallel_modules: list[Any]) -> Any:
    """DistributedDataParallel's group also covers ranks that each have their own dataset and num_replicas=1."""
    for module in parallel_modules:
        if isinstance(module, DistributedDataParallel):
            return module.process_group if module.process_group.size() > 1 else None
    world_size = coordinator.topology.get_rank_and_world_size()[1]
    if world_size == 1:
        return None
    if (group := coordinator.topology.get_group()) is None:
        raise RankwiseError(
            f"iter_optimizer_steps sums the loss weights over a process group, but none has the loader's {world_size} "
            "ranks; pass group= to the loader, not num_replicas and rank"
        )
    return group


def _iter_steps(loader: Any, options: _StepOptions) -> Iterator[OptimizerStep]:
    # Which part of a short optimizer step tail="drop" keeps depends on the world size, so all of it is dropped.
    min_microbatch_count = options.microbatch_count if loader._sharding_options.tail == "drop" else 1
    batches = loader.track(chain(loader))  # Unlike the loader's iterator, a chain is never read again after its end.
    while microbatches := (reader := _StepReader(batches)).read_microbatches(options.microbatch_count):
        # A dropped step runs its collective too, so a state from the end of the epoch stands for all ranks.
        step = OptimizerStep(reader, microbatches, options)
        if len(step) >= min_microbatch_count:
            yield step
            step._require_synchronized_gradients()
        if batches.is_cancelled:  # By a load or a skip. The loader's iterator may have been exhausted before that.
            batches = loader.track(chain(loader))
        else:
            batches.discard_read_ahead_batches()
