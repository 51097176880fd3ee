"""Restrict a state that was saved without a collective to the rank that saved it.

A cursor stands for all ranks only if collectives keep them in step. Otherwise they drift apart, and resuming every
rank from one rank's cursor would skip samples. Waiting for the other ranks in `state_dict` is not an option, because
`if rank == 0: save()` before a barrier would deadlock.
"""

from dataclasses import replace

import torch.distributed as dist

from ..checkpoint.snapshot import SAVING_RANK_KEY, Cursor
from ..errors import StateMismatchError
from . import process_groups
from .topology import Topology


class DriftCheck:
    """Created when an iteration starts."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._start_counts = process_groups.get_collective_counts() if world_size > 1 else {}

    def record_saving_rank(self, cursor: Cursor) -> Cursor:
        """Add this rank to the snapshot of `cursor`, if the iteration has advanced without a collective."""
        can_drift = (
            (cursor.position or cursor.done)
            and self._start_counts
            and process_groups.get_collective_counts() == self._start_counts
            and process_groups.has_collective_count(dist.group.WORLD)
        )
        if not can_drift or cursor.snapshot is None:
            return cursor
        extra_state = {**cursor.snapshot.extra_state, SAVING_RANK_KEY: [self._rank, self._world_size]}
        return replace(cursor, snapshot=replace(cursor.snapshot, extra_state=extra_state))


def validate_saving_rank(cursor: Cursor, topology: Topology) -> Cursor:
    """Raise if `cursor` is restricted to another rank or world size. Return it without that restriction."""
    if cursor.snapshot is None or SAVING_RANK_KEY not in cursor.snapshot.extra_state:
        return cursor
    extra_state = dict(cursor.snapshot.extra_state)
    saving_rank, saved_world_size = extra_state.pop(SAVING_RANK_KEY)
    rank, world_size = topology.get_rank_and_world_size()
    if (saving_rank, saved_world_size) != (rank, world_size):
        raise StateMismatchError(
            f"rank {saving_rank} of {saved_world_size} saved this state in an iteration that had run no collective, so "
            f"the other ranks may have been behind it, and loading it on rank {rank} of {world_size} could skip "
            "samples. Call torch.distributed.barrier() on every rank before state_dict(), or save one state for each "
            "rank and load it on that rank with the same world size."
        )
    return replace(cursor, snapshot=replace(cursor.snapshot, extra_state=extra_state))
