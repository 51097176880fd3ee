"""Starting torch's iterator on the items of one iteration.

torch reads a loader's attributes once, when it builds its iterator. So attributes that must differ for one iteration
are replaced only for that moment. This module uses the iterators' private names, which tests/dataloader covers.
"""

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Subset, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from ..coordinator.loader_iteration import LoaderIteration
from ..ipc import BufferedCollate, create_worker_context
from ..rng.epoch_seed import generate_seed
from ..utils.hashing import hash_values
from .failed_samples import SubstitutingDataset, collate_with_failures, initialize_worker
from .sample_seeding import SampleSeeds
from .tensor_fetcher import TensorFetcher, identity_collate, supports_tensor_fetcher


class IndexSamplerProxy:
    """The source of indices for torch's iterator, which keeps this object and calls `iter` on it more than once."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.items: Iterator[Any] | None = None
        self.get_worker_owner: Callable[[], Any] = type(None)  # The iterator that has the persistent workers.

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler) if self.items is None else self.items

    def __len__(self) -> int:
        return len(self.sampler)


@contextmanager
def override_attributes(loader: Any, overrides: dict[str, Any]) -> Iterator[None]:
    originals = {name: getattr(loader, name) for name in (*overrides, "_overridden")}
    vars(loader).update(overrides, _overridden={**originals, **loader._overridden})
    try:
        yield
    finally:
        vars(loader).update(originals)


def get_transport_overrides(loader: Any) -> dict[str, Any]:
    """The key is the attribute behind torch's property `multiprocessing_context`."""
    return {"_DataLoader__multiprocessing_context": create_worker_context(loader)} if loader.num_workers else {}


def uses_torch_iterator(loader: Any, create_iterator: Any) -> bool:
    """Return whether the batches come from torch's own iterator, with no code of a subclass in between."""
    return create_iterator is DataLoader.__iter__ and type(loader)._get_iterator is DataLoader._get_iterator


def get_overrides(loader: Any, iteration: LoaderIteration, create_iterator: Any, *, is_random: bool) -> dict[str, Any]:
    overrides = get_transport_overrides(loader)
    if generator := _create_worker_generator(loader, iteration, is_random=is_random):
        overrides["generator"] = generator
    dataset, collate_fn, is_batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None
    if is_batched and uses_torch_iterator(loader, create_iterator):
        if collate_fn is not default_collate and loader.num_workers:
            overrides["collate_fn"] = collate_fn = BufferedCollate(collate_fn)
        elif collate_fn is default_collate and not loader.worker_init_fn and supports_tensor_fetcher(dataset):
            return overrides | {"dataset": TensorFetcher(dataset), "collate_fn": identity_collate}
    if loader.seed_samples and _ignores_sample_seeds(dataset, split_batches=loader._sharding_options.split_batches):
        overrides["dataset"] = dataset = copy.copy(dataset)
        dataset.__getitems__ = None
    if loader.max_failed_samples:
        overrides["dataset"] = SubstitutingDataset(dataset)
        overrides["collate_fn"] = partial(collate_with_failures, collate_fn)
        overrides["worker_init_fn"] = partial(initialize_worker, loader.worker_init_fn)
    return overrides


def _ignores_sample_seeds(dataset: Any, *, split_batches: bool) -> bool:
    """Return whether `__getitems__` consumes all seeds of a batch before it loads a sample, and must be bypassed.

    A Subset of a Subset does. So does a Hugging Face dataset with a transform, which is a fault only if its batch is
    one rank's slice, and so depends on the world size.
    """
    depth = 0
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset, depth = dataset.dataset, depth + 1
    if not getattr(dataset, "__getitems__", None):
        return depth > 1
    return split_batches and hasattr(dataset, "set_transform") and getattr(dataset, "_format_type", None) == "custom"


def _create_worker_generator(loader: Any, iteration: LoaderIteration, *, is_random: bool) -> torch.Generator | None:
    """torch seeds workers from `loader.generator`, equally on ranks with equal seeds and after a restart.

    Mixing in the rank, the epoch and the position makes their random values differ. The epoch of a fixed order is left
    out, so that seeding before each iteration repeats it, as in torch. A resumed iteration does not advance the
    generator, since the uninterrupted run did so before the checkpoint.
    """
    start = iteration.start
    is_resumed = bool(start.position or start.done)
    salt = iteration.sharder.rank, start.epoch if is_random or is_resumed else 0, start.position
    has_running_workers = loader.persistent_workers and loader._iterator is not None
    if has_running_workers or not (is_resumed or (loader.num_workers and any(salt))):
        return None
    generator = loader.generator or torch.default_generator
    seed = generate_seed(generator.clone_state() if is_resumed else generator)
    return torch.Generator(torch.get_default_device()).manual_seed(hash_values(seed, *salt))


def get_fetch_function(iterator: Any) -> Callable[[], Any]:
    """torch labels each batch for its profiler, which is slower than fetching a small one. Skip that if it is off."""
    if type(iterator) not in (_SingleProcessDataLoaderIter, _MultiProcessingDataLoaderIter):
        return iterator.__next__  # type: ignore[no-any-return]
    fetch_batch, is_profiling = iterator._next_data, torch._C._autograd._profiler_enabled
    return lambda: next(iterator) if is_profiling() else fetch_batch()


def is_raised_by_fetcher(error: BaseException) -> bool:
    """Return whether the dataset or `collate_fn` raised `error`, in this process or in a worker."""
    fetcher_codes = _MapDatasetFetcher.fetch.__code__, ExceptionWrapper.reraise.__code__
    return any(frame.f_code in fetcher_codes for frame, _ in traceback.walk_tb(error.__traceback__))


def count_prefetched(iterator: Any) -> int:
    return len(getattr(iterator, "_task_info", ()))


def attach_seeds(item: Any, iteration: LoaderIteration, seeds: SampleSeeds, *, is_batch: bool) -> Any:
    """`item` is the last one that `iteration` has yielded."""
    block = iteration.batch_log.get_batch(iteration.count_yielded() - 1)
    count, position, offset = len(item) if is_batch else 1, int(block.positions[0]), (block.offsets or [0])[0]
    if block.has_sample_positions:
        sample_seeds = seeds.get_sample_seeds(list(map(int, block.positions)))
    elif position < 0:  # Padding has no position.
        sample_seeds = seeds.get_item_seeds(position - iteration.sharder.rank, 0, count)
    elif iteration.sharder.batch_size or not is_batch:
        sample_seeds = seeds.get_sample_seeds(range(position + offset, position + offset + count))
    else:
        sample_seeds = seeds.get_item_seeds(position, offset, count)
    return seeds.attach_seeds(item, sample_seeds, is_batch=is_batch)
