"""Saving and resuming a loop whose ranks drift apart because it runs no collective."""

from itertools import islice

import pytest
import torch.distributed as dist
from distributed.training_loops import all_reduce_once, format_errors, run_and_record
from support.fake_samplers import Shuffler
from support.simulation import flatten_batches

from rankwise import DataLoader, StateMismatchError

pytestmark = pytest.mark.slow


def build_loader(sampler_type, **options):
    sampler = Shuffler(400) if sampler_type == "custom" else None
    return DataLoader(range(400), 4, sampler=sampler, tail="uneven", seed=0, **options)


def run_until_stopped(sampler_type, step_counts):
    """Return each rank's samples and state, after its own number of steps."""

    def run_rank(rank):
        loader = build_loader(sampler_type)
        iterator = iter(loader)
        return flatten_batches(islice(iterator, step_counts[rank])), loader.state_dict()

    results, warning_messages = run_and_record(2, run_rank)
    assert not format_errors(results)
    assert not warning_messages
    return zip(*results, strict=True)


@pytest.mark.parametrize("sampler_type", ["torch", "custom"])
@pytest.mark.parametrize("rank_0_step_count", [20, None])
def test_state_saved_without_collective_raises_on_other_rank_or_world_size(rank_0_step_count, sampler_type):
    _, states = run_until_stopped(sampler_type, [rank_0_step_count, 12])
    for world_size, rank in [(2, 1), (3, 0), (1, 0)]:
        loader = build_loader(sampler_type, num_replicas=world_size, rank=rank)
        with pytest.raises(StateMismatchError, match=r"rank 0 of 2 .* no collective.*barrier\(\)"):
            loader.load_state_dict(states[0])
        assert loader.state_dict()["position"] == 0


@pytest.mark.parametrize("sampler_type", ["torch", "custom"])
@pytest.mark.parametrize("rank_0_step_count", [20, None])
def test_each_rank_resumes_from_its_own_state_without_loss(rank_0_step_count, sampler_type):
    samples, states = run_until_stopped(sampler_type, [rank_0_step_count, 12])

    def resume(rank):
        loader = build_loader(sampler_type)
        loader.load_state_dict(states[rank])
        assert loader.state_dict() == states[rank]
        loader.set_epoch(0)
        remaining_samples = flatten_batches(loader)
        dist.barrier()
        return remaining_samples

    results, warning_messages = run_and_record(2, resume)
    assert not format_errors(results)
    assert not warning_messages
    assert sorted(flatten_batches([*samples, *results])) == list(range(400))


@pytest.mark.parametrize("synchronize", [dist.barrier, all_reduce_once])
@pytest.mark.parametrize("step_count", [12, None])
def test_state_saved_after_collective_is_equal_on_all_ranks_and_loads_at_any_world_size(step_count, synchronize):
    def run_rank(rank):
        loader = build_loader("torch")
        samples = flatten_batches(islice(loader, step_count))
        synchronize()
        return samples, loader.state_dict()

    samples, states = zip(*run_and_record(2, run_rank)[0], strict=True)
    assert states[0] == states[1]
    loader = build_loader("torch")
    loader.load_state_dict(states[0])
    loader.set_epoch(0)
    assert sorted(flatten_batches([*samples, *loader])) == list(range(400))


def test_state_saved_before_first_iteration_loads_on_any_rank():
    states, _ = run_and_record(2, lambda rank: build_loader("custom").state_dict())
    assert states[0] == states[1]
    build_loader("custom").load_state_dict(states[1])
