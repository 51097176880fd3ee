"""Minimal training loops, and a launcher that records each rank's exception and warnings."""

import warnings
from datetime import timedelta
from itertools import chain

import torch
import torch.distributed as dist
from support.processes import run_on_ranks

from rankwise import DataLoader


def run_and_record(world_size, rank_fn, backend="gloo", timeout=8):
    """Return each rank's result or exception, and the warning messages of all ranks."""

    def run_rank(rank):
        if backend != "gloo":
            dist.init_process_group(backend, timeout=timedelta(seconds=30))
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            try:
                result = rank_fn(rank)
            except Exception as error:
                result = RuntimeError(f"{type(error).__name__}: {error}")
        return result, [str(warning.message) for warning in caught_warnings if warning.category is UserWarning]

    outputs = run_on_ranks(world_size, run_rank, group_timeout=timeout, init_group=backend == "gloo")
    results, warning_messages = zip(*outputs, strict=True)
    return list(results), list(chain(*warning_messages))


def format_errors(results):
    """Join the messages of the exceptions in `results`. The result is empty if no rank raised."""
    return " | ".join(str(result) for result in results if isinstance(result, Exception))


def all_reduce_once(group=None):
    """Simulate the gradient all-reduce of one training step."""
    dist.all_reduce(torch.zeros(1), group=group)


def run_training_loop(batches, group=None):
    """Call all_reduce once for each batch, and return this rank's samples."""
    samples = []
    for batch in batches:
        samples += batch.tolist()
        all_reduce_once(group)
    return samples


def build_shuffled_loader(**options):
    return DataLoader(range(400), 4, shuffle=True, **options)


def assert_complete_epoch(results, dataset_size=400):
    assert not format_errors(results)
    assert sorted(chain(*results)) == list(range(dataset_size))
