"""Time and memory measurements, table formatting and input data for the suites."""

import gc
import json
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from support.processes import run_on_ranks

type Tables = Iterator[tuple[str, list[list[str]]]]
COMPARISON_COLUMNS = ("rankwise time", "baseline time", "ratio")


def log_progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def consume_items(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def measure_min_times(*functions: Callable[[], Any], repetitions: int = 3) -> list[float]:
    """Return each function's minimum time in seconds. The calls alternate, so that noise affects all equally."""
    min_times = [float("inf")] * len(functions)
    gc.collect()
    gc.freeze()  # Otherwise a collection traverses the frameworks' modules during one of the timed calls.
    for _ in range(repetitions):
        for index, function in enumerate(functions):
            start_time = time.perf_counter()
            function()
            min_times[index] = min(min_times[index], time.perf_counter() - start_time)
    return min_times


def run_on_first_rank(world_size: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` on rank 0 of a real process group, which enables the consistency check. Other ranks are idle."""
    return run_on_ranks(world_size, lambda rank: None if rank else function(*args), timeout=3000)[0]


def measure_peak_mib(function: Callable[[], Any]) -> float:
    """Return the peak increase in resident memory during `function()`, in MiB. Linux only."""

    def read_status_kib(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    initial_kib = read_status_kib("VmRSS")
    function()
    return (read_status_kib("VmHWM") - initial_kib) / 1024


def format_duration(duration: float) -> str:
    return f"{duration:.2f} s" if duration >= 1 else f"{duration * 1000:.3g} ms"


def format_comparison(rankwise_time: float, baseline_time: float) -> list[str]:
    """Return the cells for COMPARISON_COLUMNS."""
    ratio = baseline_time / rankwise_time
    return [
        format_duration(rankwise_time),
        format_duration(baseline_time),
        f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.2f}x",
    ]


def load_length_distributions(directory: Path | None) -> dict[str, np.ndarray]:
    """Return the two real distributions in `directory`, if it is given, and two synthetic ones."""
    distributions = {}
    if directory:
        file_names = {"OpenChat": "openchat_token_lengths.json", "LibriSpeech": "librispeech_audio_lengths.json"}
        for name, file_name in file_names.items():
            distributions[name] = np.array(json.loads((directory / file_name).read_text()))
    rng, size = np.random.default_rng(0), 30_000
    bimodal = np.where(rng.random(size) < 0.8, rng.integers(20, 200, size), rng.integers(1500, 2049, size))
    return {**distributions, "heavy-tailed": rng.lognormal(5, 1, size).astype(int).clip(8, 2048), "bimodal": bimodal}
