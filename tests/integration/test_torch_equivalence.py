"""For any sampler and training loop, the batches of all ranks in a step equal one global batch of torch's loader."""

import io
import json
from dataclasses import dataclass
from itertools import islice, repeat

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.prefetchers import prefetch_one_batch
from support.sampler_catalog import (
    DETERMINISTIC_SAMPLERS,
    INFINITE_SAMPLERS,
    RANDOM_SAMPLERS,
    SIZE,
    LossDrivenSampler,
    SelfIteratingSampler,
    StatelessSampler,
)
from support.simulation import flatten_batches, interleave_ranks

from rankwise import DataLoader, DistributedSamplerWrapper

GLOBAL_BATCH_SIZE = 6
NO_STEP_LIMIT = 10**6


@dataclass
class StepActions:
    """What the training loop does after a step."""

    restart_world_size: int | None = None  # Save, and resume with new objects at this world size.
    loader_access: str | None = None


@dataclass
class EpochPlan:
    """What the training loop does in an epoch."""

    step_limit: int  # The training loop breaks after this many steps, unless the iteration ends first.
    starts_with_single_batch: bool
    actions_by_step: dict[int, StepActions]
    restart_world_size: int | None


WORLD_SIZES = st.sampled_from([1, 2, 3])
STEP_ACTIONS = st.builds(
    StepActions, st.none() | WORLD_SIZES, st.sampled_from([None, "iter", "len", "single batch", "nested iteration"])
)
EPOCH_PLANS = st.lists(
    st.builds(
        EpochPlan,
        st.sampled_from([NO_STEP_LIMIT, NO_STEP_LIMIT, 3, 5, 7]),
        st.booleans(),
        st.dictionaries(st.integers(1, 8), STEP_ACTIONS, max_size=2),
        st.none() | WORLD_SIZES,
    ),
    min_size=1,
    max_size=4,
)


def round_trip_json(state):
    return json.loads(json.dumps(state))


def round_trip_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def get_step_limit(sampler_cls, plan):
    return min(plan.step_limit, 9) if sampler_cls in INFINITE_SAMPLERS else plan.step_limit


def update_sampler(sampler, batch):
    if hasattr(sampler, "update"):
        sampler.update(batch)


@dataclass
class NonRestartingSampler:
    """torch's BatchSampler calls `iter` for each batch, which would restart a sampler that is its own iterator."""

    sampler: SelfIteratingSampler

    def __iter__(self):
        return map(next, repeat(iter(self.sampler)))


def run_reference_loop(sampler_cls, plans, num_workers, prefetches):
    """Return (epoch, batch) for each step of a single-rank training loop without extra accesses or restarts."""
    sampler, history = sampler_cls(), []
    options = {
        "sampler": NonRestartingSampler(sampler) if sampler_cls is SelfIteratingSampler else sampler,
        "collate_fn": list,
        "num_workers": num_workers,
    }
    if sampler_cls in RANDOM_SAMPLERS:
        loader = DataLoader(range(SIZE), GLOBAL_BATCH_SIZE, seed=3, **options)
    else:
        loader = torch.utils.data.DataLoader(range(SIZE), GLOBAL_BATCH_SIZE, **options)
    for epoch, plan in enumerate(plans):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        for batch in islice(prefetch_one_batch(loader) if prefetches else loader, get_step_limit(sampler_cls, plan)):
            history.append((epoch, batch))
            update_sampler(sampler, batch)
    return history


class RankSimulation:
    """All ranks between two restarts, simulated in one process."""

    def __init__(self, sampler_cls, world_size, interface, num_workers, state=None):
        self.samplers = [sampler_cls() for _ in range(world_size)]
        options = {"collate_fn": list, "num_workers": num_workers, "batch_size": GLOBAL_BATCH_SIZE // world_size}
        self.loaders, self.state_owners = [], []
        for rank, sampler in enumerate(self.samplers):
            sharding_options = {
                "num_replicas": world_size,
                "rank": rank,
                "seed": None if state else 3,
                "tail": "uneven",
            }
            if interface == "wrapper":
                state_owner = DistributedSamplerWrapper(sampler, **sharding_options)
                loader = torch.utils.data.DataLoader(range(SIZE), sampler=state_owner, **options)
            else:
                state_owner = loader = DataLoader(range(SIZE), sampler=sampler, **sharding_options, **options)
            if state:
                state_owner.load_state_dict(state)
            self.loaders.append(loader)
            self.state_owners.append(state_owner)
        self.interface = interface

    def iter_global_batches(self):
        iterators = [
            loader.track(prefetch_one_batch(loader)) if self.interface == "prefetcher" else iter(loader)
            for loader in self.loaders
        ]
        while batches := [batch for batch in [next(iterator, None) for iterator in iterators] if batch]:
            yield interleave_ranks(batches) if self.interface == "wrapper" else flatten_batches(batches)


def access_loader(loader, access_type, sampler_cls):
    """Make an extra call mid-epoch. Calls that would also mutate the sampler under torch are skipped."""
    if access_type == "iter" and not loader.num_workers:
        iter(loader)
    elif access_type == "len" and hasattr(sampler_cls, "__len__"):
        len(loader)
    elif access_type == "single batch" and sampler_cls in (StatelessSampler, LossDrivenSampler):
        next(iter(loader))


def run_distributed_loop(sampler_cls, plans, world_size, interface, num_workers, sets_epoch, round_trip):
    """Return (epoch, global batch) for each step. Only rank 0 makes the extra accesses and saves the state."""
    simulation, history = RankSimulation(sampler_cls, world_size, interface, num_workers), []

    def restart_simulation(world_size):
        state = round_trip(simulation.state_owners[0].state_dict())
        return RankSimulation(sampler_cls, world_size, interface, num_workers, state)

    for epoch, plan in enumerate(plans):
        if plan.starts_with_single_batch and (not history or sets_epoch):
            if sets_epoch:
                simulation.state_owners[0].set_epoch(epoch)
            next(iter(simulation.loaders[0]))
        step_count, is_epoch_complete = 0, False
        while not is_epoch_complete:
            for state_owner in simulation.state_owners:
                if sets_epoch or (step_count and state_owner.epoch > epoch):
                    state_owner.set_epoch(epoch)
            is_epoch_complete, batches = True, simulation.iter_global_batches()
            iteration_step_limit = get_step_limit(sampler_cls, plan) - step_count
            for iteration_step, batch in enumerate(islice(batches, iteration_step_limit), 1):
                step_count += 1
                history.append((epoch, batch))
                for sampler in simulation.samplers:
                    update_sampler(sampler, batch)
                actions = plan.actions_by_step.get(step_count, StepActions())
                remaining_step_count = iteration_step_limit - iteration_step
                if (
                    iteration_step > 1
                    and actions.loader_access == "nested iteration"
                    and sampler_cls is StatelessSampler
                    and not actions.restart_world_size
                    and remaining_step_count > 0
                ):
                    list(simulation.loaders[0])
                if iteration_step > 1:
                    access_loader(simulation.loaders[0], actions.loader_access, sampler_cls)
                # A break one step after a restart would be a single-batch iteration, which does not advance the epoch.
                can_restart = len(batch) == GLOBAL_BATCH_SIZE and (sets_epoch or remaining_step_count > 1)
                if actions.restart_world_size and can_restart:
                    simulation, is_epoch_complete = restart_simulation(actions.restart_world_size), False
                    break
            del batches
        if plan.restart_world_size and sets_epoch:
            for state_owner in simulation.state_owners:
                state_owner.set_epoch(epoch + 1)
            simulation = restart_simulation(plan.restart_world_size)
        elif plan.restart_world_size and simulation.state_owners[0].state_dict()["done"]:
            simulation = restart_simulation(plan.restart_world_size)
    return history


def assert_matches_torch(sampler_cls, plans, world_size, interface, num_workers, sets_epoch, round_trip):
    expected = run_reference_loop(sampler_cls, plans, num_workers, interface == "prefetcher")
    actual = run_distributed_loop(sampler_cls, plans, world_size, interface, num_workers, sets_epoch, round_trip)
    assert actual == expected


SAMPLER_CLASSES = DETERMINISTIC_SAMPLERS + RANDOM_SAMPLERS
ROUND_TRIPS = st.sampled_from([round_trip_json, round_trip_torch_save])


@pytest.mark.slow
@pytest.mark.parametrize("sampler_cls", SAMPLER_CLASSES)
@settings(max_examples=settings.default.max_examples // 5)
@given(EPOCH_PLANS, WORLD_SIZES, st.sampled_from(["loader", "wrapper", "prefetcher"]), st.booleans(), ROUND_TRIPS)
def test_training_loop_matches_torch(sampler_cls, plans, world_size, interface, sets_epoch, round_trip):
    assert_matches_torch(sampler_cls, plans, world_size, interface, 0, sets_epoch, round_trip)


@pytest.mark.slow
@pytest.mark.parametrize("sampler_cls", SAMPLER_CLASSES)
@settings(max_examples=settings.default.max_examples // 25)
@given(EPOCH_PLANS, WORLD_SIZES, st.sampled_from(["loader", "wrapper"]), st.booleans(), ROUND_TRIPS)
def test_training_loop_with_workers_matches_torch(sampler_cls, plans, world_size, interface, sets_epoch, round_trip):
    assert_matches_torch(sampler_cls, plans, world_size, interface, 1, sets_epoch, round_trip)
