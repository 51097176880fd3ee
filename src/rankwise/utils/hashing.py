"""Random values and hashes that are identical in every process and every release.

Saved states depend on these functions, so their results must never change.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PLAIN_SCALAR_TYPES = (int, float, str, bytes, type(None))


def hash_values(*values: object) -> int:
    """Return a stable 64-bit hash of `values`, which must be plain data."""
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "big")


def generate_random_bits(seed: int, positions: NDArray[Any]) -> NDArray[np.uint64]:
    """Return 64 random bits for each position, from the SplitMix64 sequence that starts at `seed`."""
    bits = positions.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def generate_uniform(seed: int, positions: NDArray[Any]) -> NDArray[np.float64]:
    """Return a uniform random value in [0, 1) for each position."""
    return np.asarray((generate_random_bits(seed, positions) >> np.uint64(11)).view(np.int64) * 2.0**-53, np.float64)


def argsort_high_bits(values: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return the indices that sort `values` by their high bits. Overwrites `values`.

    np.sort is much faster than np.argsort, so each index is stored in the low bits of its value.
    """
    index_mask = np.uint64((1 << len(values).bit_length()) - 1)
    values &= ~index_mask
    values |= np.arange(len(values), dtype=np.uint64)
    values.sort()
    values &= index_mask
    return values.view(np.int64)


def generate_permutation(seed: int, size: int) -> NDArray[np.int64]:
    """Return a random permutation of range(size)."""
    return argsort_high_bits(generate_random_bits(seed, np.arange(size)))


def to_plain_data(item: Any) -> Any:
    """Convert `item` to lists and scalars, omitting anything that differs between processes."""
    if type(item) in _PLAIN_SCALAR_TYPES:
        return item
    if isinstance(item, (list, tuple)):
        return [element if type(element) is int else to_plain_data(element) for element in item]
    if hasattr(item, "tolist"):
        return to_plain_data(item.tolist())
    if isinstance(item, Mapping):
        return sorted((to_plain_data(pair) for pair in item.items()), key=repr)
    if isinstance(item, Set):
        return sorted(map(to_plain_data, item), key=repr)
    if dataclasses.is_dataclass(item):
        return [to_plain_data(getattr(item, field.name)) for field in dataclasses.fields(item)]
    text = repr(item)
    if " at 0x" not in text:
        return text
    attribute_values = getattr(item, "__dict__", {}).values()
    return [type(item).__name__, *(value for value in attribute_values if type(value) in _PLAIN_SCALAR_TYPES)]
