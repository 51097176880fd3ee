"""The validated arguments of `check`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

MAX_WORLD_SIZE = 128  # Each rank is a process that imports torch.


@dataclass(frozen=True)
class CheckConfig:
    target: Callable[[], Any] | str
    world_size: int
    epochs: int
    max_steps: int | None
    timeout: float

    @classmethod
    def from_arguments(cls, target: Any, world_size: Any, epochs: Any, max_steps: Any, timeout: float) -> Self:
        """Validate the arguments of `check`, and convert the counts to `int`."""
        if not (callable(target) or isinstance(target, str)):
            raise TypeError(
                f"make_loader must be a function that builds the loader, or 'file.py:function', but got {target!r:.60}"
            )
        config = cls(
            target, operator.index(world_size), operator.index(epochs), max_steps and operator.index(max_steps), timeout
        )
        if not 1 <= config.world_size <= MAX_WORLD_SIZE:
            raise ValueError(f"world_size must be from 1 to {MAX_WORLD_SIZE}, but got {world_size}")
        if config.epochs < 1:
            raise ValueError(f"epochs must be at least 1, but got {epochs}")
        if config.max_steps is not None and config.max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, but got {max_steps}")
        if not timeout > 0:
            raise ValueError(f"timeout must be positive, but got {timeout}")
        return config

    @property
    def target_name(self) -> str:
        return self.target if isinstance(self.target, str) else getattr(self.target, "__name__", "make_loader")
