"""Find the attributes that define a dataset's rows, without calling its `__getitem__`.

A column is a list, array, tensor or table column that has the length of the dataset that holds it. Loading a sample
could open a file handle before workers are forked, so only these attributes are read.
"""

import array
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from ..sampler_state.introspection import get_reported_length
from ..utils.checksums import SCALAR_TYPES, get_attributes
from ..utils.validation import is_dense_tensor

_MAX_VISITED_VALUES = 2048
_MAX_CHILDREN = 64
_MAX_COLUMNS = 32
_ARRAY_TYPES = (np.ndarray, torch.Tensor, array.array, range)
_OPAQUE_TYPES = (np.memmap, torch.nn.Module, DataLoader, type)  # Reading a memmap would load samples.


class DatasetColumn(NamedTuple):
    path: str  # A Python expression, such as "dataset.datasets[0].paths".
    values: Any
    is_subset_indices: bool = False


def find_dataset_columns(dataset: Any) -> list[DatasetColumn]:
    """Return the columns of `dataset` and of the datasets that it wraps, outermost first."""
    columns: list[DatasetColumn] = []
    with suppress(Exception):  # An object that cannot be inspected must not stop a valid program.
        columns.extend(islice(_iter_columns(dataset), _MAX_COLUMNS))
    return columns


def _iter_columns(dataset: Any) -> Iterator[DatasetColumn]:
    # `len` is called only on a dataset that holds a possible column, because on a lazy one it can read a whole file.
    queue = deque([("dataset", dataset, cache(partial(get_reported_length, dataset)))])
    visited_ids: dict[int, Any] = {}  # The values are kept so that their IDs are not reused.
    while queue and len(visited_ids) < _MAX_VISITED_VALUES:
        path, value, get_row_count = queue.popleft()
        cls = type(value)  # isinstance would run a proxy's code.
        if id(value) in visited_ids or issubclass(cls, _OPAQUE_TYPES):
            continue
        if _is_column(value) and (length := get_reported_length(value)) and length == get_row_count():
            yield DatasetColumn(path, value)
        elif _is_column(value) and not issubclass(cls, (list, tuple)):
            continue
        else:
            if _is_dataset(cls):
                get_row_count = cache(partial(get_reported_length, value))
            if issubclass(cls, Subset) and _is_column(indices := vars(value).get("indices")):
                visited_ids[id(indices)] = indices
                yield DatasetColumn(f"{path}.indices", indices, is_subset_indices=True)
            children = (entry for entry in _iter_children(value) if type(entry[1]) not in SCALAR_TYPES)
            queue.extend((path + suffix, child, get_row_count) for suffix, child in children)
        visited_ids[id(value)] = value


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_dataset(cls: type) -> bool:
    is_container = issubclass(cls, (list, tuple, dict, UserDict)) or _get_package(cls) in ("pandas", "pyarrow")
    return hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not is_container


def _is_column(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, (list, tuple)):
        first_row = next(iter(value), None) if cls.__iter__ in (list.__iter__, tuple.__iter__) else None
        has_builtin_rows = cls.__getitem__ in (list.__getitem__, tuple.__getitem__)
        return has_builtin_rows and not isinstance(first_row, torch.utils.data.Dataset)
    if issubclass(cls, torch.Tensor):
        return is_dense_tensor(value) and not value.is_meta
    if _get_package(cls) in ("pandas", "pyarrow"):
        return hasattr(cls, "__len__") and not hasattr(cls, "columns") and hasattr(cls, "take")
    return issubclass(cls, _ARRAY_TYPES)


def _iter_children(value: Any) -> Iterable[tuple[str, Any]]:
    """Yield (path suffix, child) for the members of a container, the columns of a table, or an object's attributes."""
    cls, package = type(value), _get_package(type(value))
    if issubclass(cls, dict):
        # Only string keys: a dict with integer keys is usually a cache of samples.
        entries = list(islice(dict.items(value), _MAX_CHILDREN))
        return ((f"[{key!r}]", child) for key, child in entries if type(key) is str)
    if issubclass(cls, (list, tuple)):
        members = islice(list.__iter__(value) if issubclass(cls, list) else tuple.__iter__(value), _MAX_CHILDREN)
        return ((f"[{index}]", child) for index, child in enumerate(members))
    if package == "pandas" and hasattr(cls, "columns"):
        return ((f"[{name!r}]", column) for name, column in islice(value.items(), _MAX_COLUMNS))
    if package == "pyarrow" and hasattr(cls, "columns"):
        return ((f"[{name!r}]", value.column(index)) for index, name in enumerate(value.column_names[:_MAX_COLUMNS]))
    is_standard_library = package != "__main__" and package in sys.stdlib_module_names
    if is_standard_library and not issubclass(cls, (SimpleNamespace, UserDict, UserList)):
        return ()
    attributes = get_attributes(value)
    return ((f".{name}", attributes[name]) for name in sorted(attributes) if "cache" not in name.lower())
