"""Optimizer steps and skipped steps, with iterable datasets, tail="fill" and max_failed_samples."""

from itertools import batched

import pytest
import torch.distributed as dist
from support.iterable_datasets import FileDataset, RangeDataset, SeekableDataset, list_reference_batches
from support.processes import run_on_ranks
from support.simulation import flatten_batches

from rankwise import DataLoader

pytestmark = pytest.mark.slow
FILE_SIZES = (9, 3, 14, 5, 1, 2)
BATCHES = list_reference_batches(FileDataset(*FILE_SIZES), 2, 6)


class PartlyCorruptDataset:
    def __len__(self):
        return 29

    def __getitem__(self, index):
        return None if index in (4, 5, 11) else index


def compute_step_means(loader):
    """Return the mean sample of each optimizer step of 6 batches, and the state after the first one."""
    means, states = [], []
    for step in loader.iter_optimizer_steps(6 // dist.get_world_size()):
        dist.all_reduce(total := sum(step.reduce_loss(batch.double()) for batch in step))
        means.append(total.item() / dist.get_world_size())
        states.append(loader.state_dict())
    return means, states[0]


def create_iterable_loader(cls=FileDataset, **options):
    return DataLoader(cls(*FILE_SIZES), 2, num_logical_workers=6, **options)


def test_optimizer_steps_have_the_samples_of_one_process():
    iterable_steps = [flatten_batches(batches) for batches in batched(BATCHES, 6)]
    cases = [
        (create_iterable_loader, iterable_steps),
        (lambda: create_iterable_loader(tail="fill"), iterable_steps),
        (lambda: create_iterable_loader(tail="drop"), iterable_steps[:-1]),
        (lambda: DataLoader(range(29), 2, tail="fill"), list(batched(range(29), 12))),
        (
            lambda: DataLoader(PartlyCorruptDataset(), 2, max_failed_samples=3),
            [set(indices) - {4, 5, 11} for indices in batched(range(29), 12)],
        ),
    ]

    def run_rank(rank, saved_states):
        states = []
        for index, (create_loader, step_samples) in enumerate(cases):
            expected = [sum(samples) / len(samples) for samples in step_samples]
            means, state = compute_step_means(create_loader())
            assert means == pytest.approx(expected)
            states.append(state)
            (loader := create_loader()).load_state_dict((saved_states or states)[index])
            assert compute_step_means(loader)[0] == pytest.approx(expected[1:])
        if dist.get_world_size() > 1:
            with pytest.raises(ValueError, match="tail='uneven'"):
                create_iterable_loader(tail="uneven").iter_optimizer_steps(2)
        return states

    states = None
    for world_size in (2, 3, 1):
        states = run_on_ranks(world_size, run_rank, states, group_timeout=20)[0]


def read_with_skips(loader, skips):
    """`skips` maps the number of received batches to a number of steps. Return each step's samples and a state."""
    batches, state = [], None
    if 0 in skips:
        loader.skip_steps(skips[0])
        state = loader.state_dict()
    for batch in loader:
        batches.append(sorted(loader.gather_step(batch).tolist()))
        if len(batches) in skips:
            loader.skip_steps(skips[len(batches)])
            state = loader.state_dict()
    return batches, state


@pytest.mark.parametrize("world_size", [1, 2])
def test_skip_equals_ignoring_batches(world_size):
    loader_factories = [
        create_iterable_loader,
        lambda: create_iterable_loader(SeekableDataset, tail="fill"),
        lambda: DataLoader(RangeDataset(37), 2),
        lambda: DataLoader(range(37), 2, tail="fill"),
        lambda: DataLoader(PartlyCorruptDataset(), 2, max_failed_samples=3),
    ]

    def run_rank(rank):
        for create_loader in loader_factories:
            batches, _ = read_with_skips(create_loader(), {})
            for skips, before, after in [
                ({0: 2}, [], batches[2:]),
                ({1: 3}, batches[:1], batches[4:]),
                ({0: 1, 2: 2}, batches[1:3], batches[5:]),
                ({0: 99}, [], []),
                ({3: 99}, batches[:3], []),
            ]:
                actual, state = read_with_skips(loader := create_loader(), skips)
                assert (actual, loader.epoch) == (before + after, 1), skips
                assert read_with_skips(loader, {})[0] == batches
                (loader := create_loader()).load_state_dict(state)
                loader.set_epoch(0)
                assert read_with_skips(loader, {})[0] == after, skips

    run_on_ranks(world_size, run_rank, group_timeout=20)
