"""Communication between ranks through the default process group's key-value store.

Collectives are not used, because they hang when only one rank iterates, and need device tensors under NCCL.
"""

import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ..errors import RankwiseError
from ..utils.wait_logging import WaitLogger

_MAX_MESSAGE_BYTES = 1 << 22  # TCPStore rejects messages over 8 MiB.
_FINAL_STATE_KEY = "final_group_state"
# Where rank 0 of each new process group publishes its gloo address, or its NCCL communicator ID. torch has no API for
# the identity of a group, so a test covers gloo's key.
_RENDEZVOUS_KEYS = ("cpu//0/0", "cuda//0")
_MAX_POLLS_PER_SECOND = 600
_MISSING_VALUE = b"?"  # No stored value starts with this.


class StoreClosedError(Exception):
    """The store's server exited with rank 0, or this process has destroyed its process group."""


def compute_poll_interval(elapsed_seconds: float, world_size: int) -> float:
    """Return the seconds to sleep. In a long wait, all ranks together poll at most `_MAX_POLLS_PER_SECOND` times."""
    interval = min(0.00005 + elapsed_seconds / 10, 0.25)
    return max(interval, world_size / _MAX_POLLS_PER_SECOND) if elapsed_seconds > 1 else interval


class RankStore:
    """One rank's client for the keys of the current attempt. Each default process group is a new attempt."""

    def __init__(
        self, store: Any, rank: int, world_size: int, *, outlives_job: bool, count_collectives: Callable[[], int] = int
    ) -> None:
        """`count_collectives` returns the number of collectives that this rank has started in the default group."""
        self._store: Any = dist.PrefixStore("rankwise", store)  # type: ignore[attr-defined]
        self.rank, self.world_size, self.outlives_job = rank, world_size, outlives_job
        self.count_collectives = count_collectives
        self._attempt = -1 if outlives_job else None
        self.join_current_attempt()

    def close(self) -> None:
        """Drop the references that keep the store's server alive."""
        self._store, self.count_collectives = None, int

    def leave_attempt(self) -> None:
        """Record that this rank's process group has ended, so that a rank of a later group does not join it."""
        if self.outlives_job:
            self._call_store("set", self._get_full_key(_FINAL_STATE_KEY), self._read_group_state())

    def _read_group_state(self) -> str:
        """Return a value that is equal on the ranks of one process group between the same two collectives."""
        values = (
            self._call_store("compare_set", key, _MISSING_VALUE, _MISSING_VALUE, is_torch_key=True)
            for key in _RENDEZVOUS_KEYS
        )
        return f"{self.count_collectives()}/{zlib.crc32(b''.join(values))}"

    def _has_other_group_left(self, attempt: int) -> bool:
        missing_value = _MISSING_VALUE.decode()
        final_state = self._compare_and_set(f"{attempt}/{_FINAL_STATE_KEY}", missing_value, missing_value)
        return final_state != missing_value and final_state != self._read_group_state()

    def _call_store(self, method: str, *args: Any, is_torch_key: bool = False) -> Any:
        """Call a method of the store. The first failure closes it, because each one prints a C++ backtrace."""
        if self._store is None:
            raise StoreClosedError
        try:
            return getattr(self._store.underlying_store if is_torch_key else self._store, method)(*args)
        except dist.DistNetworkError as error:
            self.close()
            raise StoreClosedError from error

    def join_current_attempt(self) -> None:
        """Register this rank in the current attempt, and start a new attempt if the latest one is stale.

        torchrun keeps its store across restarts, and its restart count differs between nodes. An attempt is stale if
        it already has this rank, another world size, or another restart count for this node. It is also stale if a rank
        has left it at another collective count, or before rank 0's latest rendezvous. Otherwise this rank is a late
        member of that process group: torch requires all ranks to destroy a group before one creates the next.
        """
        if self._attempt is None:
            return
        attempt = self._call_store("add", "attempt", 0)
        expected_values = {
            "size": str(self.world_size),
            f"host/{os.environ.get('GROUP_RANK')}": os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        }
        while attempt != self._attempt:
            is_first_join = self._call_store("add", f"{attempt}/rank/{self.rank}", 1) == 1
            if (
                is_first_join
                and not self._has_other_group_left(attempt)
                and all(
                    self._compare_and_set(f"{attempt}/{key}", "", value) == value
                    for key, value in expected_values.items()
                )
            ):
                self._attempt = attempt
            else:
                attempt = int(self._compare_and_set("attempt", str(attempt), str(attempt + 1)))

    def write(self, key: str, value: bytes) -> None:
        full_key = self._get_full_key(key)
        if len(value) <= _MAX_MESSAGE_BYTES:
            self._call_store("set", full_key, b"." + value)
        else:
            self._call_store("delete_key", f"{full_key}/long")
            for offset in range(0, len(value), _MAX_MESSAGE_BYTES):
                self._call_store("append", f"{full_key}/long", value[offset : offset + _MAX_MESSAGE_BYTES])
            self._call_store("set", full_key, "+")

    def write_once(self, key: str, value: bytes) -> bytes:
        """Write `value` unless `key` exists, and return the stored value."""
        return bytes(self._call_store("compare_set", self._get_full_key(key), "", b"." + value)[1:])

    def read(self, key: str) -> bytes | None:
        """Return the value, or None if `key` does not exist. Never blocks."""
        full_key = self._get_full_key(key)
        # A compare_set that cannot match reads a key in one call, whether or not it exists.
        value: bytes = self._call_store("compare_set", full_key, _MISSING_VALUE, _MISSING_VALUE)
        if value == b"+":
            return bytes(self._call_store("get", f"{full_key}/long"))
        return None if value == _MISSING_VALUE else value[1:]

    def wait(
        self,
        key: str,
        description: str,
        advice: str,
        timeout: float,
        fallback: Callable[[float], bytes | None] | None = None,
    ) -> bytes:
        """Wait for rank 0 to write `key`. `fallback` is polled with the elapsed seconds, and can supply the value."""
        wait_logger = WaitLogger(f"rank {self.rank} is still waiting for {description} from rank 0. {advice}")
        with suppress(StoreClosedError):
            while (value := self.read(key)) is None:
                elapsed_seconds = wait_logger.log_if_due()
                if elapsed_seconds > timeout or (fallback and (value := fallback(elapsed_seconds)) is not None):
                    break
                time.sleep(compute_poll_interval(elapsed_seconds, self.world_size))
                if elapsed_seconds > 1:
                    self.join_current_attempt()
            if value is not None:
                return value
        raise RankwiseError(
            f"rank {self.rank} did not receive {description} from rank 0, which has exited, has stalled "
            f"or does not use this loader. {advice}"
        )

    def release_key(self, key: str, user_count: int) -> None:
        """Declare that this rank no longer needs `key`. It is deleted once `user_count` ranks have released it."""
        with suppress(StoreClosedError):
            if self.add(f"{key}/done", 1) == user_count:
                self.delete_key(key)

    def delete_key(self, key: str, *, is_plain: bool = False) -> None:
        """`is_plain` means that neither `write` nor `release_key` was used, which may create further keys."""
        for suffix in ("",) if is_plain else ("", "/long", "/done"):
            self._call_store("delete_key", self._get_full_key(key) + suffix)

    def add(self, key: str, amount: int) -> int:
        """Add `amount` to a counter, and return the sum."""
        return int(self._call_store("add", self._get_full_key(key), amount))

    def append_line(self, key: str, line: str) -> None:
        """`read` returns the lines, separated by newlines."""
        self._call_store("append", self._get_full_key(key), f"\n{line}")

    @property
    def attempt(self) -> int | None:
        return self._attempt

    def _get_full_key(self, key: str) -> str:
        return f"{self._attempt}/{key}"

    def _compare_and_set(self, key: str, expected_value: str, new_value: str) -> str:
        return str(self._call_store("compare_set", key, expected_value, new_value).decode())
