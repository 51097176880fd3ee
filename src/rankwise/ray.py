"""A `prepare_data_loader` for Ray Train that preserves the methods of rankwise.DataLoader."""

import copy
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any

import ray.train.torch
import torch
from torch.utils._pytree import tree_map

from .adapter_api import FrameworkHooks, FrameworkHooksMixin, find_loader_handle, install_hooks


def prepare_data_loader(loader: Any, *, move_to_device: bool = True) -> Any:
    """Prepare `loader` like `ray.train.torch.prepare_data_loader`.

    A rankwise.DataLoader is returned unwrapped, so `state_dict`, `mask` and `gather` remain available. A torch loader
    keeps its rankwise sampler at any nesting depth, whereas Ray's function would replace that sampler.
    """
    if not isinstance(loader, FrameworkHooksMixin):
        return ray.train.torch.prepare_data_loader(
            loader, add_dist_sampler=find_loader_handle(loader) is None, move_to_device=move_to_device
        )
    device = ray.train.torch.get_device() if move_to_device else torch.device("cpu")
    install_hooks(loader, FrameworkHooks(None if device.type == "cpu" else partial(_move_batch, device)))
    return loader


def _move_batch(device: torch.device, batch: Any) -> Any:
    return tree_map(partial(_move_leaf, device), batch)


def _move_leaf(device: torch.device, value: Any) -> Any:
    """A leaf is anything but a built-in container, so it may be a BatchEncoding or a batch of graphs."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, Mapping):
        mapping: Any = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update(_move_batch(device, dict(value)))
        return mapping
    return value.to(device) if callable(getattr(value, "to", None)) else value
