"""Flatten one rank's nested results into columns, and rebuild the nested structure from the gathered columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..utils.tensor_bytes import view_as_bytes, view_as_dtype
from ..utils.validation import is_dense_tensor


@dataclass(frozen=True)
class Column:
    """Describes the results at one path. Columns of two ranks are equal if they can be concatenated."""

    path: str
    container_type: str
    dtype: Any = None
    shape: tuple[int, ...] = ()
    device: str = field(default="cpu", compare=False)

    @property
    def is_dense(self) -> bool:
        return self.dtype is not None

    @property
    def row_bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def view_rows_as_bytes(self, rows: Any) -> torch.Tensor:
        """Return the rows of this dense column as a uint8 tensor of shape (row count, row_bytes)."""
        data = torch.from_numpy(rows.ravel().view(np.uint8)) if self.container_type == "array" else view_as_bytes(rows)
        return data.view(rows.shape[0], self.row_bytes)

    def view_bytes_as_rows(self, data: torch.Tensor) -> Any:
        """The inverse of `view_rows_as_bytes`."""
        shape = (data.shape[0], *self.shape)
        if self.container_type == "array":
            return data.numpy().ravel().view(self.dtype).reshape(shape)
        return view_as_dtype(data.view(-1), self.dtype, shape)


def flatten_results(
    results: Sequence[Any], batch_sizes: NDArray[Any], *, is_collated: bool, root_path: str = "results[i]"
) -> tuple[Any, dict[Column, Any]]:
    """Return the structure of `results` with a Column at each leaf, and each column's rows over all batches.

    A list has one row for each sample. In the output of the default collate function, a list has columns instead,
    unless its elements are strings.
    """
    rows_by_column: dict[Column, Any] = {}

    def add_column(entries: Sequence[Any], path: str) -> Column:
        column, rows = _concatenate_entries(entries, batch_sizes, path)
        rows_by_column[column] = rows
        return column

    return _flatten_entries(results, root_path, is_collated, add_column) if len(results) else None, rows_by_column


def _flatten_entries(
    entries: Sequence[Any], path: str, is_collated: bool, add_column: Callable[[Sequence[Any], str], Column]
) -> Any:
    """As a nested function this would be a reference cycle, which keeps the rows until a garbage collection."""
    first = entries[0]
    if len(set(map(type, entries))) > 1:
        raise ValueError(f"{path} is not of the same type in every batch")
    if is_collated and isinstance(first, (list, tuple)) and first and isinstance(first[0], (str, bytes)):
        entries = list(map(list, entries))
    elif isinstance(first, (Mapping, tuple)) or (is_collated and isinstance(first, list)):
        keys = _get_keys(first)
        if any(_get_keys(entry) != keys for entry in entries):
            raise ValueError(f"{path} does not have the same keys or length in every batch")
        children = {
            key: _flatten_entries([entry[key] for entry in entries], f"{path}[{key!r}]", is_collated, add_column)
            for key in keys
        }
        return _build_container(first, children)
    return add_column(entries, path)


def unflatten_results(tree_spec: Any, convert_leaf: Callable[[Any], Any]) -> Any:
    """Return `tree_spec` with each leaf, which is a Column or its path, replaced by `convert_leaf(leaf)`."""
    if isinstance(tree_spec, (Column, str)):
        return convert_leaf(tree_spec)
    children = {key: unflatten_results(tree_spec[key], convert_leaf) for key in _get_keys(tree_spec)}
    return _build_container(tree_spec, children)


def _get_keys(container: Any) -> Any:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _build_container(template: Any, children: dict[Any, Any]) -> Any:
    if isinstance(template, Mapping):
        return children
    if isinstance(template, list):
        return list(children.values())
    return template._make(children.values()) if hasattr(template, "_make") else tuple(children.values())


def _concatenate_entries(entries: Sequence[Any], batch_sizes: NDArray[Any], path: str) -> tuple[Column, Any]:
    first = entries[0]
    if not isinstance(first, (torch.Tensor, np.ndarray, list)) or not getattr(first, "ndim", 1):
        raise ValueError(f"{path} is {first!r:.40}, not a tensor, an array or a list with one row for each sample")
    is_tensor = isinstance(first, torch.Tensor)
    if is_tensor and not is_dense_tensor(first):
        raise ValueError(f"{path} is not a plain dense tensor; convert it, or pass a list of its rows")
    row_counts = [entry.shape[0] for entry in entries] if is_tensor else list(map(len, entries))
    if row_counts != batch_sizes.tolist():
        index = np.flatnonzero(np.array(row_counts) != batch_sizes)[0]
        batch_name = f"batch {index}" if len(entries) > 1 else "the batch"
        raise ValueError(f"{batch_name} had {batch_sizes[index]} samples, but {path} has {row_counts[index]} rows")
    if isinstance(first, list):
        return Column(path, "list"), list(chain.from_iterable(entries))
    try:
        rows: Any = torch.cat(list(entries)).detach().contiguous() if is_tensor else np.concatenate(entries)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} cannot be concatenated ({error}); for rows of unequal shape pass lists") from None
    if is_tensor:
        return Column(path, "tensor", rows.dtype, tuple(rows.shape[1:]), rows.device.type), rows
    return Column(path, "array", rows.dtype if rows.dtype.kind in "biufc" else None, rows.shape[1:]), rows
