"""Wrappers of Fabric's methods."""

from collections.abc import Callable
from typing import Any

from ..adapter_api import ShardedMixin
from .injection import configure_loader


def set_up_fabric_loader(
    set_up: Callable[..., Any],
    fabric: Any,
    dataloader: Any,
    use_distributed_sampler: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_sharded = configure_loader(dataloader, fabric)
    return set_up(fabric, dataloader, use_distributed_sampler and not is_sharded, *args, **kwargs)


def load_fabric_checkpoint(
    load: Callable[..., Any], fabric: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """From a sharded checkpoint, Fabric replaces an entry of `state` instead of calling its `load_state_dict`."""
    entries = state.items() if isinstance(state, dict) else ()
    owners = {key: owner for key, value in entries if (owner := _find_state_owner(value)) is not None}
    if not owners:
        return load(fabric, path, state, *args, **kwargs)
    loaded_state = {**state, **dict.fromkeys(owners)}
    remainder = load(fabric, path, loaded_state, *args, **kwargs)
    for key, value in loaded_state.items():
        if key not in owners:
            state[key] = value
        elif value is not None:  # With strict=False, the checkpoint may lack the key.
            owners[key].load_state_dict(value)
    return remainder


def _find_state_owner(value: Any) -> Any:
    owner = value._dataloader if type(value).__name__ == "_FabricDataLoader" else value
    return owner if isinstance(owner, ShardedMixin) and callable(getattr(owner, "state_dict", None)) else None
