"""What can be said about a sampler without iterating it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import SequentialSampler, SubsetRandomSampler

from ..rng.epoch_seed import generate_seed
from ..rng.handles import create_rng_handle, export_states
from ..sampler_state.introspection import find_nested_samplers, find_sampler_rngs, get_reported_length
from ..sampler_state.item_reader import ArraySampler
from ..samplers.base import SeededSampler
from ..samplers.token_batch import TokenBatchSampler
from ..samplers.torch_fast_paths import DatasetIndices, find_fast_path
from ..utils.checksums import get_attributes
from ..utils.hashing import hash_values, to_plain_data

_SIZE_ATTRIBUTE = re.compile(r"size|len|samples|batches|^_?n$")
_SEQUENCE_TYPES = (list, tuple, range, ArraySampler)


@dataclass
class SamplerDescription:
    sampler: Any
    shuffle: bool  # The wrapper shuffles the sampler's items.
    is_broadcast: bool

    @property
    def name(self) -> str:
        """The name of the stream in a saved state."""
        if isinstance(self.sampler, DatasetIndices):
            return "shuffled dataset" if self.sampler.shuffle else "dataset"
        name = "sequence" if isinstance(self.sampler, _SEQUENCE_TYPES) else type(self.sampler).__name__
        return f"shuffled {name}" if self.shuffle else name

    @property
    def has_fast_path(self) -> bool:
        return not self.is_broadcast and find_fast_path(self.sampler) is not None

    @property
    def is_random(self) -> bool:
        """False if the order is known to be the same for every seed and epoch."""
        sampler = self.sampler
        if self.shuffle:
            return True
        if isinstance(sampler, SeededSampler) and self.has_fast_path:
            return sampler.is_random
        return sampler.shuffle if isinstance(sampler, DatasetIndices) else type(sampler) is not SequentialSampler

    @property
    def dataset_size(self) -> int | None:
        """The size of the data behind a sampler that has a fast path."""
        sampler = self.sampler
        if not self.has_fast_path:
            return None
        if isinstance(sampler, SeededSampler):
            return sampler.dataset_size
        names = ("data_source", "indices", "weights")
        return len(next((getattr(sampler, name) for name in names if hasattr(sampler, name)), sampler))

    def list_sizes(self) -> list[int]:
        """Return numbers that distinguish samplers of one class."""
        if self.is_broadcast:  # Only rank 0's sampler matters.
            return []
        if isinstance(self.sampler, (*_SEQUENCE_TYPES, DatasetIndices)):
            return [len(self.sampler)]
        attributes = [
            item for sampler in find_nested_samplers(self.sampler) for item in get_attributes(sampler).items()
        ]
        sequences = (value for _, value in attributes if type(value) in (list, range, np.ndarray, torch.Tensor))
        sizes = (value for name, value in attributes if type(value) is int and _SIZE_ATTRIBUTE.search(name))
        return [self.dataset_size or 0, *(get_reported_length(sequence) or 0 for sequence in sequences), *sizes]

    def get_batched_length(self) -> int | None:
        """Return the length of the custom sampler that a TokenBatchSampler batches, if its batches can be counted."""
        if not isinstance(self.sampler, TokenBatchSampler) or self.sampler.has_fast_path or self.is_broadcast:
            return None
        length = get_reported_length(self.sampler.sampler)
        return length if length is not None and length <= self.sampler.max_counted_length else None

    def generate_loader_seed(self) -> int:
        """Generate a seed from the sampler's `generator=`, or else from torch's global RNG, and from its own RNGs."""
        generators = (getattr(sampler, "generator", None) for sampler in find_nested_samplers(self.sampler))
        seed = generate_seed(next((value for value in generators if isinstance(value, torch.Generator)), None))
        rng_states = export_states(list(map(create_rng_handle, find_sampler_rngs(self.sampler))))
        return hash_values(seed, to_plain_data(rng_states)) % 2**53


def list_epoch_start_checksums(sampler: Any, epoch: int) -> list[int]:
    samplers = (nested for nested in find_nested_samplers(sampler) if isinstance(nested, SeededSampler))
    checksums = (nested.compute_epoch_start_checksum(epoch) for nested in samplers)
    return [checksum for checksum in checksums if checksum is not None]


def get_index_count(sampler: Any, dataset: Any) -> int | None:
    """Return the size of the dataset that `sampler` indexes, if it is known. `dataset` is the loader's, or None."""
    if dataset is not None:
        return get_reported_length(dataset)
    if isinstance(sampler, SubsetRandomSampler):
        return None
    return SamplerDescription(sampler, shuffle=False, is_broadcast=False).dataset_size
