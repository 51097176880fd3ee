"""Isolated RNG states, which only a sampler sees."""

import copy
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol, override

from ..utils.wait_logging import WaitLoggingLock
from .cuda_isolation import CudaRNGGuard, CudaState, export_cuda_state, import_cuda_state, is_exported_cuda_state
from .epoch_seed import GLOBAL_RNG_COUNT
from .handles import RNGHandle, create_global_rng_handles, create_rng_handle, export_states

# Held while any sampler executes or is saved. The global RNGs belong to the whole process, and the training loop can
# save a state while a prefetch thread reads the sampler.
SAMPLER_LOCK = WaitLoggingLock(
    "still waiting for a sampler that another thread is running. If that sampler waits for the training loop, "
    "supply its input before the training loop calls state_dict or reads another loader."
)
_calling_thread_ids: list[int] = []  # The thread that holds the lock, once for each of its nested calls.
_MAX_LATE_USE_COUNT = 2  # One late use is common, as when a sampler pads its last batch at random.


def _reset_lock_in_child() -> None:
    """Only the forking thread exists in a child process, so no other thread would release the lock."""
    if threading.get_ident() not in _calling_thread_ids:
        _calling_thread_ids.clear()
    SAMPLER_LOCK.release_for_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_in_child)


def is_inside_sampler_call() -> bool:
    """Return whether this thread is inside a call that rankwise made to a sampler."""
    return threading.get_ident() in _calling_thread_ids


class SeedSource(Protocol):
    def get_rng_seed(self, rng_index: int) -> int: ...


class IsolatedRNG:
    """One state for each global RNG and each of `sampler_rngs`, installed for the duration of a call.

    `exported_states` overrides the states that `seeds` would seed, except where it has None. The CUDA state
    is last in it, and is present only if it was used.
    """

    def __init__(self, seeds: SeedSource, sampler_rngs: list[Any], exported_states: Iterable[Any] = ()) -> None:
        self._seeds = seeds
        self._handles = [*create_global_rng_handles(), *map(create_rng_handle, sampler_rngs)]
        self._states: list[Any] = [None] * len(self._handles)  # None means that the RNG is yet to be seeded.
        # None shares the training loop's CUDA RNGs.
        self.cuda_state: CudaState | None = seeds.get_rng_seed(len(self._handles)), 0
        self.import_states(exported_states)

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` with the isolated states installed, and keep the states that it leaves."""
        handles = self._handles
        with SAMPLER_LOCK:
            public_states = [handle.get_state() for handle in handles]
            cuda_guard = CudaRNGGuard(self.cuda_state)
            _calling_thread_ids.append(threading.get_ident())
            try:
                for rng_index, (handle, state) in enumerate(zip(handles, self._states, strict=True)):
                    if state is None:
                        handle.set_seed(self._seeds.get_rng_seed(rng_index))
                    else:
                        handle.set_state(state)
                result = function(*args)
                self._states = [handle.get_state() for handle in handles]
            finally:
                _calling_thread_ids.pop()
                self.cuda_state = cuda_guard.restore()
                for handle, state in zip(handles, public_states, strict=True):
                    handle.set_state(state)
        return result

    def copy(self, training_thread_id: int | None = None) -> "IsolatedRNG":
        """Return an independent copy. The thread `training_thread_id` may execute while the copy is in use."""
        return copy.copy(self) if training_thread_id is None else _PrefetchThreadRNG(self, training_thread_id)

    def export_states(self) -> list[Any]:
        pairs = zip(self._handles, self._states, strict=True)
        states = [None if state is None else handle.export_state(state) for handle, state in pairs]
        return states + export_cuda_state(self.cuda_state)

    def import_states(self, exported_states: Iterable[Any]) -> None:
        self._states = list(self._states)
        for rng_index, state in enumerate(exported_states):
            if state is not None and rng_index < len(self._handles):
                self._states[rng_index] = self._handles[rng_index].import_state(state)
            elif is_exported_cuda_state(state):
                self.cuda_state = import_cuda_state(state)


class _PrefetchThreadRNG(IsolatedRNG):
    """In a prefetch thread, stops isolating a global RNG that the training loop uses and the sampler does not.

    The training loop executes concurrently with the sampler, and would occasionally get isolated values, which are
    equal on all ranks. If the sampler uses that RNG later, the ranks' checksums differ and the error names the thread.

    While a slow sampler runs, the training loop's draws look like the sampler's. So an RNG that the sampler did not
    use at first is also taken for the training loop's once it has changed in `_MAX_LATE_USE_COUNT` calls.
    """

    def __init__(self, original: IsolatedRNG, training_thread_id: int) -> None:
        vars(self).update(vars(original))
        self._training_thread_id = training_thread_id
        self._unused_public_states: dict[int, Any] = {}  # By index, for the RNGs that the last call did not use.
        self._late_use_counts: dict[int, int] | None = None  # By index, for the RNGs that the first call did not use.

    @override
    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        if threading.get_ident() == self._training_thread_id:
            return super().call(function, *args)
        self.cuda_state = None
        for index, public_state in self._unused_public_states.items():
            if export_states([self._handles[index]]) != public_state:
                self._detach_handle(index)
        if self._late_use_counts is None:
            super().call(int)  # Seeds the RNGs, so that the first call can be compared too.
        previous_states = self.export_states()
        result = super().call(function, *args)
        self._unused_public_states = {
            index: export_states([self._handles[index]])
            for index, state in enumerate(self.export_states()[:GLOBAL_RNG_COUNT])
            if state == previous_states[index]
        }
        if self._late_use_counts is None:
            self._late_use_counts = dict.fromkeys(self._unused_public_states, 0)
        for index in self._late_use_counts.keys() - self._unused_public_states.keys():
            self._late_use_counts[index] += 1
            if self._late_use_counts[index] == _MAX_LATE_USE_COUNT:
                self._detach_handle(index)
        return result

    def _detach_handle(self, index: int) -> None:
        self._handles = [*self._handles[:index], _DetachedHandle(None), *self._handles[index + 1 :]]


class _DetachedHandle(RNGHandle):
    """Replaces the handle of an RNG that is no longer isolated."""

    @override
    def get_state(self) -> None:
        return None

    @override
    def set_state(self, state: Any) -> None:
        pass

    @override
    def set_seed(self, seed: int) -> None:
        pass
