"""Gradient accumulation on two real ranks, and skipping steps."""

from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, skip_first_batches
from support.processes import run_on_ranks
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import rankwise

from .measure import COMPARISON_COLUMNS, Tables, format_comparison, log_progress, measure_min_times

MICROBATCH_COUNT = 4
SKIPPED_STEP_COUNT = 10_000


def compute_losses(model: Any, batch: Any) -> torch.Tensor:
    return model(batch[0]).square().mean(1)


def train_with_optimizer_steps(model: Any, optimizer: Any, loader: Any) -> None:
    for optimizer_step in loader.iter_optimizer_steps(MICROBATCH_COUNT, model):
        for batch in optimizer_step:
            optimizer_step.reduce_loss(compute_losses(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_manually(model: Any, optimizer: Any, loader: Any, *, uses_no_sync: bool) -> None:
    sample_count = torch.tensor(0)
    for batch_count, batch in enumerate(loader, 1):
        is_last = batch_count % MICROBATCH_COUNT == 0
        with model.no_sync() if uses_no_sync and not is_last else nullcontext():
            losses = compute_losses(model, batch)[loader.mask]
            losses.sum().backward()
        sample_count += len(losses)
        if is_last:
            dist.all_reduce(sample_count)
            multiplier = dist.get_world_size() / sample_count
            for parameter in model.parameters():
                parameter.grad *= multiplier
            optimizer.step()
            optimizer.zero_grad()
            sample_count.zero_()


def train_with_accelerate(model: Any, optimizer: Any, loader: Any, *, accelerator: Any) -> None:
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(compute_losses(model, batch).mean())
        if accelerator.sync_gradients:
            optimizer.step()
            optimizer.zero_grad()


def measure_epoch_times(rank: int, width: int) -> list[float]:
    loader = rankwise.DataLoader(TensorDataset(torch.linspace(0, 1, 4096 * width).view(-1, width)), 8)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, width))
    optimizer = torch.optim.SGD(model.parameters())
    loops = [
        train_with_optimizer_steps,
        partial(train_manually, uses_no_sync=False),
        partial(train_manually, uses_no_sync=True),
        partial(train_with_accelerate, accelerator=Accelerator(cpu=True, gradient_accumulation_steps=MICROBATCH_COUNT)),
    ]
    return measure_min_times(*(partial(loop, model, optimizer, loader) for loop in loops), repetitions=5)


def measure_skip_times() -> list[float]:
    dataset = range(4_000_000)

    def skip_with_rankwise() -> None:
        loader = rankwise.DataLoader(dataset, 32, shuffle=True, num_replicas=8, rank=0)
        loader.skip_steps(SKIPPED_STEP_COUNT)
        next(iter(loader))

    def skip_with_accelerate() -> None:
        loader = DataLoader(dataset, 32, sampler=DistributedSampler(dataset, 8, 0))
        next(iter(skip_first_batches(loader, SKIPPED_STEP_COUNT)))

    def skip_with_islice() -> None:
        batch_sampler = BatchSampler(DistributedSampler(dataset, 8, 0), 32, drop_last=False)
        next(iter(DataLoader(dataset, batch_sampler=islice(batch_sampler, SKIPPED_STEP_COUNT, None))))

    return measure_min_times(skip_with_rankwise, skip_with_accelerate, skip_with_islice)


def run_suite(lengths_directory: Path | None) -> Tables:
    baselines = ["a manual loop", "a manual loop with `no_sync`", "Accelerate's `accumulate`"]
    rows = [["parameters", "baseline", *COMPARISON_COLUMNS]]
    for width in (32, 1024):
        log_progress(f"a linear layer of width {width}")
        rankwise_time, *baseline_times = run_on_ranks(2, measure_epoch_times, width, timeout=1000)[0]
        for name, baseline_time in zip(baselines, baseline_times, strict=True):
            rows.append([f"{width * (width + 1):,}", name, *format_comparison(rankwise_time, baseline_time)])
    yield "accumulation", rows

    rankwise_time, *baseline_times = measure_skip_times()
    baselines = ["Accelerate's `skip_first_batches`", "`islice` of torch's `BatchSampler`"]
    rows = [
        [name, *format_comparison(rankwise_time, time)] for name, time in zip(baselines, baseline_times, strict=True)
    ]
    yield "skipping", [["baseline", *COMPARISON_COLUMNS], *rows]
