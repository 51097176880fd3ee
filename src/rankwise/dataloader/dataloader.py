"""rankwise.DataLoader, which is torch's loader reading this rank's shard of one index stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from itertools import filterfalse
from typing import Any

import torch
import torch.utils.data
from torch.utils.data import BatchSampler, Dataset, IterableDataset

from ..coordinator.batch_results import BatchResults
from ..coordinator.call_stack import ShardedMixin, find_caller_instance, is_accelerate_skipping_batches
from ..coordinator.coordinator import LoaderCoordinator
from ..coordinator.framework_hooks import FrameworkHooksMixin
from ..coordinator.iterable_options import create_iterable_coordinator, refuse_iterable_options
from ..coordinator.options import (
    DistributionOptions,
    create_coordinator,
    format_single_process_advice,
    is_for_one_replica,
)
from ..distributed.sharded_sampler_check import ShardCheckingSampler
from ..distributed_sampler import ShardedSampler
from ..errors import RankwiseError
from ..results.batch_log import FailedSample
from ..sampler_state.introspection import ShardedSamplerInfo, find_nested_samplers, find_sharded_samplers
from ..sharding.options import ShardingOptions
from ..utils.compilation import exclude_from_compilation
from ..utils.pickling import ProcessLocalChain
from ..utils.validation import validate_integer
from .failed_samples import validate_max_failed_samples
from .iterable_iterator import IterableDatasetIterator, require_torch_iteration
from .iterator import DataLoaderIterator, WrappedSamplerIterator
from .optimizer_steps import OptimizerStep, iter_optimizer_steps
from .sampler_coverage import warn_about_unreachable_samples
from .sampler_views import BatchesView, ItemsView, SamplesView
from .step_skipping import count_remaining_steps, skip_steps
from .torch_internals import IndexSamplerProxy, get_transport_overrides, override_attributes, uses_torch_iterator


class DataLoader[T](ShardedMixin, FrameworkHooksMixin, torch.utils.data.DataLoader[T]):
    """torch's DataLoader for any number of ranks. Pass the sampler written for one process.

        loader = DataLoader(dataset, batch_size=32, sampler=sampler)

    Each rank gets whole batches. docs/reference.md describes the options.
    """

    _coordinator: LoaderCoordinator | None = None  # None if the sampler does its own sharding.
    _checking_sampler: ShardCheckingSampler | None = None
    max_failed_samples = 0
    _overridden: Mapping[str, Any] = {}  # The original values of attributes that are replaced while workers start.

    def __init__(
        self,
        dataset: Dataset[T],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        *args: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
        seed_samples: bool = False,
        split_batches: bool = False,
        tail: str | None = None,
        layout: str = "interleaved",
        cost: Any = None,
        group: Any = None,
        sync: str = "verify",
        num_logical_workers: int | None = None,
        dataset_is_sharded: bool = False,
        shuffle_window_size: int | None = None,
        max_failed_samples: int = 0,
        strict_resume: bool = True,
        **kwargs: Any,
    ) -> None:
        batch_size = None if batch_size is None else validate_integer("batch_size", batch_size)
        if shuffle and isinstance(dataset, IterableDataset):
            raise ValueError(
                "shuffle=True needs indices, which an IterableDataset does not have; pass shuffle_window_size=N to "
                "shuffle each N consecutive samples, and shuffle the order of the data files in the dataset"
            )
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, *args, **kwargs)
        options = DistributionOptions(
            num_replicas=num_replicas,
            rank=rank,
            seed=seed,
            split_batches=split_batches,
            tail=tail,
            layout=layout,
            cost=cost,
            group=group,
            sync=sync,
            num_logical_workers=num_logical_workers,
            dataset_is_sharded=dataset_is_sharded,
            shuffle_window_size=shuffle_window_size,
        )
        self._distribute(options, seed_samples, max_failed_samples, strict_resume)

    def _distribute(
        self,
        options: DistributionOptions,
        seed_samples: bool = False,
        max_failed_samples: int = 0,
        strict_resume: bool = True,
    ) -> None:
        """Convert a loader that torch has initialized for one process into one for this rank."""
        if not self.in_order:
            raise ValueError(
                "with in_order=False the consumed batches are not a prefix of the index stream, "
                "so a resume and gather could not be exact; omit in_order"
            )
        self.seed_samples = bool(seed_samples)
        if self._is_iterable:
            self.max_failed_samples = max_failed_samples
            require_torch_iteration(type(self), DataLoader)
            self._coordinator, self._sharding_options = create_iterable_coordinator(self, options)
            self._coordinator.strict_resume = bool(strict_resume)
            return
        refuse_iterable_options(options)
        is_plain = uses_torch_iterator(self, super().__iter__.__func__)  # type: ignore[attr-defined]
        self.max_failed_samples = validate_max_failed_samples(max_failed_samples, self, uses_torch_iterator=is_plain)
        sampler = self._outer_sampler
        sharded_samplers = find_sharded_samplers(sampler)
        if all(map(is_for_one_replica, sharded_samplers)):
            coordinator, sharding_options = create_coordinator(
                sampler, options, drop_last=self.drop_last, dataset=self.dataset, seeds_samples=self.seed_samples
            )
            self._install_views(coordinator, sharding_options)
        else:
            self._adopt_sharded_sampler(next(filterfalse(is_for_one_replica, sharded_samplers)), options)
        if not strict_resume:
            self._required_coordinator.strict_resume = False
        warn_about_unreachable_samples(sampler, self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its own workers."""
        state: Any = super().__getstate__()
        return {**state, **self._overridden, "_overridden": {}, "_iterator": None, "_proxy": IndexSamplerProxy(None)}

    @property
    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def __len__(self) -> int:
        if self._is_iterable:
            return self._required_coordinator.count(self._sharding_options, "steps")
        return super().__len__()

    @property
    def _outer_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _install_views(self, coordinator: LoaderCoordinator, options: ShardingOptions) -> None:
        """Frameworks expect a DistributedSampler at loader.sampler. torch's __setattr__ refuses to replace it."""
        self._coordinator, self._sharding_options, sampler = coordinator, options, self._outer_sampler
        if self.batch_sampler is None:
            vars(self)["sampler"] = ItemsView(coordinator, options, sampler)
        elif options.batch_sampler is None:
            samples = SamplesView(coordinator, options, self.sampler, self.dataset)
            vars(self).update(sampler=samples, batch_sampler=ItemsView(coordinator, options, sampler))
        else:
            samples = sampler.sampler
            samples = samples if options.shards_items else SamplesView(coordinator, options, samples, self.dataset)
            vars(self).update(sampler=samples, batch_sampler=BatchesView(coordinator, options, samples))

    def _adopt_sharded_sampler(self, info: ShardedSamplerInfo, options: DistributionOptions) -> None:
        """Use a sampler that is already distributed as it is."""
        outer, sampler, name = self._outer_sampler, info.sampler, type(info.sampler).__name__
        for option in options.list_explicit_options():
            raise ValueError(f"{name} is already distributed, so {option}= would have no effect. {_get_advice(info)}")
        has_coordinator = isinstance(sampler, BatchesView) or type(sampler).__iter__ is ShardedSampler.__iter__
        is_batched = type(outer) is BatchSampler and outer.sampler is sampler
        if isinstance(outer, BatchesView) or (has_coordinator and outer is sampler):
            self._coordinator, self._sharding_options = outer._coordinator, outer._sharding_options
            vars(self)["sampler"] = outer.sampler if isinstance(outer, BatchesView) else outer
        elif has_coordinator and is_batched and sampler._sharding_options.batch_sampler is None:
            sharding_options = replace(sampler._sharding_options, batch_sampler=outer, shards_items=True)
            self._install_views(sampler._coordinator, sharding_options)
        elif self.seed_samples:
            raise ValueError(
                f"{name} is already distributed, so samples have no positions for seed_samples=. {_get_advice(info)}"
            )
        elif self.max_failed_samples:
            raise ValueError(
                f"{name} is already distributed, so there is no mask for max_failed_samples=. {_get_advice(info)}"
            )
        elif (
            not isinstance(sampler, ShardedMixin)
            and type(sampler).__iter__ is not torch.utils.data.DistributedSampler.__iter__
            # A subclass's own iterator may save the sampler's state, which a wrapper would hide.
            and type(self)._get_iterator is torch.utils.data.DataLoader._get_iterator
        ):
            self._checking_sampler = ShardCheckingSampler(outer, info, self.dataset)

    @property
    def _required_coordinator(self) -> LoaderCoordinator:
        if self._coordinator is None:
            info = find_sharded_samplers(self._outer_sampler)[0]
            raise RankwiseError(
                f"{type(info.sampler).__name__} does its own sharding, so this loader has no state, mask or gather. "
                + _get_advice(info)
            )
        return self._coordinator

    @property
    def _index_sampler(self) -> Any:
        """What torch iterates and calls `len` on."""
        if self._coordinator is None:
            return self._outer_sampler if self._checking_sampler is None else self._checking_sampler
        proxy = vars(self).setdefault("_proxy", IndexSamplerProxy(None))
        proxy.sampler = self._outer_sampler
        return proxy

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        hooks = self._framework_hooks
        batches: Iterator[Any]
        if self._coordinator is None:
            with override_attributes(self, get_transport_overrides(self)):
                batches = super().__iter__()
            batches = batches if hooks.move_batch is None else map(hooks.move_batch, batches)
        elif self._is_iterable:
            batches = IterableDatasetIterator(self, iter)
        else:
            cls = DataLoaderIterator if isinstance(self._outer_sampler, ShardedMixin) else WrappedSamplerIterator
            batches = cls(self, super().__iter__.__func__)  # type: ignore[attr-defined]
        return ProcessLocalChain(hooks.wrap_iterator(self, batches)) if hooks.wrap_iterator else batches

    def track(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Iterate a prefetcher that reads this loader. The state, `mask` and `indices` then follow what it yields.

        for batch in loader.track(prefetcher):
        """
        return self._required_coordinator.track(batches)

    def iter_optimizer_steps(
        self,
        num_microbatches: int,
        model: torch.nn.Module | None = None,
        loss_weight_fn: Callable[[Any], Any] | None = None,
    ) -> Iterator[OptimizerStep]:
        """Iterate one epoch in groups of `num_microbatches` batches, whose gradient is that of one process.

        for optimizer_step in loader.iter_optimizer_steps(4, model):
            for batch in optimizer_step:
                optimizer_step.reduce_loss(compute_sample_losses(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

        `loss_weight_fn(batch)` returns each sample's weight, such as its token count. See docs/training.md.
        """
        return iter_optimizer_steps(self, num_microbatches, model, loss_weight_fn)

    def skip_steps(self, num_steps: int) -> None:
        """Skip this rank's next `num_steps` batches, up to the end of the epoch. Call it on every rank."""
        skip_steps(self, num_steps)

    @property
    def num_remaining_steps(self) -> int | None:
        """The batches left in the running iteration, or else in the next one. None if the data has no length."""
        return count_remaining_steps(self)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration. Until this is called, each iteration is a new epoch."""
        if self._coordinator is not None:
            self._coordinator.set_epoch(epoch)
            return
        for sampler in reversed(find_nested_samplers(self._outer_sampler)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    @property
    @exclude_from_compilation
    def epoch(self) -> int:
        """The epoch of the running iteration, or else of the next one."""
        return self._required_coordinator.get_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Return the training loop's position. The state is equal on all ranks, and loads on any number of them."""
        return self._required_coordinator.state_dict(self._sharding_options)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state` with the next batch, also inside a running loop."""
        self._required_coordinator.load_state_dict(self._sharding_options, state)

    @property
    @exclude_from_compilation
    def mask(self) -> torch.Tensor:
        """Which samples of the current batch are not padding."""
        return BatchResults(self._required_coordinator).get_mask()

    @property
    @exclude_from_compilation
    def indices(self) -> Any:
        """The indices of the current batch, as the sampler yielded them."""
        self._require_indices("loader.indices")
        return BatchResults(self._required_coordinator).get_indices()

    @property
    def failed_samples(self) -> list[FailedSample]:
        """This rank's samples that failed to load in the running or last iteration, each with `index` and `message`."""
        iteration = self._required_coordinator.live.epochs.get_primary_iteration()
        return list(iteration.batch_log.failed_samples) if iteration and iteration.batch_log else []

    def gather(self, results: list[Any], *, order: str = "stream", per: str = "sample", dst: int | None = None) -> Any:
        """Return one result for each sample of the last iteration, without padding. Call it on every rank.

        `results` has an entry for each batch: a tensor, an array or a list with samples on the first axis, or a
        dict or tuple of those. The result has the same structure, concatenated in the sampler's order, or with
        `order="dataset"` sorted by index. With `per="batch"` an entry may be anything, and the result is a list.
        With `dst`, only that rank receives the result, and the others return None.
        """
        if order == "dataset":
            self._require_indices("order='dataset'")
        return BatchResults(self._required_coordinator).gather(results, order, per, dst)

    @exclude_from_compilation
    def gather_step(self, result: Any) -> Any:
        """Return the rows of the current step from all ranks, in order and without padding. Call it on every rank."""
        return BatchResults(self._required_coordinator).gather_step(result)

    def _require_indices(self, feature: str) -> None:
        if self._is_iterable:
            raise RankwiseError(f"{feature} needs indices, which an IterableDataset does not have; yield an id instead")

    @torch.utils.data.DataLoader.multiprocessing_context.getter  # type: ignore[attr-defined,untyped-decorator]
    def multiprocessing_context(self) -> Any:
        """Accelerate's `skip_first_batches` reads this to build a torch loader over the dataset. It has no hook."""
        if self._is_iterable and is_accelerate_skipping_batches():
            raise RankwiseError(
                "skip_first_batches would replace this loader with one that gives every rank the whole dataset; leave "
                "out skip_first_batches, because a loaded state already resumes at the right batch"
            )
        return super().multiprocessing_context

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate reads this for each loader, and would rebuild and shard again one for which it is false.

        It has no other hook, so the loader imports that adapter by name.
        """
        if accelerator := find_caller_instance("Accelerator"):
            import_module("..accelerate", __package__).prepare(self, accelerator)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """Accelerate marks what it has prepared."""


def _get_advice(info: ShardedSamplerInfo) -> str:
    return (
        f"To have rankwise shard it, {format_single_process_advice(info)}."
        if not isinstance(info.sampler, ShardedMixin)
        else "Pass the options to that sampler, or pass the sampler written for one process."
    )
