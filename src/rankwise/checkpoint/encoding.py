"""Encoding of values as data that any checkpoint format can hold, JSON included, and decoding to the original types."""

import base64
from typing import Any

import numpy as np
import torch

from ..utils.validation import is_dense_tensor

_JSON_SCALAR_TYPES = frozenset((int, float, str, bool, type(None)))
_COLLECTION_TYPES: dict[str, Any] = {"tuple": tuple, "dict": dict, "set": set, "frozenset": frozenset}
_NUMERIC_DTYPE_KINDS = "biuf"


def encode_value(value: Any) -> Any:
    """Encode numbers, strings, bytes, built-in containers, arrays and tensors. Raise TypeError for any other type."""
    cls = type(value)
    if cls in _JSON_SCALAR_TYPES:
        return value
    if cls is list:
        member_types = set(map(type, value))
        if member_types <= _JSON_SCALAR_TYPES:
            return value[:]
        if len(member_types) == 1 and isinstance(value[0], np.number):
            return {"rows": encode_value(np.array(value))}
        return list(map(encode_value, value))
    if cls in _COLLECTION_TYPES.values():
        return {cls.__name__: encode_value(list(value.items() if cls is dict else value))}
    if cls is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if cls is range:
        return {"range": [value.start, value.stop, value.step]}
    if cls is np.ndarray and value.dtype.kind in _NUMERIC_DTYPE_KINDS:
        return {"array": [base64.b64encode(value.tobytes()).decode(), value.dtype.str, list(value.shape)]}
    if cls is np.ndarray or isinstance(value, np.generic):
        return {"numpy": [encode_value(value.tolist()), value.dtype.str]}
    if cls is torch.Tensor and is_dense_tensor(value) and not value.is_complex():
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        return {"torch": [encode_value(array), str(value.dtype).removeprefix("torch.")]}
    raise TypeError(f"cannot encode a value of type {cls.__name__}")


def decode_value(encoded_value: Any) -> Any:
    if isinstance(encoded_value, list):
        is_flat = set(map(type, encoded_value)) <= _JSON_SCALAR_TYPES
        return encoded_value[:] if is_flat else list(map(decode_value, encoded_value))
    if not isinstance(encoded_value, dict):
        return encoded_value
    [(tag, payload)] = encoded_value.items()
    payload = decode_value(payload)
    match tag:
        case "rows":
            return list(payload)
        case "bytes":
            return base64.b64decode(payload)
        case "range":
            return range(*payload)
        case "array":
            data, dtype, shape = payload
            return np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
        case "numpy":
            return np.array(*payload)[()]
        case "torch":
            return torch.tensor(payload[0], dtype=getattr(torch, payload[1]), device="cpu")
    return _COLLECTION_TYPES[tag](payload)
