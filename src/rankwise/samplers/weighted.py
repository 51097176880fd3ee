"""Weighted sampling in which each index depends only on the seed and its position."""

import zlib
from collections.abc import Hashable, Iterable
from typing import Any, Self, override

import numpy as np
from numpy.typing import NDArray

from ..index_stream import IndexStream, LazyBlock, materialize_block
from ..utils.hashing import argsort_high_bits, generate_uniform
from ..utils.validation import to_number_array, validate_integer
from .base import SeededSampler
from .labels import encode_labels
from .weighted_search import CDFTable


class WeightedSampler(SeededSampler[int]):
    """Yields `num_samples` indices per iteration, each with a probability proportional to its weight.

    `num_samples` defaults to `len(weights)` or, with `replacement=False`, to the number of positive weights.
    """

    def __init__(self, weights: Any, num_samples: int | None = None, replacement: bool = True) -> None:
        self._replacement = bool(replacement)
        self._requested_count = None if num_samples is None else validate_integer("num_samples", num_samples, minimum=1)
        self.weights = weights

    @classmethod
    def from_labels(cls, labels: Iterable[Hashable], power: float = 1.0) -> Self:
        """Create a class-balancing sampler. `power=0` keeps the class frequencies, and `power=1` equalizes them."""
        if not 0 <= power <= 1:
            raise ValueError(f"power must be from 0 to 1, but got {power!r}")
        class_ids = encode_labels(labels)
        return cls((np.bincount(class_ids).clip(1) ** -float(power))[class_ids])

    @property
    def weights(self) -> NDArray[Any]:
        """A read-only array. Assign new weights to change subsequent iterations."""
        return self._weights

    @weights.setter
    def weights(self, weights: Any) -> None:
        values = np.array(to_number_array("weights", weights), np.float64)
        if not len(values):
            raise ValueError("weights is empty. Pass one weight per sample.")
        if not values.any():
            raise ValueError(f"weights[0] to weights[{len(values) - 1}] are all zero. At least one must be positive.")
        default_count = len(values) if self._replacement else int(np.count_nonzero(values))
        if not self._replacement and (self._requested_count or 0) > default_count:
            raise ValueError(
                f"num_samples={self._requested_count} with replacement=False, but only {default_count} weights are "
                "positive. Reduce num_samples or pass replacement=True."
            )
        self._sample_count = self._requested_count or default_count
        self._weights = values
        self._weights.flags.writeable = False
        self._checksum = zlib.crc32(values.data) + self._replacement
        if self._replacement:
            self._cdf_table = CDFTable(_compute_cdf(values), self._sample_count)

    def __len__(self) -> int:
        return self._sample_count

    @property
    @override
    def dataset_size(self) -> int:
        return len(self._weights)

    @override
    def compute_settings_checksum(self) -> int:
        return self._checksum

    @override
    def create_stream(self, seed: int) -> IndexStream:
        sample_count = self._sample_count
        if not self._replacement:
            indices = _sample_without_replacement(seed, self._weights)[:sample_count]
            return IndexStream([LazyBlock(indices)], sample_count, self._checksum)
        cdf_table = self._cdf_table
        # A value in (0, 1] never selects a zero weight, whose CDF entry equals the previous one.
        infinite_block = LazyBlock(
            range(1 << 62), lambda positions: cdf_table.find_indices(1 - generate_uniform(seed, positions))
        )

        def generate_extra_items(extra_count: int) -> list[int]:
            return materialize_block(infinite_block[sample_count : sample_count + extra_count])

        return IndexStream([infinite_block[:sample_count]], sample_count, self._checksum, generate_extra_items)


def _compute_cdf(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        cdf = weights.cumsum()
    if not np.isfinite(cdf[-1]):
        cdf = (weights / weights.max()).cumsum()
    cdf /= cdf[-1]
    return cdf


def _sample_without_replacement(seed: int, weights: NDArray[np.float64]) -> NDArray[Any]:
    """Return the indices of the positive weights, sorted by exponential variates whose rates are the weights."""
    indices = np.flatnonzero(weights)
    rates = weights[indices]
    rates /= np.sqrt(rates.min()) * np.sqrt(rates.max())  # Keeps the variates within the range of float64.
    variates = np.abs(np.log1p(-generate_uniform(seed, indices))) / rates
    return indices[argsort_high_bits(variates.view(np.uint64))]  # Positive floats sort like their bit patterns.
