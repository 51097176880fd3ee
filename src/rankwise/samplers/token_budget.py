"""Grouping of samples into batches that fit a token budget."""

import zlib
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..index_stream import LazyBlock
from ..utils.hashing import argsort_high_bits, generate_permutation, generate_uniform, hash_values
from ..utils.validation import extract_column, to_number_array, validate_integer
from .packing import EPOCH_EFFORT, WINDOW_EFFORT, pack_samples

_INT32_MAX = 2**31 - 1
_JITTER = 0.02  # The relative noise on lengths before sorting, so that padded batches differ between epochs.


class Batches(NamedTuple):
    order: NDArray[Any]  # The batch indices, in the order in which they are yielded.
    sample_indices: NDArray[Any]  # Grouped by batch.
    offsets: NDArray[Any]  # Batch i is sample_indices[offsets[i] : offsets[i + 1]].

    def create_block(self) -> LazyBlock:
        order, sample_indices, offsets = self

        def get_batches(batch_indices: NDArray[Any]) -> list[list[int]]:
            spans = zip(offsets[batch_indices].tolist(), offsets[batch_indices + 1].tolist(), strict=True)
            return [sample_indices[start:stop].tolist() for start, stop in spans]

        return LazyBlock(order, get_batches, samples_per_item=-(-len(sample_indices) // max(len(order), 1)) or 1)


class TokenBudget:
    """The validated arguments of a TokenBatchSampler."""

    def __init__(
        self, lengths: Any, max_tokens: int, max_batch_size: int | None, *, packed: bool, shuffle: bool
    ) -> None:
        self.max_tokens = validate_integer("max_tokens", max_tokens, minimum=1)
        max_batch_size = _INT32_MAX if max_batch_size is None else max_batch_size
        self.max_batch_size = min(validate_integer("max_batch_size", max_batch_size, minimum=1), self.max_tokens)
        self.packed, self.shuffle = packed, shuffle
        self.lengths = _parse_lengths(lengths, self.max_tokens)
        self.checksum = self.compute_checksum(len(self.lengths))

    def compute_checksum(self, length_count: int) -> int:
        """Return a checksum of the settings and the first `length_count` lengths."""
        lengths_checksum = zlib.crc32(self.lengths[:length_count].data)
        return hash_values(lengths_checksum, self.max_tokens, self.max_batch_size, self.packed) + (not self.shuffle)

    def create_batches(self, seed: int, indices: NDArray[Any] | None = None) -> Batches:
        """Batch `indices`, which may repeat, or else all samples."""
        lengths = self.lengths if indices is None else self.lengths.take(indices)
        seed = seed if self.shuffle else 0
        if self.packed:
            effort = EPOCH_EFFORT if indices is None else WINDOW_EFFORT
            members, sizes = pack_samples(lengths, self.max_tokens, self.max_batch_size, seed, effort)
        else:
            members, sizes = _bucket_samples(
                lengths, self.max_tokens, self.max_batch_size, seed, _JITTER * self.shuffle
            )
        offsets = np.append(0, sizes.cumsum())
        if self.shuffle or not len(sizes):
            order = generate_permutation(hash_values(seed, "order"), len(sizes))
        else:
            order = (-np.maximum.reduceat(lengths[members], offsets[:-1])).argsort(kind="stable")
        return Batches(order, members if indices is None else indices.take(members), offsets)


def _parse_lengths(lengths: Any, max_tokens: int) -> NDArray[Any]:
    lengths = extract_column("lengths", lengths)
    # Checked before the conversion, which could exhaust the memory.
    length_count = len(lengths) if isinstance(lengths, Sized) and getattr(lengths, "ndim", 1) > 0 else 0
    if max(max_tokens, length_count) > _INT32_MAX:
        raise ValueError(
            f"max_tokens and len(lengths) must each be at most {_INT32_MAX:,}, but got "
            f"max_tokens={max_tokens} and len(lengths)={length_count}"
        )
    values = to_number_array("lengths", lengths)
    if values.size and values.max() > max_tokens:
        index = int(values.argmax())
        raise ValueError(
            f"sample {index} has length {values[index]}, which exceeds max_tokens={max_tokens}. "
            "Truncate or remove the sample, or increase max_tokens."
        )
    if values.dtype.kind == "f" and (fractional_indices := np.flatnonzero(values % 1)).size:
        index = int(fractional_indices[0])
        raise ValueError(f"lengths[{index}] is {values[index]}, but lengths must be integers")
    values = values.astype(np.int32)
    np.maximum(values, 1, out=values)
    values.flags.writeable = False
    return values


def _bucket_samples(
    lengths: NDArray[Any], max_tokens: int, max_batch_size: int, seed: int, jitter: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Sort the samples by descending length, and fill each batch to the size that its first sample allows.

    The jitter reorders only samples that allow the same batch size, so every epoch has the same batch sizes.
    Returns the sample indices grouped by batch, and the batch sizes.
    """
    if not len(lengths):
        return lengths, lengths
    allowed_sizes = np.minimum(max_tokens // lengths, max_batch_size)
    keys, length_bounds = generate_uniform(seed, np.arange(len(lengths))), max_tokens / allowed_sizes
    keys *= jitter
    keys += 1
    keys *= lengths
    length_bounds *= 1 + 2 * _JITTER
    keys /= length_bounds
    # The integer part sorts by ascending allowed size, and the fractional part by descending jittered length.
    sample_indices = argsort_high_bits(np.add(np.subtract(1, keys, out=keys), allowed_sizes, out=keys).view(np.uint64))
    sample_counts = np.bincount(np.minimum(allowed_sizes, len(lengths)))
    distinct_sizes = np.flatnonzero(sample_counts)
    sizes, batch_counts, assigned_count = [], [], 0
    for size, end in zip(distinct_sizes.tolist(), sample_counts[distinct_sizes].cumsum().tolist(), strict=True):
        if assigned_count < end:
            sizes.append(size)
            batch_counts.append(-(-(end - assigned_count) // size))
            assigned_count += size * batch_counts[-1]
    batch_sizes = np.repeat(sizes, batch_counts)
    batch_sizes[-1] -= assigned_count - len(lengths)
    return sample_indices, batch_sizes
