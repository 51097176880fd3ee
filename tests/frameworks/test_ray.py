"""Ray Train with real workers. Ray starts only in its own network namespace; see tests/support/run-isolated."""

import json
import os
import re
import sys
import tempfile
from collections import UserDict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from contract import (
    SAMPLER_ARGUMENTS,
    assert_matches_single_process,
    assert_reads_iterable_once,
    assert_resumes_exactly,
    check_loader_options,
    run_driver,
    run_iterable_driver,
)
from support.processes import ROOT_DIRECTORY, TESTS_DIRECTORY, run_command
from support.simulation import interleave_ranks

import rankwise

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.skipif(find_spec("ray") is None, reason="Ray has no build for Python 3.15"),
]
SAVE_STEP = 8
# Each case is (adapter, loader_type, sampler_name). `adapter` names the package that prepares the loader.
CASES = [
    *((adapter, "rankwise", sampler_name) for adapter in ("ray", "rankwise") for sampler_name in SAMPLER_ARGUMENTS),
    ("ray", "torch", "custom_sampler"),
    ("rankwise", "torch", "varying_batch_sampler"),
    ("lightning", "rankwise", "varying_batch_sampler"),
    ("lightning", "torch", "batch_sampler"),
]
ADAPTERS = ["ray", "rankwise"]


def prepare_loader(adapter, loader):
    import ray.train.torch

    return (rankwise.ray if adapter == "rankwise" else ray.train.torch).prepare_data_loader(loader)


def train_with_ray(adapter, loader, num_epochs, directory, save_step, resume):
    """A driver, as defined in contract.py, whose `directory` is part of a Ray checkpoint."""
    from drivers import get_state_owner, run_training_loop, train_with_lightning
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

    if adapter == "lightning":
        trainer_options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()], "devices": "auto"}
        return train_with_lightning(loader, num_epochs, directory, save_step, resume, **trainer_options)
    state_owner, state_path = get_state_owner(loader), directory / "loader.pt"
    if resume:
        state_owner.load_state_dict(torch.load(state_path))
    prepared_loader = prepare_loader(adapter, loader)

    def save_checkpoint():
        if torch.distributed.get_rank() == 0:
            torch.save(state_owner.state_dict(), state_path)

    return run_training_loop(prepared_loader, num_epochs, state_owner.epoch, save_step, save_checkpoint)


def get_results_path(output_directory, world_size, is_resumed, rank):
    return output_directory / f"results-{world_size}-{is_resumed}-{rank}.json"


def run_worker(config):
    """Run every case. With several workers, the first attempt saves one Ray checkpoint and fails; the next resumes."""
    import ray.train

    context, checkpoint = ray.train.get_context(), ray.train.get_checkpoint()
    rank, world_size, is_resumed = context.get_world_rank(), context.get_world_size(), bool(checkpoint)
    output_directory = Path(config["output_directory"])
    if is_resumed:
        checkpoint_directory = Path(checkpoint.to_directory(tempfile.mkdtemp(dir=output_directory)))
    else:
        checkpoint_directory = output_directory / f"checkpoint-{world_size}"
    save_step, results = None if is_resumed else SAVE_STEP, []
    for case_index, (adapter, loader_type, sampler_name) in enumerate(CASES):
        (directory := checkpoint_directory / str(case_index)).mkdir(parents=True, exist_ok=True)
        options = {"seed": 5} if (loader_type, sampler_name) == ("rankwise", "batch_sampler") else {}
        train = partial(train_with_ray, adapter)
        results.append(run_driver(rank, train, loader_type, sampler_name, directory, save_step, is_resumed, options))
    for adapter in ADAPTERS:
        # One worker resumes the checkpoint of two.
        directory = (checkpoint_directory if world_size > 1 else output_directory / "checkpoint-2") / adapter
        directory.mkdir(exist_ok=True)
        resumes = is_resumed or world_size == 1
        train = partial(train_with_ray, adapter)
        results.append(run_iterable_driver(rank, train, directory, None if resumes else SAVE_STEP, resumes))
        if not resumes:  # A failure in the first attempt leaves no results, which fails the tests.
            (options_directory := directory / "options").mkdir(exist_ok=True)
            check_loader_options(partial(prepare_loader, adapter), train, options_directory)
    get_results_path(output_directory, world_size, is_resumed, rank).write_text(json.dumps(results))
    torch.distributed.barrier()
    if world_size > 1 and not is_resumed:
        ray.train.report({}, ray.train.Checkpoint.from_directory(checkpoint_directory) if rank == 0 else None)
        ray.train.get_all_reported_checkpoints()
        raise RuntimeError("intentional failure that makes Ray restart the workers")


@pytest.fixture(scope="module")
def read_results(isolated, tmp_path_factory):
    """Run this file as a script, and return a function that reads the per-rank results of one case."""
    output_directory = tmp_path_factory.mktemp("ray")
    import_paths = TESTS_DIRECTORY, TESTS_DIRECTORY / "frameworks", os.environ.get("PYTHONPATH")
    run_command(
        [*isolated, sys.executable, __file__, output_directory],
        env={"PYTHONPATH": os.pathsep.join(map(str, filter(None, import_paths)))},
        timeout=380,
    )

    def read_case_results(case, world_size, is_resumed=False):
        paths = (get_results_path(output_directory, world_size, is_resumed, rank) for rank in range(world_size))
        return [json.loads(path.read_text())[[*CASES, *ADAPTERS].index(case)] for path in paths]

    return read_case_results


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_workers_match_single_process_and_resume_exactly_after_restart(case, read_results):
    _, loader_type, sampler_name = case
    uninterrupted = read_results(case, 2)
    assert_matches_single_process(uninterrupted, loader_type, sampler_name)
    assert_resumes_exactly(uninterrupted, read_results(case, 2, is_resumed=True), SAVE_STEP)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_iterable_dataset_is_read_once_and_resumes_on_any_worker_count(adapter, read_results):
    uninterrupted = read_results(adapter, 2)
    assert_reads_iterable_once(uninterrupted)
    assert_resumes_exactly(uninterrupted, read_results(adapter, 2, is_resumed=True), SAVE_STEP)
    assert_resumes_exactly(uninterrupted, read_results(adapter, 1), SAVE_STEP)


def test_every_mapping_and_movable_object_is_moved_to_device(monkeypatch):
    """This calls no function of Ray, so it does not start Ray."""
    import ray.train.torch
    from transformers import BatchEncoding

    from rankwise.ray import prepare_data_loader

    def collate_batch(samples):
        tensor = torch.tensor(samples)
        encoding = BatchEncoding({"input_ids": tensor, "crops": [tensor], "texts": ["a"]})
        return encoding, MappingProxyType({"nested": UserDict(x=tensor)}), SimpleNamespace(to=lambda device: device)

    monkeypatch.setattr(ray.train.torch, "get_device", lambda: torch.device("meta"))
    encoding, mapping, device = next(iter(prepare_data_loader(rankwise.DataLoader([1], collate_fn=collate_batch))))
    assert (type(encoding), encoding["texts"]) == (BatchEncoding, ["a"])
    devices = {encoding.input_ids.device, encoding["crops"][0].device, mapping["nested"]["x"].device, device}
    assert devices == {torch.device("meta")}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_two_workers_yield_same_batches_as_one_worker(adapter, read_results):
    case = adapter, "rankwise", "batch_sampler"
    [expected_batches], shards = ([epochs[0] for epochs, _ in read_results(case, world_size)] for world_size in (1, 2))
    assert (len(expected_batches), len(shards[0])) == (12, 6)
    assert interleave_ranks(shards) == expected_batches


def test_example_reaches_minimum_accuracy(isolated, tmp_path):
    output = run_command(
        [*isolated, sys.executable, ROOT_DIRECTORY / "examples" / "with_ray.py"], cwd=tmp_path, timeout=380
    )
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) > 65


if __name__ == "__main__":
    import ray.train.torch
    from test_ray import run_worker as importable_run_worker

    ray.init(num_cpus=3, include_dashboard=False)
    for num_workers in (2, 1):
        ray.train.torch.TorchTrainer(
            importable_run_worker,
            train_loop_config={"output_directory": sys.argv[1]},
            scaling_config=ray.train.ScalingConfig(num_workers=num_workers),
            run_config=ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=1)),
        ).fit()
