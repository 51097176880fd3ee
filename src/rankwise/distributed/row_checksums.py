"""Checksums of the rows of a dataset column, equal in all processes whose rows are equal.

The high 32 bits of a checksum identify the row's type, and the low 32 bits its value. A placeholder, which is what a
cache holds before a row is loaded, has checksum 0.
"""

import marshal
import zlib
from collections.abc import Iterable
from itertools import chain, islice, repeat
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..utils.checksums import SCALAR_TYPES, get_attributes
from ..utils.validation import is_dense_tensor

type RowChecksums = NDArray[np.uint64]

_MAX_ROW_VALUES = 16  # The number of values that are read from one row.
_MAX_DEPTH = 2
_PLACEHOLDERS = (None, 0, -1, "", b"")
_MULTIPLIERS = np.cumprod(np.full(_MAX_ROW_VALUES, 0x9E3779B97F4A7C15, np.uint64))


def compute_row_checksums(column: Any, indices: range) -> RowChecksums:
    """Return the checksum of `column[index]` for each of `indices`."""
    rows = _read_rows(column, indices)
    if isinstance(rows, (np.ndarray, torch.Tensor)):
        return _compute_numeric_checksums(_select_values(rows))
    # Paths and (path, label) pairs have fast paths with the same results as `_compute_checksum`.
    row_types = set(map(type, rows))
    if row_types == {str} and all(rows):
        return _hash_rows(str, (row.encode(errors="replace") for row in rows))
    is_pairs = row_types == {tuple} and set(map(len, rows)) == {2}
    if is_pairs and set(map(type, chain.from_iterable(rows))).issubset(SCALAR_TYPES):
        return _hash_rows(tuple, map(marshal.dumps, map(list, rows), repeat(2)))
    return np.fromiter(map(_compute_checksum, rows), np.uint64, len(rows))


def _hash_rows(row_type: type, serialized_rows: Iterable[bytes]) -> RowChecksums:
    type_bits = np.uint64(zlib.crc32(row_type.__name__.encode()) << 32)
    return np.fromiter(map(zlib.crc32, serialized_rows), np.uint64) | type_bits


def _read_rows(column: Any, indices: range) -> Any:
    """Return a numeric array or tensor, or else a sequence of Python objects."""
    if hasattr(type(column), "to_pylist"):  # Arrow concatenates all chunks for a slice with a step.
        return [_read_arrow_value(column[index]) for index in indices]
    rows = getattr(column, "iloc", column)[indices.start : indices.stop : indices.step]
    if isinstance(rows, (torch.Tensor, list, tuple)):
        return rows
    rows = np.asarray(rows)
    return rows if rows.dtype.kind in "biuf" else rows.tolist()


def _read_arrow_value(scalar: Any) -> Any:
    if hasattr(scalar, "items"):  # A struct, such as an encoded image with its path.
        return [_read_arrow_value(value) for _, value in islice(scalar.items(), _MAX_ROW_VALUES)]
    if (values := getattr(scalar, "values", None)) is not None:
        return len(values), [_read_arrow_value(value) for value in values[:4]]
    if hasattr(scalar, "as_buffer") and "binary" in str(scalar.type):
        return len(scalar.as_buffer() or b"")
    return scalar.as_py()


def _select_values(rows: Any) -> NDArray[np.float64]:
    """Return evenly spaced values of each row as a matrix. A whole row, which may be an image, is never copied."""
    shape = tuple(rows.shape[1:])
    if isinstance(rows, torch.Tensor) and (not is_dense_tensor(rows) or rows.is_meta or rows.is_complex()):
        return np.zeros((len(rows), 0))
    if (size := int(np.prod(shape))) > _MAX_ROW_VALUES:
        flat_indices = np.linspace(0, size - 1, _MAX_ROW_VALUES).astype(np.int64)
        rows = rows[(slice(None), *(axis.tolist() for axis in np.unravel_index(flat_indices, shape)))]
    values = rows.detach().cpu().double().numpy() if isinstance(rows, torch.Tensor) else rows
    return np.array(values, np.float64, order="C").reshape(len(rows), min(size, _MAX_ROW_VALUES))


def _compute_numeric_checksums(values: NDArray[np.float64]) -> RowChecksums:
    bits = values.view(np.uint64)
    checksums = ((bits ^ (bits >> np.uint64(32))) * _MULTIPLIERS[: values.shape[1]]).sum(1, np.uint64) >> np.uint64(32)
    is_placeholder = (values == 0).all(1) | (values == -1).all(1) | np.isnan(values).all(1)
    return np.where(is_placeholder, np.uint64(0), checksums | np.uint64(1 << 32))


def _compute_checksum(row: Any) -> int:
    summary = _summarize_value(row, 0)
    if type(summary) in SCALAR_TYPES and (summary in _PLACEHOLDERS or summary != summary):
        return 0
    data = summary.encode(errors="replace") if type(summary) is str else marshal.dumps(summary, 2)
    return zlib.crc32(type(row).__name__.encode()) << 32 | zlib.crc32(data)


def _summarize_value(value: Any, depth: int) -> Any:
    """Return a bounded part of `value` as scalars and lists, or None if it has no comparable content."""
    cls = type(value)
    if cls in SCALAR_TYPES:
        return value
    if issubclass(cls, (PurePath, str)):
        return str(value)
    if issubclass(cls, (np.ndarray, np.generic, torch.Tensor)):
        is_numeric = issubclass(cls, torch.Tensor) or (value.dtype.kind in "biuf" and cls is not np.memmap)
        return int(_compute_numeric_checksums(_select_values(value[None]))[0]) if is_numeric else None
    if depth == _MAX_DEPTH:
        return None
    if issubclass(cls, (list, tuple)):
        return [_summarize_value(member, depth + 1) for member in islice(value, _MAX_ROW_VALUES)] or None
    # A record often caches its loaded sample in another field, so its strings identify it if it has any.
    fields = list(islice((value if issubclass(cls, dict) else get_attributes(value)).values(), _MAX_ROW_VALUES))
    strings = [field for field in fields if issubclass(type(field), (PurePath, str))]
    return [_summarize_value(field, depth + 1) for field in strings or fields] or None
