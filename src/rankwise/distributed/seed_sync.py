"""Synchronize one loader's seed, or its whole index stream, with its counterparts on the other ranks."""

from collections.abc import Callable
from itertools import count
from typing import Any

from ..errors import RankwiseError
from ..index_stream import IndexStream
from ..utils.hashing import hash_values
from .broadcast import receive_stream, send_stream
from .context import DistributedContext, get_distributed_context
from .loader_ids import MAX_ID_REUSES, LoaderId, LoaderSignature
from .topology import Topology, get_default_world_size

_MAX_TRACKED_EPOCHS = 64
_loader_indices = count(1)


class SeedSync:
    def __init__(self, topology: Topology, seed: int | None, generated_seed: int, signature: LoaderSignature) -> None:
        """If `seed` is None, all ranks use rank 0's `generated_seed`."""
        self._topology = topology
        self._seed, self._generated_seed = seed, generated_seed
        self._needs_sync = seed is None  # Stays True after a load, because other ranks may be waiting for the seed.
        is_single_rank = topology.explicit_world_size == 1
        self.signature = signature if is_single_rank else signature._replace(loader_index=next(_loader_indices))
        self._loader_id: LoaderId | None = None
        self._lost_id_count = 0
        self._broadcast_counts = dict[int, int]()  # By epoch, for recent epochs.
        self.is_being_read: Callable[[], bool] = bool

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps a seed that is already synchronized, and otherwise acquires its own loader ID."""
        synced_state = {"_seed": self.get_seed(), "_needs_sync": False} if self._owned_id else {}
        return {**vars(self), **synced_state, "_loader_id": None, "_broadcast_counts": {}, "is_being_read": bool}

    def get_context(self) -> DistributedContext | None:
        """Return None for a loader that is local to this process."""
        return None if self._topology.explicit_world_size == 1 else get_distributed_context()

    @property
    def has_explicit_seed(self) -> bool:
        return self._seed is not None

    def replace_seed(self, seed: int | None) -> int | None:
        """Set the explicit seed, and return the previous one."""
        previous_seed, self._seed = self._seed, seed
        return previous_seed

    def get_seed(self, *, starts_iteration: bool = False) -> int:
        """Return the seed of all ranks. A rank without an explicit seed may wait for rank 0."""
        context = self.get_context() if self._needs_sync else None
        if context:
            loader_id = self._acquire_id(context, starts_iteration=starts_iteration)
            if not loader_id.is_seed_synced or (loader_id.seed is None and self._seed is None):
                proposed_seed = self._generated_seed if self._seed is None else self._seed
                context.loader_ids.sync_seed(
                    loader_id,
                    proposed_seed,
                    self.signature,
                    needs_seed=self._seed is None,
                    is_first_in_group=self._topology.is_first_in_group(),
                )
                # If another loader reuses this ID and its seed, this loader must propose a different seed.
                self._generated_seed = hash_values(self._generated_seed) % 2**53
        if self._seed is not None:
            return self._seed
        if self._loader_id and self._loader_id.seed is not None:
            return self._loader_id.seed
        topology = self._topology
        is_local = topology.explicit_world_size == 1 and (get_default_world_size() > 0 or topology.is_default)
        is_simulated = topology.explicit_rank is not None and not is_local
        return 0 if is_simulated else self._generated_seed

    def finalize_loader_id(self) -> None:
        """Prevent reuse of the ID. Call this at an iteration's second batch, and when a state records the seed."""
        if (loader_id := self._owned_id) and (context := self.get_context()):
            context.loader_ids.finalize_id(loader_id)

    def _acquire_id(self, context: DistributedContext, *, starts_iteration: bool) -> LoaderId:
        loader_id = self._owned_id
        if loader_id is None or starts_iteration:
            self._lost_id_count += loader_id is None and self._loader_id is not None
            is_final = self._lost_id_count >= MAX_ID_REUSES
            self._loader_id = loader_id = context.loader_ids.acquire_id(
                self.signature.signature_hash, self, loader_id, starts_iteration=starts_iteration and not is_final
            )
            if is_final:
                context.loader_ids.finalize_id(loader_id)
        return loader_id

    @property
    def _owned_id(self) -> LoaderId | None:
        """None before the first use, and after another loader has reused the ID."""
        return self._loader_id if self._loader_id and self._loader_id.get_owner() is self else None

    def broadcast_stream(self, epoch: int, open_stream: Callable[[], IndexStream]) -> IndexStream:
        """Return rank 0's index stream. Only rank 0 iterates the sampler, and it never blocks."""
        context = self.get_context()
        if context is None:
            if self._topology.get_rank_and_world_size()[1] > 1:
                raise RankwiseError("sync='broadcast' needs a process group. Call init_process_group first.")
            return open_stream()
        broadcast_count = self._broadcast_counts.pop(epoch, 0) + 1
        self._broadcast_counts = dict(
            [*self._broadcast_counts.items(), (epoch, broadcast_count)][-_MAX_TRACKED_EPOCHS:]
        )
        key_prefix = f"stream/{self._acquire_id(context, starts_iteration=True)}/{epoch}/{broadcast_count}"
        if context.store.rank == 0:
            return send_stream(context.store, key_prefix, open_stream)
        return receive_stream(context.store, key_prefix, f"epoch {epoch} of {self.signature.summary}")
