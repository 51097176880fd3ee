"""The pure schedule against a list-based model."""

from collections import Counter
from itertools import batched

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.iterable.step_schedule import StepSchedule, assign_batches, assign_workers

BATCH_COUNTS = st.lists(st.integers(0, 7), min_size=1, max_size=9)


def list_reference_keys(counts):
    return [(worker, index) for index in range(max(counts)) for worker, count in enumerate(counts) if index < count]


def iter_steps(schedule, counts, world_size):
    """A worker's count becomes known with its last batch."""
    while True:
        while schedule.pending_count < world_size and schedule.active_worker_ids:
            round_count = schedule.count_rounds_for(world_size - schedule.pending_count)
            schedule.add_rounds(round_count, {worker: n for worker, n in enumerate(counts) if n <= round_count})
        if not (keys := schedule.take_keys(world_size)):
            return
        yield keys


@given(BATCH_COUNTS, st.integers(1, 6))
def test_steps_are_consecutive_batches_in_round_robin_order(counts, world_size):
    steps = list(iter_steps(StepSchedule(range(len(counts))), counts, world_size))
    assert steps == list(map(list, batched(list_reference_keys(counts), world_size)))


@given(BATCH_COUNTS, st.integers(1, 6))
def test_position_is_the_same_when_taken_and_later(counts, world_size):
    schedule, keys = StepSchedule(range(len(counts))), list_reference_keys(counts)
    taken_counts = (schedule.taken_count for _ in iter_steps(schedule, counts, world_size))
    for batch_count, position in [(count, schedule.locate_position(count)) for count in taken_counts]:
        assert position == schedule.locate_position(batch_count)
        assert Counter(position.batch_counts) == Counter(worker for worker, _ in keys[:batch_count])
        assert position.active_worker_ids == list(dict.fromkeys(worker for worker, _ in keys[batch_count:]))


@given(BATCH_COUNTS, st.integers(1, 6), st.sampled_from(["pad", "drop", "uneven"]))
def test_each_batch_goes_to_one_rank_and_only_the_last_step_is_padded(counts, world_size, tail):
    owner_ranks = assign_workers(range(len(counts)), world_size, dataset_is_sharded=False)
    for keys in map(list, batched(list_reference_keys(counts), world_size)):
        assignments = assign_batches(keys, owner_ranks, world_size, tail)
        is_dropped = tail == "drop" and len(keys) < world_size
        assert sorted(key for key, is_padding in assignments.values() if not is_padding) == sorted(keys) * (
            not is_dropped
        )
        assert len(assignments) == (0 if is_dropped else len(keys) if tail == "uneven" else world_size)
        holders = {owner_ranks[worker] for worker, _ in keys} & assignments.keys()
        assert all(owner_ranks[assignments[rank].key[0]] == rank for rank in holders)  # A sender never receives.


@pytest.mark.parametrize("world_size", [1, 7, 1024])
def test_equal_workers_need_no_transfer(world_size):
    counts = [3] * (2 * world_size)
    owner_ranks = assign_workers(range(len(counts)), world_size, dataset_is_sharded=False)
    for keys in iter_steps(StepSchedule(range(len(counts))), counts, world_size):
        assignments = assign_batches(keys, owner_ranks, world_size, "pad")
        assert all(owner_ranks[assignment.key[0]] == rank for rank, assignment in assignments.items())
