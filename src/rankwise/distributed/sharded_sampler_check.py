"""Verify that a sampler with rank attributes really yields a different shard on each rank.

A loader does not shard such a sampler. If it stores the rank only for logging, every rank trains on the same samples.
Each rank publishes a checksum of its first items, and compares it with the previous rank's without blocking.
"""

import marshal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ..errors import RanksDisagreeError
from ..sampler_state.introspection import ShardedSamplerInfo
from ..utils.checksums import compute_checksum
from ..utils.hashing import hash_values
from ..utils.iterators import prevent_restart
from ..utils.pickling import ProcessLocalChain
from .context import DistributedContext, get_distributed_context
from .dataset_check import compute_dataset_fingerprint
from .store import StoreClosedError

_COMPARED_ITEM_COUNT = 4
_CHECK_INTERVALS = (4, 8, 32, 256)  # The numbers of items between two reads of the store.


class _ShardSummary(NamedTuple):
    sampler_rank: int
    # Of the items, the dataset and the number of earlier checks. A sampler that is seeded with `epoch + rank` repeats
    # another rank's items in a different epoch.
    checksum: int


class ShardCheckingSampler:
    """Yields the items of `sampler`, and checks the first iteration that has enough of them."""

    def __init__(self, sampler: Any, info: ShardedSamplerInfo, dataset: Any) -> None:
        self._sampler, self._info, self._dataset = sampler, info, dataset
        self._is_checked = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        iterator, context = iter(self._sampler), None if self._is_checked else get_distributed_context()
        return ProcessLocalChain.from_iterable(self._iter_chunks(iterator, context)) if context else iterator

    def _iter_chunks(self, iterator: Iterator[Any], context: DistributedContext) -> Iterator[Iterable[Any]]:
        iterator = prevent_restart(iterator)
        item_checksums = []
        for item in islice(iterator, _COMPARED_ITEM_COUNT):
            item_checksums.append(compute_checksum([item]))
            yield (item,)
        if len(set(item_checksums)) == _COMPARED_ITEM_COUNT:  # Correct shards of fewer distinct items can be equal.
            self._is_checked = True
            store, fingerprint = context.store, compute_dataset_fingerprint(self._dataset)
            checksum = hash_values(item_checksums, repr(fingerprint), next(context.sampler_check_counter))
            sampler_rank, remote_rank = int(self._info.rank_and_world_size[0]), (store.rank - 1) % store.world_size
            with suppress(StoreClosedError):
                store.write(f"shards/{store.rank}", marshal.dumps((sampler_rank, checksum)))
            for item_count in _CHECK_INTERVALS:  # The other rank may be behind.
                yield islice(iterator, item_count)
                if (summary := _read_summary(context, remote_rank)) and summary.checksum == checksum:
                    if summary.sampler_rank != sampler_rank:  # Tensor-parallel peers have the same rank.
                        _report_equal_shards(self._info, store.rank, remote_rank, is_certain=bool(fingerprint))
                    break
        yield iterator


def _read_summary(context: DistributedContext, rank: int) -> _ShardSummary | None:
    with suppress(StoreClosedError):
        if data := context.store.read(f"shards/{rank}"):
            return _ShardSummary(*marshal.loads(data))
    return None


def _report_equal_shards(info: ShardedSamplerInfo, rank: int, remote_rank: int, *, is_certain: bool) -> None:
    """Without a dataset fingerprint, equal indices can be different samples of rank-local datasets."""
    message = (
        f"{type(info.sampler).__name__} has the attributes {info.rank_name} and {info.world_size_name}, so rankwise "
        f"does not shard it, but ranks {rank} and {remote_rank} yield the same items. If it does not shard itself, "
        f"build it with {info.rank_name}=0 and {info.world_size_name}=1, or remove those attributes."
    )
    if is_certain:
        raise RanksDisagreeError(message)
    warnings.warn(f"{message} Ignore this warning if each rank has its own dataset.", stacklevel=1)
