"""Implements `shuffle_window_size`."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from ..utils.hashing import generate_permutation, hash_values


def shuffle_windows(samples: Iterator[Any], window_size: int, seed: int, start_position: int) -> Iterator[Any]:
    """Shuffle each `window_size` consecutive samples. Between two windows, no sample has been read ahead."""
    for position in count(start_position, window_size):
        window = list(islice(samples, window_size))
        yield from map(window.__getitem__, generate_permutation(hash_values(seed, position), len(window)).tolist())
        if len(window) < window_size:
            return
        del window
