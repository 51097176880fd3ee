"""Sets of sample positions, as sorted arrays of disjoint [start, stop) ranges with shape (range count, 2)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type PositionRanges = NDArray[np.int64]


def find_ranges(positions: NDArray[Any]) -> PositionRanges:
    return merge_ranges([np.stack([positions, positions + 1], axis=1)])


def merge_ranges(range_sets: Iterable[PositionRanges]) -> PositionRanges:
    """Return the union. The ranges may overlap, and be in any order."""
    ranges = np.sort(np.concatenate([np.zeros((0, 2), np.int64), *range_sets]), axis=0, kind="stable")
    is_gap = ranges[1:, 0] > ranges[:-1, 1]
    starts, stops = np.append(ranges[:1, 0], ranges[1:, 0][is_gap]), np.append(ranges[:-1, 1][is_gap], ranges[-1:, 1])
    return np.stack([starts, stops], axis=1)


def split_missing_ranges(boundaries: NDArray[Any], committed_ranges: PositionRanges) -> PositionRanges:
    """Return the positions between the sorted `boundaries` that are not committed, with a cut at each boundary."""
    edges = committed_ranges.ravel()
    first_index, stop_index = np.searchsorted(edges, boundaries[[0, -1]])
    cuts = np.union1d(boundaries, edges[first_index:stop_index])
    is_missing = np.searchsorted(edges, cuts[:-1], side="right") % 2 == 0
    return np.stack([cuts[:-1][is_missing], cuts[1:][is_missing]], axis=1)
