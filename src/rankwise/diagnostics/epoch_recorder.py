"""Record the indices and batch sizes of one iteration in compact arrays."""

from array import array
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from ..sampler_state.introspection import get_reported_length
from ..utils.hashing import to_plain_data
from .errors import CheckError
from .traces import EpochTrace

_STEPS_PER_CHUNK = 4096
_MAX_STEPS_WITHOUT_LENGTH = 20_000_000
_MAX_SAMPLES = 200_000_000


class EpochRecorder:
    """Iterates a loader, sampler or batch sampler once. Unless `is_batched`, the first item decides if it batches."""

    def __init__(self, iterable: Any, is_batched: bool, items: Iterator[Any] | None = None) -> None:
        """`items` replaces `iter(iterable)`."""
        self.reported_length = get_reported_length(iterable)
        self._iterator: Iterator[Any] = iter(iterable) if items is None else items
        self._is_batched: bool | None = is_batched or None
        self._index_chunks: list[NDArray[Any]] = []
        self._batch_sizes = array("i")
        self._sample_count = 0
        self._is_exhausted = False
        # Equal indices into different Subsets are different samples, so they are mapped to the underlying dataset.
        self._subset_indices: list[NDArray[Any]] = []
        dataset = iterable.dataset if hasattr(iterable, "batch_sampler") and hasattr(iterable, "dataset") else None
        while isinstance(dataset, Subset):
            self._subset_indices.append(np.asarray(dataset.indices, np.int64))
            dataset = dataset.dataset

    @property
    def step_count(self) -> int:
        return len(self._batch_sizes)

    def read_steps(self, max_steps: int | None) -> Self:
        """Read until `step_count` is `max_steps` or the iterator is exhausted.

        Without `max_steps`, a sampler that far exceeds its reported length is assumed to be infinite, and truncated.
        """
        length = self.reported_length
        step_limit = max_steps or (_MAX_STEPS_WITHOUT_LENGTH if length is None else 10 * length + 10_000)
        is_unbounded = max_steps is None and length is None
        while self.step_count < step_limit and not self._is_exhausted:
            self._read_chunk(min(_STEPS_PER_CHUNK, step_limit - self.step_count))
            if self._sample_count > _MAX_SAMPLES or (is_unbounded and self.step_count == step_limit):
                raise CheckError(f"read {self._sample_count:,} samples, and the epoch did not end. Pass --max-steps.")
        return self

    def build_trace(self) -> EpochTrace:
        indices = np.concatenate([np.zeros(0, np.int64), *self._index_chunks])
        if indices.dtype != object:
            for subset_indices in self._subset_indices:
                indices = subset_indices[indices]
        batch_sizes = np.array(self._batch_sizes, np.int32)
        return EpochTrace(indices, batch_sizes, self.reported_length, is_truncated=not self._is_exhausted)

    def _read_chunk(self, chunk_steps: int) -> None:
        indices: list[Any] = []
        batch_sizes, start_step = self._batch_sizes, self.step_count
        for item in islice(self._iterator, chunk_steps):
            if self._is_batched is None:
                self._is_batched = isinstance(item, list) or getattr(item, "ndim", 0) > 0
            if self._is_batched:
                indices.extend(item.tolist() if hasattr(item, "tolist") else item)
                batch_sizes.append(len(item))
            else:
                indices.append(item)
                batch_sizes.append(1)
        self._is_exhausted = self.step_count - start_step < chunk_steps
        self._sample_count += len(indices)
        try:
            self._index_chunks.append(np.asarray(array("q", indices)))
        except (TypeError, OverflowError):
            self._index_chunks.append(np.array([repr(to_plain_data(index)) for index in indices], object))
