"""Adapter that `accelerator.prepare` applies to a rankwise.DataLoader. Users need not import it.

`prepare` returns the same loader, which then behaves like Accelerate's DataLoaderShard: it moves batches to the device,
calls the dataset's `set_epoch`, marks its last batch for gradient accumulation, and is saved by `save_state`.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.state import GradientState
from accelerate.utils import honor_type, recursively_apply, send_to_device
from torch.utils.data import IterableDataset

from .adapter_api import (
    FrameworkHooks,
    LoaderHandle,
    allow_numpy_unpickling,
    find_loader_handle,
    get_reported_length,
    install_hooks,
    require_supported_version,
)
from .errors import RankwiseError, ResultsError


def prepare(loader: Any, accelerator: Any) -> None:
    """Configure `loader` in place for `accelerator`."""
    require_supported_version("accelerate")
    try:
        _prepare_loader(loader, accelerator)
    except AttributeError as error:  # Accelerate would suppress this error and shard the loader a second time.
        raise RankwiseError(
            f"the installed version of Accelerate cannot prepare a rankwise.DataLoader: {error}. "
            "Upgrade rankwise or install an earlier version of Accelerate."
        ) from error


def _prepare_loader(loader: Any, accelerator: Any) -> None:
    handle = find_loader_handle(loader)
    if handle is None:
        batches_per_step = accelerator.num_processes
    else:
        _use_accelerator_ranks(handle, accelerator)
        batches_per_step = 1 if handle.splits_batches else handle.world_size
    move_batch = partial(send_to_device, device=accelerator.device, non_blocking=accelerator.non_blocking)
    install_hooks(loader, FrameworkHooks(move_batch if accelerator.device_placement else None, _iter_as_active_loader))
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    vars(loader).update(
        use_stateful_dataloader=handle is not None,
        total_batch_size=batch_size and batch_size * batches_per_step,
        total_dataset_length=get_reported_length(loader.dataset),
    )
    # `join_uneven_inputs` reads and sets `even_batches`. The loader ignores it and uses `tail`.
    if hasattr(loader.batch_sampler, "__dict__"):
        vars(loader.batch_sampler).setdefault("even_batches", True)
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator.gather_for_metrics)
        if accelerator.num_processes > 1:
            accelerator.gather = partial(_gather_uneven, accelerator.gather)
        accelerator.register_load_state_pre_hook(_prepare_state_loading)


def _prepare_state_loading(models: list[Any], input_directory: str) -> None:
    allow_numpy_unpickling()


def _use_accelerator_ranks(handle: LoaderHandle, accelerator: Any) -> None:
    if accelerator.split_batches and not handle.splits_batches:
        raise RankwiseError(
            "the Accelerator has split_batches=True, but the loader has split_batches=False. "
            "Pass split_batches=True to the loader or, for an iterable dataset, split_batches=False to the Accelerator."
        )
    replica_size = _count_model_parallel_ranks(accelerator)
    replica_count = accelerator.num_processes // replica_size
    if not handle.uses_framework_ranks:
        if replica_size > 1 and handle.world_size not in (1, replica_count):
            raise RankwiseError(
                f"the device mesh has {replica_count} data-parallel ranks, but the loader's group= or num_replicas= "
                f"gives {handle.world_size}, so ranks would receive the wrong samples. Omit that argument."
            )
    elif replica_size == 1 or replica_count == 1:
        handle.use_framework_ranks((accelerator.process_index // replica_size, replica_count))
    else:
        if "_rankwise_group" not in vars(
            accelerator
        ):  # The mesh has no group for its data-parallel dimensions together.
            rank_lists = [list(range(first, accelerator.num_processes, replica_size)) for first in range(replica_size)]
            accelerator._rankwise_group, _ = torch.distributed.new_subgroups_by_enumeration(rank_lists)
        handle.use_framework_ranks(accelerator._rankwise_group)


def _count_model_parallel_ranks(accelerator: Any) -> int:
    """Return how many consecutive ranks must receive the same data. DeepSpeed's mesh has only its "tp" dimension."""
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    sizes = zip(mesh.mesh_dim_names, mesh.shape, strict=True) if mesh else ()
    return math.prod(size for name, size in sizes if not name.startswith("dp"))


class _ActiveIteration:
    """One iteration of `loader`, with the attributes that Accelerate's GradientState expects of a loader."""

    remainder = -1

    def __init__(self, loader: Any) -> None:
        self.loader, self._handle = loader, find_loader_handle(loader)
        self._reported_length = None if self._handle else get_reported_length(loader)
        self._is_last: bool | None = False

    def record_batch(self, batch_count: int, *, accumulates_gradients: bool) -> None:
        if self._handle is None:
            self._is_last = batch_count == self._reported_length
        elif isinstance(self.loader.dataset, IterableDataset):
            has_next = self._handle.has_next(read_ahead=False)
            self._is_last = None if has_next is None and batch_count == 1 else has_next is False
        else:
            # Only gradient accumulation needs the sampler to read ahead, to detect an end that `__len__` misses.
            self._is_last = self._handle.has_next(read_ahead=accumulates_gradients) is False

    @property
    def end_of_dataloader(self) -> bool:
        """On the first step of an iterable dataset this waits for all ranks, which `next(iter(loader))` must not."""
        if self._is_last is None and self._handle:
            self._is_last = self._handle.has_next() is False
        return bool(self._is_last)


def _iter_as_active_loader(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield `batches` while `loader` is registered as the active loader of GradientState.

    GradientState uses the most recently registered loader, and has no public method for the registration.
    """
    iteration, gradient_state = _ActiveIteration(loader), GradientState()
    _set_dataset_epoch(loader)
    try:
        for batch_count, batch in enumerate(batches, 1):
            if gradient_state.active_dataloader is not iteration:  # Another loader's iterator may still be open.
                gradient_state._remove_dataloader(iteration)
                gradient_state._add_dataloader(iteration)
            iteration.record_batch(batch_count, accumulates_gradients=gradient_state.num_steps > 1)
            yield batch
    finally:
        gradient_state._remove_dataloader(iteration)


def _set_dataset_epoch(loader: Any) -> None:
    """Call a map-style dataset's `set_epoch`. The loader itself calls that of an iterable dataset."""
    handle, dataset = find_loader_handle(loader), loader.dataset
    if handle and hasattr(dataset, "set_epoch") and not isinstance(dataset, IterableDataset):
        dataset.set_epoch(epoch := handle.next_epoch)
        if vars(loader).get("_dataset_epoch") != epoch:
            # Persistent workers hold copies from before the call. torch starts new workers if it has no `_iterator`.
            vars(loader).update(_dataset_epoch=epoch, _iterator=None)


def _gather_uneven(original_gather: Callable[[Any], Any], tensor: Any) -> Any:
    """Gather like `accelerator.gather`, which requires the same number of rows on all ranks, without that limit."""

    def gather_rows(rows: torch.Tensor) -> Any:
        if not rows.ndim:
            return original_gather(rows)
        row_counts = original_gather(torch.tensor([len(rows)], device=rows.device)).tolist()
        if min(row_counts) == (max_count := max(row_counts)):
            return original_gather(rows)
        padded_rows = torch.cat([rows, rows.new_zeros(max_count - len(rows), *rows.shape[1:])])
        rank_rows = original_gather(padded_rows).split(max_count)
        return torch.cat([chunk[:row_count] for chunk, row_count in zip(rank_rows, row_counts, strict=True)])

    return recursively_apply(gather_rows, tensor, error_on_other_type=True)


def _gather_for_metrics(original_gather: Callable[..., Any], input_data: Any, use_gather_object: bool = False) -> Any:
    """Gather `input_data` without padding while a rankwise loader is active, and call `original_gather` otherwise.

    Accelerate's method requires the same batch size on all ranks, and infers the padding from the dataset's length.
    """
    iteration = GradientState().active_dataloader
    if not isinstance(iteration, _ActiveIteration) or find_loader_handle(iteration.loader) is None:
        return original_gather(input_data, use_gather_object=use_gather_object)
    gather_value = partial(_gather_for_metrics, original_gather, use_gather_object=use_gather_object)
    if isinstance(input_data, Mapping):
        return {key: gather_value(value) for key, value in input_data.items()}
    is_column_list = isinstance(input_data, list) and not use_gather_object and all(map(_is_tensor_tree, input_data))
    if is_column_list or isinstance(input_data, tuple):
        return honor_type(input_data, (gather_value(value) for value in input_data))
    try:
        return iteration.loader.gather_step(input_data)
    except ResultsError as error:  # Raised on all ranks for a value without one row per sample, such as a loss.
        if error.has_padding:
            warnings.warn(
                "gather_for_metrics received input_data without one row per sample on a step that has padding, so the "
                "result includes the padding. Pass one row per sample, or use loader.gather(per='batch').",
                stacklevel=2,
            )
        return original_gather(input_data, use_gather_object=use_gather_object)


def _is_tensor_tree(value: Any) -> bool:
    """Return whether `value` is a tensor, or nested mappings and tuples that contain only tensors."""
    if isinstance(value, (Mapping, tuple)):
        return all(map(_is_tensor_tree, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)
