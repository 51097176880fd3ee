"""Allocation of slots to sources in exact proportions, with random access to the source of any slot.

The list of sources is bisected recursively. Each bisection rounds the cumulative fraction of the slots, which gives
the number of preceding slots that belong to each half.
"""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.hashing import hash_values

MAX_SLOT_COUNT = 1 << 31  # The limit for one call of `interleave_sources`, which counts in floats for speed.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SLOTS_PER_INTERVAL = 3  # The approximate number of slots that the smaller half has in each interval.

type Schedule = list[tuple[int, list[int]]]  # (start, weights) pairs, where start is a position or a slot index.


def to_integer_weights(weights: Sequence[float]) -> list[int]:
    """Return integers that have exactly the proportions of `weights`."""
    fractions = [Fraction(weight) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]


def allocate_slots(slot_count: int, weights: Sequence[int]) -> list[int]:
    """Return each source's count among the first `slot_count` slots. Every count is monotonic in `slot_count`."""
    if len(weights) == 1 or not slot_count:
        return [slot_count] * len(weights)
    middle, total_weight = len(weights) // 2, sum(weights)
    left_count = (2 * slot_count * sum(weights[:middle]) + total_weight) // (2 * total_weight)
    return allocate_slots(left_count, weights[:middle]) + allocate_slots(slot_count - left_count, weights[middle:])


class SlotSchedule:
    """Weights that change at given slots."""

    def __init__(self, phases: Schedule) -> None:
        """`phases` is sorted, and begins at slot 0."""
        self.starts = [start for start, _ in phases]
        self._weights = [weights for _, weights in phases]
        self._start_counts = [[0] * len(self._weights[0])]
        for phase_index, stop in enumerate(self.starts[1:]):
            self._start_counts.append(self._allocate_in_phase(stop, phase_index))

    def allocate_slots(self, slot_count: int) -> list[int]:
        """Return each source's count among the first `slot_count` slots."""
        return self._allocate_in_phase(slot_count, bisect_right(self.starts, slot_count) - 1)

    def _allocate_in_phase(self, slot_count: int, phase_index: int) -> list[int]:
        phase_counts = allocate_slots(slot_count - self.starts[phase_index], self._weights[phase_index])
        return list(map(operator.add, self._start_counts[phase_index], phase_counts))


def interleave_sources(
    slots: NDArray[Any], slot_counts: Sequence[int], seed: int
) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
    """Distribute the `slot_counts[source]` slots of each source evenly over range(sum(slot_counts)).

    Yields (source, offsets, ordinals): `slots[offsets]` belong to `source`, and `ordinals` are their indices among
    all slots of that source.
    """
    stack = [(_list_active_sources(slot_counts), np.arange(len(slots)), slots.astype(np.float64))]
    while stack:
        sources, offsets, ordinals = stack.pop()
        if len(sources) == 1:
            yield sources[0], offsets, ordinals.astype(np.int64)
            continue
        for half, mask, half_ordinals in _bisect_sources(sources, ordinals, slot_counts, seed):
            if len(selected := np.flatnonzero(mask)):
                stack.append((half, offsets.take(selected), half_ordinals.take(selected)))


def count_preceding_slots(slot: int, slot_counts: Sequence[int], seed: int) -> list[int]:
    """Return how many of the slots before `slot` `interleave_sources` assigns to each source."""
    preceding_counts = [0] * len(slot_counts)
    stack = [(_list_active_sources(slot_counts), slot)]
    while stack:
        sources, ordinal = stack.pop()
        if len(sources) == 1 or ordinal == sum(slot_counts[source] for source in sources):
            for source in sources:
                preceding_counts[source] = min(ordinal, slot_counts[source])
        elif ordinal:
            halves = _bisect_sources(sources, np.array([ordinal], np.float64), slot_counts, seed)
            stack += [(half, int(half_ordinals[0])) for half, _, half_ordinals in halves]
    return preceding_counts


def _list_active_sources(slot_counts: Sequence[int]) -> list[int]:
    return [source for source, slot_count in enumerate(slot_counts) if slot_count]


def _bisect_sources(
    sources: list[int], slots: NDArray[Any], slot_counts: Sequence[int], seed: int
) -> list[tuple[list[int], NDArray[Any], NDArray[Any]]]:
    """For each half of `sources`, return that half, which of `slots` it has, and its slot count before each."""

    def count_slots(sources: list[int]) -> int:
        return sum(slot_counts[source] for source in sources)

    smaller_half, larger_half = sorted((sources[: len(sources) // 2], sources[len(sources) // 2 :]), key=count_slots)
    preceding_counts, is_in_smaller_half = _bisect_slots(
        slots, count_slots(smaller_half), count_slots(sources), hash_values(seed, sources[0], len(sources))
    )
    return [
        (smaller_half, is_in_smaller_half, preceding_counts),
        (larger_half, ~is_in_smaller_half, slots - preceding_counts),
    ]


def _bisect_slots(
    slots: NDArray[Any], half_count: int, total_count: int, seed: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Assign `half_count` of `total_count` slots to one half.

    Returns, for each of `slots`, the number of preceding slots in that half, and whether the slot is in that half.

    Deterministic rounding would repeat a short pattern, so a rank that reads every n-th slot would get biased
    proportions. Instead, each interval's count is rounded stochastically, and spaced evenly from a random offset.
    """
    fraction, interval_size = half_count / total_count, round(_SLOTS_PER_INTERVAL * total_count / half_count)
    interval_index = np.floor(slots / interval_size)
    start = interval_index * interval_size
    length = np.minimum(total_count - start, interval_size)
    states = interval_index.astype(np.int64).view(np.uint64) * _HASH_MULTIPLIER + np.uint64(seed)
    bits, next_bits = _mix_bits(states), _mix_bits(states + _HASH_MULTIPLIER)
    rounding, next_rounding, offset = _to_uniform(bits), _to_uniform(next_bits), _to_uniform(bits << np.uint64(16))
    count_before_interval = np.floor(start * fraction + rounding)
    count_in_interval = np.floor((start + length) * fraction + next_rounding) - count_before_interval
    accumulator = (slots - start) * count_in_interval + np.floor(offset * length)
    count_before_slot = np.floor(accumulator / length)
    is_in_half = accumulator + count_in_interval >= (count_before_slot + 1) * length
    return count_before_interval + count_before_slot, is_in_half


def _mix_bits(states: NDArray[Any]) -> NDArray[Any]:
    """Hash `states` with half the operations of `generate_random_bits`, which suffices for the high bits."""
    return np.asarray((states ^ states >> np.uint64(32)) * _HASH_MULTIPLIER)


def _to_uniform(bits: NDArray[Any]) -> NDArray[Any]:
    """Map the high 16 bits to (0, 1), with a margin larger than the rounding error of a float below MAX_SLOT_COUNT."""
    return np.asarray((bits >> np.uint64(48)).view(np.int64) * 2.0**-16 + 2.0**-17)
