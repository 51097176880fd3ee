"""A block of shared memory, whose first byte says which process may use it."""

import mmap
import os
import shutil
import sys
import tempfile
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from ..errors import RankwiseError

SHARED_MEMORY_DIRECTORY = "/dev/shm"
ALIGNMENT_BYTES = 64  # As in torch's allocator.
HEADER_BYTES = ALIGNMENT_BYTES

# The states. The worker sets SENT, and the main process sets the others.
FREE = 0
SENT = 1
RETIRED = 2  # A forked process may still read the buffer, so the worker must replace it.

# Before Python 3.13, a mapping keeps a duplicate of its file descriptor.
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) else {}


class SharedBuffer:
    """The file has no name, so the kernel frees it with its last mapping, however the processes end."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, **_MMAP_OPTIONS)
        self.address: int = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.size = len(self.memory)

    def get_state(self) -> int:
        return self.memory[0]

    def set_state(self, state: int) -> None:
        self.memory[0] = state


def create_shared_buffer(size: int) -> tuple[SharedBuffer, Any]:
    """Return a buffer, and a handle that one other process can pass to `open_shared_buffer`."""
    try:
        with tempfile.TemporaryFile(dir=SHARED_MEMORY_DIRECTORY, buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # Otherwise a write to a full file system raises SIGBUS.
            return SharedBuffer(file.fileno()), DupFd(file.fileno())
    except OSError as error:
        free_bytes = shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free
        raise RankwiseError(
            f"cannot allocate {size:,} bytes for a batch in {SHARED_MEMORY_DIRECTORY}, which has {free_bytes:,} bytes "
            f"free: {error}. Enlarge it (in Docker, with --shm-size), or lower num_workers, prefetch_factor or "
            "batch_size."
        ) from error


def open_shared_buffer(handle: Any) -> SharedBuffer:
    descriptor = handle.detach()
    try:
        return SharedBuffer(descriptor)
    finally:
        os.close(descriptor)


def is_shared_memory_writable() -> bool:
    return os.access(SHARED_MEMORY_DIRECTORY, os.W_OK)


def align_size(size: int) -> int:
    return size + -size % ALIGNMENT_BYTES
