"""The loader's iterator for an iterable dataset, whose provider loads the batches itself."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, override
from weakref import ref

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ..errors import RankwiseError
from ..iterable.iteration import BatchItem, IterableIteration
from ..iterable.options import LoaderSettings
from ..utils.finalizers import register_finalizer
from .iterator import DataLoaderIterator, fetch_in_training_thread


class IterableDatasetIterator(DataLoaderIterator):
    def __init__(self, loader: Any, create_torch_iterator: Callable[[Any], Iterator[Any]]) -> None:
        super().__init__(loader, create_torch_iterator)
        self._is_batched = True  # An item has one element for each row, also under batch_size=None.
        self._open_sources: list[IterableIteration] = []
        register_finalizer(self, _close_sources, self._open_sources)

    @override
    def __len__(self) -> int:
        return self._coordinator.count(self._sharding_options, "steps")

    @override
    def _fetch_first_batch(self) -> Any:
        loader = self._get_loader()
        if loader is None:
            raise RankwiseError("a state was loaded after this iterator's loader was deleted; build a new loader")
        _close_sources(self._open_sources)
        self._counter.stages.clear()
        self._fetch_batch, self._has_failed = None, False
        loader._coordinator.live.provider.update_settings(LoaderSettings.from_loader(loader))
        iteration = self._start_iteration()
        if isinstance(iteration.source, IterableIteration):
            self._open_sources.append(iteration.source)
        pins_memory = loader.pin_memory and torch.accelerator.is_available()
        take_batch = partial(_take_batch, pins_memory, loader.num_workers > 0)
        self._fetch_batch, self._get_loader = map(take_batch, self._iter_items(iteration)).__next__, ref(loader)
        if not loader.num_workers:
            reason = "an IterableDataset with num_workers=0"
            self._fetch_batch = partial(fetch_in_training_thread, self._coordinator, reason, self._fetch_batch)
        return self._fetch_batch()


def require_torch_iteration(loader_class: type, rankwise_class: type) -> None:
    """Raise for a class between rankwise's loader and torch's that iterates in its own way, which would be bypassed."""
    bases = loader_class.__mro__
    for base in bases[: bases.index(torch.utils.data.DataLoader)]:
        is_bypassed = "_get_iterator" in vars(base) or (
            "__iter__" in vars(base) and not issubclass(base, rankwise_class)
        )
        if is_bypassed:
            raise TypeError(
                f"{base.__name__} has its own iterator, which rankwise cannot use for an IterableDataset; "
                "build a rankwise.DataLoader with its dataset and collate_fn instead"
            )


def _take_batch(pins_memory: bool, has_workers: bool, item: BatchItem) -> Any:
    """torch's thread has pinned a batch from this rank's worker processes. It has no public function for the others."""
    rank_batch = item.take_batch()
    is_pinned = has_workers and rank_batch.is_local
    return pin_memory(rank_batch.batch) if pins_memory and not is_pinned else rank_batch.batch


def _close_sources(sources: list[IterableIteration]) -> None:
    while sources:
        sources.pop().close()
