"""Validation of user arguments, and their conversion to plain values."""

import numbers
import operator
import os
from collections.abc import Iterator, Mapping, ValuesView
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def validate_integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Return `value` as an int. Accepts Python and NumPy integers, and integer tensors with one element."""
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but got {value!r}") from None
    if minimum is not None and integer < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {integer}")
    return integer


def validate_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")
    return str(value)


def get_dataset_size(value: Any, name: str = "a dataset") -> int:
    """Return the size of `value`, which is a dataset or an integer size."""
    if hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0:
        return len(value)
    return validate_integer(f"{name} without __len__", value, minimum=0)


def reject_string(name: str, value: Any, expected: str) -> None:
    """Raise for the name of a file or a column, which would otherwise be read as a sequence of characters."""
    if isinstance(value, (str, bytes, os.PathLike)):
        raise TypeError(f"{name} must be {expected}, but got the name {value!r:.60}. Load the data, and pass that.")


def to_number_array(name: str, values: Any) -> NDArray[Any]:
    """Convert `values` to a 1-D array of finite, non-negative numbers. The result may share memory with `values`."""
    values = extract_column(name, values)
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    elif isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    elif isinstance(values, (Iterator, ValuesView)):
        values = list(values)
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError):  # Rows of unequal shapes, or tensors that NumPy cannot read.
        array = np.fromiter(values, object)
    if array.dtype.kind == "O" and array.ndim == 1:
        array = np.array([_to_number(name, index, value) for index, value in enumerate(array)])
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a sequence of numbers, but got {values!r:.80}")
    if array.ndim != 1:
        raise ValueError(f"{name} must be 1-D, with one number for each sample, but has shape {array.shape}")
    if array.size and not (array.min() >= 0 and np.isfinite(array.max())):
        index = int(np.argmin((array >= 0) & np.isfinite(array)))
        raise ValueError(f"{name}[{index}] is {array[index]}, but {name} must be finite and non-negative")
    return array


def _to_number(name: str, index: int, value: Any) -> Any:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, (numbers.Real, Decimal)):
        raise TypeError(f"{name} must be a sequence of numbers, but {name}[{index}] is {value!r:.60}")
    return value if isinstance(value, int) and value.bit_length() < 64 else float(value)


def extract_column(name: str, values: Any) -> Any:
    """Return `values`, or its only column if it is a table, as an array if its library supports the conversion."""
    column_names = values.keys() if isinstance(values, Mapping) else getattr(values, "column_names", None)
    column_names = getattr(values, "columns", None) if column_names is None else column_names
    if column_names is not None:
        if len(column_names := list(column_names)) != 1:
            raise ValueError(f"{name} is a table with the columns {column_names!r:.80}; pass the one column to use")
        values = values[column_names[0]]
    table: Any = getattr(values, "source", None) if hasattr(values, "column_name") else None
    if hasattr(table, "_indices") and table.format["type"] != "custom":
        # A column of a Hugging Face dataset, which would otherwise be read row by row.
        values = table.data.column(values.column_name)
        values = values if table._indices is None else values.take(table._indices.column(0))
    is_flat = not hasattr(getattr(values, "type", None), "value_field")  # Arrow list arrays are not converted.
    return np.asarray(values) if hasattr(values, "to_numpy") and is_flat else values


def is_dense_tensor(tensor: Any) -> bool:
    """Return whether `tensor` has directly readable values: it is not sparse, nested, quantized or a meta tensor."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
