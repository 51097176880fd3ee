"""Content-based checksums of items. Equal items have equal checksums in every process.

Saved states contain these checksums, so the results must never change.
"""

import marshal
import types
import zlib
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

SCALAR_TYPES = (int, float, str, bytes, bool, type(None))
_MAX_DEPTH = 12
_LIST_HEADER_SIZE = 5  # In bytes. marshal writes a list as a tag and a length, followed by its elements.


def get_attributes(owner: Any) -> dict[str, Any]:
    """Return the instance attributes of `owner`, from its __dict__ and its slots."""
    values = dict(getattr(owner, "__dict__", {}))
    for name in _get_slot_names(type(owner)):  # type: ignore[arg-type]
        values[name] = getattr(owner, name, None)
    return values


@lru_cache(1024)
def _get_slot_names(cls: type) -> list[str]:
    declarations = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    names = (name for slots in declarations for name in ([slots] if isinstance(slots, str) else slots))
    return [name for name in names if not name.startswith("__")]


def canonicalize_item(item: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Convert `item` to lists, tuples and scalars. `ancestor_ids` has the ids of its containers, to break cycles."""
    cls = type(item)
    if cls in SCALAR_TYPES:
        return item
    if id(item) in ancestor_ids or len(ancestor_ids) > _MAX_DEPTH:
        return cls.__name__
    ancestor_ids = (*ancestor_ids, id(item))
    if isinstance(item, (list, tuple, deque)):
        elements = [element if type(element) is int else canonicalize_item(element, ancestor_ids) for element in item]
        return tuple(elements) if isinstance(item, tuple) else elements
    if isinstance(item, (type, types.FunctionType, types.MethodType, types.ModuleType)):
        return item.__name__
    if isinstance(item, (Enum, PurePath, str, int, float)):
        return str(item)
    if hasattr(cls, "tolist"):
        return canonicalize_item(item.tolist(), ancestor_ids)
    if isinstance(item, (Mapping, Set)):
        members = item.items() if isinstance(item, Mapping) else item
        return sorted((canonicalize_item(member, ancestor_ids) for member in members), key=repr)
    if attributes := get_attributes(item):
        return [cls.__name__, canonicalize_item(attributes, ancestor_ids)]
    text = repr(item)  # A value such as a range, a slice or a date has no attributes, but its repr is complete.
    return cls.__name__ if " at 0x" in text else text


def compute_checksum(items: list[Any], initial_checksum: int = 0) -> int:
    """Extend `initial_checksum` by `items`. The result does not depend on how a stream is split into lists."""
    if data := _marshal_plain_items(items):
        return zlib.crc32(memoryview(data)[_LIST_HEADER_SIZE:], initial_checksum)
    # Arrays and tensors of indices are common, and converting them here is much faster than canonicalize_item.
    plain_items = [item.tolist() if _is_index_array(item) else canonicalize_item(item) for item in items]
    return zlib.crc32(memoryview(marshal.dumps(plain_items, 2))[_LIST_HEADER_SIZE:], initial_checksum)


def _marshal_plain_items(items: list[Any]) -> bytes | None:
    """Marshal `items` if they are Python scalars or batches of them, and return None otherwise.

    The types must be checked, because marshal would serialize a NumPy integer as bytes.
    """
    is_batched = bool(items) and type(items[0]) in (list, tuple)
    values = chain.from_iterable(items) if is_batched else iter(items)
    with suppress(ValueError, TypeError):
        if type(next(values, 0)) in SCALAR_TYPES:
            data = marshal.dumps(items, 2)  # Version 2 ignores object identity.
            object_count = 1 + len(items) + (sum(map(len, items)) if is_batched else 0)
            # A small integer has the size of a list header, so a matching total size avoids checking each type.
            if len(data) == object_count * _LIST_HEADER_SIZE or set(map(type, values)).issubset(SCALAR_TYPES):
                return data
    return None


def _is_index_array(item: Any) -> bool:
    if isinstance(item, (np.integer, np.ndarray)):
        return item.dtype.kind in "iu"
    return type(item) is torch.Tensor
