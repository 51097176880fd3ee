"""Ranks that are more iterations apart than a RankHistory holds."""

from itertools import islice

import pytest
import torch.distributed as dist
from distributed.training_loops import (
    all_reduce_once,
    build_shuffled_loader,
    format_errors,
    run_and_record,
    run_training_loop,
)

from rankwise import DataLoader
from rankwise.distributed.rank_history import MAX_HISTORY_SIZE

pytestmark = pytest.mark.slow

ITERATION_COUNT = 2 * MAX_HISTORY_SIZE


def repeat_one_loader():
    loader = DataLoader(range(16), 2, shuffle=True, seed=0)
    return [loader] * ITERATION_COUNT


def build_loader_per_file():
    return [DataLoader(range(16 + index), 16 + index // 8) for index in range(20, 20 + ITERATION_COUNT)]


@pytest.mark.parametrize("build_loaders", [repeat_one_loader, build_loader_per_file])
@pytest.mark.parametrize("stall_index", [0, 1, ITERATION_COUNT - 1])
@pytest.mark.parametrize("late_rank", [0, 1])
def test_rank_any_number_of_iterations_behind_causes_no_false_positive(late_rank, stall_index, build_loaders):
    def run_rank(rank):
        store = dist.distributed_c10d._get_default_store()
        for index, loader in enumerate(build_loaders()):
            if (rank, index) == (late_rank, stall_index):
                store.wait(["other_rank_done"])
            list(loader)
        store.set("other_rank_done", "")
        dist.barrier()
        run_training_loop(islice(build_shuffled_loader(), 8))

    results, warning_messages = run_and_record(2, run_rank, timeout=20)
    assert not format_errors(results) + "".join(warning_messages)


def test_iteration_that_spans_many_inner_iterations_causes_no_false_positive():
    def run_rank(rank):
        inner_loader = DataLoader(range(8), 2, shuffle=True)
        for _ in DataLoader(range(2 * ITERATION_COUNT), 1):
            list(inner_loader)
        dist.barrier()
        run_training_loop(islice(build_shuffled_loader(), 8))

    results, warning_messages = run_and_record(2, run_rank, timeout=20)
    assert not format_errors(results) + "".join(warning_messages)


def test_loader_reused_after_eviction_causes_no_false_positive():
    def run_rank(rank):
        validation_loader, loader = DataLoader(range(8), 2), build_shuffled_loader()
        list(validation_loader)
        for _ in range(ITERATION_COUNT):
            run_training_loop(islice(loader, 2))
        all_reduce_once()
        list(validation_loader)
        dist.barrier()
        run_training_loop(islice(loader, 8))

    results, warning_messages = run_and_record(2, run_rank, timeout=20)
    assert not format_errors(results) + "".join(warning_messages)


@pytest.mark.parametrize("has_collectives", [False, True])
def test_different_seeds_raise_after_many_iterations(has_collectives):
    def run_rank(rank):
        for loader in repeat_one_loader():
            list(loader)
            all_reduce_once() if has_collectives else None
        run_training_loop(islice(build_shuffled_loader(seed=rank), 20))

    assert format_errors(run_and_record(2, run_rank, timeout=20)[0]).count("has seed 1") == 2


def test_iteration_on_one_rank_is_detected_after_many_iterations():
    def run_rank(rank):
        for loader in repeat_one_loader():
            run_training_loop(loader)
        list(DataLoader(range(50), 10)) if rank == 0 else None
        dist.barrier()
        run_training_loop(islice(build_shuffled_loader(), 8))

    assert "rank 0 completed an iteration" in format_errors(run_and_record(2, run_rank, timeout=5)[0])
