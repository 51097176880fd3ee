"""Conversion of a loader that other code has built into a rankwise loader."""

from functools import cache
from typing import Any

import torch.utils.data

from ..coordinator.options import DistributionOptions
from .dataloader import DataLoader


def distribute(
    loader: torch.utils.data.DataLoader[Any],
    *,
    seed_samples: bool = False,
    max_failed_samples: int = 0,
    strict_resume: bool = True,
    **options: Any,
) -> DataLoader[Any]:
    """Return a copy of `loader`, which was built for one process, that gives each rank its shard.

        loader = distribute(torch_geometric.loader.DataLoader(graphs, batch_size=32, shuffle=True))

    The copy is an instance of both the loader's class and rankwise.DataLoader, whose options this takes.
    """
    if not isinstance(loader, torch.utils.data.DataLoader) or not hasattr(loader, "_iterator"):
        raise TypeError(f"distribute takes a torch DataLoader or a subclass of it, but got {loader!r:.60}")
    if isinstance(loader, DataLoader):
        raise ValueError("this is a rankwise loader already; pass the options when you build it")
    if not issubclass(type(loader), torch.utils.data.DataLoader):  # Accelerate's overrides __class__.
        raise TypeError(f"a {type(loader).__name__} is sharded already; call distribute before accelerator.prepare")
    distributed_loader = _create_uninitialized(type(loader))
    vars(distributed_loader).update(vars(loader), _iterator=None)
    distributed_loader._distribute(DistributionOptions(**options), seed_samples, max_failed_samples, strict_resume)
    return distributed_loader


def _create_uninitialized(cls: type) -> DataLoader[Any]:
    loader: DataLoader[Any] = object.__new__(_get_combined_class(cls))
    return loader


@cache
def _get_combined_class(cls: type) -> type:
    if cls is torch.utils.data.DataLoader:
        return DataLoader

    def reduce_loader(self: Any, protocol: int) -> tuple[Any, ...]:
        """This class has no name to be imported by."""
        return _create_uninitialized, (cls,), self.__getstate__()

    def initialize_loader(self: Any, *args: Any, **kwargs: Any) -> None:
        """Code that rebuilds a loader passes the arguments of the class that it knows."""
        cls.__init__(self, *args, **kwargs)  # type: ignore[misc]
        self._distribute(DistributionOptions())

    return type(
        cls.__name__,
        (DataLoader, cls),
        {"__reduce_ex__": reduce_loader, "__init__": initialize_loader, "__module__": cls.__module__},
    )
