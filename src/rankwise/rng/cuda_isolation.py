"""Keeping a call from changing the CUDA RNGs of the training loop. torch.manual_seed seeds those too.

Before CUDA is initialized, torch only queues a seed. That queue is private, and tests/rng covers it.
"""

import struct
from functools import partial
from typing import Any

import torch

type CudaState = tuple[int, int]  # A generator's seed and offset.
_STATE_LAYOUT = struct.Struct("<Qq")  # That of torch.Generator.get_state on CUDA.


class CudaRNGGuard:
    """Create it before the call, and `restore` it afterwards.

    With a `state`, the call draws from that on every device. Without one it shares the training loop's generators,
    which another thread may be using, and only a change of their seeds is undone.
    """

    def __init__(self, state: CudaState | None) -> None:
        self._state = state
        self._public_states = _get_states()
        self._queued_seeds: dict[str, Any] | None = None
        if not self._public_states:
            self._queued_seeds = vars(torch.cuda._lazy_seed_tracker).copy()
            if state:  # The call may be the first to use CUDA.
                torch.cuda._lazy_seed_tracker.queue_seed_all(partial(_set_all_states, state), [])
        elif state:
            _set_all_states(state)

    def restore(self) -> CudaState | None:
        """Return the state that the call has left."""
        states = _get_states()
        if self._queued_seeds is not None:
            vars(torch.cuda._lazy_seed_tracker).update(self._queued_seeds)
            if states:
                torch.cuda.seed_all()
                for seed_generators, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
                    seed_generators()
        for generator, public_state, state in zip(_list_generators(), self._public_states, states, strict=False):
            if self._state or state[0] != public_state[0]:
                _set_state(generator, public_state)
        changed_states = [state for state in states if state != self._state]
        return max(changed_states, key=lambda state: state[1]) if changed_states and self._state else self._state


def export_cuda_state(state: CudaState | None) -> list[str]:
    """Return an empty list if nothing was drawn."""
    return [_STATE_LAYOUT.pack(*state).hex()] if state and state[1] else []


def is_exported_cuda_state(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 2 * _STATE_LAYOUT.size


def import_cuda_state(exported_state: str) -> CudaState:
    seed, offset = _STATE_LAYOUT.unpack(bytes.fromhex(exported_state))
    return seed, offset


def _list_generators() -> tuple[Any, ...]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def _get_states() -> list[CudaState]:
    return [(generator.initial_seed(), generator.get_offset()) for generator in _list_generators()]


def _set_state(generator: Any, state: CudaState) -> None:
    generator.manual_seed(state[0])
    generator.set_offset(state[1])


def _set_all_states(state: CudaState) -> None:
    for generator in torch.cuda.default_generators:
        _set_state(generator, state)
