"""Non-padding tokens per second when training a small transformer on two real ranks."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from support.processes import run_on_ranks
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

import rankwise

from .measure import Tables, load_length_distributions, log_progress, measure_min_times


def train_epoch(model: Any, optimizer: Any, loader: Any) -> None:
    for tokens in loader:
        targets = tokens.where(tokens > 0, -100)[:, 1:]
        token_count = (targets > 0).sum()
        dist.all_reduce(token_count)
        logits = model(tokens).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        optimizer.zero_grad()
        (loss * dist.get_world_size() / token_count).backward()
        optimizer.step()
    dist.barrier()


def measure_token_rates(rank: int, lengths: np.ndarray) -> list[float]:
    """Return the tokens per second with rankwise, with torch's sampler and with transformers' length grouping."""
    torch.manual_seed(0)
    texts = [torch.randint(1, 256, (length,)) for length in lengths]
    config = GPT2Config(vocab_size=256, n_positions=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config))
    optimizer, collate_fn = torch.optim.AdamW(model.parameters()), partial(pad_sequence, batch_first=True)
    batch_sampler = rankwise.TokenBatchSampler(lengths, int(16 * lengths.mean()))
    grouped_sampler = DistributedLengthGroupedSampler(16, lengths=lengths.tolist())
    loaders = [
        rankwise.DataLoader(texts, batch_sampler=batch_sampler, layout="balanced", cost=lengths, collate_fn=collate_fn),
        DataLoader(texts, 16, sampler=DistributedSampler(texts), collate_fn=collate_fn),
        DataLoader(texts, 16, sampler=grouped_sampler, collate_fn=collate_fn),
    ]
    times = measure_min_times(*(partial(train_epoch, model, optimizer, loader) for loader in loaders), repetitions=2)
    return [lengths.sum() / duration for duration in times]


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["lengths", "rankwise", "torch, fixed batches", "ratio", "transformers' length grouping", "ratio"]]
    for name, lengths in load_length_distributions(lengths_directory).items():
        log_progress(name)
        scaled_lengths = (np.random.default_rng(0).choice(lengths, 1024) * 256 // lengths.max()).clip(2)
        rankwise_rate, *baseline_rates = run_on_ranks(2, measure_token_rates, scaled_lengths, timeout=1000)[0]
        cells = [cell for rate in baseline_rates for cell in (f"{rate:,.0f}", f"{rankwise_rate / rate:.2f}x")]
        rows.append([name, f"{rankwise_rate:,.0f}", *cells])
    yield "training", rows
