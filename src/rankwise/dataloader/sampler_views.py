"""What a loader exposes as `sampler` and `batch_sampler`: this rank's shard, with the user's attributes."""

import warnings
from collections.abc import Iterator
from typing import Any, override

from torch.utils.data import BatchSampler

from ..coordinator.call_stack import ShardedMixin
from ..coordinator.coordinator import LoaderCoordinator
from ..coordinator.sampler_iterator import create_sampler_iterator
from ..distributed_sampler import ShardedSampler
from ..sampler_state.introspection import get_reported_length
from ..sharding.options import ShardingOptions
from ..utils.pickling import ProcessLocalChain

_HIDDEN_ATTRIBUTES = ("generator",)  # Accelerate would replace it.


class _AttributeForwardingMixin:
    """Reads and writes the attributes of the user's sampler."""

    _target: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _HIDDEN_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_forwarded = not name.startswith("_") and not hasattr(type(self), name) and hasattr(self._target, name)
        setattr(self._target, name, value) if is_forwarded else super().__setattr__(name, value)


class ItemsView(_AttributeForwardingMixin, ShardedSampler[Any]):
    """The items of the user's sampler or batch sampler."""

    def __init__(self, coordinator: LoaderCoordinator, options: ShardingOptions, target: Any) -> None:
        super().__init__(coordinator, options)
        self._target = target


class SamplesView(ItemsView):
    """The samples in this rank's batches, one at a time."""

    state_dict, load_state_dict = ShardedSampler.state_dict, ShardedSampler.load_state_dict

    def __init__(self, coordinator: LoaderCoordinator, options: ShardingOptions, target: Any, dataset: Any) -> None:
        super().__init__(coordinator, options, target)
        self._dataset = dataset

    @override
    def __iter__(self) -> Iterator[Any]:
        return ProcessLocalChain.from_iterable(create_sampler_iterator(self))

    @override
    def __len__(self) -> int:
        """With a user's batch sampler, torch counts the dataset. This is one rank's fraction of that."""
        if self._sharding_options.batch_sampler is not None:
            return self._coordinator.count(self._sharding_options, "samples")
        return -(-(get_reported_length(self._dataset) or 0) // self.num_replicas)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)


class BatchesView(_AttributeForwardingMixin, ShardedMixin, BatchSampler):
    """This rank's batches, where torch's BatchSampler defines a batch."""

    _coordinator: LoaderCoordinator

    def __init__(self, coordinator: LoaderCoordinator, options: ShardingOptions, sampler: Any) -> None:
        self._coordinator, self._sharding_options, self._target = coordinator, options, options.batch_sampler
        vars(self)["sampler"] = sampler

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "batch_size" and value != self.batch_size:
            iteration = self._coordinator.live.epochs.get_primary_iteration()
            if iteration and iteration.is_running and iteration.is_beyond_first_batch and not iteration.all_consumed:
                warnings.warn(f"batch_size={value} applies from the next iteration on", stacklevel=2)
        super().__setattr__(name, value)

    @override
    def __iter__(self) -> Iterator[Any]:
        return create_sampler_iterator(self)

    @override
    def __len__(self) -> int:
        return self._coordinator.count(self._sharding_options, "steps", self)

    set_epoch, epoch = ShardedSampler.set_epoch, ShardedSampler.epoch
    state_dict, load_state_dict = ShardedSampler.state_dict, ShardedSampler.load_state_dict
