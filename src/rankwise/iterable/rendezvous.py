"""Matching an iteration with its counterparts on the other ranks."""

import math
from collections import Counter
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ..distributed import process_groups
from ..distributed.context import get_distributed_context
from ..distributed.scoped_store import ScopedStore
from ..distributed.store import RankStore, StoreClosedError
from ..distributed.topology import Topology
from ..errors import RanksDisagreeError, RankwiseError
from ..utils.hashing import hash_values
from .report_exchange import RankGroup, ReportExchange

# For each loader, its iterations that have continued beyond the first step. These involve all ranks.
_iteration_counts = WeakKeyDictionary[RankStore, Counter[str]]()


class Rendezvous:
    """Equal `description`s of one loader are the same iteration, until one of its iterations is committed."""

    def __init__(self, topology: Topology, loader_name: str, description: str) -> None:
        self._store, self.group = _connect_ranks(topology)
        self._description = description
        self._loader_key = f"iterable/{hash_values(loader_name, self.group.global_ranks):016x}"
        self._counts = _iteration_counts.setdefault(self._store, Counter())
        self._key = f"{self._loader_key}/{self._counts[self._loader_key]}"
        self.identity = self._store, self._key, description

    def create_exchange(self, iteration_name: str) -> ReportExchange:
        self._store.join_current_attempt()
        store = ScopedStore(self._store, f"{self._key}/{hash_values(self._description):016x}", self.group.size)
        exchange = ReportExchange(store, self.group, iteration_name)
        exchange.check_conflict = partial(_raise_conflict, self._store, self._key)
        return exchange

    def commit_iteration(self) -> None:
        """Raise if another rank has continued with another iteration, since each would wait for the other."""
        self._counts[self._loader_key] += 1
        local_value = f"rank {self._store.rank} has {self._description}"
        with suppress(StoreClosedError):  # This rank may already have all that it needs.
            remote_value = self._store.write_once(self._key, local_value.encode()).decode()
            if remote_value.partition(" has ")[2] != self._description:
                message = (
                    f"the ranks read an iterable dataset differently: {remote_value}, but {local_value}. Pass the same "
                    "arguments, call set_epoch with the same epoch, and load the same state on every rank."
                )
                self._store.write(f"{self._key}/conflict", message.encode())
                raise RanksDisagreeError(message)
            self._store.release_key(self._key, self.group.size)


def _raise_conflict(store: RankStore, key: str) -> None:
    if message := store.read(f"{key}/conflict"):
        raise RanksDisagreeError(message.decode())


def _connect_ranks(topology: Topology) -> tuple[RankStore, RankGroup]:
    rank, world_size = topology.get_rank_and_world_size()
    if world_size == 1:
        store = RankStore(dist.HashStore(), 0, 1, outlives_job=False)  # type: ignore[attr-defined]
        return store, RankGroup(0, (0,), math.inf)
    group, context = topology.get_group(), get_distributed_context()
    if group is None or context is None:
        raise RankwiseError(
            f"the ranks of an iterable dataset exchange batches, but there is no process group of these {world_size} "
            "ranks; call init_process_group, and pass group= instead of num_replicas and rank"
        )
    group_ranks = tuple(dist.get_process_group_ranks(group))
    return context.store, RankGroup(rank, group_ranks, process_groups.get_timeout(group))
