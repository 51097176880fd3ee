"""The two distributed samplers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch.utils.data

from .coordinator.call_stack import ShardedMixin
from .coordinator.coordinator import LoaderCoordinator
from .coordinator.options import DistributionOptions, create_coordinator
from .coordinator.sampler_iterator import create_sampler_iterator
from .map_style.provider import MapStyleProvider
from .sampler_state.introspection import is_sampler
from .samplers.torch_fast_paths import DatasetIndices
from .sharding.options import ShardingOptions
from .utils.validation import get_dataset_size, validate_integer


class _ComputedAttribute:
    """An attribute that is computed on each access, until a subclass assigns it."""

    def __init__(self, compute: Callable[[Any], int]) -> None:
        self._compute = compute

    def __get__(self, sampler: Any, owner: type | None = None) -> Any:
        return self if sampler is None else self._compute(sampler)


class ShardedSampler[T](ShardedMixin, torch.utils.data.DistributedSampler[T]):
    """A LoaderCoordinator as a torch sampler. Frameworks do not replace instances of torch's DistributedSampler."""

    _coordinator: LoaderCoordinator
    num_samples: Any = _ComputedAttribute(lambda self: self._coordinator.count(self._sharding_options, "steps"))
    total_size: Any = _ComputedAttribute(lambda self: self.num_samples * self.num_replicas)

    def __init__(self, coordinator: LoaderCoordinator, options: ShardingOptions) -> None:
        """Does not call torch's __init__, which needs a process group."""
        self._coordinator, self._sharding_options = coordinator, options

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__iter__" in vars(cls) and "state_dict" not in vars(cls):
            # The cursor does not follow another __iter__. Without these, torchdata skips by count.
            cls.state_dict = cls.load_state_dict = None  # type: ignore[assignment]

    def __iter__(self) -> Iterator[T]:
        return create_sampler_iterator(self)

    def __len__(self) -> int:
        num_samples = vars(self).get("num_samples")
        return (
            self._coordinator.count(self._sharding_options, "steps", self) if num_samples is None else int(num_samples)
        )

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration. Until this is called, each iteration is a new epoch."""
        self._coordinator.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the current position. The state is equal on all ranks, and loads on any number of them."""
        return self._coordinator.state_dict(self._sharding_options)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state` with the next item."""
        self._coordinator.load_state_dict(self._sharding_options, state)

    @property
    def rank(self) -> int:
        return self._coordinator.topology.get_rank_and_world_size()[0]

    @rank.setter
    def rank(self, rank: int) -> None:
        self._coordinator.topology.set_explicit_values(rank=validate_integer("rank", rank))

    @property
    def num_replicas(self) -> int:
        return self._coordinator.topology.get_rank_and_world_size()[1]

    @num_replicas.setter
    def num_replicas(self, world_size: int) -> None:
        self._coordinator.topology.set_explicit_values(world_size=validate_integer("num_replicas", world_size))

    @property
    def epoch(self) -> int:
        """The epoch of the running iteration, or else of the next one."""
        return self._coordinator.get_epoch()

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._coordinator.set_epoch(epoch)

    @property
    def seed(self) -> int:
        return self._coordinator.seed_sync.get_seed()

    @seed.setter
    def seed(self, seed: int) -> None:
        self._coordinator.seed_sync.replace_seed(validate_integer("seed", seed))


class DistributedSamplerWrapper[T](ShardedSampler[T]):
    """Shard any sampler that was written for one process.

        sampler = DistributedSamplerWrapper(WeightedRandomSampler(weights, len(weights)))

    The sampler may be any iterable, and its items anything, whole batches included.
    docs/reference.md describes the options.
    """

    def __init__(
        self,
        sampler: Iterable[T],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        *,
        tail: str | None = None,
        layout: str = "interleaved",
        cost: Any = None,
        group: Any = None,
        sync: str = "verify",
    ) -> None:
        options = DistributionOptions(
            num_replicas, rank, seed, tail=tail, layout=layout, cost=cost, group=group, sync=sync
        )
        coordinator, sharding_options = create_coordinator(sampler, options, drop_last=drop_last, shuffle=shuffle)
        super().__init__(coordinator, sharding_options)
        self.drop_last = sharding_options.tail == "drop"
        provider = cast(MapStyleProvider, coordinator.live.provider)
        self._order: Any = sampler if isinstance(sampler, DatasetIndices) else provider.description
        if not isinstance(sampler, DatasetIndices):
            self.sampler = sampler

    @property
    def shuffle(self) -> bool:
        return bool(self._order.shuffle)

    @shuffle.setter
    def shuffle(self, shuffle: bool) -> None:
        self._order.shuffle = shuffle

    @property
    def dataset(self) -> Any:
        """The first argument, as in torch."""
        return self._order.dataset if isinstance(self._order, DatasetIndices) else self.sampler

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        if not isinstance(self._order, DatasetIndices):
            raise AttributeError("the sampler cannot be replaced; build a new wrapper")
        self._order.dataset = dataset


class DistributedSampler(DistributedSamplerWrapper[Any]):
    """torch's DistributedSampler, with the same indices, that can also be built early and resumed.

    It takes a dataset or its size. Given a sampler, it is a DistributedSamplerWrapper.
    """

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        *,
        tail: str | None = None,
        layout: str = "interleaved",
        cost: Any = None,
        group: Any = None,
        sync: str = "verify",
    ) -> None:
        if not is_sampler(dataset):
            get_dataset_size(dataset)
            dataset, shuffle = DatasetIndices(dataset, shuffle is None or bool(shuffle)), False
            seed = 0 if seed is None else seed
        options = {"tail": tail, "layout": layout, "cost": cost, "group": group, "sync": sync}
        super().__init__(dataset, num_replicas, rank, bool(shuffle), seed, drop_last, **options)
