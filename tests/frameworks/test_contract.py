"""Runs the assertions of contract.py under each framework. Ray requires network isolation; see test_ray.py."""

import pytest
from accelerate import Accelerator
from contract import (
    SAMPLER_ARGUMENTS,
    assert_matches_single_process,
    assert_reads_iterable_once,
    assert_resumes_exactly,
    check_loader_options,
    run_driver,
    run_iterable_driver,
)
from drivers import ACCELERATE_REQUIRES_BATCH_SIZE, DRIVERS
from support.processes import run_on_ranks

pytestmark = pytest.mark.slow
CASES = [
    (framework, loader_type, sampler_name)
    for framework in DRIVERS
    for loader_type in (["rankwise"] if framework == "transformers" else ["rankwise", "torch"])
    for sampler_name in SAMPLER_ARGUMENTS
    # Ignite uses the first epoch's length for every epoch, so its epochs would not align with the loader's.
    if (framework, sampler_name) != ("ignite", "varying_batch_sampler")
]


@pytest.mark.parametrize(("framework", "loader_type", "sampler_name"), CASES)
def test_ranks_match_single_process_and_resume_exactly(framework, loader_type, sampler_name, tmp_path):
    if framework == "ignite":
        pytest.importorskip("ignite", reason="Ignite has no build for Python 3.15")
    is_sharded_by_accelerate = (framework, loader_type) == ("accelerate", "torch")
    if is_sharded_by_accelerate and "batch_sampler" in sampler_name and ACCELERATE_REQUIRES_BATCH_SIZE:
        pytest.skip("this version of Accelerate rejects a torch loader whose batch sampler has no batch_size")
    driver_args = DRIVERS[framework], loader_type, sampler_name, tmp_path
    uninterrupted = run_on_ranks(2, run_driver, *driver_args, 8)
    shards_samples = False if is_sharded_by_accelerate else None
    assert_matches_single_process(uninterrupted, loader_type, sampler_name, shards_samples)
    if not is_sharded_by_accelerate:  # `save_state` does not save the sampler of a torch loader.
        assert_resumes_exactly(uninterrupted, run_on_ranks(2, run_driver, *driver_args, None, True), 8)


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
@pytest.mark.parametrize("save_step", [8, 12])
def test_loader_with_workers_resumes_on_fewer_ranks(framework, save_step, tmp_path):
    driver_args, loader_options = (DRIVERS[framework], "rankwise", "custom_sampler", tmp_path), {"num_workers": 1}
    uninterrupted = run_on_ranks(2, run_driver, *driver_args, save_step, False, loader_options)
    resumed = run_on_ranks(1, run_driver, *driver_args, None, True, loader_options)
    assert_resumes_exactly(uninterrupted, resumed, save_step)


def test_iterable_dataset_is_read_once_under_accelerate_and_resumes_on_fewer_ranks(tmp_path):
    driver_args = DRIVERS["accelerate"], tmp_path
    uninterrupted = run_on_ranks(2, run_iterable_driver, *driver_args, 8)
    assert_reads_iterable_once(uninterrupted)
    assert_resumes_exactly(uninterrupted, run_on_ranks(1, run_iterable_driver, *driver_args, None, True), 8)


def test_loader_options_work_under_accelerate(tmp_path):
    def check_options(rank):
        check_loader_options(Accelerator(cpu=True).prepare, DRIVERS["accelerate"], tmp_path)
        return True

    assert run_on_ranks(2, check_options) == [True, True]
