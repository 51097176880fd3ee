"""The behavior of each library's distributed sampler in common cases, on two ranks with different seeds."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from ignite.distributed import DistributedProxySampler
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper as LightningWrapper
from support.fake_samplers import ListSampler, Shuffler, UnsizedSampler
from support.iterable_datasets import FileDataset
from support.processes import run_on_ranks
from support.simulation import flatten_batches, interleave_ranks
from torch.utils.data import DataLoader, RandomSampler, Sampler, SequentialSampler

import rankwise

from .measure import Tables

type LoaderFactory = Callable[[Any], Any]

DATASET_SIZE = 1000
DATASET = range(DATASET_SIZE)
LOADER_FACTORIES: dict[str, LoaderFactory] = {
    "rankwise": lambda sampler: rankwise.DataLoader(DATASET, 4, sampler=sampler),
    "Lightning's wrapper": lambda sampler: DataLoader(DATASET, 4, sampler=LightningWrapper(sampler)),
    "Ignite's proxy": lambda sampler: DataLoader(DATASET, 4, sampler=DistributedProxySampler(sampler)),
    "Accelerate": lambda sampler: Accelerator(cpu=True).prepare(DataLoader(DATASET, 4, sampler=sampler)),
}


def create_sampler(cls: type, *args: Any) -> Any:
    """Instantiate `cls` with torch's Sampler as an extra base class, which Ignite requires."""
    return type(cls.__name__, (cls, Sampler), {})(*args)


def create_epoch_reader(create_base_sampler: Callable[[], Any]) -> Callable[[int, LoaderFactory], list[Any]]:
    return lambda rank, create_loader: [batch.tolist() for batch in create_loader(create_base_sampler())]


def count_batches_with_unequal_lengths(rank: int, create_loader: LoaderFactory) -> int:
    return len(list(create_loader(create_sampler(ListSampler, range(DATASET_SIZE - rank)))))


def read_epoch_with_resume(rank: int, create_loader: LoaderFactory) -> list[Any]:
    """Return the batches before and after a mid-epoch resume, or an empty list if the loader has no state."""
    loader, resumed_loader = (create_loader(create_sampler(Shuffler, DATASET_SIZE)) for _ in range(2))
    first_batches = list(islice(loader, 50))
    if not hasattr(loader, "load_state_dict") or getattr(loader, "use_stateful_dataloader", None) is False:
        return []
    resumed_loader.load_state_dict(loader.state_dict())
    return [batch.tolist() for batch in first_batches + list(resumed_loader)]


def has_new_order_each_iteration(rank: int, create_loader: LoaderFactory) -> bool:
    loader = create_loader(RandomSampler(DATASET))
    return flatten_batches(loader) != flatten_batches(loader)


def generate_random_value_after_epoch(rank: int, create_loader: LoaderFactory) -> float:
    list(create_loader(RandomSampler(DATASET)))
    return torch.rand(1).item()


def format_coverage(shards: list[Any]) -> str:
    missed_fraction = 1 - len(set(flatten_batches(interleave_ranks(shards)))) / DATASET_SIZE
    return f"misses {missed_fraction:.0%}" if missed_fraction else "yes"


def format_bool(value: bool) -> str:
    return "yes" if value else "no"


# Each case is a function that runs on every rank, and a function that formats the ranks' results.
CASES: dict[str, tuple[Callable[[int, LoaderFactory], Any], Callable[[list[Any]], str]]] = {
    "every sample, with `RandomSampler`": (create_epoch_reader(lambda: RandomSampler(DATASET)), format_coverage),
    "every sample, with a NumPy sampler": (
        create_epoch_reader(lambda: create_sampler(Shuffler, DATASET_SIZE)),
        format_coverage,
    ),
    "every sample, if `__len__` is too low": (
        create_epoch_reader(lambda: create_sampler(ListSampler, DATASET, 800)),
        format_coverage,
    ),
    "no `__len__` needed": (create_epoch_reader(lambda: create_sampler(UnsizedSampler, DATASET)), format_coverage),
    "order preserved": (
        create_epoch_reader(lambda: create_sampler(ListSampler, DATASET)),
        lambda shards: format_bool(flatten_batches(shards[0]) == sorted(flatten_batches(shards[0]))),
    ),
    "batches preserved": (
        create_epoch_reader(lambda: create_sampler(ListSampler, DATASET)),
        lambda shards: format_bool([0, 1, 2, 3] in shards[0]),
    ),
    "new order without `set_epoch`": (has_new_order_each_iteration, lambda results: format_bool(all(results))),
    "dropout still differs by rank": (
        generate_random_value_after_epoch,
        lambda values: format_bool(values[0] != values[1]),
    ),
    "mid-epoch state, by default": (
        read_epoch_with_resume,
        lambda shards: format_coverage(shards) if shards[0] else "no",
    ),
}


# Each library's loader over a dataset, with its default sharding. Only Accelerate shards an iterable dataset.
def create_default_loader(library: str, dataset: Any, **rankwise_options: Any) -> Any:
    if library == "rankwise":
        return rankwise.DataLoader(dataset, 4, **rankwise_options)
    if library == "Accelerate":
        return Accelerator(cpu=True).prepare(DataLoader(dataset, 4))
    if isinstance(dataset, FileDataset):
        return DataLoader(dataset, 4)
    return DataLoader(dataset, 4, sampler=LOADER_FACTORIES[library](SequentialSampler(dataset)).sampler)


def check_iterable_dataset(rank: int, library: str) -> str:
    """Padding counts as a repeat unless the loader marks it."""
    loader, samples = create_default_loader(library, FileDataset(60, 3, 26)), []
    for batch in loader:
        samples += batch[getattr(loader, "mask", ...)].tolist()
    torch.distributed.all_gather_object(shards := [None, None], samples)
    samples = flatten_batches(shards)
    return "yes" if sorted(samples) == list(range(89)) else f"repeats {len(samples) - len(set(samples))} of 89"


def check_accumulated_gradient(rank: int, library: str) -> str:
    """One optimizer step of three microbatches, with each library's documented loop, over 21 samples."""
    dataset, model = torch.arange(21.0)[:, None] ** 2, torch.nn.Linear(1, 1)
    loader, ddp_model = create_default_loader(library, dataset), torch.nn.parallel.DistributedDataParallel(model)
    if library == "rankwise":
        for optimizer_step in loader.iter_optimizer_steps(3, ddp_model):
            for batch in optimizer_step:
                optimizer_step.reduce_loss(ddp_model(batch)[:, 0]).backward()
    else:
        for batch in loader:
            (ddp_model(batch).mean() / 3).backward()
    error = abs(model.weight.grad.item() / dataset.mean().item() - 1)
    return "yes" if error < 1e-5 else f"off by {error:.0%}"


class CorruptDataset:
    def __len__(self) -> int:
        return 16

    def __getitem__(self, index: int) -> int:
        if index == 5:
            raise OSError("truncated file")
        return index


def check_failed_sample(rank: int, library: str) -> str:
    return format_bool(len(list(create_default_loader(library, CorruptDataset(), max_failed_samples=1))) == 2)


DATASET_CASES = {
    "an iterable dataset, each sample once": check_iterable_dataset,
    "an accumulated gradient equal to one process's": check_accumulated_gradient,
    "equal steps after a corrupt sample, with an option": check_failed_sample,
}


def run_case(function: Callable[[int, LoaderFactory], Any]) -> list[list[Any]]:
    """Return the ranks' results or exceptions for each library."""
    return [
        run_on_ranks(2, function, create_loader, return_errors=True, group_timeout=5)
        for create_loader in LOADER_FACTORIES.values()
    ]


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["on 2 ranks with different seeds", *LOADER_FACTORIES]]
    for name, (function, format_results) in CASES.items():
        cells = [
            "raises" if isinstance(results[0], Exception) else format_results(results) for results in run_case(function)
        ]
        rows.append([name, *cells])
    cells = [
        format_bool(any(isinstance(result, Exception) for result in results))
        for results in run_case(count_batches_with_unequal_lengths)
    ]
    rows.append(["an error if lengths differ by rank", *cells])
    for name, function in DATASET_CASES.items():
        results = (run_on_ranks(2, function, key, return_errors=True, group_timeout=5) for key in LOADER_FACTORIES)
        rows.append([name, *(first if first == second else "raises" for first, second in results)])
    yield "peers", rows
