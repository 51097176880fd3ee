"""The worker's side: writes a result into a shared buffer, and returns a short message that locates it."""

import ctypes
import os
import pickle
from typing import Any, NamedTuple

from torch._utils import ExceptionWrapper

from ..errors import RankwiseError
from .buffer_pool import BufferPool, PoolEntry
from .message_pipe import MAX_ATOMIC_MESSAGE_BYTES
from .serialization import SerializedBatch, serialize_batch
from .shared_buffer import HEADER_BYTES, SENT, SharedBuffer, align_size

_MAX_ERROR_CHARACTERS = 700  # The error must fit into one atomic message, at up to 4 bytes for a character.


class BufferMessage(NamedTuple):
    worker_id: int
    worker_pid: int
    buffer_index: int
    handle: Any  # Only with the first use of a buffer.
    body_start: int  # The body is a pickle of the payload, the offsets of the regions in the buffer, and the spans.
    body_end: int


class _BufferPlan(NamedTuple):
    copies: list[tuple[int, int, int]]  # The offset in the buffer, the source address and the size.
    body: bytes
    body_start: int
    size: int


class BatchEncoder:
    def __init__(self, worker_id: int) -> None:
        self.pool, self._worker_id, self._pid = BufferPool(), worker_id, os.getpid()

    def encode_result(self, result: Any) -> bytes:
        """`result` is torch's pair of a task index and a batch. An error replaces the batch, for torch to raise it."""
        try:
            return self._encode_value(result)
        except RankwiseError as error:
            message = str(error)[:_MAX_ERROR_CHARACTERS]
        except Exception as error:
            message = (
                f"cannot pickle a batch to send it to the main process: {f'{error!r}'[:_MAX_ERROR_CHARACTERS]}. "
                "Return only picklable objects from the dataset and collate_fn, or pass num_workers=0."
            )
        wrapper = ExceptionWrapper((RankwiseError, RankwiseError(message), None), "in a DataLoader worker process")
        return pickle.dumps((result[0], wrapper))

    def _encode_value(self, value: Any) -> bytes:
        entry, used_size, _reservation = self.pool.close_open_entry()
        batch = serialize_batch(value)
        if not batch.regions and len(batch.payload) <= MAX_ATOMIC_MESSAGE_BYTES:
            return batch.payload
        if entry and (plan := _plan_buffer(batch, entry.buffer, used_size)).size <= entry.buffer.size:
            entry.buffer.set_state(SENT)
        else:
            plan = _plan_buffer(batch, None, HEADER_BYTES)
            entry = self.pool.acquire_entry(plan.size)
        return self._write_buffer(entry, plan)

    def _write_buffer(self, entry: PoolEntry, plan: _BufferPlan) -> bytes:
        for offset, address, size in plan.copies:
            ctypes.memmove(entry.buffer.address + offset, address, size)
        entry.buffer.memory[plan.body_start : plan.size] = plan.body
        handle, entry.unsent_handle = entry.unsent_handle, None
        return pickle.dumps(BufferMessage(self._worker_id, self._pid, entry.index, handle, plan.body_start, plan.size))


def _plan_buffer(batch: SerializedBatch, buffer: SharedBuffer | None, used_size: int) -> _BufferPlan:
    """Leave the regions that are in the first `used_size` bytes of `buffer` in place, and append the others."""
    copies, offsets, next_offset = [], [], used_size
    base_address = min_address = buffer.address if buffer else 0
    max_address = base_address + used_size if buffer else 0
    for start, end in batch.regions:
        if min_address <= start and end <= max_address:
            offset, min_address = start - base_address, end  # Two regions must not share memory.
        else:
            offset, next_offset = next_offset, next_offset + align_size(end - start)
            copies.append((offset, start, end - start))
        offsets.append((offset, offset + end - start))
    body = pickle.dumps((batch.payload, offsets, batch.spans))
    return _BufferPlan(copies, body, next_offset, next_offset + len(body))
