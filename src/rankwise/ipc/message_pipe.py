"""A pipe of byte messages whose senders never block."""

import os
import queue
import select
import struct
import threading
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

_LENGTH_PREFIX = struct.Struct("Q")
MAX_ATOMIC_MESSAGE_BYTES = 4096 - _LENGTH_PREFIX.size  # Linux does not interleave writes of up to PIPE_BUF bytes.
_READ_BYTES = 1 << 16
_CLOSE_CHECK_INTERVAL_MILLISECONDS = 100


class MessagePipe:
    """Has one receiver. If several processes send, no message may exceed MAX_ATOMIC_MESSAGE_BYTES.

    What does not fit into the pipe is written by a temporary thread, so a sender can prefetch or exit meanwhile.
    """

    def __init__(self, reader: Connection, writer: Connection) -> None:
        self._reader, self._writer = reader, writer
        os.set_blocking(self._writer.fileno(), False)
        self._read_poller = select.poll()
        self._read_poller.register(self._reader, select.POLLIN)
        self._received_bytes = bytearray()
        self._unsent_frames: deque[bytes | memoryview] = deque()
        self._send_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MessagePipe, (self._reader, self._writer)

    def send_message(self, message: bytes | memoryview) -> None:
        with self._send_lock:
            has_writer_thread = bool(self._unsent_frames)
            self._unsent_frames.append(_LENGTH_PREFIX.pack(len(message)) + message)
            if not has_writer_thread and not self._write_frames():
                threading.Thread(target=self._write_remaining_frames, name="rankwise-pipe-writer", daemon=True).start()

    def _write_frames(self) -> bool:
        """Write as much as the pipe accepts, and return whether that was everything."""
        frames = self._unsent_frames
        while frames:
            try:
                written_count = os.write(self._writer.fileno(), frames[0])
            except BlockingIOError:
                return False
            if written_count == len(frames[0]):
                frames.popleft()
            else:
                frames[0] = memoryview(frames[0])[written_count:]
        return True

    def _write_remaining_frames(self) -> None:
        poller = select.poll()
        while True:
            with self._send_lock:
                if self._writer.closed or self._write_frames():
                    return
                poller.register(self._writer, select.POLLOUT)
            poller.poll(_CLOSE_CHECK_INTERVAL_MILLISECONDS)

    def receive_message(self, timeout: float | None) -> bytearray:
        """Return the next message. Raise queue.Empty if no byte arrives for `timeout` seconds."""
        received_bytes, prefix_size = self._received_bytes, _LENGTH_PREFIX.size
        while True:
            if len(received_bytes) >= prefix_size:
                end = prefix_size + _LENGTH_PREFIX.unpack_from(received_bytes)[0]
                if len(received_bytes) >= end:
                    message = received_bytes[prefix_size:end]
                    del received_bytes[:end]
                    return message
            descriptor = self._reader.fileno()
            if not self._read_poller.poll(None if timeout is None else min(timeout * 1000, 2**31 - 1)):
                raise queue.Empty
            received_bytes += os.read(descriptor, _READ_BYTES)

    def close(self) -> None:
        with self._send_lock:
            self._unsent_frames.clear()
            self._reader.close()
            self._writer.close()
