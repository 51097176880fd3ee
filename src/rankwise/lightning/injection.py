"""What the Trainer and Fabric do to a rankwise loader or sampler instead of injecting a sampler of their own."""

import copy
from importlib import import_module
from typing import Any

from ..adapter_api import find_loader_handle, require_supported_version


def configure_loader(loader: Any, lightning_object: Any) -> bool:
    """If `loader` has a handle, give it the data-parallel ranks of a Trainer or a Fabric, and return True.

    The strategy's ranks may differ from those of the default process group, and a process group need not exist.
    """
    handle = find_loader_handle(loader)
    if handle is None:
        return False
    packages = (cls.__module__.partition(".")[0] for cls in type(lightning_object).__mro__)
    package = next(name for name in packages if name in ("lightning", "pytorch_lightning", "lightning_fabric"))
    require_supported_version(package)
    strategy = lightning_object.strategy
    mesh: Any = getattr(strategy, "device_mesh", None)
    if "data_parallel" in (getattr(mesh, "mesh_dim_names", None) or ()):
        handle.use_framework_ranks(mesh["data_parallel"])
    else:
        sampler_kwargs = getattr(strategy, "distributed_sampler_kwargs", None) or {}
        handle.use_framework_ranks((sampler_kwargs.get("rank", 0), sampler_kwargs.get("num_replicas", 1)))
    if handle.is_iterable:
        # seed_everything(workers=True) would seed by rank, but a logical worker must be the same on any rank.
        fabric_package = "lightning.fabric" if package == "lightning" else "lightning_fabric"
        import_module(f"{fabric_package}.utilities.data")._auto_add_worker_init_fn(loader, 0)
    return True


def add_index_recorder(loader: Any, connector: Any) -> Any:
    """Return a shallow copy of `loader` whose batch sampler records indices for prediction writers.

    Lightning would rebuild the loader to install the same wrapper.
    """
    handle = find_loader_handle(loader)
    if loader.batch_sampler is None or (handle and handle.is_iterable):
        return loader
    package = type(connector).__module__.partition(".trainer.")[0]
    loader_copy = copy.copy(loader)
    recorder = import_module(f"{package}.overrides.distributed")._IndexBatchSamplerWrapper(loader.batch_sampler)
    vars(loader_copy).update(batch_sampler=recorder, _iterator=None)
    return loader_copy
