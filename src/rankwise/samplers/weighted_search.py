"""Inverse transform sampling: converts uniform random values to weighted indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class CDFTable:
    """Cumulative weights that end at 1, indexed for approximately `search_count` searches.

    np.searchsorted incurs its cache misses sequentially. Here a guide table narrows each search to a few entries, and
    all binary searches then advance in lockstep, so that their cache misses overlap.
    """

    def __init__(self, cdf: NDArray[np.float64], search_count: int) -> None:
        self._cdf = cdf
        # A power of two, so that scaling a value to its bucket is exact.
        self._bucket_count = 1 << min(16, (min(len(cdf), search_count) >> 6).bit_length())
        self._guide_table = cdf.searchsorted(np.arange(self._bucket_count + 1) / self._bucket_count)

    def find_indices(self, values: NDArray[np.float64]) -> NDArray[Any]:
        """For each value in [0, 1], return the first index with `cdf[index] >= value`."""
        if len(values) < 256:
            return self._cdf.searchsorted(values)
        buckets = (values * self._bucket_count).astype(np.intp)
        indices = self._guide_table.take(buckets)
        max_bucket_size = int((self._guide_table.take(buckets + 1, mode="clip") - indices).max())
        for level in reversed(range(max_bucket_size.bit_length())):
            is_below = self._cdf[(1 << level) - 1 :].take(indices, mode="clip") < values
            indices += is_below * (1 << level)
        return indices
