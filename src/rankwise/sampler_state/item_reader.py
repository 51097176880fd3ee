"""One iterator of a user's sampler, from which items are read on demand."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, islice
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from ..errors import RankwiseError
from ..rng.isolation import IsolatedRNG
from ..utils.checksums import compute_checksum
from ..utils.iterators import prevent_restart
from .generator_frames import BUILT_IN_ITERATOR_TYPES, count_delegated_items
from .introspection import find_nested_samplers, iter_attribute_values

_ARRAY_CHUNK_SIZE = 4096
_FIXED_CHECKSUM_ITEM_COUNT = 32


class ArraySampler:
    """An array or a tensor as a sampler, which yields the Python values that a list would."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        starts = range(0, len(self), _ARRAY_CHUNK_SIZE)
        return chain.from_iterable(self.array[start : start + _ARRAY_CHUNK_SIZE].tolist() for start in starts)


class ItemReader:
    """Calls `iter` on the sampler once, at the first read, and only `next` afterwards."""

    def __init__(
        self, sampler: Any, rng: IsolatedRNG, call_sampler: Callable[..., list[Any]], *, was_iterated: bool
    ) -> None:
        self._sampler, self.rng, self._call_sampler = sampler, rng, call_sampler
        self._was_iterated = was_iterated
        self.iterator: Any = None  # As the sampler returned it.
        self._items: Iterator[Any] = iter(())
        self._item_list: list[Any] | None = None  # The list behind the iterator, if any. Slicing it is faster.
        self.item_count = 0
        self.is_exhausted = False
        self.is_interrupted = False  # The sampler raised, or was interrupted, part-way through a read.
        self.executes_code = True  # False for an iterator over a built-in sequence, which uses no RNG.
        # Set if `iter` determined all items, so that reading them early has no effect. Covers the first few items.
        self.fixed_checksum: int | None = None

    @property
    def is_fixed(self) -> bool:
        return self.fixed_checksum is not None

    def read_items(self, count: int) -> list[Any]:
        """Return the next `count` items, or fewer at the end."""
        if self.is_exhausted or count <= 0:
            return []
        if self._item_list is not None:
            items = self._item_list[self.item_count : self.item_count + count]
        elif self.iterator is not None and (not self.executes_code or count_delegated_items(self.iterator) >= count):
            items = self._read_next_items(count)
        else:
            read = self._read_first_items if self.iterator is None else self._read_next_items
            self.is_interrupted = True
            items = self._call_sampler(self.rng, read, count)
            self.is_interrupted = False
        self.item_count += len(items)
        self.is_exhausted = len(items) < count
        if self.is_exhausted and self._item_list is not None:  # Free this epoch's list before the next one is built.
            self._item_list = None
            self.iterator = self._items = iter(())
        return items

    def _read_next_items(self, count: int) -> list[Any]:
        return list(islice(self._items, count))

    def _read_first_items(self, count: int) -> list[Any]:
        sampler = self._sampler
        iterator: Any = iter(sampler)
        self.iterator = iterator
        is_built_in = type(iterator) in BUILT_IN_ITERATOR_TYPES
        self.executes_code = not is_built_in and not isinstance(sampler, ArraySampler)
        reduced: Any = iterator.__reduce__() if type(iterator) is type(iter([])) else (None, [iterator])
        _, [sequence], *start_index = reduced
        if not self.executes_code and not _holds_any(sampler, iterator, sequence):
            preview = copy.copy(iterator) if is_built_in else iter(sampler)
            self.fixed_checksum = compute_checksum(list(islice(preview, _FIXED_CHECKSUM_ITEM_COUNT)))
            self._item_list = sequence if start_index == [0] else None
        is_native = not self.executes_code or type(iterator) is GeneratorType
        self._items = iterator if is_native else prevent_restart(iterator)
        items = self._read_next_items(1)
        if not items and self._was_iterated and iterator is sampler:
            raise RankwiseError(
                "the sampler is an iterator, which is exhausted after one epoch; "
                "pass a list, or an object whose __iter__ returns a new iterator"
            )
        if items and self.executes_code and not isinstance(items[0], (int, str, np.integer)):
            items, self._items = [_copy_mutable_item(items[0])], map(_copy_mutable_item, self._items)
        return items and items + self._read_next_items(count - 1)


def _holds_any(sampler: Any, iterator: Any, sequence: Any) -> bool:
    """Return whether the sampler keeps `iterator` for its next iteration, or keeps `sequence`, which may change."""
    values = (value for owner in find_nested_samplers(sampler) for value in (owner, *iter_attribute_values(owner)))
    return any(value is iterator or value is sequence for value in values)


def _copy_mutable_item(item: Any) -> Any:
    """Some batch samplers reuse one list for all batches."""
    if type(item) is list:
        return item[:]
    if isinstance(item, torch.Tensor):
        return item.clone()
    return copy.copy(item) if isinstance(item, (list, dict, set, np.ndarray)) else item
