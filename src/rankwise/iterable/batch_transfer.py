"""Sending a batch to another rank, over a private gloo group of the two ranks.

The store is too slow for batches, and the user's process group may be NCCL's, or in use by another thread.
"""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import RankwiseError
from ..utils.tensor_pickling import pickle_by_value
from .report_exchange import ReportExchange


class BatchTransfer:
    def __init__(self, exchange: ReportExchange) -> None:
        self._exchange, self._group = exchange, exchange.group
        self._pair_groups: dict[int, tuple[Any, _RendezvousStore]] = {}

    def exchange_values(self, values: Mapping[int, Any], sending_ranks: set[int]) -> dict[int, Any]:
        """Send each of `values` to its rank, and return the value from each of `sending_ranks`."""
        for peer_rank in sorted({*values, *sending_ranks} - self._pair_groups.keys()):  # One order, or a deadlock.
            self._connect(peer_rank)
        sends = [(peer_rank, self._start_send(peer_rank, value)) for peer_rank, value in values.items()]
        received_values = {peer_rank: self._receive_value(peer_rank) for peer_rank in sending_ranks}
        for peer_rank, works in sends:
            with self._name_peer(peer_rank):
                for work in works:
                    work.wait()
        return received_values

    def _connect(self, peer_rank: int) -> None:
        store, timeout = _RendezvousStore(self._exchange, peer_rank), timedelta(seconds=self._group.timeout)
        with self._name_peer(peer_rank):
            group = dist.ProcessGroupGloo(store, int(self._group.rank > peer_rank), 2, timeout)
        self._pair_groups[peer_rank] = group, store

    def _start_send(self, peer_rank: int, value: Any) -> list[Any]:
        (group, _), data = self._pair_groups[peer_rank], _serialize_value(value)
        with self._name_peer(peer_rank):
            size = torch.tensor([len(data)], device="cpu")
            return [group.send([tensor], 1 - group.rank(), 0) for tensor in (size, data)]

    def _receive_value(self, peer_rank: int) -> Any:
        group, _ = self._pair_groups[peer_rank]
        with self._name_peer(peer_rank):
            group.recv([size := torch.empty(1, dtype=torch.int64, device="cpu")], 1 - group.rank(), 0).wait()
            group.recv([data := torch.empty(int(size), dtype=torch.uint8, device="cpu")], 1 - group.rank(), 0).wait()
        return pickle.loads(data.numpy().data)

    @contextmanager
    def _name_peer(self, peer_rank: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankwiseError(
                f"rank {self._group.global_ranks[peer_rank]} did not take part in the transfer of a batch. It has "
                f"died, has stalled for {self._group.timeout:g} s, or has stopped iterating the loader: {error}"
            ) from error


class _RendezvousStore(dist.Store):  # type: ignore[misc, name-defined]
    """gloo exchanges addresses through this. Its keys are the iteration's, and a wait ends if the peer has left."""

    def __init__(self, exchange: ReportExchange, peer_rank: int) -> None:
        super().__init__()
        self._exchange, self._peer_rank = exchange, peer_rank
        self._prefix = "pair/{}/{}".format(*sorted((exchange.group.rank, peer_rank)))

    def set(self, key: str, value: bytes) -> None:
        self._exchange.store.write(f"{self._prefix}/{key}", value)

    def get(self, key: str) -> bytes | None:
        self.wait([key])
        return self._read(key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        self._exchange.wait_until(lambda: None not in map(self._read, keys), "to continue", self._peer_rank)

    def _read(self, key: str) -> bytes | None:
        return self._exchange.store.read(f"{self._prefix}/{key}")


def _serialize_value(value: Any) -> torch.Tensor:
    try:
        return torch.frombuffer(pickle_by_value(value), dtype=torch.uint8)
    except Exception as error:
        raise RankwiseError(f"a batch must be picklable, because it may be sent to another rank: {error}") from error
