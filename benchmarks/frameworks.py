"""Steps per second under each framework on two real ranks, compared with the framework's default sampler."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightning
import torch
import transformers
from accelerate import Accelerator
from ignite import distributed as idist
from ignite.engine import Engine
from support.processes import run_command, run_on_ranks
from torch.utils.data import DataLoader, StackDataset

import rankwise.lightning
import rankwise.transformers

from . import ROOT_DIRECTORY
from .measure import Tables, log_progress, measure_min_times

STEP_COUNT, BATCH_SIZE = 200, 32
DATASET = StackDataset(inputs=torch.rand(2 * STEP_COUNT * BATCH_SIZE, 64))


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.layers(inputs).square().mean()}

    def training_step(self, batch: Any) -> Any:
        return self(**batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def create_loader(use_rankwise: bool) -> Any:
    return (rankwise.DataLoader if use_rankwise else DataLoader)(DATASET, BATCH_SIZE, shuffle=True)


def create_step_function() -> Callable[[Any], None]:
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer = model.module.configure_optimizers()

    def run_step(batch: Any) -> None:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()

    return run_step


def train_with_manual_loop(prepare_loader: Callable[[Any], Any], use_rankwise: bool) -> None:
    run_step = create_step_function()
    for batch in prepare_loader(create_loader(use_rankwise)):
        run_step(batch)


def train_with_lightning(use_rankwise: bool, *, is_minimal: bool = False) -> None:
    flags = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    with open(os.devnull, "w") as null_file, redirect_stdout(null_file), redirect_stderr(null_file):
        options = dict.fromkeys(flags if is_minimal else (), False)
        trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, **options)
        if not use_rankwise:  # Remove the callback that rankwise's entry point adds.
            trainer.callbacks[:] = [
                callback for callback in trainer.callbacks if not isinstance(callback, rankwise.lightning.Callback)
            ]
        trainer.fit(Model(), create_loader(use_rankwise))


def train_with_fabric(use_rankwise: bool) -> None:
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    train_with_manual_loop(fabric.setup_dataloaders, use_rankwise)


def train_with_accelerate(use_rankwise: bool) -> None:
    train_with_manual_loop(Accelerator(cpu=True).prepare, use_rankwise)


def train_with_transformers(use_rankwise: bool) -> None:
    options = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=BATCH_SIZE, use_cpu=True, ddp_backend="gloo", **options
    )
    trainer_cls = rankwise.transformers.Trainer if use_rankwise else transformers.Trainer
    trainer = trainer_cls(Model(), arguments, train_dataset=DATASET)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def train_with_ignite(use_rankwise: bool) -> None:
    run_step = create_step_function()
    sampler = rankwise.DistributedSampler(DATASET) if use_rankwise else None
    loader = idist.auto_dataloader(DATASET, batch_size=2 * BATCH_SIZE, sampler=sampler)
    Engine(lambda engine, batch: run_step(batch)).run(loader)


def measure_median_times(rank: int, train: Callable[[bool], None]) -> list[float]:
    """Return the median time of `train` with rankwise and with the default sampler."""
    logging.disable(logging.WARNING)
    # With two ranks on few cores the minimum time is an outlier, so use medians, and alternate the order.
    functions = [partial(train, True), partial(train, False)]
    time_pairs = [measure_min_times(*functions[::order], repetitions=1)[::order] for order in (1, -1) * 40]
    return [median(times) for times in zip(*time_pairs, strict=True)]


def run_ray_worker(config: dict[str, str]) -> None:
    import ray.train.torch

    times = measure_median_times(0, partial(train_with_manual_loop, ray.train.torch.prepare_data_loader))
    if torch.distributed.get_rank() == 0:
        Path(config["output_path"]).write_text(json.dumps(times))


def measure_ray_times() -> list[float]:
    """Run this module in its own network namespace, because Ray contacts cloud metadata addresses at startup."""
    launcher = ROOT_DIRECTORY / "tests" / "support" / "run-isolated"
    with tempfile.NamedTemporaryFile("r") as output_file:
        command = [launcher, sys.executable, "-m", __name__, output_file.name]
        run_command(command, cwd=ROOT_DIRECTORY, env={"PYTHONPATH": str(ROOT_DIRECTORY)}, timeout=900)
        return json.load(output_file)


def run_suite(lengths_directory: Path | None) -> Tables:
    train_functions = {
        "Lightning Trainer": train_with_lightning,
        "the same with no logger and no other callback": partial(train_with_lightning, is_minimal=True),
        "Fabric": train_with_fabric,
        "Accelerate": train_with_accelerate,
        "Hugging Face Trainer": train_with_transformers,
        "Ignite": train_with_ignite,
        "Ray Train": None,
    }
    rows = [["framework", "rankwise", "its default", "ratio"]]
    for name, train in train_functions.items():
        log_progress(name)
        times = run_on_ranks(2, measure_median_times, train, timeout=900)[0] if train else measure_ray_times()
        rankwise_rate, baseline_rate = (STEP_COUNT / duration for duration in times)
        rows.append([name, f"{rankwise_rate:,.0f}", f"{baseline_rate:,.0f}", f"{rankwise_rate / baseline_rate:.2f}x"])
    yield "frameworks", rows


if __name__ == "__main__":
    import ray.train.torch

    from benchmarks import frameworks  # Ray's workers can import a function from this module, but not from __main__.

    ray.init(num_cpus=3, include_dashboard=False)
    ray.train.torch.TorchTrainer(
        frameworks.run_ray_worker,
        train_loop_config={"output_path": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
    ).fit()
