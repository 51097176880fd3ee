"""Access to private attributes of torch's process groups. They have no public API, so a test covers each."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import distributed_c10d

type CollectiveCounts = dict[str, int]  # The number of collectives started in each of this rank's groups.
_counting_devices: "WeakKeyDictionary[dist.ProcessGroup, list[Any]]" = WeakKeyDictionary()


def get_default_store() -> Any:
    return distributed_c10d._get_default_store()  # get_group_store() is None for a group that is written in Python.


def get_timeout(group: Any) -> float:
    """Return the `timeout` of init_process_group in seconds. A user-supplied store has a separate timeout."""
    backends = map(group._get_backend, group._device_types)  # A group that is written in Python has none.
    options = getattr(next(backends, None), "options", None)
    return float((get_default_store().timeout if options is None else options._timeout).total_seconds())


def _find_counting_devices(group: Any) -> list[Any]:
    """Return one device for each backend that counts its collectives.

    One group may have several backends, as in "cpu:gloo,cuda:nccl", and one backend may serve several devices.
    """
    backends = {device: group._get_backend(device) for device in group._device_types}
    devices = {id(backend): device for device, backend in backends.items() if _counts_collectives(backend)}
    return list(devices.values())


def _counts_collectives(backend: Any) -> bool:
    try:
        backend._get_sequence_number_for_group()
    except RuntimeError:  # Raised by the base class of all backends.
        return False
    return True


def count_collectives(group: Any) -> int:
    if (devices := _counting_devices.get(group)) is None:
        devices = _counting_devices[group] = _find_counting_devices(group)
    count = 0
    for device in devices:
        count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def has_collective_count(group: Any) -> bool:
    """Return whether every backend of `group` counts its collectives."""
    devices = group._device_types
    return bool(devices) and all(_counts_collectives(group._get_backend(device)) for device in devices)


def create_collective_counter(group: Any) -> Callable[[], int]:
    """Return `count_collectives` for `group` as a function that holds only its backends, for use in its finalizer."""
    backends = [group._get_backend(device) for device in _find_counting_devices(group)]
    return lambda: sum(backend._get_sequence_number_for_group() for backend in filter(_counts_collectives, backends))


def get_group_key(group: Any) -> str:
    """Return the key of `group` in CollectiveCounts. Disjoint groups can have the same name."""
    return f"{group.group_name}/{next(iter(distributed_c10d._world.pg_group_ranks.get(group, ())), None)}"


def get_collective_counts() -> CollectiveCounts:
    """Return the collective sequence number of each group. These are the only logical clock common to all ranks."""
    groups = list(distributed_c10d._world.pg_group_ranks.items())
    return {
        get_group_key(group): count_collectives(group)
        for group, group_ranks in groups
        if len(group_ranks) > 1 and isinstance(group, dist.ProcessGroup)
    }
