"""Callbacks through which a rankwise loader does the work of the loader that a framework would have built."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FrameworkHooks:
    move_batch: Callable[[Any], Any] | None = None  # Moves a batch to the device.
    wrap_iterator: Callable[[Any, Iterator[Any]], Iterator[Any]] | None = None  # Takes the loader and an iterator.


class FrameworkHooksMixin:
    """A base of rankwise.DataLoader."""

    _framework_hooks = FrameworkHooks()


def install_hooks(loader: FrameworkHooksMixin, hooks: FrameworkHooks) -> None:
    loader._framework_hooks = hooks
