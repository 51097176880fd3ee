"""The attributes of a sampler by dotted name, and a digest of each that shows whether it has changed.

Names are saved in states. Each begins with "sampler", or with one of two prefixes:

- STATE_DICT_PREFIX: the attribute belongs to a sampler that has state_dict, which is responsible for it.
- CONTENT_PREFIX: the rows of a table, or an attribute of a namespace or dataset. Other code changes these too, for
  example to fill a cache, so a change causes a replay and never an error.
"""

import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..samplers.base import SeededSampler
from ..utils.checksums import SCALAR_TYPES, get_attributes
from .digest import OpaqueIteratorError, compute_digest, is_dataset
from .introspection import has_set_epoch, has_state_dict, is_nested_sampler, iter_object_members
from .progress_reporters import get_state_attributes

type Fingerprint = dict[str, int | None]  # None is the digest of an iterator whose position cannot be inspected.

STATE_DICT_PREFIX = "saved by state_dict: "
CONTENT_PREFIX = "content of "
_EPOCH_KEY = re.compile(r"_*(?:cur_|curr_|current_)?epoch(?:_id|_idx|_index|_num|_number)?")
_CONTENT_ROW_COUNT = 32
_CONTENT_BUDGET = 1024
_MAX_DATASET_DEPTH = 3


class Attribute(NamedTuple):
    owner: Any  # None if the value cannot be assigned, as for the sampler itself.
    key: str
    value: Any
    digest: int | None
    is_expanded: bool = False  # Its members are listed as attributes of their own.

    @property
    def stores_epoch(self) -> bool:
        return _EPOCH_KEY.fullmatch(self.key) is not None and has_set_epoch(self.owner)


type Attributes = dict[str, Attribute]


def inspect_attributes(sampler: Any) -> Attributes:
    return dict(_iter_attributes("sampler", None, "", sampler, {id(sampler)}))


def to_fingerprint(attributes: Attributes) -> Fingerprint:
    """Omit the attributes that store the epoch, since each iteration is preceded by a call that assigns them."""
    return {name: attribute.digest for name, attribute in attributes.items() if not attribute.stores_epoch}


def find_changed_names(before: Fingerprint, after: Fingerprint) -> set[str]:
    return {name for name in before.keys() | after.keys() if before.get(name, 0) != after.get(name, 0)}


def find_names_changed_by_iteration(before: Fingerprint, after: Fingerprint) -> set[str]:
    """Assume that an iterator whose position cannot be inspected has advanced."""
    opaque_names = {name for name, digest in after.items() if digest is None}
    return find_changed_names(before, after) | opaque_names


def find_epoch_key(sampler: Any) -> str | None:
    """Return the conventionally named attribute in which `sampler` stores its epoch."""
    keys = [key for key in get_attributes(sampler) if _EPOCH_KEY.fullmatch(key)]
    return min(keys, key=len, default=None)


def _iter_attributes(name: str, owner: Any, key: str, value: Any, visited_ids: set[int]) -> Iterator[Any]:
    is_sampler = owner is None or (type(value) not in SCALAR_TYPES and is_nested_sampler(value))
    members = get_state_attributes(value) if is_sampler and not isinstance(value, list) else {}
    members = value.get_nested_samplers() if members and isinstance(value, SeededSampler) else members
    if members:
        yield name, Attribute(owner, key, value, 0, is_expanded=True)
        if owner is None or id(value) not in visited_ids:
            visited_ids.add(id(value))
            prefix = STATE_DICT_PREFIX if has_state_dict(value) else ""
            for member_key, member in members.items():
                if member is None and not hasattr(value, member_key):  # A slot that has no value.
                    continue
                yield from _iter_attributes(f"{prefix}{name}.{member_key}", value, member_key, member, visited_ids)
        return
    nested_samplers = list(filter(is_nested_sampler, iter_object_members(value)))
    has_content = type(value) not in SCALAR_TYPES and not name.startswith(STATE_DICT_PREFIX)
    content = list(_iter_content(CONTENT_PREFIX + name, value, depth=0)) if has_content else []
    yield name, Attribute(owner, key, value, _compute_optional_digest(value), bool(nested_samplers or content))
    yield from content
    for index, nested_sampler in enumerate(nested_samplers):
        if id(nested_sampler) not in visited_ids and get_attributes(nested_sampler):
            visited_ids.add(id(nested_sampler))
            yield from _iter_attributes(f"{name}[{index}]", None, "", nested_sampler, visited_ids)


def _iter_content(name: str, value: Any, depth: int) -> Iterator[tuple[str, Attribute]]:
    """Yield the rows of a table, the attributes of a namespace, or the sequences of a dataset."""
    cls = type(value)
    if hasattr(cls, "iloc"):
        yield name, Attribute(None, "", value, _digest_rows(value))
    elif issubclass(cls, (SimpleNamespace, Namespace)):
        for key, member in get_attributes(value).items():
            yield f"{name}.{key}", Attribute(value, key, member, _digest_rows(member))
    elif depth < _MAX_DATASET_DEPTH and not issubclass(cls, (dict, torch.nn.Module)) and is_dataset(value):
        for key, member in get_attributes(value).items():
            if issubclass(type(member), (list, np.ndarray, torch.Tensor)) or hasattr(type(member), "iloc"):
                yield f"{name}.{key}", Attribute(value, key, member, _digest_rows(member))
            elif type(member) not in SCALAR_TYPES:
                yield from _iter_content(f"{name}.{key}", member, depth + 1)


def _digest_rows(value: Any) -> int:
    """Return a digest of a few evenly spaced rows, which is enough to detect a shuffle or a new subset."""
    cls = type(value)
    if hasattr(cls, "iloc"):
        value = [len(value), value.iloc[:: len(value) // _CONTENT_ROW_COUNT + 1].to_numpy()]
    elif issubclass(cls, list):
        rows = value[:: len(value) // _CONTENT_ROW_COUNT + 1]
        value = [len(value), [str(row) if issubclass(type(row), PurePath) else row for row in rows]]
    return _compute_optional_digest(value, _CONTENT_BUDGET) or 0


def _compute_optional_digest(value: Any, *budget: int) -> int | None:
    try:
        return compute_digest(value, *budget)
    except OpaqueIteratorError:
        return None
