"""A digest of a value that is equal in all processes. Saved states contain digests, so they must never change.

Datasets, models and the RNGs that rankwise seeds do not contribute their content.
"""

import array
import io
import marshal
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..rng.handles import RNG_TYPES, create_global_rng_handles, create_rng_handle, export_states, is_stateful_rng
from ..samplers.base import SeededSampler
from ..utils.checksums import SCALAR_TYPES, get_attributes
from ..utils.validation import is_dense_tensor
from .introspection import get_reported_length, is_nested_sampler, iter_attribute_values
from .progress_reporters import is_progress_reporter

_MAX_VALUE_COUNT = 1 << 17  # Of a longer value, this many evenly spaced members are read, to bound the time.
_MAX_OBJECT_COUNT = 1 << 10
_MAX_DEPTH = 6
_TRAINING_TYPES = (torch.nn.Module, DataLoader, torch.optim.Optimizer)


class OpaqueIteratorError(Exception):
    """A value contains an iterator whose position cannot be inspected, such as a generator."""


def is_dataset(value: Any) -> bool:
    cls = type(value)
    is_indexable = issubclass(cls, Dataset) or (hasattr(cls, "__getitem__") and hasattr(cls, "__len__"))
    return is_indexable and not is_nested_sampler(value)


def compute_digest(value: Any, budget: int = _MAX_VALUE_COUNT, depth: int = 0) -> int:
    """Return a digest of approximately `budget` of the scalars in `value`."""
    cls = type(value)
    if cls in SCALAR_TYPES:
        return _compute_crc(value)
    if issubclass(cls, (np.ndarray, np.generic, torch.Tensor)):
        return _digest_array(value, budget, depth)
    if issubclass(cls, (array.array, bytearray)):
        return _digest_array(np.asarray(memoryview(value)), budget, depth)
    if hasattr(cls, "iloc"):  # A pandas table is data, but its sampler may reorder the rows.
        return _digest_array(np.asarray(value.index[:: len(value) // _MAX_OBJECT_COUNT + 1]), budget, depth)
    if depth > _MAX_DEPTH or issubclass(cls, (*RNG_TYPES, *_TRAINING_TYPES, io.IOBase, type)):
        return 0
    if issubclass(cls, (list, tuple, deque)):
        return _digest_members(value, len(value), budget, depth)
    if issubclass(cls, dict):
        views = value.keys(), value.values()
        return _compute_crc([_digest_members(view, len(value), budget, depth) for view in views])
    if issubclass(cls, (set, frozenset)):  # Their iteration order differs between processes.
        members = list(value) if len(value) <= _MAX_OBJECT_COUNT else []
        return len(value) + sum(compute_digest(member, 16, depth + 1) for member in members)
    if issubclass(cls, SeededSampler):
        return int(value.compute_settings_checksum())
    if is_dataset(value):
        return _compute_crc(get_reported_length(value))
    attributes = get_attributes(value)
    if issubclass(cls, Iterator) and not attributes:
        return _digest_iterator(value)
    package = cls.__module__.partition(".")[0]
    is_library_object = package == "torch" or (package != "__main__" and package in sys.stdlib_module_names)
    is_trainer = any(issubclass(type(member), _TRAINING_TYPES) for member in attributes.values())
    if is_trainer or is_progress_reporter(cls) or (is_library_object and not is_nested_sampler(value)):
        return 0  # A logger, a configuration or a trainer changes independently of the sampler.
    members = [attributes[name] for name in sorted(attributes)]
    members += [] if is_nested_sampler(value) else _export_unseeded_rng_states(value)
    return _digest_members(members, len(members), budget, depth)


def _export_unseeded_rng_states(helper: Any) -> list[str]:
    """rankwise seeds only the RNGs that a sampler holds directly. Those of other objects carry over between epochs."""
    rngs = filter(is_stateful_rng, iter_attribute_values(helper))
    own_rngs = [rng for rng in rngs if all(rng is not handle.rng for handle in create_global_rng_handles())]
    return list(map(repr, export_states(list(map(create_rng_handle, own_rngs)))))


def _digest_members(members: Any, member_count: int, budget: int, depth: int) -> int:
    members = members if type(members) in (list, tuple) else list(members)  # Atomic, since a thread may add members.
    is_flat = type(next(iter(members), 0)) in SCALAR_TYPES
    stride = -(-member_count // (budget if is_flat else min(budget, _MAX_OBJECT_COUNT))) or 1
    selected_members = list(members[::stride])
    if is_flat and member_count > _MAX_OBJECT_COUNT:
        with suppress(ValueError):
            return _compute_crc([member_count, selected_members])
    if is_flat and all(type(member) in SCALAR_TYPES for member in selected_members):
        return _compute_crc([member_count, selected_members])
    member_budget = max(budget // (len(selected_members) or 1), 16)
    digests = [compute_digest(member, member_budget, depth + 1) for member in selected_members]
    return _compute_crc([member_count, digests])


def _digest_array(values: Any, budget: int, depth: int) -> int:
    if isinstance(values, torch.Tensor):
        if not is_dense_tensor(values):
            return 0
        selected_tensor = values.detach().reshape(-1)[:: values.numel() // budget + 1].cpu()
        data = selected_tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
        return zlib.crc32(data, values.numel())
    if isinstance(values, np.memmap):
        return _compute_crc(values.size)
    selected_values = np.asarray(values).flat[:: values.size // budget + 1]
    if values.dtype.hasobject:
        return compute_digest(selected_values.tolist(), budget, depth + 1)
    return zlib.crc32(selected_values.tobytes(), values.size)


def _digest_iterator(iterator: Any) -> int:
    text, remaining_count = repr(iterator), length_hint(iterator, -1)
    if " at 0x" not in text:  # The repr of itertools.count shows its position.
        return _compute_crc(text)
    if remaining_count < 0:
        raise OpaqueIteratorError
    return _compute_crc(remaining_count)


def _compute_crc(value: Any) -> int:
    return zlib.crc32(marshal.dumps(value, 2))
