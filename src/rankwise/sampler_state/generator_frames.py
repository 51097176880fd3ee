"""Inspection of a sampler's suspended generator, whose local state no state_dict covers.

A replay rebuilds the generator without the training loop's updates, and then loads the sampler's state. The result is
wrong if the generator has a local name for an attribute that the load replaces, or is part-way through a sequence that
it computed from those updates. This module detects both.
"""

import copy
import ctypes
import gc
from collections.abc import Iterator
from functools import cache
from itertools import islice
from operator import length_hint
from types import CellType, FrameType, GeneratorType
from typing import Any

import numpy as np

from ..utils.checksums import SCALAR_TYPES, compute_checksum, get_attributes
from ..utils.containers import copy_into
from .introspection import find_nested_samplers

_SEQUENCE_ITERATOR_TYPES: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(np.empty(0))))
BUILT_IN_ITERATOR_TYPES: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_MAX_COMPARED_ITEMS = 1024
_INTEGER_TAG = 0b11  # The low bits of a frame slot that holds an integer instead of a pointer.
UNKNOWN_CHECKSUM = -1


def _iter_referents(owner: Any) -> Iterator[Any]:
    """Yield the objects that `owner` references, with an iterator for each sequence that a generator loops over.

    Python 3.15 creates no iterator for a loop over a list or tuple. The frame holds the sequence and, in the next slot,
    the index as a tagged integer that no API exposes. So this reads the generator object's own memory.
    """
    memory = ctypes.string_at(id(owner), owner.__sizeof__()) if type(owner) is GeneratorType else b""
    slots = iter(memoryview(memory).cast("P"))
    slot = 0
    for value in gc.get_referents(owner):
        if type(value) in (list, tuple):
            while slot & ~1 != id(value):  # The low bit of a pointer marks a borrowed reference.
                slot = next(slots, id(value))
            slot = next(slots, 0)
            if slot & _INTEGER_TAG == _INTEGER_TAG:
                value = iter(value)
                value.__setstate__(slot >> _INTEGER_TAG.bit_length())
        yield value


def _find_frame_values(generator: Any) -> list[Any]:
    """Return a generator's local variables and loop iterators, including those of the generators among them."""
    values, visited_ids = [generator], {id(generator)}
    for owner in values:
        for value in _iter_referents(owner) if type(owner) in (GeneratorType, FrameType, CellType) else ():
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                values.append(value)
    return values


def _list_pending_items(generator: Any) -> list[list[Any]]:
    iterators = (value for value in _find_frame_values(generator) if type(value) in _SEQUENCE_ITERATOR_TYPES)
    return [list(islice(copy.copy(iterator), _MAX_COMPARED_ITEMS)) for iterator in iterators]


@cache
def is_inspection_supported() -> bool:
    """Test the inspection on a known generator, since it depends on the interpreter's frame layout."""

    def generate_items(outer_items: list[int]) -> Iterator[int]:
        for first in outer_items:
            for second in (3, 4, 5):
                yield from [first, second, 6, 7]

    generator = generate_items(outer_items := [0, 1, 2])
    list(islice(generator, 19))
    has_local = any(value is outer_items for value in _find_frame_values(generator))
    return has_local and _list_pending_items(generator) == [[2], [5], [7]]


def checksum_pending_items(generator: Any) -> int:
    """Return a checksum of the items that remain in the generator's loops, or UNKNOWN_CHECKSUM."""
    return compute_checksum(_list_pending_items(generator)) if is_inspection_supported() else UNKNOWN_CHECKSUM


def count_delegated_items(iterator: Any) -> int:
    """Return how many items a generator in `yield from` a built-in sequence yields before its own code runs again."""
    delegate: Any = iterator.gi_yieldfrom if type(iterator) is GeneratorType else None
    if type(delegate) in (list, tuple) and is_inspection_supported():
        *_, delegate = (value for value in _iter_referents(iterator) if type(value) in BUILT_IN_ITERATOR_TYPES)
    return length_hint(delegate) if type(delegate) in BUILT_IN_ITERATOR_TYPES else 0


def find_aliased_attributes(generator: Any, sampler: Any) -> dict[str, tuple[Any, str, Any]]:
    """Return the sampler's attributes that the generator also references, each as (owner, name, value)."""
    referenced_ids = {id(value) for value in _find_frame_values(generator) if type(value) not in SCALAR_TYPES}
    return {
        f"{index}.{name}": (nested_sampler, name, value)
        for index, nested_sampler in enumerate(find_nested_samplers(sampler))
        for name, value in get_attributes(nested_sampler).items()
        if id(value) in referenced_ids
    }


def restore_alias(owner: Any, name: str, aliased_value: Any) -> bool:
    """If a load has replaced the attribute, copy the loaded content into `aliased_value`. Return False on failure."""
    loaded_value = getattr(owner, name)
    if loaded_value is not aliased_value and not copy_into(aliased_value, loaded_value):
        return False
    setattr(owner, name, aliased_value)
    return True
