"""Match a loader with its counterparts on the other ranks, and give them one seed.

A `LoaderId` is a hash of the loader's signature and its ordinal among the loaders with that hash. A loader that only
some ranks build therefore does not change the ID of a loader with another signature. An ID is assigned at first use,
and is provisional until an iteration reads a second batch. Until then, another loader with the same signature can
reuse the ID and its seed, so that a single-batch iteration on one rank does not advance that rank's ordinals.
After `MAX_ID_REUSES` reuses in a row, the program evidently builds a loader for each batch, and reuse stops.
"""

import logging
import marshal
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch.distributed as dist

from ..utils.hashing import hash_values
from ..utils.wait_logging import WAIT_LOG_INTERVAL_SECONDS
from . import process_groups
from .store import RankStore

SINGLE_RANK_ADVICE = (
    "If only one rank reads a rankwise loader or sampler, pass it num_replicas=1, and neither group= nor rank=."
)
_LATEST_SEED_KEY = "seed/latest"
_MIN_FALLBACK_DELAY_SECONDS = 0.5
MAX_ID_REUSES = 2


def are_sizes_close(first_size: int, second_size: int) -> bool:
    return min(first_size, second_size) >= 0.9 * max(first_size, second_size)


class LoaderSignature(NamedTuple):
    """The properties of a loader that are known without calling user code."""

    summary: str  # Also used in error messages.
    dataset_type: str
    sizes: list[int]
    loader_index: int  # In order of construction. Only a heuristic, because ranks can build different loaders.

    @property
    def signature_hash(self) -> str:
        return f"{hash_values(self.summary, self.dataset_type, self.sizes):016x}"

    def is_similar_to(self, other: "LoaderSignature") -> bool:
        # A sampler that has filled a cache on one rank has more sizes there. The first two belong to the loader.
        sizes = self.sizes if len(self.sizes) == len(other.sizes) else self.sizes[:2]
        return (
            self.summary == other.summary
            and self.loader_index <= other.loader_index
            and all(map(are_sizes_close, sizes, other.sizes))
        )


class LoaderIdOwner(Protocol):
    def is_being_read(self) -> bool: ...


@dataclass(eq=False)
class LoaderId:
    signature_hash: str
    ordinal: int
    get_owner: Callable[[], Any]
    seed: int | None = None
    is_seed_synced: bool = False  # This rank has published, received or released the seed.
    reuse_count: int = 0

    def __str__(self) -> str:
        return f"{self.signature_hash}#{self.ordinal}"


class LoaderIdRegistry:
    def __init__(self, store: RankStore) -> None:
        self._store = store
        self._id_counts = Counter[str]()
        self._provisional_ids: list[LoaderId] = []
        self._last_fallback_seed: int | None = None

    def acquire_id(
        self, signature_hash: str, owner: LoaderIdOwner, current_id: LoaderId | None, *, starts_iteration: bool
    ) -> LoaderId:
        """Return the lowest provisional ID that is available, or else `current_id` or a new ID.

        An ID is available if its loader was freed or, with `starts_iteration`, if its loader is not being read.
        """
        for loader_id in self._provisional_ids:
            if loader_id is current_id:
                return current_id
            if (previous_owner := loader_id.get_owner()) is None:
                is_available = loader_id.reuse_count < MAX_ID_REUSES
            else:
                is_available = starts_iteration and not previous_owner.is_being_read()
            is_replaceable = current_id is None or current_id in self._provisional_ids
            if loader_id.signature_hash == signature_hash and is_available and is_replaceable:
                loader_id.get_owner = ref(owner)
                loader_id.reuse_count += previous_owner is None
                if current_id:
                    current_id.get_owner = type(None)
                return loader_id
        if current_id is None:
            self._id_counts[signature_hash] += 1
            # A new ID follows an exhausted one only if the loaders are single-use, so it is not reusable either.
            is_single_use = any(
                other.signature_hash == signature_hash and not other.get_owner() for other in self._provisional_ids
            )
            current_id = LoaderId(signature_hash, self._id_counts[signature_hash], ref(owner))
            current_id.reuse_count = MAX_ID_REUSES if is_single_use else 0
            reusable_ids = (
                loader_id
                for loader_id in self._provisional_ids
                if loader_id.get_owner() or loader_id.reuse_count < MAX_ID_REUSES
            )
            self._provisional_ids = [*reusable_ids, current_id]
        return current_id

    def finalize_id(self, loader_id: LoaderId) -> None:
        self._provisional_ids = [other for other in self._provisional_ids if other is not loader_id]

    def sync_seed(
        self,
        loader_id: LoaderId,
        proposed_seed: int,
        signature: LoaderSignature,
        *,
        needs_seed: bool,
        is_first_in_group: bool = False,
    ) -> None:
        """Set `loader_id.seed` to rank 0's `proposed_seed`. Another rank waits for it only if it `needs_seed`.

        Every group prefers rank 0's seed, because tensor-parallel and pipeline-parallel peers are in different groups
        and must read the same batches. If rank 0 has no such loader, the rank that `is_first_in_group` provides it.
        """
        store, key = self._store, f"seed/{loader_id}"
        if store.rank == 0 and not loader_id.is_seed_synced:
            seed = self._adopt_latest_seed(signature, is_overdue=True) if needs_seed else None
            loader_id.seed = self._publish_seed(loader_id, signature, proposed_seed if seed is None else seed)
        elif needs_seed and loader_id.seed is None:
            timeout = process_groups.get_timeout(dist.group.WORLD)
            delay_seconds = min(WAIT_LOG_INTERVAL_SECONDS, timeout / 4)

            def find_fallback_seed(elapsed_seconds: float) -> bytes | None:
                is_overdue = elapsed_seconds > delay_seconds
                if elapsed_seconds < _MIN_FALLBACK_DELAY_SECONDS and not is_overdue:
                    return None
                # Whichever seed is written to `key` first is final, even if rank 0 reaches this loader later.
                if (seed := self._adopt_latest_seed(signature, is_overdue=is_overdue)) is not None:
                    return store.write_once(key, str(seed).encode())
                if is_first_in_group and (is_overdue or self._is_latest_publisher()):
                    return str(self._publish_seed(loader_id, signature, proposed_seed)).encode()
                return None

            advice = f"With an explicit seed= there is no wait. {SINGLE_RANK_ADVICE}"
            description = f"the seed of {signature.summary}"
            loader_id.seed = int(store.wait(key, description, advice, timeout, find_fallback_seed))
        if not loader_id.is_seed_synced:
            store.release_key(key, store.world_size)
        loader_id.is_seed_synced = True

    def _publish_seed(self, loader_id: LoaderId, signature: LoaderSignature, proposed_seed: int) -> int:
        seed = int(self._store.write_once(f"seed/{loader_id}", str(proposed_seed).encode()))
        self._store.write(_LATEST_SEED_KEY, marshal.dumps([self._store.rank, loader_id.ordinal, seed, *signature], 2))
        if self._store.rank:  # Rank 0 can adopt this seed and publish it again for a loader of its own.
            self._last_fallback_seed = seed
        return seed

    def _is_latest_publisher(self) -> bool:
        entry = self._store.read(_LATEST_SEED_KEY)
        return entry is not None and marshal.loads(entry)[0] == self._store.rank

    def _adopt_latest_seed(self, signature: LoaderSignature, *, is_overdue: bool) -> int | None:
        """Return the latest published seed if it is for a loader that this rank does not have.

        The two can be the same loader with different lengths, which the consistency check reports once both are
        iterated. They can also be the input and label loaders of a pipeline, which need one seed.
        """
        if (entry := self._store.read(_LATEST_SEED_KEY)) is None:
            return None
        remote_rank, ordinal, seed, *signature_fields = marshal.loads(entry)
        remote_signature = LoaderSignature(*signature_fields)
        is_known = self._id_counts[remote_signature.signature_hash] >= ordinal or seed == self._last_fallback_seed
        if remote_rank == self._store.rank or is_known or not (is_overdue or signature.is_similar_to(remote_signature)):
            return None
        self._last_fallback_seed = seed
        logging.getLogger("rankwise").warning(
            "rankwise: rank %d has %s with sizes %s, and uses the seed of rank %d's loader with sizes %s",
            *(self._store.rank, signature.summary, signature.sizes, remote_rank, remote_signature.sizes),
        )
        return int(seed)
