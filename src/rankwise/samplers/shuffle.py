"""Shuffling in constant memory."""

from collections.abc import Sized
from typing import override

from ..index_stream import IndexStream, LazyBlock
from ..utils.hashing import generate_permutation
from ..utils.validation import get_dataset_size, reject_string
from .base import SeededSampler
from .feistel import FeistelPermutation

_MAX_DATASET_SIZE = 1 << 62
_MAX_MATERIALIZED_SIZE = 1 << 14  # A Feistel network is not uniform on small domains, for which an array is cheap.


class ShuffleSampler(SeededSampler[int]):
    """Yields a new permutation of a dataset's indices in each iteration, in constant memory, for up to 2**62 items."""

    def __init__(self, n_or_sized: int | Sized) -> None:
        reject_string("n_or_sized", n_or_sized, "a dataset or its size")
        self._dataset_or_count = n_or_sized
        if (size := get_dataset_size(n_or_sized)) > _MAX_DATASET_SIZE:
            raise ValueError(f"ShuffleSampler supports up to 2**62 items, but n_or_sized has {size}")

    def __len__(self) -> int:
        return get_dataset_size(self._dataset_or_count)

    @property
    @override
    def dataset_size(self) -> int:
        return len(self)

    @override
    def compute_settings_checksum(self) -> int:
        return len(self)

    @override
    def create_stream(self, seed: int) -> IndexStream:
        size = len(self)
        if size <= _MAX_MATERIALIZED_SIZE:
            block = LazyBlock(generate_permutation(seed, size))
        else:
            block = LazyBlock(range(size), FeistelPermutation(seed, size).permute)
        return IndexStream([block], size, is_permutation=True)
