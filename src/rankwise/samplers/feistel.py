"""A pseudorandom permutation with random access by position."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.hashing import generate_random_bits

_ROUND_COUNT = 6


class FeistelPermutation:
    """A seeded permutation of range(size).

    A Feistel network permutes a grid with a power-of-two column count, which exceeds `size` by less than one row.
    """

    def __init__(self, seed: int, size: int) -> None:
        self._size = size
        self._column_bits = size.bit_length() // 2
        self._word_bits = 32 if size < 1 << 28 else 64  # 32-bit words are twice as fast.
        self._word_type: Any = np.dtype(f"uint{self._word_bits}").type
        self._row_count = -(-size >> self._column_bits)
        random_words = generate_random_bits(seed, np.arange(3 * _ROUND_COUNT)).astype(self._word_type)
        self._round_constants = random_words.reshape(_ROUND_COUNT, 3) | self._word_type(1)

    def permute(self, positions: NDArray[Any], tweaks: NDArray[Any] | None = None) -> NDArray[Any]:
        """Permute `positions`. `tweaks` has random bits for each position, and each tweak selects a permutation."""
        tweaks = None if tweaks is None else tweaks.astype(self._word_type)
        values = self._encrypt_values(positions.astype(self._word_type), tweaks)
        out_of_range = np.flatnonzero(values >= self._word_type(self._size))
        while out_of_range.size:  # Cycle walking: encrypting until the value is in range preserves the bijection.
            pending_tweaks = None if tweaks is None else tweaks[out_of_range]
            values[out_of_range] = self._encrypt_values(values[out_of_range], pending_tweaks)
            out_of_range = out_of_range[values[out_of_range] >= self._word_type(self._size)]
        return values

    def _encrypt_values(self, values: NDArray[Any], tweaks: NDArray[Any] | None) -> NDArray[Any]:
        word_type = self._word_type
        column_bits, half_word_bits = word_type(self._column_bits), word_type(self._word_bits // 2)
        row_count = word_type(self._row_count)
        row, column = values >> column_bits, values & word_type((1 << self._column_bits) - 1)
        hashes, buffer = np.empty_like(values), np.empty_like(values)
        for round_index, (offset, first_multiplier, second_multiplier) in enumerate(self._round_constants):
            np.add(column if round_index % 2 else row, offset, out=hashes)
            if tweaks is not None:
                hashes += tweaks
            hashes *= first_multiplier
            hashes ^= np.right_shift(hashes, half_word_bits, out=buffer)
            hashes *= second_multiplier
            if round_index % 2:  # Add a value below `row_count`, modulo `row_count`, without a division.
                hashes >>= half_word_bits
                hashes *= row_count
                hashes >>= half_word_bits
                row += hashes
                np.minimum(row, np.subtract(row, row_count, out=buffer), out=row)
            else:
                hashes >>= word_type(self._word_bits - self._column_bits)
                column ^= hashes
        row <<= column_bits
        row |= column
        return np.asarray(row)
