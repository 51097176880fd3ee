"""Finalizers that are safe in a process that forks its workers."""

import os
import weakref
from collections.abc import Callable
from typing import Any


def register_finalizer(owner: Any, function: Callable[..., object], *args: Any) -> None:
    """Call `function(*args)` when `owner` is freed, but neither in a forked child nor at exit."""
    weakref.finalize(owner, _call_in_process, os.getpid(), function, *args).atexit = False


def _call_in_process(pid: int, function: Callable[..., object], *args: Any) -> None:
    if os.getpid() == pid:
        function(*args)
