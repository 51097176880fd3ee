"""Disabling the gradient synchronization of DistributedDataParallel and FSDP for a microbatch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def find_parallel_modules(model: torch.nn.Module) -> list[Any]:
    """Return the outermost modules that synchronize gradients.

    The class is asked, because wrappers such as that of torch.compile forward attributes to the module inside.
    """
    if hasattr(type(model), "no_sync") or hasattr(type(model), "set_requires_gradient_sync"):
        return [model]
    return [module for child in model.children() for module in find_parallel_modules(child)]


@contextmanager
def disable_gradient_sync(parallel_modules: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in parallel_modules:
            if hasattr(module, "set_requires_gradient_sync"):  # From fully_shard or replicate.
                module.set_requires_gradient_sync(False)
                stack.callback(module.set_requires_gradient_sync, True)
            elif not _is_recording_static_graph(module):
                stack.enter_context(module.no_sync())
        yield


def _is_recording_static_graph(module: Any) -> bool:
    """DDP fails an internal assertion if that backward pass is under no_sync. Only a private flag shows its end."""
    has_static_graph = isinstance(module, DistributedDataParallel) and module.static_graph
    return has_static_graph and not getattr(module, "_static_graph_delay_allreduce_enqueued", False)
