"""The loader's iterator, which counts the batches that reach the training loop."""

import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import Any, override
from weakref import ref

import torch
from torch.utils.data import default_collate

from ..coordinator import call_stack
from ..coordinator.coordinator import LoaderCoordinator
from ..coordinator.loader_iteration import LoaderIteration
from ..errors import RankwiseError
from ..progress.batch_counter import BatchCounter
from ..results.batch_log import BatchLog
from ..utils.pickling import ProcessLocalIterator
from . import torch_internals
from .failed_samples import BatchWithFailures, record_failures
from .sample_seeding import SampleSeeds, preserve_global_rng_states
from .torch_internals import IndexSamplerProxy


class DataLoaderIterator(ProcessLocalIterator):
    """Starts the iteration, torch's iterator and the workers at the first `next`, and again after a load."""

    def __init__(self, loader: Any, create_torch_iterator: Callable[[Any], Iterator[Any]]) -> None:
        self._coordinator: LoaderCoordinator = loader._coordinator
        self._proxy: IndexSamplerProxy = loader._index_sampler
        self._sharding_options, self._move_batch = loader._sharding_options, loader._framework_hooks.move_batch
        # Strong only until the first batch. A subclass may store its iterator, and a cycle would keep workers alive.
        self._get_loader: Callable[[], Any] = lambda: loader
        self._create_torch_iterator = create_torch_iterator
        self._loader_name, self._is_batched = type(loader).__name__, loader.batch_sampler is not None
        self._dataset_name, self._max_failed_samples = type(loader.dataset).__name__, loader.max_failed_samples
        self._epochs = self._coordinator.live.epochs
        self._counter = BatchCounter(self, self._epochs)
        self._torch_iterator: Any = None
        self._fetch_batch: Callable[[], Any] | None = None
        self._newest: LoaderIteration | None = None
        self._has_failed = False
        self._is_collated = loader.collate_fn is default_collate and self._is_batched
        self._epochs.expect_iteration(self)

    def __len__(self) -> int:
        return len(self._proxy)

    def __bool__(self) -> bool:
        return True

    @property
    def is_open(self) -> bool:
        return any(not (it.exhausted_stage_count or it.is_cancelled) for it, _ in self._counter.stages)

    @override
    def __next__(self) -> Any:
        try:
            if self._fetch_batch is None or (self._newest and self._newest.is_cancelled):
                batch = self._fetch_first_batch()
            else:
                batch = self._fetch_batch()
        except StopIteration as error:
            if torch_internals.is_raised_by_fetcher(error):
                self._record_failure()
                raise RankwiseError(
                    f"the dataset {self._dataset_name} or collate_fn raised StopIteration while loading a batch, which "
                    "would end the epoch early on this rank only. Look for a call of next() on an exhausted iterator."
                ) from error
            self._finish_iterations()
            raise
        except BaseException:
            self._record_failure()
            raise
        if self._has_failed:
            self._count_failed_batches()
        iteration = self._counter.count_batch()
        if iteration is None:
            return self._accept_unrequested_batch(batch)
        if type(batch) is BatchWithFailures:
            batch = self._accept_failures(batch, iteration)
        if self._epochs.record_read(iteration) and iteration.is_beyond_first_batch:
            iteration.require_distinct_batches()
        if self._move_batch:
            batch = self._move_batch(batch)
        if self._is_collated and type(batch) is not torch.Tensor:
            iteration.batch_log.record_collated(batch)
        count = iteration.stage_counts[0]
        if count >= iteration.next_check_batch_count or count == iteration.item_count:
            iteration.check(count, is_end=count == iteration.item_count)
        return batch

    def _fetch_first_batch(self) -> Any:
        loader, proxy = self._get_loader(), self._proxy
        if loader is None:
            raise RankwiseError("a state was loaded after this iterator's loader was deleted; build a new loader")
        self._counter.stages.clear()
        self._torch_iterator, self._fetch_batch, self._has_failed = None, None, False
        seeds_in_process = loader.seed_samples and not loader.num_workers
        if seeds_in_process:
            _require_training_thread(self._coordinator)
        worker_overrides: dict[str, Any] = {}
        if loader.persistent_workers:
            other = proxy.get_worker_owner()
            if other and other.is_open:  # torch would take the workers away from that iterator.
                worker_overrides = {"persistent_workers": False, "_iterator": None}
            else:
                proxy.get_worker_owner = ref(self)
        iteration = self._start_iteration()
        with torch_internals.override_attributes(loader, worker_overrides):
            overrides = torch_internals.get_overrides(
                loader, iteration, self._create_torch_iterator, is_random=self._coordinator.is_random
            )
            proxy.items = self._iter_items(iteration)
            if loader.seed_samples:
                proxy.items = self._attach_seeds(proxy.items, in_workers=loader.num_workers > 0)
            try:
                with torch_internals.override_attributes(loader, overrides):
                    self._torch_iterator, self._get_loader = self._create_torch_iterator(loader), ref(loader)
                    self._fetch_batch = torch_internals.get_fetch_function(self._torch_iterator)
                    if seeds_in_process:
                        fetch_batch = preserve_global_rng_states(self._fetch_batch)
                        self._fetch_batch = partial(_fetch_in_training_thread, self._coordinator, fetch_batch)
                    return self._fetch_batch()
            finally:
                proxy.items = None

    def _start_iteration(self) -> LoaderIteration:
        stack, batch_log = call_stack.inspect_call_stack(None), BatchLog(batched=self._is_batched)
        self._newest = self._coordinator.start_iteration(self._sharding_options, stack, self, self._counter, batch_log)
        return self._newest

    def _iter_items(self, iteration: LoaderIteration) -> Iterator[Any]:
        return chain.from_iterable(iteration.iter_item_chunks(runs_checks=False))

    def _attach_seeds(self, items: Iterator[Any], *, in_workers: bool) -> Iterator[Any]:
        counter, is_batch = self._counter, self._is_batched
        get_seeds = lru_cache(1)(lambda epoch_seed: SampleSeeds(epoch_seed, in_workers=in_workers))

        def attach_seeds(item: Any) -> Any:
            iteration = counter.stages[-1][0]
            return torch_internals.attach_seeds(item, iteration, get_seeds(iteration.epoch_seed), is_batch=is_batch)

        return map(attach_seeds, items)

    def _count_unreturned_batches(self) -> int:
        """Return the batches that torch has finished with and did not return. A timeout leaves its batch pending."""
        return self._counter.count_buffered() - torch_internals.count_prefetched(self._torch_iterator)

    def _record_failure(self) -> None:
        self._has_failed = True
        for iteration, _ in self._counter.stages:
            if iteration.count_yielded() > iteration.stage_counts[0]:
                is_tracked = len(iteration.stage_counts) > 1  # The training loop is then at an earlier batch.
                iteration.failed_batch_count = 0 if is_tracked else max(self._count_unreturned_batches(), 0)
                return

    def _count_failed_batches(self) -> None:
        """A batch that raised counts as consumed once the training loop continues after it."""
        self._has_failed = False
        for iteration, _ in self._counter.stages:
            iteration.failed_batch_count = 0
        for _ in range(self._count_unreturned_batches() - 1):
            if (failed := self._counter.count_batch()) and self._is_collated:
                failed.batch_log.record_collated(None)

    def _accept_failures(self, result: BatchWithFailures, iteration: LoaderIteration) -> Any:
        try:
            record_failures(
                result.failures, iteration.batch_log, iteration.stage_counts[0] - 1, self._max_failed_samples
            )
        except RankwiseError:
            iteration.stage_counts[0] -= 1  # The batch does not reach the training loop, so a resume repeats it.
            self._record_failure()
            raise
        return result.batch

    def _accept_unrequested_batch(self, batch: Any) -> Any:
        """A subclass has yielded a batch whose indices it did not get from rankwise."""
        if not any(iteration.count_yielded() for iteration, _ in self._counter.stages):
            raise RankwiseError(
                f"{self._loader_name} does not read its batches from its sampler now, perhaps because it began in "
                "__init__, so every rank would get all the data; make it a subclass of rankwise.DataLoader instead"
            )
        self._counter.stages[-1][0].consumer.unknown_buffer_name = self._loader_name
        return self._move_batch(batch) if self._move_batch else batch

    def _finish_iterations(self) -> None:
        if self._counter.count_buffered() and not self._has_failed and self._newest:  # A subclass omitted batches.
            self._newest.consumer.unknown_buffer_name = self._loader_name
        self._newest = None  # An exhausted iterator stays so after a load.
        for iteration, _ in self._counter.stages:
            if not iteration.exhausted_stage_count:
                if self._has_failed:
                    iteration.stage_counts[0], iteration.failed_batch_count = iteration.count_yielded(), 0
                iteration.exhausted_stage_count = 1
                self._epochs.record_read(iteration)
                iteration.finish()


def _require_training_thread(coordinator: LoaderCoordinator) -> None:
    if coordinator.live.prefetch.is_in_prefetch_thread():
        raise RankwiseError(
            f"seed_samples=True would seed the global RNGs in the thread {threading.current_thread().name!r} while "
            "the training loop uses them; pass num_workers=1 or more. If this thread is the training loop, build the "
            "loader in it."
        )


def _fetch_in_training_thread(coordinator: LoaderCoordinator, fetch_batch: Callable[[], Any]) -> Any:
    """A prefetch thread may be taken for the training loop's until `track` is called."""
    _require_training_thread(coordinator)
    return fetch_batch()


class WrappedSamplerIterator(DataLoaderIterator):
    """For a loader whose batch sampler has been wrapped, as by a subclass that repeats it to keep its workers."""

    @override
    def _iter_items(self, iteration: LoaderIteration) -> Iterator[Any]:
        # torch's iterator holds the items, and must not keep this iterator alive.
        return _iter_wrapper_items(self._proxy.sampler, self._coordinator, self._counter, [iteration], ref(self))


def _iter_wrapper_items(
    wrapper: Any,
    coordinator: LoaderCoordinator,
    counter: BatchCounter[LoaderIteration],
    unread_iterations: list[LoaderIteration],
    get_iterator: Callable[[], Any],
) -> Iterator[Any]:
    """Each iteration that `wrapper` makes over the batch sampler inside it belongs to `counter`."""
    items, item_count = None, 0

    def start_iteration() -> LoaderIteration:
        nonlocal item_count
        item_count = 0
        if unread_iterations:
            return unread_iterations.pop()
        iteration: LoaderIteration = get_iterator()._start_iteration()
        return iteration

    while True:
        coordinator.live.start_wrapped_iteration = start_iteration
        try:
            items = iter(wrapper) if items is None else items
            item = next(items)
        except StopIteration:
            return
        finally:
            coordinator.live.start_wrapped_iteration = None
        item_count += 1
        if counter.newest and counter.newest.count_yielded() != item_count:
            counter.newest.consumer.unknown_buffer_name = type(wrapper).__name__
        yield item
