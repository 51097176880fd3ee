"""Pickles a batch without the data of its tensors and arrays, which become out-of-band buffers (PEP 574)."""

import io
from multiprocessing.reduction import ForkingPickler
from operator import itemgetter
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np
import torch

from ..utils.validation import is_dense_tensor

_MAX_IN_BAND_ARRAY_BYTES = 1 << 12
_MAX_GAP_BYTES = 1 << 22
_MAX_ITEM_BYTES = 16
_PLACEHOLDER = PickleBuffer(bytearray())  # Makes the unpickler take the next out-of-band buffer.


class SerializedBatch(NamedTuple):
    """A region is memory to transfer. A span is the part of a region that one out-of-band buffer covers."""

    payload: bytes
    regions: list[list[int]]  # The start and end addresses, in ascending order.
    spans: list[tuple[int, int, int]]  # The index of the region, and the start and end offsets in it.
    owners: Any  # Keeps the addresses valid.


class _Source(NamedTuple):
    owner: Any  # A storage, or the PickleBuffer of an array.
    offset: int
    size: int


def serialize_batch(batch: Any) -> SerializedBatch:
    """Only the bytes that the tensors span are transferred, since a sample is often a view of the whole dataset."""
    file, sources = io.BytesIO(), list[_Source]()
    _BatchPickler(file, sources).dump(batch)
    # torch's reducers move a storage to shared memory, so the addresses are final only now.
    extents = [
        (_get_address(owner) + offset, size, id(owner), index) for index, (owner, offset, size) in enumerate(sources)
    ]
    extents.sort(key=itemgetter(0))
    regions: list[list[int]] = []
    last_region_indices: dict[int, int] = {}
    region_indices = []
    for start, size, owner_id, _ in extents:
        # As with torch, overlapping views of one storage share memory afterwards, and nothing else does.
        region_index = last_region_indices.get(owner_id)
        if region_index is not None and start < (region := regions[region_index])[1]:
            region[:] = region[0] - region[0] % _MAX_ITEM_BYTES, max(region[1], start + size)  # Aligned for any dtype.
        else:
            region_index = last_region_indices[owner_id] = len(regions)
            regions.append([start, start + size])
        region_indices.append(region_index)
    spans = [(0, 0, 0)] * len(sources)
    for (start, size, _, index), region_index in zip(extents, region_indices, strict=True):
        offset = start - regions[region_index][0]
        spans[index] = region_index, offset, offset + size
    return SerializedBatch(file.getvalue(), regions, spans, sources)


def _get_address(owner: Any) -> int:
    return np.frombuffer(owner.raw(), np.uint8).ctypes.data if type(owner) is PickleBuffer else int(owner.data_ptr())


class _BatchPickler(ForkingPickler):
    """Appends an entry to `sources` for each out-of-band buffer, in the order in which the unpickler needs them."""

    def __init__(self, file: io.BytesIO, sources: list[_Source]) -> None:
        def is_in_band(buffer: PickleBuffer) -> bool:  # A bound method would be a cycle that keeps the batch alive.
            if buffer is _PLACEHOLDER:
                return False
            if (size := buffer.raw().nbytes) <= _MAX_IN_BAND_ARRAY_BYTES:
                return True
            sources.append(_Source(buffer, 0, size))
            return False

        super().__init__(file, 5, True, is_in_band)
        self._sources = sources
        self._oversized_storages: list[torch.UntypedStorage] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value) if value.is_cpu and is_dense_tensor(value) else NotImplemented
        is_storage = type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes()
        if is_storage and not any(value is storage for storage in self._oversized_storages):
            self._sources.append(_Source(value, 0, value.nbytes()))
            return _rebuild_storage, (_PLACEHOLDER,)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        """NotImplemented selects torch's reducer, which passes the whole storage to `reducer_override`."""
        if type(tensor) is not torch.Tensor or tensor.requires_grad:
            self._check_oversized(tensor, tensor.untyped_storage().nbytes())
            return NotImplemented
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        shape, strides, size, item_size = tuple(tensor.shape), tensor.stride(), tensor.nbytes, tensor.itemsize
        if not size:
            return _rebuild_empty_tensor, (tensor.dtype, shape, strides)
        if not tensor.is_contiguous():
            size = item_size * (1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)))
            if self._check_oversized(tensor, size):
                return NotImplemented
        self._sources.append(_Source(tensor.untyped_storage(), int(tensor.storage_offset()) * item_size, size))
        return _rebuild_tensor, (_PLACEHOLDER, tensor.dtype, shape, strides)

    def _check_oversized(self, tensor: torch.Tensor, transfer_size: int) -> bool:
        """A column or a crop of a large tensor spans mostly gaps. torch shares that storage once, without copies."""
        is_oversized = transfer_size > 4 * tensor.nbytes + _MAX_GAP_BYTES
        if is_oversized:
            self._oversized_storages.append(tensor.untyped_storage())
        return is_oversized


def _view_memory(memory: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.frombuffer(memory, dtype=dtype)
    # `share_memory_` replaces the storage's data, while a NumPy array of the tensor still points to `memory`.
    tensor.untyped_storage()._rankwise_memory = memory  # type: ignore[attr-defined]
    return tensor


def _rebuild_tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return _view_memory(memory, dtype).as_strided_(shape, strides)


def _rebuild_empty_tensor(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _rebuild_storage(memory: Any) -> torch.UntypedStorage:
    return _view_memory(memory, torch.uint8).untyped_storage()
