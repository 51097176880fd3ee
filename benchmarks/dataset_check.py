"""The one-time cost of comparing a dataset of 10 million rows between ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from rankwise.distributed.dataset_check import compute_dataset_fingerprint, find_dataset_mismatch

from .measure import Tables, format_duration, log_progress, measure_min_times, measure_peak_mib

ROW_COUNT = 10_000_000


class RowDataset(Dataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


def format_paths(rank: int) -> list[str]:
    return [f"/scratch/{rank}/images/{index}.jpg" for index in range(ROW_COUNT)]


def build_data_frame(rank: int) -> Any:
    import pandas

    return pandas.DataFrame({"path": format_paths(rank), "label": np.arange(ROW_COUNT) % 1000})


# Each function returns a dataset whose rows depend on the rank.
DATASET_BUILDERS: dict[str, Callable[[int], Any]] = {
    "a list of paths": lambda rank: RowDataset(format_paths(rank)),
    "a list of (path, label)": lambda rank: RowDataset([(path, 1) for path in format_paths(rank)]),
    "a pandas table": lambda rank: RowDataset(build_data_frame(rank)),
    "a `TensorDataset`": lambda rank: TensorDataset(torch.randn(ROW_COUNT, 4), torch.randint(10, (ROW_COUNT,))),
    "a `Subset`": lambda rank: Subset(range(ROW_COUNT), torch.randperm(ROW_COUNT).tolist()),
}


def measure_comparison(build_dataset: Callable[[int], Any]) -> list[str]:
    remote_fingerprint = compute_dataset_fingerprint(build_dataset(1))
    dataset = build_dataset(0)
    local_fingerprint = compute_dataset_fingerprint(dataset)

    def compare_equal_rows() -> None:
        assert find_dataset_mismatch(dataset, compute_dataset_fingerprint(dataset), local_fingerprint) is None

    def compare_different_rows() -> None:
        assert find_dataset_mismatch(dataset, compute_dataset_fingerprint(dataset), remote_fingerprint)

    peak_mib = measure_peak_mib(compare_different_rows)
    return [*map(format_duration, measure_min_times(compare_equal_rows, compare_different_rows)), f"{peak_mib:.1f} MiB"]


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["10 million rows in", "equal on all ranks", "different rows", "peak memory"]]
    for name, build_dataset in DATASET_BUILDERS.items():
        log_progress(name)
        rows.append([name, *measure_comparison(build_dataset)])
    yield "dataset check", rows
