"""strict_resume=False: a resume on a dataset of another size, or on a mixture with other settings."""

import json
import math
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_samplers import Shuffler, UnsizedSampler
from support.simulation import create_rank_loaders, flatten_batches, interleave_ranks, read_unpadded_batches

from rankwise import (
    DataLoader,
    DistributedSampler,
    DistributedSamplerWrapper,
    MixtureSampler,
    StateMismatchError,
    TokenBatchSampler,
    distribute,
)
from rankwise.samplers import token_windows


class RebuiltBySetEpoch:
    def __init__(self, size):
        self.size, self.order = size, list(range(size))

    def set_epoch(self, epoch):
        self.order = torch.randperm(self.size).tolist()

    def __iter__(self):
        return iter(self.order)


class ShuffledBySetEpoch(RebuiltBySetEpoch):
    def set_epoch(self, epoch):
        random.shuffle(self.order)


class RebuiltByIteration:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        self.order = torch.randperm(self.size).tolist()
        return iter(self.order)


@pytest.mark.parametrize("size", [30, 50])
@pytest.mark.parametrize(
    "create_options",
    [
        lambda size: {"shuffle": True},
        lambda size: {"sampler": DistributedSampler(size)},
        lambda size: {"sampler": MixtureSampler([size - 10, 10])},
        lambda size: {"batch_sampler": TokenBatchSampler([2] * size, 9), "layout": "balanced", "cost": [2] * size},
        *(
            lambda size, cls=cls: {"sampler": cls(size)}
            for cls in (Shuffler, RebuiltBySetEpoch, ShuffledBySetEpoch, RebuiltByIteration)
        ),
    ],
)
def test_state_from_end_of_epoch_loads_on_dataset_of_other_size(create_options, size):
    loader = DataLoader(range(40), **create_options(40))
    list(loader), list(loader)
    with pytest.raises(StateMismatchError, match="strict_resume=False"):
        DataLoader(range(size), **create_options(size)).load_state_dict(loader.state_dict())
    resumed_loader = DataLoader(range(size), strict_resume=False, **create_options(size))
    resumed_loader.load_state_dict(loader.state_dict())
    assert resumed_loader.epoch == 2
    assert sorted(flatten_batches(resumed_loader)) == list(range(size))
    strict_loader = DataLoader(range(size), **create_options(size))
    strict_loader.load_state_dict(resumed_loader.state_dict())
    assert flatten_batches(strict_loader) == flatten_batches(resumed_loader)


@pytest.mark.parametrize("strict_resume", [False, True])
def test_state_from_begun_epoch_needs_same_dataset_size(strict_resume):
    mid_epoch_loader, applied_loader = DataLoader(range(40), 4), DataLoader(range(40), sampler=RebuiltBySetEpoch(40))
    list(islice(mid_epoch_loader, 3)), list(applied_loader)
    applied_loader.set_epoch(1)
    for loader, options in ((mid_epoch_loader, {}), (applied_loader, {"sampler": RebuiltBySetEpoch(50)})):
        resumed_loader = distribute(torch.utils.data.DataLoader(range(50), **options), strict_resume=strict_resume)
        with pytest.raises(StateMismatchError, match="end of an epoch") as error:
            resumed_loader.load_state_dict(loader.state_dict())
        assert "strict_resume" not in str(error.value)


def create_mixture_loader(sizes, weights=None, num_samples=math.inf, run=1, **options):
    sampler = MixtureSampler(sizes, weights, num_samples, run=run)
    return DataLoader(range(sum(sizes)), 4, sampler=sampler, collate_fn=list, seed=0, **options)


def list_source_indices(indices, sizes):
    offsets = np.cumsum([0, *sizes])
    return [
        [index for index in indices if start <= index < start + size]
        for start, size in zip(offsets, sizes, strict=False)
    ]


# (weights, world_size, batch_size, step_count) of one attempt. Each attempt has a source for each weight.
ATTEMPTS = st.tuples(
    st.lists(st.sampled_from([0, 0.3, 1, 2]), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(2, 30),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(ATTEMPTS, min_size=2, max_size=4), st.sampled_from([math.inf, 37, 200]), st.sampled_from([1, 1, 3]))
def test_each_source_continues_where_it_stopped(attempts, num_samples, run):
    all_sizes, weights, state, indices = [50, 7, 33, 90, 5], [], None, []
    for new_weights, world_size, batch_size, step_count in attempts:
        weights = [1, *new_weights, *[0] * (len(weights) - 1 - len(new_weights))]
        sampler = MixtureSampler(all_sizes[: len(weights)], weights, num_samples, run=run)
        options = {"batch_size": batch_size, "sampler": sampler, "seed": 0, "strict_resume": False}
        loaders = create_rank_loaders(sampler.dataset_size, world_size, **options)
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        indices += flatten_batches(interleave_ranks([read_unpadded_batches(loader, step_count) for loader in loaders]))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    for source, source_indices in enumerate(list_source_indices(indices, all_sizes)):
        sampler = MixtureSampler(all_sizes, np.eye(5)[source], max(num_samples, 2000))
        assert source_indices == list(islice(DistributedSamplerWrapper(sampler, seed=0), len(source_indices)))


@pytest.mark.parametrize("num_samples", [math.inf, 600, None])
def test_mixture_with_new_source_has_new_proportions_and_later_states_resume_exactly(num_samples):
    def create_new_loader(**options):
        return create_mixture_loader([1000, 1000, 500], [1, 1, 2], num_samples, **options)

    loader = create_mixture_loader([1000, 1000], [1, 1], num_samples)
    first = flatten_batches(islice(loader, 50))
    with pytest.raises(StateMismatchError, match="strict_resume=False"):
        create_new_loader().load_state_dict(loader.state_dict())
    resumed_loader = create_new_loader(strict_resume=False)
    resumed_loader.load_state_dict(loader.state_dict())
    states, iterator = [resumed_loader.state_dict()], iter(resumed_loader)
    second = list(islice(iterator, 50))
    states.append(resumed_loader.state_dict())
    third = list(islice(iterator, 50))
    assert len({*first, *flatten_batches(second + third)}) == 600
    assert sum(index >= 2000 for index in flatten_batches(second)) == pytest.approx(100, abs=4)
    for state, expected in zip(states, (second, third), strict=True):
        strict_loader = create_new_loader()
        strict_loader.load_state_dict(state)
        assert list(islice(pickle.loads(pickle.dumps(strict_loader)), 50)) == expected


@pytest.mark.parametrize("num_samples", [math.inf, 1600])
@pytest.mark.parametrize("weights", [[0.5, 0.5], [0.7, 0.3]])
def test_schedule_that_differs_only_after_saved_position_needs_no_option(weights, num_samples):
    def create_loader(change_position):
        return create_mixture_loader([1000, 1000], {0: weights, change_position: [0.1, 0.9]}, num_samples)

    loader, resumed_loader = create_mixture_loader([1000, 1000], weights, num_samples), create_loader(1000)
    batches = list(islice(loader, 50))
    resumed_loader.load_state_dict(loader.state_dict())
    assert batches + list(islice(resumed_loader, 350)) == list(islice(create_loader(1000), 400))
    create_loader(200).load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError, match="200 samples so far"):
        create_loader(199).load_state_dict(loader.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(("num_samples", "packed"), [(math.inf, False), (600, True)])
def test_token_batches_over_mixture_resume_with_new_weights_and_sources(monkeypatch, num_samples, packed):
    monkeypatch.setattr(token_windows, "_WINDOW_BATCH_COUNT", 8)

    def create_loader(weights, state, max_tokens=20, strict_resume=False):
        lengths = np.arange(600 * len(weights)) % 7 + 1
        mixture = MixtureSampler([600] * len(weights), weights, num_samples)
        batch_sampler = TokenBatchSampler(lengths, max_tokens, sampler=mixture, packed=packed)
        loader = DataLoader(
            range(len(lengths)), batch_sampler=batch_sampler, collate_fn=list, seed=0, strict_resume=strict_resume
        )
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return loader

    state, indices = None, []
    for weights, step_count in (([1, 1], 13), ([3, 1], 2), ([1, 1, 2], 2), ([1, 1, 2], 20), ([0, 1, 1], 20)):
        loader = create_loader(weights, state)
        iterator = iter(loader)
        indices += flatten_batches(islice(iterator, step_count))
        state, following_batches = loader.state_dict(), list(islice(iterator, 200))
        assert list(islice(create_loader(weights, state, strict_resume=True), 200)) == following_batches
    indices += flatten_batches(following_batches)
    first_source_indices = list_source_indices(indices, [600])[0]
    expected = flatten_batches(islice(create_mixture_loader([600], [1], num_samples), 150))
    assert sorted(first_source_indices) == sorted(expected[: len(first_source_indices)])
    assert len(indices) == len(set(indices))
    assert len(indices) == num_samples or num_samples == math.inf
    with pytest.raises(StateMismatchError, match="TokenBatchSampler must keep"):
        create_loader([1, 1, 1], state, max_tokens=30)
    loader.set_epoch(0)
    assert len(set(map(tuple, islice(loader, 50)))) == 50  # A restart does not repeat the window that was carried over.


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([100], [1], 120), "set its weight to 0"),
        (([100, 110], [1, 1], 120), "source 1 had 100 samples"),
        (([100, 100], [1, 1], math.inf), "num_samples=120, but here num_samples=math.inf"),
        (([100, 100], [1, 1], 30), "num_samples=120, but here num_samples=30"),
        (([100, 100], {0: [1, 1], 500: [1, 2]}, 150), "num_samples=120, but here num_samples=150"),
        (([100, 100], [1, 1], 120, 4), "run=1, but here run=4"),
    ],
)
def test_other_changes_of_mixture_raise_and_leave_loader_unchanged(args, message):
    loader = create_mixture_loader([100, 100], [1, 1], 120)
    list(loader), list(islice(loader, 10))
    resumed_loader = create_mixture_loader(*args, strict_resume=False)
    with pytest.raises(StateMismatchError, match=message):
        resumed_loader.load_state_dict(loader.state_dict())
    assert list(islice(resumed_loader, 5)) == list(islice(create_mixture_loader(*args), 5))


@pytest.mark.parametrize("options", [{"layout": "contiguous"}, {"layout": "balanced", "cost": np.arange(2000) % 9}])
def test_layout_that_reorders_accepts_new_weights_only_between_epochs(options):
    def create_loader(weights, state):
        loader = create_mixture_loader([1000, 1000], weights, 200, strict_resume=False, **options)
        loader.load_state_dict(state)
        return loader

    loader = create_mixture_loader([1000, 1000], [1, 1], 200, **options)
    indices = flatten_batches(loader)
    loader = create_loader([4, 1], loader.state_dict())
    indices += flatten_batches(islice(loader, 10))
    with pytest.raises(StateMismatchError, match="layout='interleaved'"):
        create_loader([1, 4], loader.state_dict())
    assert len({*indices, *flatten_batches(create_loader([4, 1], loader.state_dict()))}) == 400


def test_mixture_inside_custom_sampler_refuses_new_weights():
    def create_loader(weights):
        return DataLoader(range(20), sampler=UnsizedSampler(MixtureSampler([10, 10], weights, 8)), strict_resume=False)

    loader = create_loader([1, 1])
    list(loader)
    with pytest.raises(StateMismatchError, match="pass a schedule"):
        create_loader([3, 1]).load_state_dict(loader.state_dict())
