"""Batching of another sampler's indices, one window at a time.

A window is a whole number of chunks, so no index is held between two windows. Its batches depend on which indices it
has and not on their order, so a state can describe a mixture's window by two counts for each source.
Saved states depend on the constants.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import RankwiseError
from ..index_stream import Block, IndexStream, LazyBlock, WindowBounds, to_array, to_integer_array
from ..rng.epoch_seed import EpochSeed
from ..utils.hashing import hash_values
from .token_budget import Batches, TokenBudget
from .torch_fast_paths import FastPath, compute_indices_checksum, find_fast_path

_WINDOW_BATCH_COUNT = 1024  # A window ends once its tokens or its samples would fill this many batches.
_MAX_WINDOW_SIZE = 1 << 22
_CHUNKS_PER_WINDOW = 8  # If the sampler's indices have the mean of all lengths.
_COMPUTE_SIZE = 1 << 16  # How many indices of a lazy block are computed at a time.


class Window(NamedTuple):
    bounds: WindowBounds
    batches: Batches


def find_source_fast_path(sampler: Any) -> FastPath | None:
    """Return the function that creates the stream of `sampler`, if reading that has no side effect."""
    is_sequence = type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor)
    return _create_sequence_stream if is_sequence else find_fast_path(sampler)


def _create_sequence_stream(indices: Any, epoch_seed: EpochSeed) -> IndexStream:
    if isinstance(indices, range):
        return IndexStream([LazyBlock(indices)], len(indices), hash_values(indices))
    array = _to_index_array(indices.numpy(force=True) if isinstance(indices, torch.Tensor) else indices)
    return IndexStream([LazyBlock(array)], len(array), compute_indices_checksum(array))


def _to_index_array(items: Any) -> NDArray[Any]:
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind in "iu":
        return items.astype(np.int64, copy=False)
    try:
        return to_integer_array(items)
    except TypeError:
        item = next((item for item in items if not isinstance(item, (int, np.integer))), items[0])
        raise TypeError(
            f"the sampler of a TokenBatchSampler must yield single integer indices, but it yielded {item!r:.60}. "
            "Pass a sampler, not a batch sampler, as sampler=."
        ) from None


class WindowBatcher:
    def __init__(self, budget: TokenBudget) -> None:
        self._budget = budget
        self._token_limit = _WINDOW_BATCH_COUNT * budget.max_tokens
        self._size_limit = min(_WINDOW_BATCH_COUNT * budget.max_batch_size, _MAX_WINDOW_SIZE)
        mean_size = self._token_limit * len(budget.lengths) // max(int(budget.lengths.sum(dtype=np.int64)), 1)
        self._chunk_size = min(mean_size, self._size_limit) // _CHUNKS_PER_WINDOW + 1

    def iter_sampler_chunks(self, sampler: Iterable[Any]) -> Iterator[NDArray[Any]]:
        iterator = iter(sampler)
        # islice would call `iter` again, which restarts a sampler that is its own iterator.
        items = iterator if type(iterator) is GeneratorType else map(next, repeat(iterator))
        chunk = _to_index_array(list(islice(items, self._chunk_size)))
        if iterator is sampler and not len(chunk):
            raise RankwiseError(
                "the sampler of a TokenBatchSampler is an iterator, which is exhausted after one epoch; "
                "pass a list, or an object whose __iter__ returns a new iterator"
            )
        yield chunk
        while len(chunk) == self._chunk_size:
            chunk = _to_index_array(list(islice(items, self._chunk_size)))
            yield chunk

    def iter_block_chunks(self, blocks: Iterable[Block]) -> Iterator[NDArray[Any]]:
        pending = np.zeros(0, np.int64)
        for block in blocks:
            for start in range(0, len(block), _COMPUTE_SIZE):
                part = block[start : start + _COMPUTE_SIZE]
                items = part.compute(to_array(part.inputs)) if isinstance(part, LazyBlock) else part
                pending = np.append(pending, _to_index_array(items))
                while len(pending) >= self._chunk_size:
                    yield pending[: self._chunk_size]
                    pending = pending[self._chunk_size :]
        yield pending

    def iter_windows(
        self,
        chunks: Iterator[NDArray[Any]],
        get_seed: Callable[[], int],
        batch_position: int = 0,
        source_position: int = 0,
    ) -> Iterator[Window]:
        """`chunks` begins at `source_position` of the sampler's stream, and its first batch gets `batch_position`."""
        while len(indices := self._read_window(chunks)):
            bounds = WindowBounds(batch_position, source_position, source_position + len(indices))
            window = self.create_window(indices, bounds, get_seed())
            yield window
            batch_position, source_position = batch_position + len(window.batches.order), bounds.source_stop

    def create_window(self, indices: NDArray[Any], bounds: WindowBounds, seed: int) -> Window:
        indices = indices.astype(np.int32)
        indices.sort()
        return Window(bounds, self._budget.create_batches(hash_values(seed, bounds.first_batch_position), indices))

    def _read_window(self, chunks: Iterator[NDArray[Any]]) -> NDArray[Any]:
        lengths, window_chunks, token_count = self._budget.lengths, [], 0
        for chunk in filter(len, chunks):
            if chunk.view(np.uint64).max() >= len(lengths):  # As an unsigned value, a negative index is too large.
                raise ValueError(
                    f"the sampler yielded the index {chunk[chunk.view(np.uint64).argmax()]}, but TokenBatchSampler has "
                    f"{len(lengths):,} lengths. Pass one length for each sample of the dataset."
                )
            window_chunks.append(chunk)
            token_count += int(lengths.take(chunk).sum(dtype=np.int64))
            if token_count >= self._token_limit or len(window_chunks) * self._chunk_size >= self._size_limit:
                break
        return np.concatenate(window_chunks or [np.zeros(0, np.int64)])
