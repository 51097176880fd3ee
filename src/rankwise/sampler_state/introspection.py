"""Introspection of a user's sampler: its nested samplers, its RNGs and its optional methods."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from ..rng.handles import is_stateful_rng
from ..utils.checksums import SCALAR_TYPES, get_attributes

_MAX_CONTAINER_LENGTH = 4096  # Longer containers hold data, not samplers.
_RANK_ATTRIBUTES = ("rank", "global_rank", "process_index", "dp_rank", "data_parallel_rank", "shard_id")
_WORLD_SIZE_ATTRIBUTES = ("num_replicas", "world_size", "num_processes", "dp_size", "data_parallel_size", "num_shards")
_RANK_NAMES, _WORLD_SIZE_NAMES = (
    (*names, *(f"_{name}" for name in names)) for names in (_RANK_ATTRIBUTES, _WORLD_SIZE_ATTRIBUTES)
)


def iter_attribute_values(owner: Any) -> Iterator[Any]:
    """Yield the attribute values of `owner`, and the members of those that are containers of objects."""
    for value in get_attributes(owner).values():
        yield value
        if type(value) not in SCALAR_TYPES:
            yield from iter_object_members(value)


def iter_object_members(value: Any) -> Iterator[Any]:
    """Yield the members of `value` if it is a short container of objects."""
    # isinstance would execute a proxy object's code.
    if issubclass(type(value), (dict, list, tuple)) and len(value) <= _MAX_CONTAINER_LENGTH:
        members = list(value.values()) if isinstance(value, dict) else value  # Atomic, since a thread may add keys.
        if not issubclass(type(next(iter(members), 0)), (int, float, str, list, tuple)):
            yield from members


def is_sampler(value: Any) -> bool:
    """Return whether `value` is a sampler, which supports iteration but not indexing, rather than a dataset."""
    cls = type(value)
    return issubclass(cls, Sampler) or (hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__"))


def is_nested_sampler(value: Any) -> bool:
    """Return whether `value`, an attribute of a sampler, is a sampler itself."""
    return is_sampler(value) and not issubclass(type(value), (Dataset, DataLoader, torch.nn.Module))


def find_nested_samplers(sampler: Any) -> list[Any]:
    """Return `sampler` and the samplers nested in it, outermost first."""
    samplers, visited_ids = [sampler], {id(sampler)}
    for owner in samplers:
        for value in iter_attribute_values(owner):
            if type(value) not in SCALAR_TYPES and id(value) not in visited_ids and is_nested_sampler(value):
                visited_ids.add(id(value))
                samplers.append(value)
    return samplers


def find_sampler_rngs(sampler: Any) -> list[Any]:
    """Return the RNGs that `sampler` and its nested samplers hold."""
    values = [value for owner in find_nested_samplers(sampler) for value in iter_attribute_values(owner)]
    rngs = list(filter(is_stateful_rng, values))
    return [rng for rng in {id(rng): rng for rng in rngs}.values() if rng is not torch.default_generator]


def has_set_epoch(sampler: Any) -> bool:
    return callable(getattr(sampler, "set_epoch", None))


def has_state_dict(sampler: Any) -> bool:
    return all(callable(getattr(sampler, name, None)) for name in ("state_dict", "load_state_dict"))


def get_reported_length(sized: Any) -> int | None:
    """Return len(sized), or None if that raises. torch's loader iterates a sampler without calling its __len__."""
    try:
        return len(sized)
    except Exception:
        return None


class ShardedSamplerInfo(NamedTuple):
    """A sampler that shards its own output, and the attributes that hold its rank and world size."""

    sampler: Any
    rank_name: str
    world_size_name: str

    @property
    def rank_and_world_size(self) -> tuple[Any, Any]:
        return getattr(self.sampler, self.rank_name), getattr(self.sampler, self.world_size_name)


def find_sharded_samplers(sampler: Any) -> list[ShardedSamplerInfo]:
    """Return the nested samplers that have a rank and a world size under any of the conventional names."""
    sharded_samplers = []
    for nested_sampler in find_nested_samplers(sampler):
        if isinstance(nested_sampler, DistributedSampler):  # rankwise's are properties that need a process group.
            sharded_samplers.append(ShardedSamplerInfo(nested_sampler, "rank", "num_replicas"))
        elif (world_size_name := _find_integer_attribute(nested_sampler, _WORLD_SIZE_NAMES)) and (
            rank_name := _find_integer_attribute(nested_sampler, _RANK_NAMES)
        ):
            sharded_samplers.append(ShardedSamplerInfo(nested_sampler, rank_name, world_size_name))
    return sharded_samplers


def _find_integer_attribute(owner: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if hasattr(type(getattr(owner, name, None)), "__index__")), None)
