"""Behavior that depends on the version of Python or torch. CI runs this file on every supported Python version."""

import json
import multiprocessing
import pickle
import sys
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.prefetchers import prefetch_one_batch
from support.processes import TESTS_DIRECTORY, run_command, run_on_ranks
from support.simulation import flatten_batches, interleave_ranks

import rankwise
from rankwise.sampler_state import generator_frames


class PermutationSampler:
    def __iter__(self):
        yield from np.random.permutation(12).tolist()


class TensorStateSampler(PermutationSampler):
    def __init__(self):
        self.scores = torch.zeros(12)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


SAMPLER_OPTIONS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"sampler": PermutationSampler()},
    "state_dict": lambda: {"sampler": TensorStateSampler()},
}


class DataModule:
    """Stores its loaders and iterators, so a worker reaches all of them through the bound collate_fn."""

    def __init__(self, sampler_name, **options):
        self.train_loader, self.validation_loader = (
            rankwise.DataLoader(
                range(12), 2, num_workers=1, collate_fn=self.collate, **SAMPLER_OPTIONS[sampler_name](), **options
            )
            for _ in range(2)
        )

    def collate(self, samples):
        return samples

    def read_epoch(self):
        """Start the validation workers while a tracked training iteration is open."""
        self.iterator = self.train_loader.track(prefetch_one_batch(self.train_loader))
        batches = list(islice(self.iterator, 2))
        self.validation_iterator = iter(self.validation_loader)
        return flatten_batches([*batches, *self.iterator]) if list(self.validation_iterator) else None


def read_two_epochs(rank, sampler_name, options):
    module = DataModule(sampler_name, **options)
    return multiprocessing.get_start_method(), [module.read_epoch() for _ in range(2)]


@pytest.mark.parametrize("sampler_name", SAMPLER_OPTIONS)
def test_workers_can_reach_loaders_and_open_iterators(sampler_name):
    _, epochs = read_two_epochs(0, sampler_name, {"multiprocessing_context": "forkserver"})
    assert list(map(sorted, epochs)) == [list(range(12))] * 2


@pytest.mark.slow
def test_spawned_workers_can_reach_loader():
    loader = DataModule("generator", multiprocessing_context="spawn").train_loader
    assert [sorted(flatten_batches(loader)) for _ in range(2)] == [list(range(12))] * 2


def read_two_epochs_with_preloaded_server(rank):
    multiprocessing.set_forkserver_preload([__name__])
    return read_two_epochs(rank, "state_dict", {})


@pytest.mark.slow
def test_forkserver_workers_of_real_ranks_can_reach_loaders():
    start_methods, epochs = zip(
        *run_on_ranks(2, read_two_epochs_with_preloaded_server, start_method="forkserver"), strict=True
    )
    assert start_methods == ("forkserver", "forkserver")
    assert [sorted(interleave_ranks(shards)) for shards in zip(*epochs, strict=True)] == [list(range(12))] * 2


def test_workers_of_torch_loader_can_reach_distributed_sampler():
    module = DataModule("shuffle")
    module.sampler = rankwise.DistributedSamplerWrapper(TensorStateSampler())
    loader = torch.utils.data.DataLoader(range(12), 2, sampler=module.sampler, num_workers=1, collate_fn=module.collate)
    assert [sorted(flatten_batches(loader)) for _ in range(2)] == [list(range(12))] * 2


def test_pickled_iterator_raises_instead_of_yielding_nothing():
    iterator = iter(rankwise.DataLoader(range(12), 2))
    with pytest.raises(rankwise.RankwiseError, match="pickled copy"):
        next(pickle.loads(pickle.dumps(iterator)))
    assert flatten_batches(iterator) == list(range(12))


@pytest.mark.slow
def test_workers_can_reach_loader_under_lightning_trainer(tmp_path):
    assert "24 samples" in run_command(
        [sys.executable, TESTS_DIRECTORY / "integration" / "lightning_data_module.py"], cwd=tmp_path
    )


class Hardest:
    """Selects the six indices with the highest losses at a time. A saved state contains this class's name."""

    def __init__(self):
        self.losses = np.linspace(1, 2, 40)

    def select_indices(self):
        return np.argsort(-self.losses)[:6].tolist()

    def __iter__(self):
        for _ in range(4):
            selected_indices = self.select_indices()
            for index in selected_indices:
                yield [index]

    def state_dict(self):
        return {"losses": self.losses.tolist()}

    def load_state_dict(self, state):
        self.losses = np.array(state["losses"])


class HardestFromTuple(Hardest):
    def __iter__(self):
        for _ in range(4):
            yield from tuple([index] for index in self.select_indices())


def create_loader(sampler):
    return rankwise.DataLoader(range(40), batch_sampler=sampler, collate_fn=list, seed=1)


def run_training_loop(batches, sampler, step_count=None):
    consumed_batches = []
    for batch in islice(batches, step_count):
        sampler.losses.put(batch, 0)
        consumed_batches.append(batch)
    return consumed_batches


def save_and_resume(sampler_cls, step_count):
    """Return the remaining batches of a resumed loader, and of the original one."""
    sampler, resumed_sampler = sampler_cls(), sampler_cls()
    loader, resumed_loader = create_loader(sampler), create_loader(resumed_sampler)
    iterator = iter(loader)
    run_training_loop(iterator, sampler, step_count)
    resumed_loader.load_state_dict(loader.state_dict())
    return run_training_loop(resumed_loader, resumed_sampler), run_training_loop(iterator, sampler)


@pytest.mark.parametrize("sampler_cls", [Hardest, HardestFromTuple])
@pytest.mark.parametrize("step_count", [1, 3, 6, 12, 18])
def test_resume_is_exact_if_remaining_list_items_do_not_depend_on_updates(sampler_cls, step_count):
    actual, expected = save_and_resume(sampler_cls, step_count)
    assert actual == expected


@pytest.mark.parametrize("sampler_cls", [Hardest, HardestFromTuple])
@pytest.mark.parametrize("step_count", [7, 8, 17])
def test_resume_raises_if_remaining_list_items_depend_on_updates(sampler_cls, step_count):
    with pytest.raises(rankwise.StateMismatchError, match="state_dict"):
        save_and_resume(sampler_cls, step_count)


def test_resume_raises_if_generator_inspection_fails_its_self_test(monkeypatch, request):
    request.addfinalizer(generator_frames.is_inspection_supported.cache_clear)
    generator_frames.is_inspection_supported.cache_clear()
    monkeypatch.setattr(generator_frames, "_iter_referents", lambda owner: iter(()))
    with pytest.raises(rankwise.StateMismatchError, match="cannot inspect the generator"):
        save_and_resume(Hardest, 8)


def test_state_inside_list_iteration_is_portable_across_python_versions():
    """Python 3.11 saved the file. Each version must load it, and save the same checksum of the remaining items."""
    state = json.loads((TESTS_DIRECTORY / "data" / "state_inside_list_iteration.json").read_text())
    resumed_loader = create_loader(Hardest())
    resumed_loader.load_state_dict(state)
    assert flatten_batches(islice(resumed_loader, 3)) == [36, 35, 34]
    loader = create_loader(sampler := Hardest())
    run_training_loop(loader, sampler, 3)
    assert loader.state_dict()["head"][1]["pending"] == state["head"][1]["pending"]


def list_counted_nccl_devices(rank):
    from rankwise.distributed import process_groups

    # The backend stays referenced until the process exits, because its destructor aborts without a GPU driver.
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2, enable_reconfigure=True)
    return [device.type for device in process_groups._find_counting_devices(dist.group.WORLD)], list(
        process_groups.get_collective_counts().values()
    )


@pytest.mark.skipif(torch.__version__ < "2.16" or not dist.is_nccl_available(), reason="needs torch 2.16 with NCCL")
def test_collectives_of_default_nccl_backend_are_counted():
    assert run_on_ranks(1, list_counted_nccl_devices, init_group=False) == [(["cuda"], [0])]
