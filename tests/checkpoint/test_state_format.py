"""The saved format: the states of every release still load, and invalid states are rejected."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.fake_samplers import SavedCounting, Shuffler
from support.processes import TESTS_DIRECTORY, run_on_ranks
from support.sampler_catalog import Hidden, HiddenRandom, InPlace, ListeningRandom, Milestone, Offset
from support.simulation import flatten_batches, interleave_ranks, move_state
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from rankwise import (
    DataLoader,
    DistributedSampler,
    DistributedSamplerWrapper,
    MixtureSampler,
    ShuffleSampler,
    StateMismatchError,
    TokenBatchSampler,
    WeightedSampler,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*are never sampled")
LENGTHS = np.arange(60) * 7 % 23 + 1
# The keys are the case names in saved_states.json and in the saved checkpoints, so they must not change.
LOADER_OPTIONS = {
    "dataset": lambda **topology: {"sampler": DistributedSampler(60, **topology), "batch_size": 3},
    "random": lambda **topology: {"shuffle": True, "batch_size": 3, **topology},
    "subset": lambda **topology: {"sampler": SubsetRandomSampler(range(10, 50)), "batch_size": 3, **topology},
    "multinomial": lambda **topology: {"sampler": WeightedRandomSampler(LENGTHS, 50), "batch_size": 3, **topology},
    "numpy": lambda **topology: {"sampler": Shuffler(60), "batch_size": 3, **topology},
    "held": lambda **topology: {"sampler": Shuffler(60, "held python"), "batch_size": 3, **topology},
    "own state": lambda **topology: {"sampler": SavedCounting(), **topology},
    "listed shuffle": lambda **topology: {"sampler": ShuffleSampler(60), "batch_size": 3, **topology},
    "narrow shuffle": lambda **topology: {"sampler": ShuffleSampler(10**6), "batch_size": 3, **topology},
    "wide shuffle": lambda **topology: {"sampler": ShuffleSampler(10**12), "batch_size": 3, **topology},
    "weighted": lambda **topology: {"sampler": WeightedSampler(LENGTHS), "batch_size": 3, **topology},
    "race": lambda **topology: {"sampler": WeightedSampler(LENGTHS, replacement=False), "batch_size": 3, **topology},
    "padded": lambda **topology: {"batch_sampler": TokenBatchSampler(LENGTHS, 50), **topology},
    "packed": lambda **topology: {"batch_sampler": TokenBatchSampler(LENGTHS, 50, packed=True), **topology},
    "balanced": lambda **topology: {
        "shuffle": True,
        "batch_size": 3,
        "layout": "balanced",
        "cost": LENGTHS,
        **topology,
    },
    "resized balanced": lambda **topology: LOADER_OPTIONS["balanced"](**topology),
    "contiguous": lambda **topology: {"sampler": Shuffler(60), "batch_size": 3, "layout": "contiguous", **topology},
    "node_local": lambda **topology: {"sampler": Shuffler(60), "batch_size": 3, "layout": "node_local", **topology},
    "split": lambda **topology: {"sampler": Shuffler(60), "batch_size": 6, "split_batches": True, **topology},
    "shuffled wrapper": lambda **topology: {
        "sampler": DistributedSamplerWrapper(Shuffler(60), shuffle=True, **topology),
        "batch_size": 3,
    },
    "finished": lambda **topology: {"sampler": Shuffler(60), "batch_size": 3, **topology},
    "finished, own state": lambda **topology: {"sampler": SavedCounting(), **topology},
    "hidden": lambda **topology: {"sampler": Hidden(), "batch_size": 3, **topology},
    "hidden draws": lambda **topology: {"sampler": HiddenRandom(), "batch_size": 3, **topology},
    "finished, in place": lambda **topology: {"sampler": InPlace(), "batch_size": 3, **topology},
    "finished, milestone": lambda **topology: {"sampler": Milestone(), "batch_size": 3, **topology},
    "steered": lambda **topology: {"sampler": ListeningRandom(), "batch_size": 3, **topology},
    "mixture": lambda **topology: {
        "sampler": MixtureSampler([10, 50, 10**9], [3, 2, 1], 60),
        "batch_size": 3,
        **topology,
    },
    "schedule": lambda **topology: {"sampler": MixtureSampler([10, 50], {0: [3, 1], 80: [1, 3]}, run=4), **topology},
    "in order": lambda **topology: {"batch_sampler": TokenBatchSampler(LENGTHS, 50, shuffle=False), **topology},
    "attention": lambda **topology: {
        "batch_sampler": TokenBatchSampler(LENGTHS, 50, packed=True),
        "cost": "attention",
        **topology,
    },
}
SAVED_CASES = json.loads((TESTS_DIRECTORY / "data" / "saved_states.json").read_text())
CHECKPOINTS_DIRECTORY = TESTS_DIRECTORY / "data" / "saved_checkpoints"


def create_case_loader(name, world_size, rank):
    dataset = range(60 if name in ("random", "balanced", "resized balanced") else 10**12)
    return DataLoader(dataset, collate_fn=list, **LOADER_OPTIONS[name](num_replicas=world_size, rank=rank))


def assert_case_resumes(case, load_state):
    random_index = torch.multinomial(torch.arange(47.0) + 1, 1, generator=torch.Generator().manual_seed(1))
    if case["name"] == "steered" and random_index != 40:
        pytest.skip("torch.multinomial returns different values than in the torch version that saved the state")
    world_size = case.get("ranks", 3)
    loaders = [create_case_loader(case["name"], world_size, rank) for rank in range(world_size)]
    for loader in loaders:
        load_state(loader)
    assert interleave_ranks([list(islice(loader, 3)) for loader in loaders]) == case["next"]


def format_case_id(case):
    return f"format {case['state']['format']}, {case['name']}"


@pytest.mark.parametrize("case", SAVED_CASES, ids=format_case_id)
def test_saved_state_resumes_index_stream(case):
    """saved_states.json is append-only. "next" is the batches after loading, at world size "ranks" (default 3)."""
    assert_case_resumes(case, lambda loader: loader.load_state_dict(case["state"]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", SAVED_CASES, ids=format_case_id)
def test_distributed_checkpoint_resumes_index_stream(case):
    """The checkpoints contain the same states, and load only if a new loader's state has exactly the saved keys."""
    checkpoint_directory = CHECKPOINTS_DIRECTORY / f"format{case['state']['format']}"
    assert_case_resumes(case, lambda loader: dcp.load({case["name"]: loader}, checkpoint_id=checkpoint_directory))


def test_values_from_format_2_state_are_saved_again():
    [case] = (case for case in SAVED_CASES if format_case_id(case) == "format 2, finished, milestone")
    loader, resumed_loader = (create_case_loader(case["name"], 1, 0) for _ in range(2))
    loader.load_state_dict(case["state"])
    list(loader)
    resumed_loader.load_state_dict(loader.state_dict())
    assert list(resumed_loader) == list(loader)


def test_format_1_state_resumes_with_epoch_that_rankwise_set_on_nested_sampler():
    state = {
        "format": 1,
        "sampler": "Offset",
        "dataset_size": 47,
        "layout": "interleaved",
        "seed": 1,
        "epoch": 2,
        "position": 8,
        "done": False,
        "head": "798e5336c9ab1a10",
        "shapes": [],
        "sampler_states": [],
    }
    sampler = Offset()
    loader = DataLoader(range(47), 4, sampler=sampler)
    loader.load_state_dict(state)
    sampler.set_epoch(2)
    assert next(iter(loader)).tolist() == [24, 37, 3, 16]


def create_mid_epoch_loader(**options):
    loader = DataLoader(range(20), 2, **options or {"shuffle": True})
    list(islice(loader, 3))
    return loader


def test_state_loads_with_weights_only(tmp_path):
    loader, resumed_loader = (
        create_mid_epoch_loader(shuffle=True, layout="balanced", cost=np.arange(20)) for _ in range(2)
    )
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    resumed_loader.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert resumed_loader.state_dict() == loader.state_dict()
    assert len(flatten_batches(resumed_loader)) == 14


@pytest.mark.slow
def test_distributed_checkpoint_resumes_at_larger_world_size(tmp_path):
    def create_loaders():
        return {
            "balanced": DataLoader(range(24), 2, shuffle=True, layout="balanced", cost=np.arange(24)),
            "stateful": DataLoader(range(24), sampler=SavedCounting(), tail="uneven"),
        }

    def save_checkpoint(rank):
        loaders = create_loaders()
        list(loaders["stateful"])
        consumed_samples = [flatten_batches(islice(loader, 3)) for loader in loaders.values()]
        torch.distributed.barrier()
        dcp.save(loaders, checkpoint_id=tmp_path)
        return consumed_samples

    def load_checkpoint(rank):
        loaders = create_loaders()
        dcp.load(loaders, checkpoint_id=tmp_path)
        return [flatten_batches(loader) for loader in loaders.values()]

    balanced_shards, stateful_shards = zip(
        *run_on_ranks(2, save_checkpoint), *run_on_ranks(3, load_checkpoint), strict=True
    )
    assert sorted(flatten_batches(balanced_shards)) == list(range(24))
    assert sorted(flatten_batches(stateful_shards)) == list(range(8, 16))


def iter_invalid_states():
    """Yield each invalid state with a pattern that its error message must match."""
    state = create_mid_epoch_loader().state_dict()
    yield from (({k: v for k, v in state.items() if k != name}, f"has no '{name}'") for name in state)
    yield from (({**state, name: 1.5}, f"its '{name}' is 1.5") for name in state)
    yield [state], "a list, not a dict"
    yield {"format": 4}, "upgrade rankwise"
    yield {**state, "position": -2}, "damaged"
    yield {**state, "position": state["position"] + 2}, "belongs to another 'position'"
    yield {**state, "position": True}, "damaged"
    yield {**state, "head": ""}, "damaged"
    yield {**state, "head": [state["head"][0], {"passes": []}]}, "damaged"
    yield {**state, "shapes": [[0, "1"]]}, "damaged"
    yield {**state, "sampler_states": [{}]}, "refuses the states"
    yield DataLoader(range(21), shuffle=True).state_dict(), "dataset_size 21, but here that is 20"
    yield (
        create_mid_epoch_loader(sampler=Shuffler(20)).state_dict(),
        "sampler 'Shuffler', but here that is 'RandomSampler'",
    )
    yield create_mid_epoch_loader(shuffle=True, layout="contiguous").state_dict(), "layout 'contiguous'"


def test_invalid_state_raises_and_leaves_loader_unchanged():
    loader = DataLoader(range(20), 2, shuffle=True)
    state = create_mid_epoch_loader().state_dict()
    loader.load_state_dict(state)
    for invalid_state, message in iter_invalid_states():
        with pytest.raises(StateMismatchError, match=message):
            loader.load_state_dict(invalid_state)
        assert loader.state_dict() == state
    assert len(flatten_batches(loader)) == 14


def iter_damaged_copies(value):
    """Yield copies of `value` in which one nested member is replaced or removed."""
    yield "damaged"
    for key in list(value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ())[:12]:
        for member in iter_damaged_copies(value[key]):
            damaged_value = value.copy()
            damaged_value[key] = member
            yield damaged_value
        if key != "checksum":
            damaged_value = value.copy()
            del damaged_value[key]
            yield damaged_value


@pytest.mark.parametrize("create_sampler", [Hidden, Milestone, lambda: MixtureSampler([40, 7])])
def test_damaged_extra_state_raises(create_sampler):
    loader, resumed_loader = (DataLoader(range(47), 2, sampler=create_sampler()) for _ in range(2))
    list(loader), list(islice(loader, 3))
    state = json.loads(json.dumps(loader.state_dict()))
    checksum, extra_state = state["head"]
    for damaged_extra_state in iter_damaged_copies(extra_state):
        with pytest.raises(StateMismatchError, match="damaged"):
            resumed_loader.load_state_dict({**state, "head": [checksum, damaged_extra_state]})


@pytest.mark.parametrize("layout", ["interleaved", "contiguous", "node_local"])
def test_position_beyond_epoch_raises(layout):
    loader, resumed_loader = (create_mid_epoch_loader(shuffle=True, layout=layout) for _ in range(2))
    resumed_loader.load_state_dict(move_state(loader.state_dict(), 1000))
    with pytest.raises(StateMismatchError, match="has 20 items, but the state is at position 1000"):
        list(resumed_loader)


def test_state_dict_returns_independent_copy():
    loader = DataLoader(range(99), 2, sampler=SavedCounting())
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    serialized_state = json.dumps(state)
    loader.state_dict()["sampler_states"][0]["passes"] = 7
    assert json.dumps(loader.state_dict()) == serialized_state
    list(iterator)
    assert json.dumps(state) == serialized_state
