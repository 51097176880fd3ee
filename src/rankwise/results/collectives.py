"""Gather bytes and pickled objects over a process group, to all ranks or to one."""

import io
import pickle
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from ..errors import RankwiseError
from ..utils.tensor_bytes import view_as_bytes
from ..utils.validation import is_dense_tensor
from .collective_device import get_collective_device

# The size of the receive buffer on the collective's device. In larger groups it grows, so that chunks stay efficient.
_MAX_STAGED_BYTES, _MAX_STAGING_WORLD_SIZE = 1 << 21, 32
_MAX_INLINE_BYTES = 1 << 11  # Smaller objects are sent together with their length, in one collective.

# A gloo thread that drops the last reference to a tensor needs the GIL, and aborts the process if the interpreter is
# exiting. The latest Work objects, which hold their tensors, are therefore retained here, with the storage freed.
# They also hold the group's store, so they are released with the group, whose destructor joins those threads.
_retained_work: "WeakKeyDictionary[dist.ProcessGroup, deque[Any]]" = WeakKeyDictionary()


class ByteExchange:
    """Methods with a `dst` send to that rank of the group only, or to all ranks if it is None."""

    def __init__(self, group: Any, operation_name: str = "gather") -> None:
        self.group, self._operation_name = group, operation_name
        self._result_device: torch.device | None = None  # The accelerator that holds this rank's results.

    def record_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            self._result_device = device

    def get_local_device(self, device_type: str) -> torch.device:
        """Return the device for received results of the given type."""
        if self._result_device and self._result_device.type == device_type:
            return self._result_device
        return get_collective_device(self.group, device_type)

    def is_receiver(self, dst: int | None) -> bool:
        return dst in (None, self.group.rank())

    def iter_gathered_chunks(
        self, local_rows: torch.Tensor, shape: tuple[int, int], dst: int | None
    ) -> Iterator[tuple[slice, slice, torch.Tensor]]:
        """Send a uint8 matrix of at most `shape` in chunks. Every rank must exhaust this iterator.

        On a receiver, yields a chunk's rows and columns, and a tensor of all ranks' values there. The tensor is valid
        until the next chunk. Values outside a rank's matrix are undefined.
        """
        world_size, device = self.group.size(), get_collective_device(self.group)
        max_chunk_bytes = max(_MAX_STAGED_BYTES // min(world_size, _MAX_STAGING_WORLD_SIZE), 1)
        received_count = world_size * self.is_receiver(dst)
        chunk_height = max(max_chunk_bytes // max(shape[1], 1), 1)
        chunk_bytes = min(max_chunk_bytes, shape[0] * shape[1])
        buffer = torch.empty((1 + received_count) * chunk_bytes, dtype=torch.uint8, device=device)
        for top, left in product(range(0, shape[0], chunk_height), range(0, shape[1], max_chunk_bytes)):
            height, width = min(chunk_height, shape[0] - top), min(max_chunk_bytes, shape[1] - left)
            rows, columns = slice(top, top + height), slice(left, left + width)
            chunks = buffer[: (1 + received_count) * height * width].view(-1, height, width)
            local_chunk = local_rows[rows, columns]
            chunks[0, : local_chunk.shape[0], : local_chunk.shape[1]] = local_chunk
            self._run_collective(list(chunks[1:]), chunks[0], dst)
            if received_count:
                yield rows, columns, chunks[1:]
        buffer.untyped_storage().resize_(0)

    def all_gather_bytes(self, local_bytes: torch.Tensor, row_width: int) -> torch.Tensor:
        return self._gather_bytes(local_bytes, row_width, None)

    def _gather_bytes(self, local_bytes: torch.Tensor, row_width: int, dst: int | None) -> torch.Tensor:
        """Return a (world_size, row_width) tensor of all ranks' bytes, on the device of `local_bytes`.

        `local_bytes` can be shorter than `row_width`. Except on a receiver, the result has no rows.
        """
        table = local_bytes.new_empty((self.group.size() * self.is_receiver(dst), row_width))
        for _, columns, chunk in self.iter_gathered_chunks(local_bytes[None], (1, row_width), dst):
            table[:, columns] = chunk[:, 0]
        return table

    def _run_collective(self, receive_buffers: list[torch.Tensor], send_buffer: torch.Tensor, dst: int | None) -> None:
        work: Any
        try:
            if dst is None:
                work = dist.all_gather(receive_buffers, send_buffer, group=self.group, async_op=True)
            else:
                work = dist.gather(send_buffer, receive_buffers or None, group=self.group, async_op=True, group_dst=dst)
            _retained_work.setdefault(self.group, deque(maxlen=8)).append(work)
            work.wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            name = self._operation_name
            raise RankwiseError(
                f"rank {self.group.rank()} did not receive the other ranks' results: one of them has exited, "
                f"has stalled or does not call {name}. Call {name} on every rank. Backend error: {error}"
            ) from error

    def serialize_object(self, value: Any) -> bytes:
        file = io.BytesIO()
        _TensorPickler(file, self).dump(value)
        return file.getvalue()

    def all_gather_objects(self, serialized_object: bytes) -> list[Any]:
        """Return the object that each rank passed to `serialize_object`, with None at this rank's index."""
        data = np.frombuffer(bytearray(len(serialized_object).to_bytes(8, "little")) + serialized_object, np.uint8)
        rows = self.all_gather_bytes(torch.from_numpy(data[:_MAX_INLINE_BYTES]), _MAX_INLINE_BYTES).numpy()
        sizes = [int.from_bytes(row[:8].tobytes(), "little") for row in rows]
        if 8 + max(sizes) > _MAX_INLINE_BYTES:
            rows = self.all_gather_bytes(torch.from_numpy(data), 8 + max(sizes)).numpy()
        return self._deserialize_objects(rows[:, 8:], sizes)

    def gather_objects(self, serialized_object: bytes, sizes: list[int], dst: int) -> list[Any]:
        """As `all_gather_objects`, given the length of each rank's object. Returns [] on ranks other than `dst`."""
        data = torch.frombuffer(bytearray(serialized_object), dtype=torch.uint8)
        return self._deserialize_objects(self._gather_bytes(data, max(sizes), dst).numpy(), sizes)

    def _deserialize_objects(self, rows: Any, sizes: list[int]) -> list[Any]:
        return [
            None if rank == self.group.rank() else _TensorUnpickler(io.BytesIO(row[: sizes[rank]].data), self).load()
            for rank, row in enumerate(rows)
        ]


def _rebuild_tensor(
    exchange: ByteExchange, data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device_type: str
) -> torch.Tensor:
    values = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return values.reshape(shape).to(exchange.get_local_device(device_type))


class _TensorPickler(pickle.Pickler):
    """Pickles only a tensor's elements. torch would pickle the whole storage of a view, and the device index."""

    def __init__(self, file: io.BytesIO, exchange: ByteExchange) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._exchange = exchange

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not is_dense_tensor(value):
            return NotImplemented
        self._exchange.record_device(value.device)
        data = bytearray(view_as_bytes(value).cpu().numpy().data)
        return _rebuild_tensor, (data, value.dtype, tuple(value.shape), value.device.type)


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, exchange: ByteExchange) -> None:
        super().__init__(file)
        self._exchange = exchange

    def find_class(self, module: str, name: str) -> Any:
        value = super().find_class(module, name)
        return partial(_rebuild_tensor, self._exchange) if value is _rebuild_tensor else value
