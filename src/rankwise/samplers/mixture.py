"""Sampling from several datasets in given proportions.

A slot is `run` consecutive samples from one source. An epoch consists of full slots, followed by one partial slot if
its length is not a multiple of `run`. The full slots and the partial slots of all epochs are allocated to the sources
separately, so that the number of samples consumed from each source can be computed for any slot.

A source is an infinite concatenation of permutations, and a sample's ordinal is its index in that concatenation. A
resume with other settings shifts each source's ordinals by a constant, so that it continues where it stopped.
"""

import copy
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from ..errors import RankwiseError
from ..index_stream import IndexStream, LazyBlock
from ..rng.epoch_seed import EpochSeed, generate_seed
from ..utils.hashing import generate_random_bits, hash_values
from ..utils.validation import validate_integer
from .allocation import MAX_SLOT_COUNT, SlotSchedule, count_preceding_slots, interleave_sources
from .base import SeededSampler
from .feistel import FeistelPermutation
from .mixture_arguments import parse_schedule, parse_source_sizes

_MAX_SAMPLE_COUNT = 1 << 50
_MIN_FEISTEL_SIZE = 32  # A Feistel network shuffles a smaller source poorly.


class _Span(NamedTuple):
    """Consecutive slots that have equal widths and weights."""

    length: int
    slot_width: int
    # Returns each source's unshifted sample count before the span, its slot count in it, and the interleaving's seed.
    get_allocation: Callable[[], tuple[list[int], list[int], int]]


class MixtureSampler(SeededSampler[int]):
    """Yields indices into the concatenation of `sources`, in the proportions of `weights`.

        sampler = MixtureSampler(ConcatDataset([web, code]), weights=[0.7, 0.3])

    Each source is sampled without replacement, is reshuffled when it is exhausted, and continues across epochs.
    `weights={position: weights, ...}` is a schedule whose positions count samples across all epochs.
    Each group of `run` consecutive samples comes from one source.
    With `lengths`, which has each sample's token count, the weights are proportions of tokens instead of samples.
    """

    def __init__(
        self, sources: Any, weights: Any = None, num_samples: float | None = None, *, run: int = 1, lengths: Any = None
    ) -> None:
        self._source_sizes = parse_source_sizes(sources)
        self._source_offsets = list(accumulate(self._source_sizes, initial=0))
        self._slot_width = validate_integer("run", run, minimum=1)
        self._schedule = parse_schedule(weights, self._source_sizes, lengths)
        self._length: int | None = None
        if num_samples != math.inf:
            num_samples = self.dataset_size if num_samples is None else num_samples
            self._length = validate_integer("num_samples", num_samples, minimum=1)
        if max(self.dataset_size, self._length or 0) > _MAX_SAMPLE_COUNT:
            raise ValueError(
                "the total size of sources and a finite num_samples must each be at most 2**50, but got "
                f"{self.dataset_size} and {num_samples}"
            )
        length = self._length or _MAX_SAMPLE_COUNT * self._slot_width
        self._slots_per_epoch, self._partial_width = divmod(length, self._slot_width)
        self._full_slot_schedule, self._partial_slot_schedule = self._compute_slot_schedules(length)
        self._checksum = hash_values(self._source_sizes, self._schedule, self._length, self._slot_width)
        self._ordinal_shifts, self._shifted_epoch = (0,) * len(self._source_sizes), 0
        self._next_epoch_seed: EpochSeed | None = None  # Used by `__iter__` only, not by the fast path.

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("a MixtureSampler with num_samples=math.inf has no length")
        return self._length

    @property
    @override
    def dataset_size(self) -> int:
        return self._source_offsets[-1]

    @override
    def compute_settings_checksum(self) -> int:
        return self._checksum

    @override
    def compute_epoch_start_checksum(self, epoch: int) -> int | None:
        if self._length is None or epoch <= 0:
            return None
        return hash_values(self._source_sizes, self.count_consumed_samples(EpochSeed(0, epoch), 0))

    def describe_settings(self, epoch: int, position: int) -> dict[str, Any]:
        """Return the settings that a resume at `position` of `epoch` compares. The keys are saved in states."""
        sample_count = epoch * (self._length or 0) + position
        past_phases = [
            (start, weights, math.gcd(*weights)) for start, weights in self._schedule if start < sample_count
        ]
        past_weights = [(start, [weight // divisor for weight in weights]) for start, weights, divisor in past_phases]
        return {
            "sizes": list(self._source_sizes),
            "num_samples": self._length,
            "run": self._slot_width,
            "past_weights": hash_values(past_weights),
            "has_schedule": len(self._schedule) > 1,
            "settings": self._checksum,
        }

    def count_consumed_samples(self, epoch_seed: EpochSeed, position: int) -> list[int]:
        """Return the ordinal of each source's next sample at `position` of the epoch."""
        seed, epoch = self._locate_epoch(epoch_seed)
        counts = self._count_allocated_samples((epoch + 1) * self._slots_per_epoch, epoch + 1)
        for span in self._iter_spans(seed, epoch):
            if position < span.length:
                start_counts, slot_counts, span_seed = span.get_allocation()
                slot, slot_offset = divmod(position, span.slot_width)
                # The counts before this slot and before the next one differ only for the source of this slot.
                before = count_preceding_slots(slot, slot_counts, span_seed)
                after = count_preceding_slots(slot + 1, slot_counts, span_seed) if slot_offset else before
                counts = [
                    start_count + count * span.slot_width + (next_count - count) * slot_offset
                    for start_count, count, next_count in zip(start_counts, before, after, strict=True)
                ]
                break
            position -= span.length
        return list(map(operator.add, counts, self._get_ordinal_shifts(epoch_seed.epoch)))

    def copy_with_consumed_counts(self, epoch_seed: EpochSeed, position: int, counts: Sequence[int]) -> Self:
        """Return a sampler for which `count_consumed_samples(epoch_seed, position)` is `counts`."""
        sampler = copy.copy(self)
        sampler._ordinal_shifts, sampler._shifted_epoch = (0,) * len(counts), epoch_seed.epoch
        sampler._ordinal_shifts = tuple(map(operator.sub, counts, sampler.count_consumed_samples(epoch_seed, position)))
        return sampler

    def compute_indices_between(
        self, epoch_seed: EpochSeed, start_counts: Sequence[int], stop_counts: Sequence[int]
    ) -> NDArray[Any]:
        """Return the indices between two results of `count_consumed_samples`, grouped by source."""
        seed, spans = self._locate_epoch(epoch_seed).seed, enumerate(zip(start_counts, stop_counts, strict=True))
        return np.concatenate(
            [self._compute_source_indices(seed, source, np.arange(*span)) for source, span in spans if range(*span)]
        )

    @override
    def apply_epoch_seed(self, epoch_seed: EpochSeed) -> None:
        self._next_epoch_seed = epoch_seed

    @override
    def _create_next_stream(self) -> IndexStream:
        epoch_seed = self._next_epoch_seed or EpochSeed(generate_seed(), 0)
        self._next_epoch_seed = EpochSeed(epoch_seed.seed, epoch_seed.epoch + 1)
        return self.create_epoch_stream(epoch_seed)

    @override
    def create_epoch_stream(self, epoch_seed: EpochSeed) -> IndexStream:
        if self._length is not None and epoch_seed.epoch < 0:
            raise ValueError(f"MixtureSampler requires epoch >= 0, but got epoch={epoch_seed.epoch}")
        if self._length is None and epoch_seed.epoch and len(self._schedule) > 1:
            raise RankwiseError(
                f"a MixtureSampler with num_samples=math.inf cannot locate epoch {epoch_seed.epoch} in its weights "
                "schedule. Either keep one iterator for the whole training run, or pass the epoch length as "
                "num_samples."
            )
        (seed, epoch), shifts = self._locate_epoch(epoch_seed), self._get_ordinal_shifts(epoch_seed.epoch)
        blocks = (
            LazyBlock(range(span.length), partial(self._compute_indices, seed, shifts, span))
            for span in self._iter_spans(seed, epoch)
        )
        generate_padding = partial(self._generate_padding, epoch_seed) if self._slot_width > 1 else None
        return IndexStream(blocks, self._length, self._checksum, generate_padding)

    def _locate_epoch(self, epoch_seed: EpochSeed) -> EpochSeed:
        """Each epoch of an infinite mixture is the first epoch under a seed of its own."""
        seed, epoch = epoch_seed
        return EpochSeed(hash_values(seed, epoch), 0) if self._length is None else EpochSeed(seed, max(epoch, 0))

    def _get_ordinal_shifts(self, epoch: int) -> Sequence[int]:
        is_shifted = self._length is not None or epoch == self._shifted_epoch
        return self._ordinal_shifts if is_shifted else [0] * len(self._source_sizes)

    def _generate_padding(self, epoch_seed: EpochSeed, count: int) -> list[int]:
        """Return the samples that precede the last slot in its source, so that the last step has only that source."""
        last_slot_start = len(self) - (self._partial_width or self._slot_width)
        start_counts = self.count_consumed_samples(epoch_seed, last_slot_start)
        source = int(np.subtract(self.count_consumed_samples(epoch_seed, len(self)), start_counts).argmax())
        ordinals = start_counts[source] - 1 - np.arange(count)
        indices: list[int] = self._compute_source_indices(epoch_seed.seed, source, ordinals).tolist()
        return indices

    def _iter_spans(self, seed: int, epoch: int) -> Iterator[_Span]:
        def create_span(start: tuple[int, int], stop: tuple[int, int], slot_width: int) -> _Span:
            """`start` and `stop` are (full slot count, partial slot count), counted from epoch 0."""

            def compute_allocation() -> tuple[list[int], list[int], int]:
                start_counts, stop_counts = self._count_allocated_samples(*start), self._count_allocated_samples(*stop)
                slot_counts = [count // slot_width for count in map(operator.sub, stop_counts, start_counts)]
                return start_counts, slot_counts, hash_values(seed, start_counts)

            return _Span((stop[0] - start[0] or 1) * slot_width, slot_width, cache(compute_allocation))

        epoch_start, epoch_stop = epoch * self._slots_per_epoch, (epoch + 1) * self._slots_per_epoch
        starts = self._full_slot_schedule.starts
        phase_starts = starts[bisect_right(starts, epoch_start) : bisect_left(starts, epoch_stop)]
        for phase_start, phase_stop in pairwise([epoch_start, *phase_starts, epoch_stop]):
            for start in range(phase_start, phase_stop, MAX_SLOT_COUNT):
                yield create_span((start, epoch), (min(start + MAX_SLOT_COUNT, phase_stop), epoch), self._slot_width)
        if self._partial_width:
            yield create_span((epoch_stop, epoch), (epoch_stop, epoch + 1), self._partial_width)

    def _compute_slot_schedules(self, length: int) -> tuple[SlotSchedule, SlotSchedule]:
        """Convert the schedule's positions to indices of full slots, and to indices of partial slots."""
        slot_width, slots_per_epoch = self._slot_width, self._slots_per_epoch
        full_slot_phases, partial_slot_phases = [], []
        for position, weights in self._schedule:
            epoch, offset = divmod(position, length)
            slot_in_epoch = min(-(-offset // slot_width), slots_per_epoch)
            full_slot_phases.append((epoch * slots_per_epoch + slot_in_epoch, weights))
            partial_slot_phases.append((epoch + (offset > slots_per_epoch * slot_width), weights))
        return SlotSchedule(full_slot_phases), SlotSchedule(partial_slot_phases)

    def _count_allocated_samples(self, full_slot_count: int, partial_slot_count: int) -> list[int]:
        """Return each source's sample count in the given numbers of full and partial slots, counted from epoch 0."""
        full_counts = self._full_slot_schedule.allocate_slots(full_slot_count)
        partial_counts = self._partial_slot_schedule.allocate_slots(partial_slot_count)
        return [
            full_count * self._slot_width + partial_count * self._partial_width
            for full_count, partial_count in zip(full_counts, partial_counts, strict=True)
        ]

    def _compute_indices(self, seed: int, shifts: Sequence[int], span: _Span, positions: NDArray[Any]) -> NDArray[Any]:
        """Return the indices at `positions` of `span`."""
        (start_counts, slot_counts, span_seed), slot_width = span.get_allocation(), span.slot_width
        slots, slot_offsets = np.divmod(positions, slot_width) if slot_width > 1 else (positions, None)
        indices = np.empty(len(positions), np.int64)
        for source, offsets, ordinals in interleave_sources(slots, slot_counts, span_seed):
            ordinals = ordinals if slot_offsets is None else ordinals * slot_width + slot_offsets.take(offsets)
            first_ordinal = start_counts[source] + shifts[source]
            indices[offsets] = self._compute_source_indices(seed, source, ordinals + first_ordinal)
        return indices

    def _compute_source_indices(self, seed: int, source: int, ordinals: NDArray[Any]) -> NDArray[Any]:
        indices = _shuffle_source(ordinals, self._source_sizes[source], hash_values(seed, "source", source))
        return indices.astype(np.int64) + self._source_offsets[source]


def _shuffle_source(ordinals: NDArray[Any], size: int, seed: int) -> NDArray[Any]:
    """Return the entries at `ordinals` of an infinite concatenation of independent permutations of range(size)."""
    repetitions = ordinals // size
    offsets = ordinals - repetitions * size
    if size >= _MIN_FEISTEL_SIZE:
        return FeistelPermutation(seed, size).permute(offsets, generate_random_bits(seed, repetitions))
    repetitions, rows = np.unique(repetitions, return_inverse=True)
    random_bits = generate_random_bits(seed, repetitions[:, None] * size + np.arange(size))
    return np.asarray(random_bits.argsort(axis=1, kind="stable")[rows, offsets])
