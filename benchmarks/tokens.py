"""The budget utilization of TokenBatchSampler, and the time that ranks wait for the slowest rank."""

from pathlib import Path

import numpy as np
from support.simulation import list_shards

from rankwise import TokenBatchSampler

from .measure import Tables, format_duration, load_length_distributions, log_progress, measure_min_times


def measure_padding(name: str, lengths: np.ndarray) -> list[str]:
    max_tokens = 16 * int(lengths.max())
    padded_token_count = sum(len(batch) * lengths[batch].max() for batch in TokenBatchSampler(lengths, max_tokens))
    padding = 1 - lengths.sum() / padded_token_count
    random_batches = np.random.default_rng(0).permutation(lengths)[: len(lengths) // 16 * 16].reshape(-1, 16)
    baseline_padding = 1 - random_batches.mean() / random_batches.max(axis=1).mean()
    step_count = len(list_shards(TokenBatchSampler(lengths, max_tokens, packed=True), 8)[0])
    min_step_count = -(-lengths.sum() // (8 * max_tokens))
    return [name, f"{max_tokens:,}", f"{padding:.1%}", f"{baseline_padding:.0%}", f"{step_count} ({min_step_count})"]


def measure_packing(name: str, lengths: np.ndarray, size: int, budget_factor: int) -> list[str]:
    max_tokens, lengths = budget_factor * int(lengths.max()), np.random.default_rng(0).choice(lengths, size)
    packing_time, permutation_time = measure_min_times(
        lambda: len(TokenBatchSampler(lengths, max_tokens, packed=True)),
        lambda: np.random.default_rng(0).permutation(size),
        repetitions=5,
    )
    utilization = lengths.sum() / max_tokens / len(TokenBatchSampler(lengths, max_tokens, packed=True))
    time_cells = format_duration(packing_time), f"{packing_time / permutation_time:.1f}"
    return [name, f"{size:,}", f"{budget_factor} x longest", f"{utilization:.2%}", *time_cells]


def format_idle_fraction(costs: list[list[float]]) -> str:
    """Format the fraction of time that ranks wait for the slowest rank, given `costs[rank][step]`."""
    return f"{1 - np.mean(costs) / np.max(costs, axis=0).mean():.1%}"


def measure_bucketed_idle_time(name: str, lengths: np.ndarray) -> list[str]:
    buckets = lengths.argsort()[: len(lengths) // 16 * 16].reshape(-1, 16)
    batches, row = np.random.default_rng(0).permutation(buckets).tolist(), [name]
    for options in ({}, {"layout": "balanced", "cost": lengths}):
        shards = list_shards(batches, 8, **options)
        row.append(format_idle_fraction([[lengths[batch].max() for batch in shard] for shard in shards]))
    return row


def measure_attention_idle_time(name: str, lengths: np.ndarray) -> list[str]:
    lengths, row = np.random.default_rng(0).choice(lengths, 200_000), [name]
    sampler = TokenBatchSampler(lengths, 16 * int(lengths.max()), packed=True)
    for options in ({}, {"cost": "attention"}):
        shards = list_shards(sampler, 8, tail="drop", **options)
        costs = [[np.square(lengths[batch], dtype=float).sum() for batch in shard] for shard in shards]
        row.append(format_idle_fraction(costs))
    return row


def run_suite(lengths_directory: Path | None) -> Tables:
    inputs = list(load_length_distributions(lengths_directory).items())
    header = [
        "lengths",
        "budget",
        "padding",
        "padding in random batches of 16",
        "packed steps on 8 ranks (lower bound)",
    ]
    yield "padding", [header, *(measure_padding(name, lengths) for name, lengths in inputs)]
    rows = [["lengths", "count", "budget", "utilization", "packing time", "in NumPy permutations"]]
    for size, budget_factor in [(2 * 10**6, 16), (2 * 10**7, 16), (2 * 10**6, 4), (2 * 10**6, 1)]:
        log_progress(f"packing {size:,} lengths")
        selected_inputs = inputs[:1] if size > 10**7 else inputs
        rows += [measure_packing(name, lengths, size, budget_factor) for name, lengths in selected_inputs]
    yield "packing", rows
    rows = [measure_bucketed_idle_time(name, lengths) for name, lengths in inputs]
    yield "idle time", [["lengths", "interleaved", "balanced"], *rows]
    rows = [measure_attention_idle_time(name, lengths) for name, lengths in inputs]
    yield "attention", [["lengths", "by default", '`cost="attention"`'], *rows]
