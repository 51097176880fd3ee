"""The distributed state of this process, which lives as long as the default process group."""

import os
import threading
import weakref
from contextlib import suppress
from itertools import count
from typing import Any

import torch.distributed as dist

from . import process_groups
from .consistency_check import ConsistencyChecker
from .loader_ids import LoaderIdRegistry
from .store import RankStore, StoreClosedError

_contexts: "weakref.WeakKeyDictionary[dist.ProcessGroup, DistributedContext | None]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class DistributedContext:
    def __init__(self, store: RankStore, world_key: str) -> None:
        self.store, self._world_key = store, world_key
        self.loader_ids = LoaderIdRegistry(store)
        self.sampler_check_counter = count()
        self._checkers: dict[tuple[int, ...], ConsistencyChecker] = {}
        self._owner_pid = os.getpid()

    def get_checker(self, group: Any) -> ConsistencyChecker:
        group_ranks = tuple(dist.get_process_group_ranks(group))
        if group_ranks not in self._checkers:
            self._checkers[group_ranks] = ConsistencyChecker(self.store, group_ranks)
        return self._checkers[group_ranks]

    def close(self) -> None:
        """Run the last checks and release the store, so that a remaining loader does not keep its server alive."""
        if os.getpid() == self._owner_pid:
            with suppress(StoreClosedError):
                for checker in self._checkers.values():
                    checker.close({self._world_key: self.store.count_collectives()})
                self.store.leave_attempt()
        self.store.close()


def get_distributed_context() -> DistributedContext | None:
    """Return the context of the default process group, or None if there are no other ranks, as with a fake backend."""
    world = dist.group.WORLD if dist.is_available() else None
    if world is None:
        return None
    with _lock:  # Two threads can make the first call together, and a rank must join the store only once.
        return _contexts[world] if world in _contexts else _contexts.setdefault(world, _create_context(world))


def _create_context(world: Any) -> DistributedContext | None:
    if world.size() == 1 or dist.get_backend() == "fake":
        return None
    store = RankStore(
        process_groups.get_default_store(),
        world.rank(),
        world.size(),
        outlives_job=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        count_collectives=process_groups.create_collective_counter(world),
    )
    context = DistributedContext(store, process_groups.get_group_key(world))
    weakref.finalize(world, context.close)
    return context
