"""A copy of a dataset, which shares with the original what torch's worker processes would share."""

import copy
import io
import mmap
import pickle
import random
import types
from functools import lru_cache
from typing import Any, override

import numpy as np
import torch

from ..utils.validation import is_dense_tensor

_SHARED_TYPES = (
    type,
    types.FunctionType,
    types.ModuleType,
    mmap.mmap,
)
_SHARED_PACKAGES = {"multiprocessing", "threading", "_thread", "queue", "_queue", "pyarrow"}  # Arrow is immutable.
_MAX_COPIED_BORROWED_BYTES = 1 << 28  # A larger tensor over memory that torch does not own is taken for a mapped file.
_GLOBAL_RNGS = random._inst, np.random.mtrand._rand, torch.default_generator


def copy_dataset[T](dataset: T) -> T:
    """Unlike copy.deepcopy, this accepts a multiprocessing.Value, and does not read a memory-mapped file."""
    buffer = io.BytesIO()
    pickler = _CopyPickler(buffer)
    pickler.dump(dataset)
    buffer.seek(0)
    dataset_copy: T = _CopyUnpickler(buffer, pickler.shared_objects).load()
    return dataset_copy


def _is_shared(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return _is_shared_tensor(value)
    if issubclass(cls, (np.ndarray, memoryview)):
        return _is_mapped(value)
    if issubclass(cls, torch.nn.Module):  # A model that generates the samples may be the one that is being trained.
        return next(value.parameters(), None) is not None
    return _is_shared_type(cls) or any(value is rng for rng in _GLOBAL_RNGS)  # type: ignore[arg-type]


@lru_cache(1024)
def _is_shared_type(cls: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return issubclass(cls, _SHARED_TYPES) or not packages.isdisjoint(_SHARED_PACKAGES)


def _is_shared_tensor(tensor: torch.Tensor) -> bool:
    """A shared scalar is an epoch, as in Hugging Face's datasets. Each copy has its own set_epoch calls."""
    if not (tensor.is_cpu and is_dense_tensor(tensor)) or tensor.numel() == 1:
        return False
    storage = tensor.untyped_storage()
    return bool(storage.is_shared() or (not storage.resizable() and storage.nbytes() > _MAX_COPIED_BORROWED_BYTES))


def _is_mapped(buffer: Any) -> bool:
    while isinstance(buffer, (np.ndarray, memoryview)):
        buffer = buffer.base if isinstance(buffer, np.ndarray) else buffer.obj
    return isinstance(buffer, mmap.mmap)


class _SharedObject:
    """Only its name is pickled. The unpickler resolves that to a lookup in the shared objects."""


class _CopyPickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.shared_objects: list[Any] = []
        self._tensor_memo: dict[int, Any] = {}

    @override
    def reducer_override(self, value: Any) -> Any:
        if value is not _SharedObject and _is_shared(value):
            self.shared_objects.append(value)
        elif isinstance(value, torch.Tensor):  # pickle would write the whole storage for each view.
            self.shared_objects.append(copy.deepcopy(value, self._tensor_memo))
        else:
            return NotImplemented
        return _SharedObject, (len(self.shared_objects) - 1,)


class _CopyUnpickler(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, shared_objects: list[Any]) -> None:
        super().__init__(buffer)
        self._shared_objects = shared_objects

    @override
    def find_class(self, module_name: str, name: str) -> Any:
        is_lookup = (module_name, name) == (__name__, _SharedObject.__name__)
        return self._shared_objects.__getitem__ if is_lookup else super().find_class(module_name, name)
