"""The cost of ResultWriter, and the peak memory of gather."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from support.processes import run_on_ranks
from torch.utils.data import TensorDataset

import rankwise

from .measure import Tables, consume_items, format_duration, log_progress, measure_min_times, measure_peak_mib

EMBEDDING_SIZE = 384


def write_results(loader: Any, compute_result: Callable[[Any], Any], parent_directory: str) -> str:
    directory = tempfile.mkdtemp(dir=parent_directory)
    with rankwise.ResultWriter(loader, directory) as writer:
        for batch in writer:
            writer.write(compute_result(batch))
    return directory


@torch.no_grad()
def measure_embedding_job(token_count: int, text_count: int) -> list[str]:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=EMBEDDING_SIZE, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    model, embeddings = BertModel(config).eval(), torch.rand(32, EMBEDDING_SIZE)
    loader = rankwise.DataLoader(TensorDataset(torch.randint(config.vocab_size, (text_count, token_count))), 32)

    def embed_batch(batch: list[torch.Tensor]) -> torch.Tensor:
        return model(batch[0]).last_hidden_state.mean(1)

    with tempfile.TemporaryDirectory() as directory:
        times = measure_min_times(
            lambda: list(map(embed_batch, loader)),
            partial(write_results, loader, embed_batch, directory),
            partial(write_results, loader, lambda batch: embeddings, directory),
            repetitions=2,
        )
    return [f"{text_count:,} texts of {token_count} tokens", *map(format_duration, times), f"{times[2] / times[0]:.2%}"]


def measure_writing(name: str, batch_size: int, batch_count: int, create_result: Callable[[int], Any]) -> list[str]:
    results = [create_result(batch_size) for _ in range(batch_count)]
    loader = rankwise.DataLoader(TensorDataset(torch.arange(batch_size * batch_count)), batch_size)
    with tempfile.TemporaryDirectory() as directory:

        def save_with_torch(*, flushes: bool) -> None:
            descriptor, path = tempfile.mkstemp(dir=directory)
            torch.save(results, path)
            if flushes:
                os.fsync(descriptor)
            os.close(descriptor)

        def write_with_rankwise() -> None:
            remaining_results = iter(results)
            write_results(loader, lambda batch: next(remaining_results), directory)

        loop_time, *times = measure_min_times(
            partial(consume_items, loader),
            write_with_rankwise,
            partial(save_with_torch, flushes=False),
            partial(save_with_torch, flushes=True),
        )
    times[0] -= loop_time
    label = f"{batch_count:,} batches of {batch_size} {name}"
    return [label, *map(format_duration, times), *(f"{times[0] / time:.2f}" for time in times[1:])]


def measure_gather_memory(world_size: int, dst: int | None) -> list[str]:
    def measure_rank(rank: int) -> float:
        loader = rankwise.DataLoader(range(1 << 14), 64)
        loader.gather(list(loader), dst=dst)  # Loads the code.
        results = [torch.ones(len(batch), 1024) for batch in loader]
        return measure_peak_mib(partial(loader.gather, results, dst=dst))

    peaks = run_on_ranks(world_size, measure_rank)
    return [str(world_size), f"`{dst}`", f"{peaks[0]:.0f} MiB", f"{max(peaks[1:]):.0f} MiB"]


def create_embeddings(row_count: int) -> torch.Tensor:
    return torch.rand(row_count, EMBEDDING_SIZE)


def create_named_embeddings(row_count: int) -> dict[str, Any]:
    names = [f"document-{number}" for number in torch.randint(10**9, (row_count,)).tolist()]
    return {"embedding": create_embeddings(row_count), "name": names}


def run_suite(lengths_directory: Path | None) -> Tables:
    log_progress("gather")
    rows = [measure_gather_memory(world_size, dst) for world_size in (2, 4) for dst in (None, 0)]
    yield "gather memory", [["ranks", "`dst`", "rank 0", "other ranks"], *rows]
    log_progress("writing")
    rows = [
        measure_writing("embeddings", 32, 4096, create_embeddings),
        measure_writing("embeddings", 256, 512, create_embeddings),
        measure_writing("embeddings with names", 256, 512, create_named_embeddings),
        measure_writing("labels", 256, 2048, lambda row_count: torch.randint(1000, (row_count,))),
    ]
    header = ["results", "`ResultWriter`", "`torch.save`", "with `fsync`", "time ratio", "time ratio with `fsync`"]
    yield "inference writing", [header, *rows]
    log_progress("embedding")
    header = ["job", "no writer", "with the writer", "the writer alone", "writer's share"]
    yield "inference job", [header, measure_embedding_job(16, 512), measure_embedding_job(128, 64)]
