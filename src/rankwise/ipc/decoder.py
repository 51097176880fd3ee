"""The main process's side: rebuilds a result from a shared buffer, and frees the buffer after its last view."""

import multiprocessing
import os
import pickle
from collections import defaultdict
from typing import Any
from weakref import WeakSet

import numpy as np

from ..errors import RankwiseError
from .encoder import BufferMessage
from .shared_buffer import FREE, RETIRED, SharedBuffer, open_shared_buffer

_MAX_COPIED_BYTES = 1 << 16  # Smaller tensors are copied, so that retained labels do not occupy a buffer.
_decoders: WeakSet["BatchDecoder"] = WeakSet()


class BufferLease:
    """The base object of all views of one batch in a buffer."""

    fork_count = 0  # Changes whenever this process forks.

    def __init__(self, buffer: SharedBuffer) -> None:
        self._buffer, self._pid, self._initial_fork_count = buffer, os.getpid(), self.fork_count

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._buffer.memory)

    def __del__(self, get_pid: Any = os.getpid, free_state: int = FREE, retired_state: int = RETIRED) -> None:
        """The default values remain valid while the interpreter shuts down."""
        if get_pid() == self._pid:
            self._buffer.set_state(free_state if self.fork_count == self._initial_fork_count else retired_state)


type WorkerLeases = defaultdict[int, WeakSet[BufferLease]]  # By worker id, including those of earlier epochs.


class BatchDecoder:
    """Returns views while the batch's worker has fewer than `max_lease_count` leases, and otherwise copies."""

    def __init__(self, leases: WorkerLeases, max_lease_count: int) -> None:
        self._leases, self._max_lease_count = leases, max_lease_count
        self.buffers_by_pid: dict[int, dict[int, SharedBuffer]] = {}
        _decoders.add(self)

    def decode_result(self, message: BufferMessage) -> Any:
        lease, worker_leases = BufferLease(self._get_buffer(message)), self._leases[message.worker_id]
        memory = np.frombuffer(lease, np.uint8)
        payload, offsets, spans = pickle.loads(memory[message.body_start : message.body_end].data)
        may_view = len(worker_leases) < self._max_lease_count
        regions = [
            memory[start:end] if may_view and end - start > _MAX_COPIED_BYTES else memory[start:end].copy()
            for start, end in offsets
        ]
        worker_leases.add(lease)
        return pickle.loads(payload, buffers=[regions[index][start:end] for index, start, end in spans])

    def _get_buffer(self, message: BufferMessage) -> SharedBuffer:
        buffers = self.buffers_by_pid.setdefault(message.worker_pid, {})
        try:
            if message.handle is not None:
                buffers[message.buffer_index] = open_shared_buffer(message.handle)
            return buffers[message.buffer_index]
        except (ConnectionError, EOFError, FileNotFoundError, KeyError) as error:  # The worker serves the handle.
            self.buffers_by_pid.pop(message.worker_pid, None)
            raise RankwiseError(f"DataLoader worker (pid {message.worker_pid}) exited unexpectedly") from error


def release_exited_workers() -> None:
    """Unmap the buffers of workers that have exited. A buffer with a lease stays mapped until the lease ends."""
    if decoders := [decoder for decoder in _decoders.copy() if decoder.buffers_by_pid]:
        live_pids = {process.pid for process in multiprocessing.active_children()}
        for decoder in decoders:
            for pid in set(decoder.buffers_by_pid) - live_pids:
                decoder.buffers_by_pid.pop(pid, None)


def _count_fork() -> None:
    BufferLease.fork_count += 1


def _unmap_inherited_buffers() -> None:
    for decoder in _decoders:
        decoder.buffers_by_pid.clear()


if hasattr(os, "register_at_fork"):
    # Another thread may create a lease between the first callback and the fork.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_unmap_inherited_buffers)
