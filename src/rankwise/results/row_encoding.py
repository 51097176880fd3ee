"""Encode the rows of a list as MessagePack, so that decoding executes no code from the file.

The extension types are part of the file format, which docs/inference.md describes. They must never change.
"""

from collections import namedtuple
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ..utils.tensor_bytes import view_as_bytes, view_as_dtype
from ..utils.validation import is_dense_tensor

_SUPPORTED_TYPES = (
    "None, numbers, strings, bytes, paths, dense tensors, NumPy arrays, and lists, tuples, sets and dicts of those"
)
_BASE_TYPE_CONVERTERS: dict[type, Any] = {Mapping: dict, list: list, int: int, float: float, bytes: bytes}


class _Extension(IntEnum):
    TUPLE = 1
    NAMED_TUPLE = 2
    SET = 3
    FROZENSET = 4
    COMPLEX = 5
    LARGE_INTEGER = 6
    PATH = 7
    TENSOR = 8
    ARRAY = 9
    NUMPY_SCALAR = 10


def encode_rows(rows: Iterable[Any]) -> list[bytes]:
    """Raise TypeError for a value that has no encoding."""
    # The default buffer of 256 KiB would be allocated again for each nested tuple or tensor.
    packer = msgpack.Packer(default=_convert_value, strict_types=True, unicode_errors="surrogatepass", buf_size=256)
    return list(map(packer.pack, rows))


def encode_value(value: Any) -> bytes:
    return encode_rows([value])[0]


def format_torch_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def _convert_value(value: Any) -> Any:
    """Convert a value whose exact type is not one of MessagePack's."""
    if isinstance(value, torch.Tensor) and is_dense_tensor(value):
        data = view_as_bytes(value).cpu().numpy().tobytes()
        return _create_extension(_Extension.TENSOR, [format_torch_dtype(value.dtype), list(value.shape), data])
    if isinstance(value, (np.ndarray, np.generic)) and not np.ma.isMaskedArray(value):
        code = _Extension.ARRAY if isinstance(value, np.ndarray) else _Extension.NUMPY_SCALAR
        return _create_extension(code, _describe_array(np.asarray(value)))
    if isinstance(value, tuple):
        if hasattr(value, "_make"):
            fields: Any = value._fields  # type: ignore[attr-defined]
            return _create_extension(_Extension.NAMED_TUPLE, [type(value).__name__, list(fields), list(value)])
        return _create_extension(_Extension.TUPLE, list(value))
    if isinstance(value, (set, frozenset)):
        return _create_extension(_Extension.SET if isinstance(value, set) else _Extension.FROZENSET, list(value))
    if isinstance(value, complex):
        return _create_extension(_Extension.COMPLEX, [value.real, value.imag])
    if isinstance(value, PurePath):
        return _create_extension(_Extension.PATH, str(value))
    if type(value) is int:
        return _create_extension(_Extension.LARGE_INTEGER, hex(value))
    if isinstance(value, str):
        return str.__str__(value)  # `str` would return the name of an enum member.
    for base_type, convert in _BASE_TYPE_CONVERTERS.items():
        if isinstance(value, base_type):
            return convert(value)
    raise TypeError(
        f"a row contains a {type(value).__name__}, which cannot be stored without pickle. Convert it, for example with "
        f"dataclasses.asdict. A row may contain {_SUPPORTED_TYPES}"
    )


def _create_extension(code: _Extension, content: Any) -> Any:
    return msgpack.ExtType(int(code), encode_value(content))


def _describe_array(array: Any) -> list[Any]:
    descriptor = "T" if array.dtype.kind == "T" else dtype_to_descr(array.dtype)
    return [descriptor, list(array.shape), array.ravel().tolist() if array.dtype.hasobject else array.tobytes()]


def _decode_array(content: list[Any]) -> Any:
    descriptor, shape, data = content
    dtype = descr_to_dtype(descriptor)
    if dtype.hasobject:
        return np.fromiter(data, object, len(data)).astype(dtype).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)


def _decode_tensor(content: list[Any]) -> torch.Tensor:
    dtype_name, shape, data = content
    return view_as_dtype(torch.from_numpy(np.frombuffer(data, np.uint8).copy()), parse_torch_dtype(dtype_name), shape)


@lru_cache(256)
def _create_named_tuple_class(name: str, field_names: tuple[str, ...]) -> Any:
    """The original class is not imported, since that would execute a module that the file names."""

    def reduce_tuple(self: Any) -> tuple[Any, ...]:
        """This class has no name to be imported by."""
        return _decode_named_tuple, ([name, field_names, list(self)],)

    return type(name, (namedtuple(name, field_names, rename=True),), {"__slots__": (), "__reduce__": reduce_tuple})


def _decode_named_tuple(content: list[Any]) -> Any:
    name, field_names, values = content
    return _create_named_tuple_class(name, tuple(field_names))._make(values)


_DECODERS: dict[int, Any] = {
    _Extension.TUPLE: tuple,
    _Extension.NAMED_TUPLE: _decode_named_tuple,
    _Extension.SET: set,
    _Extension.FROZENSET: frozenset,
    _Extension.COMPLEX: lambda parts: complex(*parts),
    _Extension.LARGE_INTEGER: partial(int, base=16),
    _Extension.PATH: Path,
    _Extension.TENSOR: _decode_tensor,
    _Extension.ARRAY: _decode_array,
    _Extension.NUMPY_SCALAR: lambda content: _decode_array(content)[()],
}


def _decode_extension(code: int, data: bytes) -> Any:
    return _DECODERS[code](decode_value(data))


def decode_value(data: Any) -> Any:
    return msgpack.unpackb(data, ext_hook=_decode_extension, strict_map_key=False, unicode_errors="surrogatepass")
