"""Resolve the data-parallel rank and world size. Values are looked up on each call and never cached."""

import os
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist

from ..errors import RankwiseError
from ..utils.validation import validate_integer

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

# A process group cannot be pickled, so a Topology stores the group's global ranks and looks the group up here.
_groups: "WeakValueDictionary[tuple[int, ...], dist.ProcessGroup]" = WeakValueDictionary()


def get_default_world_size() -> int:
    """Return the size of the default process group, or 0 if there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def find_launcher_without_group() -> str | None:
    """Return "NAME=value" if a launcher's environment variable specifies several ranks but no process group exists."""
    if get_default_world_size():
        return None
    values = {name: os.environ.get(name, "") for name in _WORLD_SIZE_VARIABLES}
    return next((f"{name}={value}" for name, value in values.items() if value.isdigit() and int(value) > 1), None)


class Topology:
    """The data-parallel ranks: explicit numbers, a process group, or by default all ranks."""

    def __init__(self, world_size: Any, rank: Any, group: Any) -> None:
        if group is not None and (world_size is not None or rank is not None):
            raise ValueError(
                f"group= determines the rank and world size, but got num_replicas={world_size!r} and rank={rank!r} "
                "too; leave out num_replicas and rank"
            )
        self.explicit_world_size = None if world_size is None else validate_integer("num_replicas", world_size)
        self.explicit_rank = None if rank is None else validate_integer("rank", rank)
        if self.explicit_world_size == 1 and self.explicit_rank is None:
            self.explicit_rank = 0
        self._group: Any = group if group is None or callable(group) else _register_group(group)
        self.is_default = group is None and world_size is None and rank is None  # A framework may set the ranks.
        if self.explicit_world_size is not None:
            _validate_rank(self.explicit_rank or 0, self.explicit_world_size)
        if get_default_world_size() and not callable(group):
            self.get_rank_and_world_size()

    def set_explicit_values(self, *, rank: int | None = None, world_size: int | None = None) -> None:
        self.explicit_rank = self.explicit_rank if rank is None else rank
        self.explicit_world_size = self.explicit_world_size if world_size is None else world_size
        self.is_default = False

    def use_framework_ranks(self, ranks: Any) -> None:
        """Set the data-parallel ranks to `ranks`, unless `group`, `num_replicas` or `rank` was passed.

        `ranks` is a process group, a device mesh or a tuple (rank, world_size).
        """
        if self.is_default:
            is_pair = isinstance(ranks, tuple)
            is_world = is_pair and get_default_world_size() > 0 and ranks == (dist.get_rank(), get_default_world_size())
            self._group = None if is_pair else _register_group(ranks)
            self.explicit_rank, self.explicit_world_size = ranks if is_pair and not is_world else (None, None)

    def get_group(self) -> "dist.ProcessGroup | None":
        """Return the process group of exactly the data-parallel ranks, if there is one."""
        if self._group is None:
            world_size = get_default_world_size()
            return dist.group.WORLD if world_size and self.explicit_world_size in (None, world_size) else None
        group_ranks = _register_group(self._group()) if callable(self._group) else self._group
        if group_ranks not in _groups:
            raise RankwiseError(
                f"the process group of ranks {list(group_ranks)} does not exist in this process. "
                "Pass a function that returns it as group=; it is called when the group is needed."
            )
        return _groups[group_ranks]

    def is_first_in_group(self) -> bool:
        """Return whether the ranks were given as a process group, and this process is its rank 0."""
        return self._group is not None and self.get_rank_and_world_size()[0] == 0

    def get_rank_and_world_size(self) -> tuple[int, int]:
        rank, world_size = self.explicit_rank, self.explicit_world_size
        if rank is None or world_size is None:
            group_rank, group_size = self._get_group_rank_and_size()
            rank, world_size = group_rank if rank is None else rank, group_size if world_size is None else world_size
        _validate_rank(rank, world_size)
        return rank, world_size

    def _get_group_rank_and_size(self) -> tuple[int, int]:
        if get_default_world_size():
            group = None if self._group is None else self.get_group()
            return dist.get_rank(group), dist.get_world_size(group)
        is_unset = self._group is None and self.explicit_world_size is None
        reason = find_launcher_without_group() or (None if is_unset else "the sampler is configured for several ranks")
        if reason:
            raise RankwiseError(
                f"{reason}, but there is no process group to provide the rank; call "
                "torch.distributed.init_process_group before using the sampler, or pass num_replicas and rank"
            )
        return 0, 1

    def get_local_world_size(self) -> int:
        """Return the number of ranks on each node."""
        rank, world_size = self.get_rank_and_world_size()
        # By default each rank reads one residue class of the indices, which is a subset of its class for any node size.
        local_world_size = min(int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), world_size)
        local_rank = rank % local_world_size
        if "LOCAL_WORLD_SIZE" in os.environ and self.explicit_rank is None:
            local_rank = int(os.environ.get("LOCAL_RANK", local_rank))
        if world_size % local_world_size or local_rank != rank % local_world_size:
            raise RankwiseError(
                "layout='node_local' requires the same number of consecutive ranks on each node, but rank "
                f"{rank} of {world_size} is local rank {local_rank} of {local_world_size}. Use another layout."
            )
        return local_world_size


def _validate_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise ValueError(f"Invalid rank {rank}, rank should be in the interval [0, {world_size - 1}]")


def _register_group(group: Any) -> tuple[int, ...]:
    """Validate a process group or a device mesh, add it to `_groups`, and return its global ranks."""
    is_non_member = group == dist.GroupMember.NON_GROUP_MEMBER if isinstance(group, int) else False
    if hasattr(group, "get_coordinate"):
        if group.ndim != 1:
            raise ValueError(f"group is a mesh of {group.ndim} dimensions; pass one dimension, as in mesh['dp']")
        is_non_member = group.get_coordinate() is None
        group = None if is_non_member else group.get_group()
    if is_non_member:
        raise ValueError(f"rank {dist.get_rank()} is not in group; pass each rank its own data-parallel group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group, a device mesh or a function that returns one, but got {group!r}"
        )
    group_ranks = tuple(dist.get_process_group_ranks(group))
    _groups[group_ranks] = group
    return group_ranks
