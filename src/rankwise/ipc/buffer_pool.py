"""The shared buffers of one worker. Each holds one batch at a time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from .shared_buffer import FREE, HEADER_BYTES, RETIRED, SENT, SharedBuffer, align_size, create_shared_buffer

_MAX_REFERENCED_BUFFERS = 3  # A `collate_fn` that retains its batches gets private memory after this many.


@dataclass
class PoolEntry:
    index: int
    buffer: SharedBuffer
    unsent_handle: Any  # None once the main process has been sent the handle.
    get_array: Callable[[], Any] = NoneType  # A weak reference to the base of this worker's views of the buffer.

    def get_capacity(self) -> int:
        return self.buffer.size if self.buffer.get_state() == FREE else 0


class BufferPool:
    """A buffer is added only when all are in use, and one that is too small is replaced."""

    def __init__(self) -> None:
        self._entries: list[PoolEntry] = []
        self._lock = threading.RLock()  # A dataset may collate in its own threads.
        # The buffer from which `allocate_bytes` serves the next batch.
        self._open_entry: PoolEntry | None = None
        self._open_array: NDArray[np.uint8] | None = None
        self._used_size = HEADER_BYTES

    def allocate_bytes(self, size: int) -> NDArray[np.uint8] | None:
        """Return memory that the next batch can be sent in without a copy, or None if no buffer has room."""
        with self._lock:
            if self._open_array is None:
                entry = self._find_largest_unused()
                referenced_count = sum(other.get_array() is not None for other in self._entries)
                if entry is None or entry.buffer.get_state() == RETIRED or referenced_count >= _MAX_REFERENCED_BUFFERS:
                    return None
                self._open_entry, self._open_array = entry, np.frombuffer(entry.buffer.memory, np.uint8)
                entry.get_array = ref(self._open_array)
            start = self._used_size
            if start + size > len(self._open_array):
                return None
            self._used_size += align_size(size)
            return self._open_array[start : start + size]

    def close_open_entry(self) -> tuple[PoolEntry | None, int, Any]:
        """Return the entry that `allocate_bytes` has used, its used size, and a reference that reserves it."""
        with self._lock:
            result = self._open_entry, self._used_size, self._open_array
            self._open_entry, self._open_array, self._used_size = None, None, HEADER_BYTES
            return result

    def acquire_entry(self, size: int) -> PoolEntry:
        """Return an unused entry whose buffer has at least `size` bytes, in the state SENT."""
        with self._lock:
            entry = self._find_largest_unused()
            if entry is None or entry.get_capacity() < size:
                index = entry.index if entry else len(self._entries)
                # The headroom limits the replacements for batches of variable length.
                entry = PoolEntry(index, *create_shared_buffer(size + size // 8))
                self._entries[index : index + 1] = [entry]
            entry.buffer.set_state(SENT)
            return entry

    def _find_largest_unused(self) -> PoolEntry | None:
        unused = [entry for entry in self._entries if entry.get_array() is None and entry.buffer.get_state() != SENT]
        return max(unused, key=PoolEntry.get_capacity) if unused else None
