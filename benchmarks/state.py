"""The time of `state_dict` for a sampler with a large state, and of `len` under layout="node_local"."""

import io
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import WeightedRandomSampler

import rankwise

from .measure import Tables, format_duration, log_progress, measure_min_times


class ScoreSampler:
    def __init__(self, size: int) -> None:
        self.scores = torch.ones(size)

    def __iter__(self) -> Iterator[int]:
        for _ in range(100):
            yield from torch.randint(len(self.scores), (32,)).tolist()

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores = state["scores"]


def measure_state_dict(size: int, step_count: int | None) -> list[str]:
    """The training loop updates the scores for `step_count` steps, or for a whole epoch."""
    sampler = ScoreSampler(size)
    loader = rankwise.DataLoader(range(size), 32, sampler=sampler)
    iterator = iter(loader)
    for batch in islice(iterator, step_count):
        sampler.scores[batch] *= 0.5
    times = measure_min_times(loader.state_dict, lambda: torch.save(sampler.state_dict(), io.BytesIO()), repetitions=7)
    moment = "between epochs" if step_count is None else "within an epoch"
    return [f"{size:,}", moment, *map(format_duration, times), f"{times[0] / times[1]:.2f}"]


def measure_node_local_length(size: int) -> list[str]:
    sampler = WeightedRandomSampler(torch.rand(size), size)
    loader = rankwise.DataLoader(range(size), 32, sampler=sampler, layout="node_local", num_replicas=8, rank=0)
    start_time = time.perf_counter()
    len(loader)
    first_time = time.perf_counter() - start_time
    [repeated_time] = measure_min_times(loader.__len__, repetitions=30)
    return [f"{size:,}", format_duration(first_time), format_duration(repeated_time)]


def run_suite(lengths_directory: Path | None) -> Tables:
    log_progress("state_dict")
    rows = [measure_state_dict(size, step_count) for size in (10**5, 5 * 10**6) for step_count in (10, None)]
    yield "state", [["scores", "saved", "`state_dict`", "`torch.save`", "time ratio"], *rows]
    log_progress("len")
    yield "length", [["samples", "first call", "later calls"], *map(measure_node_local_length, (10**5, 10**7))]
