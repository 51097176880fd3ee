"""One interface to get, set and seed the state of each RNG type, fast enough to use at every step."""

import ctypes
import random
from typing import Any, override

import numpy as np
import torch

RNG_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MT19937State = ctypes.c_char * (625 * 4)  # 624 32-bit words, then the index of the next word.


class RNGHandle:
    """A handle to one RNG. States are opaque; `export_state` converts one to comparable, serializable data."""

    def __init__(self, rng: Any) -> None:
        self.rng = rng

    def get_state(self) -> Any:
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        raise NotImplementedError

    def set_seed(self, seed: int) -> None:
        self.rng.seed(seed)

    def export_state(self, state: Any) -> Any:
        return _convert_arrays_to_lists(state)

    def import_state(self, exported_state: Any) -> Any:
        return exported_state

    def export_if_changed(self, previous_state: Any) -> Any:
        """Return the exported current state, or None if it equals `previous_state`."""
        state = self.get_state()
        return None if self._are_equal(state, previous_state) else self.export_state(state)

    def _are_equal(self, first_state: Any, second_state: Any) -> bool:
        return bool(self.export_state(first_state) == self.export_state(second_state))


class _TorchHandle(RNGHandle):
    @override
    def get_state(self) -> Any:
        return self.rng.get_state()

    @override
    def set_state(self, state: Any) -> None:
        self.rng.set_state(state)

    @override
    def set_seed(self, seed: int) -> None:
        self.rng.manual_seed(seed)

    @override
    def export_state(self, state: Any) -> Any:
        return state.numpy().tobytes().hex()

    @override
    def import_state(self, exported_state: Any) -> Any:
        return torch.frombuffer(bytearray.fromhex(exported_state), dtype=torch.uint8)

    @override
    def _are_equal(self, first_state: Any, second_state: Any) -> bool:
        return torch.equal(first_state, second_state)


class _PythonHandle(RNGHandle):
    @override
    def get_state(self) -> Any:
        return self.rng.getstate()

    @override
    def set_state(self, state: Any) -> None:
        self.rng.setstate(state)

    @override
    def export_state(self, state: Any) -> Any:
        return state

    @override
    def import_state(self, exported_state: Any) -> Any:
        return exported_state[0], tuple(exported_state[1]), exported_state[2]


class _NumPyHandle(RNGHandle):
    @override
    def get_state(self) -> Any:
        return self.rng.bit_generator.state

    @override
    def set_state(self, state: Any) -> None:
        self.rng.bit_generator.state = state

    @override
    def set_seed(self, seed: int) -> None:
        self.set_state(type(self.rng.bit_generator)(seed).state)


class _RandomStateHandle(RNGHandle):
    @override
    def get_state(self) -> Any:
        return self.rng.get_state(legacy=False)

    @override
    def set_state(self, state: Any) -> None:
        self.rng.set_state(state)


class _MT19937Handle(RNGHandle):
    """A RandomState that uses the Mersenne Twister, such as NumPy's global RNG.

    RandomState.get_state copies word by word, which takes ten times as long as the rest of an RNG state swap. This
    class copies the words through NumPy's ctypes interface instead. The only other state is a cached normal value.
    """

    def __init__(self, rng: Any) -> None:
        super().__init__(rng)
        self._bit_generator = rng._bit_generator  # Owns the memory that `_words` points to.
        self._words = _MT19937State.from_address(self._bit_generator.ctypes.state_address)

    @override
    def get_state(self) -> Any:
        words = self._words.raw
        state = words, self._pop_cached_normal(words)
        self._write_state(*state)
        return state

    @override
    def set_state(self, state: Any) -> None:
        self._pop_cached_normal(self._words.raw)
        self._write_state(*state)

    def _pop_cached_normal(self, words: bytes) -> float | None:
        """Clear the cached normal value and return it, or None if there was none.

        Normal values are generated in pairs, so a value that leaves `words` unchanged came from the cache.
        """
        normal: float = self.rng.standard_normal()
        if self._words.raw == words:
            return normal
        self.rng.standard_normal()
        return None

    def _write_state(self, words: bytes, normal: float | None) -> None:
        if normal is None:
            self._words.raw = words
        else:
            word_list = memoryview(words).cast("I").tolist()
            word_index = word_list.pop()
            self.rng.set_state(("MT19937", word_list, word_index, 1, normal))

    @override
    def export_state(self, state: Any) -> Any:
        return [state[0].hex(), state[1]]

    @override
    def import_state(self, exported_state: Any) -> Any:
        return bytes.fromhex(exported_state[0]), exported_state[1]


def is_stateful_rng(value: Any) -> bool:
    """Return whether `value` is an RNG whose state can be read and written."""
    return issubclass(type(value), RNG_TYPES) and not isinstance(value, random.SystemRandom)


def export_states(handles: list[RNGHandle]) -> list[Any]:
    return [handle.export_state(handle.get_state()) for handle in handles]


def create_rng_handle(rng: Any) -> RNGHandle:
    if isinstance(rng, torch.Generator):
        return _TorchHandle(rng)
    if isinstance(rng, np.random.Generator):
        return _NumPyHandle(rng)
    if isinstance(rng, np.random.RandomState):
        is_mt19937 = type(rng._bit_generator) is np.random.MT19937
        return _MT19937Handle(rng) if is_mt19937 else _RandomStateHandle(rng)
    return _PythonHandle(rng)


def create_global_rng_handles() -> list[RNGHandle]:
    """Return handles to the global CPU RNGs of torch, NumPy and Python."""
    return [_TorchHandle(torch.default_generator), create_rng_handle(np.random.mtrand._rand), _PythonHandle(random)]


def seed_global_rngs(seed: int) -> None:
    """Seed the global CPU RNGs from a 32-bit `seed`. torch.manual_seed would also seed every accelerator."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)  # With equal seeds, torch and NumPy would generate the same bits.
    random.seed(seed)


def _convert_arrays_to_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _convert_arrays_to_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
