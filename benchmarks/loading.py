"""The loader's time for an epoch, the first batch, a resume and `gather`."""

from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ignite.distributed import DistributedProxySampler
from support.processes import run_on_ranks
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import rankwise

from .measure import (
    COMPARISON_COLUMNS,
    Tables,
    consume_items,
    format_comparison,
    log_progress,
    measure_min_times,
    run_on_first_rank,
)
from .sampling import GeneratorSampler, ListIteratorSampler


class CustomDataset(Dataset[Any]):
    """A custom dataset with a minimal `__getitem__`."""

    def __init__(self, size: int) -> None:
        self.rows, self.labels = torch.rand(size, 64), torch.randint(10, (size,)).tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.rows[index], self.labels[index]


def create_rankwise_loader(dataset: Any, batch_size: int) -> Any:
    return rankwise.DataLoader(dataset, batch_size, shuffle=True)


def create_torch_loader(dataset: Any, batch_size: int) -> Any:
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))


def create_torchdata_loader(dataset: Any, batch_size: int) -> Any:
    return StatefulDataLoader(dataset, batch_size, sampler=StatefulDistributedSampler(dataset))


def get_repetition_count(size: int) -> int:
    return 30 if size < 10**5 else 7


def compare_epoch_times(dataset: Any, batch_size: int, repetitions: int) -> list[str]:
    times = measure_min_times(
        lambda: consume_items(create_rankwise_loader(dataset, batch_size)),
        lambda: consume_items(create_torch_loader(dataset, batch_size)),
        repetitions=repetitions,
    )
    return format_comparison(*times)


def measure_epochs(size: int) -> list[list[str]]:
    rows = []
    for batch_size in (1, 32, 1024):
        cells = compare_epoch_times(range(size), batch_size, get_repetition_count(size))
        rows.append([f"epoch of {size:,}, batch size {batch_size:,}", "torch", *cells])
    return rows


def measure_datasets(size: int) -> list[list[str]]:
    tensor_dataset = TensorDataset(torch.rand(size, 64), torch.randint(10, (size,)))
    datasets = {
        "TensorDataset": tensor_dataset,
        "Subset of it": random_split(tensor_dataset, [0.9, 0.1])[0],
        "custom dataset": CustomDataset(size),
    }
    rows = []
    for (name, dataset), batch_size in product(datasets.items(), (32, 256)):
        cells = compare_epoch_times(dataset, batch_size, get_repetition_count(size))
        rows.append([f"{name}, {size:,}, batch size {batch_size}", "torch", *cells])
    return rows


def measure_samplers(size: int) -> list[list[str]]:
    """Compare other samplers in rankwise's loader with the same samplers in Ignite's proxy and torch's loader."""
    dataset, rows = range(size), []
    samplers = {
        "WeightedRandomSampler": WeightedRandomSampler(torch.rand(size), size),
        "custom list": ListIteratorSampler(size),
        "custom generator": GeneratorSampler(size),
    }
    for name, sampler in samplers.items():
        times = measure_min_times(
            lambda sampler=sampler: consume_items(rankwise.DataLoader(dataset, 32, sampler=sampler)),
            lambda sampler=sampler: consume_items(DataLoader(dataset, 32, sampler=DistributedProxySampler(sampler))),
            repetitions=get_repetition_count(size),
        )
        rows.append([f"{name}, {size:,}, batch size 32", "Ignite's proxy", *format_comparison(*times)])
    return rows


def measure_failed_sample_option(size: int) -> list[list[str]]:
    """Measure the cost of `max_failed_samples` when no sample fails."""
    dataset, rows = CustomDataset(size), []
    for batch_size in (32, 256):
        loaders = [rankwise.DataLoader(dataset, batch_size, shuffle=True, max_failed_samples=limit) for limit in (9, 0)]
        times = measure_min_times(*(partial(consume_items, loader) for loader in loaders), repetitions=15)
        task = f"`max_failed_samples`, custom dataset, {size:,}, batch size {batch_size}"
        rows.append([task, "rankwise without it", *format_comparison(*times)])
    return rows


def measure_first_batch(size: int) -> list[list[str]]:
    """Measure the time to the first batch of a new epoch and of a resumed one."""
    dataset = range(size)
    start_times = measure_min_times(
        lambda: next(iter(create_rankwise_loader(dataset, 32))), lambda: next(iter(create_torch_loader(dataset, 32)))
    )

    def resume_loader(create_loader: Any, state: dict[str, Any]) -> None:
        loader = create_loader(dataset, 32)
        loader.load_state_dict(state)
        next(iter(loader))

    resume_functions = []
    for create_loader in (create_rankwise_loader, create_torchdata_loader):
        loader = create_loader(dataset, 32)
        consume_items(islice(loader, len(loader) * 9 // 10))
        resume_functions.append(partial(resume_loader, create_loader, loader.state_dict()))
    return [
        [f"first batch of {size:,}", "torch", *format_comparison(*start_times)],
        [f"resume 90% into {size:,}", "torchdata", *format_comparison(*measure_min_times(*resume_functions))],
    ]


def measure_gather(rank: int, size: int) -> list[list[str]]:
    loader = rankwise.DataLoader(range(size), 256)
    batches, rows = list(loader), []

    def gather_and_sort(results: list[Any]) -> Any:
        gathered: list[Any] = [None] * dist.get_world_size()
        if isinstance(results[0], list):
            pairs = [
                pair
                for batch, result in zip(batches, results, strict=True)
                for pair in zip(batch.tolist(), result, strict=True)
            ]
            dist.all_gather_object(gathered, pairs)
            return [value for _, value in sorted(pair for rank_pairs in gathered for pair in rank_pairs)]
        dist.all_gather_object(gathered, (torch.cat(batches), torch.cat(results)))
        indices, values = map(torch.cat, zip(*gathered, strict=True))
        return values[indices.argsort()]

    result_factories = {
        "floats": lambda batch: batch.float(),
        "rows of 10 floats": lambda batch: torch.rand(len(batch), 10),
        "strings": lambda batch: list(map(str, batch.tolist())),
    }
    for name, create_result in result_factories.items():
        results = list(map(create_result, batches))
        times = measure_min_times(partial(loader.gather, results), partial(gather_and_sort, results), repetitions=5)
        rows.append([f"gather {size:,} {name}", "all_gather_object, sort", *format_comparison(*times)])
    return rows


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["task", "baseline", *COMPARISON_COLUMNS]]
    epoch_tasks = product((measure_epochs, measure_datasets, measure_samplers), (10**4, 10**6))
    for task, size in [*epoch_tasks, (measure_failed_sample_option, 10**5), (measure_first_batch, 10**7)]:
        log_progress(f"{task.__name__}, {size:,} samples")
        rows += run_on_first_rank(8, task, size)
    for size in (10**3, 10**4, 10**6, 10**7):
        log_progress(f"measure_gather, {size:,} samples")
        rows += run_on_ranks(2, measure_gather, size, timeout=1000, group_timeout=600)[0]
    yield "loading", rows
