"""Pickling for another rank. torch's own is slow, includes the whole storage of a view, and names the sender's GPU."""

import io
import pickle
from typing import Any, override

import torch

from .tensor_bytes import view_as_bytes
from .validation import is_dense_tensor


def pickle_by_value(value: Any) -> memoryview:
    """Return data for pickle.loads, in which each tensor is contiguous and is loaded on the current device."""
    buffer = io.BytesIO()
    _TensorPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getbuffer()


class _TensorPickler(pickle.Pickler):
    @override
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not is_dense_tensor(value) or value.requires_grad or not value.numel():
            return NotImplemented
        data = pickle.PickleBuffer(view_as_bytes(value).cpu().numpy())
        return _rebuild_tensor, (data, value.dtype, tuple(value.shape), value.device.type)


def _rebuild_tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device_type: str) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).to(device_type)
