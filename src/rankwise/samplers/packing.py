"""Randomized bin packing of sample lengths, vectorized over all bins.

Each round opens fewer bins than its samples require, so that there are unassigned samples to choose from. It assigns
long samples by best fit and short samples sequentially, then fills the remaining capacity from the unassigned samples.
Samples that are still unassigned are packed in the next round.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..utils.hashing import argsort_high_bits, generate_permutation

_LONG_SAMPLE_DIVISOR = 8  # A sample is long if its length exceeds the capacity divided by this.
_FULL_BIN_DIVISOR = 2048  # A bin counts as full if its free space is below the capacity divided by this.
_MAX_RADIX_SORT_LENGTH = 1 << 18  # Above this, a radix sort has too many cache misses.


class PackingEffort(NamedTuple):
    open_fraction: float  # The fraction of the required bins that each round opens.
    max_swap_count: int


EPOCH_EFFORT = PackingEffort(0.8, 6)
WINDOW_EFFORT = PackingEffort(0.9, 0)  # The fixed cost of each round dominates in a window of few bins.


def pack_samples(
    lengths: NDArray[Any], capacity: int, max_bin_size: int, seed: int, effort: PackingEffort
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the sample indices grouped by bin, and the sample count of each bin, which is at most `max_bin_size`."""
    indices = generate_permutation(seed, len(lengths))
    lengths = lengths[indices]
    packed_indices, bin_sizes = [indices[:0]], [indices[:0]]
    while len(indices):
        min_bin_count = max(int(lengths.sum(dtype=np.int64)) / capacity, len(indices) / max_bin_size)
        if min_bin_count <= 1:
            packed_indices.append(indices)
            bin_sizes.append(np.array([len(indices)]))
            break
        # With few samples per bin, each bin needs more candidates.
        open_fraction = effort.open_fraction if len(indices) > _LONG_SAMPLE_DIVISOR * min_bin_count else 0.5
        packer = _BinPacker(max(1, int(min_bin_count * open_fraction)), capacity, max_bin_size, lengths)
        packer.fill_bins(effort.max_swap_count)
        unassigned = np.flatnonzero(packer.bin_indices < 0)
        order = _argsort_32_bit(packer.bin_indices)
        packed_indices.append(indices[order[: len(indices) - len(unassigned)]])
        bin_sizes.append(packer.bin_sizes[packer.bin_sizes > 0])
        indices, lengths = indices[unassigned], lengths[unassigned]
    return np.concatenate(packed_indices), np.concatenate(bin_sizes)


class _BinPacker:
    """The state of one round. A sample is identified by its index into `lengths`."""

    def __init__(self, bin_count: int, capacity: int, max_bin_size: int, lengths: NDArray[Any]) -> None:
        self._capacity, self._max_bin_size, self._lengths = capacity, max_bin_size, lengths
        self.free_space = np.full(bin_count, capacity, np.int64)
        self.bin_sizes = np.zeros(bin_count, np.int64)
        self.bin_indices = np.full(len(lengths), -1, np.int32)  # The bin of each sample, or -1 if it is unassigned.

    def fill_bins(self, max_swap_count: int) -> None:
        is_long = self._lengths > self._capacity // _LONG_SAMPLE_DIVISOR
        if 2 * np.count_nonzero(is_long) > len(is_long):  # Too few short samples to fill the space left by best fit.
            is_long = self._lengths > self._capacity // 2
        if is_long.any():
            self._assign_best_fit(self._sort_by_length(np.flatnonzero(is_long)))
        self._assign_sequentially(np.flatnonzero(~is_long))
        for swap_count in range(max_swap_count + 1):
            candidates = np.flatnonzero(self.bin_indices < 0)[: max(8 * len(self.free_space), 1024)]
            candidates = self._assign_best_fit(self._sort_by_length(candidates))
            if swap_count == max_swap_count or not self._swap_samples(candidates):
                break

    def _sort_by_length(self, samples: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(samples[_argsort_32_bit(self._lengths[samples])])

    def _assign_sequentially(self, samples: NDArray[Any]) -> None:
        """Map the concatenated samples onto the concatenated free space. A sample across two bins stays unassigned."""
        lengths = self._lengths[samples]
        # Counting each sample as at least `min_length` limits a bin to `max_bin_size` samples.
        min_length = -(-self._capacity // self._max_bin_size)
        usable_space = np.minimum(self.free_space, (self._max_bin_size - self.bin_sizes) * min_length)
        sample_edges = np.append(0, np.maximum(lengths, min_length).cumsum(dtype=np.int64))
        bin_edges = np.append(0, usable_space.cumsum())
        starts = sample_edges.searchsorted(bin_edges[:-1]).clip(max=len(samples))
        stops = np.maximum(sample_edges.searchsorted(bin_edges[1:], "right") - 1, starts)
        span_sizes = np.diff(np.append(0, np.column_stack([starts, stops])))
        span_bins = np.column_stack([np.full(len(usable_space), -1), np.arange(len(usable_space))]).astype(np.int32)
        self.bin_indices[samples[: stops[-1]]] = np.repeat(span_bins.ravel(), span_sizes)
        cumulative_lengths = np.append(0, lengths.cumsum(dtype=np.int64)) if min_length > 1 else sample_edges
        self.free_space -= cumulative_lengths[stops] - cumulative_lengths[starts]
        self.bin_sizes += stops - starts

    def _assign_best_fit(self, candidates: NDArray[Any]) -> NDArray[Any]:
        """Repeatedly assign each bin the longest of the sorted `candidates` that fits. Return the unassigned ones."""
        lengths = self._lengths[candidates]
        bins = np.arange(len(self.free_space))
        while len(candidates):
            min_free_space = max(lengths[0], self._capacity // _FULL_BIN_DIVISOR)
            bins = bins[(self.free_space[bins] >= min_free_space) & (self.bin_sizes[bins] < self._max_bin_size)]
            if not len(bins):
                break
            bin_matches, sample_matches = _match_best_fit(self.free_space[bins], lengths)
            self.bin_indices[candidates[sample_matches]] = bins[bin_matches]
            self.free_space[bins[bin_matches]] -= lengths[sample_matches]
            self.bin_sizes[bins[bin_matches]] += 1
            candidates, lengths = np.delete(candidates, sample_matches), np.delete(lengths, sample_matches)
        return candidates

    def _swap_samples(self, candidates: NDArray[Any]) -> bool:
        """Replace the shortest sample of each non-full bin by a longer candidate. Return whether any was replaced."""
        has_space = self.free_space > self._capacity // _FULL_BIN_DIVISOR
        total_capacity = self._capacity * len(self.free_space)
        if not len(candidates) or self.free_space[has_space].sum() * _FULL_BIN_DIVISOR < total_capacity:
            return False
        samples = np.flatnonzero(np.append(has_space, False)[self.bin_indices])
        min_codes = np.full(len(self.free_space), np.iinfo(np.int64).max)  # A code is `length << 32 | sample`.
        np.minimum.at(min_codes, self.bin_indices[samples], self._lengths[samples].astype(np.int64) << 32 | samples)
        bins = np.flatnonzero(has_space & (self.bin_sizes > 0))
        shortest_samples = min_codes[bins] & (2**32 - 1)
        bin_matches, sample_matches = _match_best_fit(
            self.free_space[bins] + self._lengths[shortest_samples], self._lengths[candidates]
        )
        gains = self._lengths[candidates[sample_matches]] - self._lengths[shortest_samples[bin_matches]]
        bin_matches, sample_matches = bin_matches[gains > 0], sample_matches[gains > 0]
        self.bin_indices[shortest_samples[bin_matches]] = -1
        self.bin_indices[candidates[sample_matches]] = bins[bin_matches]
        self.free_space[bins[bin_matches]] -= gains[gains > 0]
        return bool(len(bin_matches))


def _match_best_fit(free_space: NDArray[Any], lengths: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Match each bin, largest `free_space` first, to the longest unmatched entry of the ascending `lengths` that fits.

    Returns the matched indices into `free_space` and into `lengths`.
    """
    bin_order = _argsort_32_bit(free_space)
    offsets = np.arange(len(bin_order))
    best_fits = lengths.searchsorted(free_space[bin_order].astype(lengths.dtype), "right") - 1
    matches = np.minimum.accumulate((best_fits - offsets)[::-1])[::-1] + offsets
    return bin_order[matches >= 0], matches[matches >= 0]


def _argsort_32_bit(values: NDArray[Any]) -> NDArray[np.int64]:
    """Return the indices that stably sort `values` as unsigned 32-bit integers, so that -1 is last."""
    if 0 < len(values) <= _MAX_RADIX_SORT_LENGTH and values.max() < 2**16 - 1:
        return values.astype(np.uint16).argsort(kind="stable")  # NumPy uses a radix sort for 16 bits.
    return argsort_high_bits(values.astype(np.uint64) << np.uint64(32))
