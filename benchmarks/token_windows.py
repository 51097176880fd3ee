"""TokenBatchSampler over another sampler, compared with fairseq, Infinibatch and LightBinPack.

The suite is skipped unless they are installed: pip install --no-deps fairseq infinibatch lightbinpack
"""

import math
import random
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rankwise import DistributedSamplerWrapper, MixtureSampler, TokenBatchSampler

from .measure import (
    COMPARISON_COLUMNS,
    Tables,
    consume_items,
    format_comparison,
    format_duration,
    load_length_distributions,
    log_progress,
    measure_min_times,
)

SAMPLE_COUNT = 10**6
WORLD_SIZE = 8
BASELINE_PACKAGES = ("fairseq", "infinibatch", "lightbinpack")

# Takes the lengths, the sampler's indices, max_tokens and the world size. Returns the batches of rank 0.
type Batcher = Callable[[np.ndarray, np.ndarray, int, int], list[Any]]


def load_fairseq_extension() -> Any:
    """The fairseq package cannot be imported on Python 3.11 or later, but its compiled batching module can."""
    directory = Path(find_spec("fairseq").origin).parent / "data"
    spec = PathFinder.find_spec("data_utils_fast", [str(directory)])
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def batch_with_rankwise(
    lengths: np.ndarray, indices: np.ndarray, max_tokens: int, world_size: int, *, packed: bool
) -> list[Any]:
    batch_sampler = TokenBatchSampler(lengths, max_tokens, sampler=indices, packed=packed)
    return list(iter(DistributedSamplerWrapper(batch_sampler, world_size, 0)))


def batch_with_fairseq(
    extension: Any, lengths: np.ndarray, indices: np.ndarray, max_tokens: int, world_size: int
) -> list[Any]:
    """As fairseq does: sort the epoch by length, cut it into batches, and shuffle those. They remain arrays."""
    indices = indices[lengths[indices].argsort(kind="mergesort")]
    batches = extension.batch_by_size_vec(indices, lengths[indices], max_tokens, -1, 1)
    random.shuffle(batches)
    return batches[::world_size]


def batch_with_infinibatch(lengths: np.ndarray, indices: np.ndarray, max_tokens: int, world_size: int) -> list[Any]:
    from infinibatch.iterators import BucketedReadaheadBatchIterator, NativeCheckpointableIterator

    get_length, window_size = lengths.tolist().__getitem__, int(1024 * max_tokens / lengths.mean())
    source = NativeCheckpointableIterator(indices.tolist())
    batches = BucketedReadaheadBatchIterator(
        source, window_size, get_length, lambda index: max_tokens // get_length(index)
    )
    return list(islice(batches, 0, None, world_size))


def batch_with_lightbinpack(
    strategy: str, lengths: np.ndarray, indices: np.ndarray, max_tokens: int, world_size: int
) -> list[Any]:
    from lightbinpack import pack

    bins = pack(lengths[indices].tolist(), max_tokens, strategy=strategy)
    random.shuffle(bins)
    return [indices[offsets] for offsets in bins[::world_size]]


def compare_batchers(name: str, lengths: np.ndarray, baselines: dict[str, Batcher], *, packed: bool) -> list[str]:
    rng, max_tokens = np.random.default_rng(0), 16 * int(lengths.max())
    lengths, indices = rng.choice(lengths, SAMPLE_COUNT), rng.permutation(SAMPLE_COUNT)
    batchers = [partial(batch_with_rankwise, packed=packed), *baselines.values()]
    rankwise_time, *baseline_times = measure_min_times(
        *(partial(batcher, lengths, indices, max_tokens, WORLD_SIZE) for batcher in batchers)
    )
    fastest_index = int(np.argmin(baseline_times))
    utilizations = [
        f"{lengths.sum() / max_tokens / len(batcher(lengths, indices, max_tokens, 1)):.1%}"
        for batcher in (batchers[0], batchers[1 + fastest_index])
    ]
    cells = format_comparison(rankwise_time, baseline_times[fastest_index])
    return [name, "packed" if packed else "padded", list(baselines)[fastest_index], *cells, " / ".join(utilizations)]


def measure_resume(lengths: np.ndarray, *, packed: bool) -> list[str]:
    """Measure the time to the first batch after a resume in an infinite mixture."""
    lengths, max_tokens = np.random.default_rng(0).choice(lengths, SAMPLE_COUNT), 16 * int(lengths.max())

    def create_sampler() -> DistributedSamplerWrapper[Any]:
        mixture = MixtureSampler([SAMPLE_COUNT // 4] * 4, [1, 2, 3, 4], math.inf, lengths=lengths)
        batch_sampler = TokenBatchSampler(lengths, max_tokens, sampler=mixture, packed=packed)
        return DistributedSamplerWrapper(batch_sampler, 100, 0, seed=0)

    def resume_sampler() -> None:
        resumed_sampler = create_sampler()
        resumed_sampler.load_state_dict(state)
        next(iter(resumed_sampler))

    sampler = create_sampler()
    consume_items(islice(sampler, 1000))
    state = sampler.state_dict()
    return [
        "packed" if packed else "padded",
        f"{state['position']:,}",
        format_duration(*measure_min_times(resume_sampler)),
    ]


def run_suite(lengths_directory: Path | None) -> Tables:
    if not all(map(find_spec, BASELINE_PACKAGES)):
        log_progress(f"skipped; run pip install --no-deps {' '.join(BASELINE_PACKAGES)}")
        return
    padded_baselines = {
        "fairseq": partial(batch_with_fairseq, load_fairseq_extension()),
        "Infinibatch": batch_with_infinibatch,
    }
    packed_baselines = {f"LightBinPack `{name}`": partial(batch_with_lightbinpack, name) for name in ("nf", "obfd")}
    distributions = load_length_distributions(lengths_directory)
    rows = [["lengths", "batches", "fastest baseline", *COMPARISON_COLUMNS, "utilization, rankwise / baseline"]]
    for packed, baselines in ((False, padded_baselines), (True, packed_baselines)):
        for name, lengths in distributions.items():
            log_progress(f"{name}, packed={packed}")
            rows.append(compare_batchers(name, lengths, baselines, packed=packed))
    yield "token windows", rows
    rows = [measure_resume(next(iter(distributions.values())), packed=packed) for packed in (False, True)]
    yield "token resume", [["batches", "batches before the save", "time to resume"], *rows]
