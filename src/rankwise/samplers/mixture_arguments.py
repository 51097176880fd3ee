"""Validation of the arguments of MixtureSampler."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from ..utils.validation import get_dataset_size, reject_string, to_number_array, validate_integer
from .allocation import Schedule, to_integer_weights


def parse_source_sizes(sources: Any) -> list[int]:
    datasets = sources.datasets if isinstance(sources, ConcatDataset) else sources
    if not (isinstance(datasets, (list, tuple, range)) or getattr(datasets, "ndim", 0) == 1):
        raise TypeError(f"sources must be a ConcatDataset, or a list of datasets or sizes, but got {sources!r:.60}")
    return [_get_source_size(f"sources[{index}]", source) for index, source in enumerate(datasets)]


def _get_source_size(name: str, source: Any) -> int:
    reject_string(name, source, "a dataset or its size")
    cls = type(source)
    if issubclass(cls, IterableDataset) or (hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__")):
        raise TypeError(
            f"{name} must be a map-style dataset or its size, but got a {cls.__name__}, which cannot be indexed. To "
            "batch a mixture by tokens, pass TokenBatchSampler(lengths, max_tokens, sampler=MixtureSampler(datasets))."
        )
    return get_dataset_size(source, name)


def parse_schedule(weights: Any, source_sizes: list[int], lengths: Any) -> Schedule:
    """Return the schedule of sample proportions. With `lengths`, `weights` has token proportions."""
    mean_lengths = None if lengths is None else _compute_mean_lengths(lengths, source_sizes)
    if weights is None:  # Proportions by size are also proportions by token count.
        weights, mean_lengths = source_sizes, None
    schedule = []
    for position, values in weights.items() if isinstance(weights, Mapping) else [(0, weights)]:
        if isinstance(position, str):
            raise ValueError(
                f"a dict as weights is a schedule, {{position: weights}}, but got the key {position!r}. Pass a list "
                "with one weight per source, in the order of sources."
            )
        position = validate_integer("a position in the weights schedule", position, minimum=0)
        schedule.append((position, _parse_weights(values, source_sizes, mean_lengths)))
    if min(schedule, default=(1,))[0]:
        raise ValueError("the weights schedule has no initial weights. Add an entry for position 0.")
    return sorted(schedule)


def _parse_weights(weights: Any, source_sizes: list[int], mean_lengths: list[float] | None) -> list[int]:
    values = to_number_array("weights", weights).tolist()
    if len(values) != len(source_sizes):
        raise ValueError(f"got {len(source_sizes)} sources, but {len(values)} weights. Pass one weight per source.")
    if not any(values):
        raise ValueError(
            "all weights are zero, or all sources are empty. Pass at least one non-empty source with a positive weight."
        )
    for source, (size, weight) in enumerate(zip(source_sizes, values, strict=True)):
        if weight and not (size if mean_lengths is None else mean_lengths[source]):
            problem = "has only lengths of 0" if size else "is empty"
            raise ValueError(f"source {source} {problem}, but weights[{source}] is {weight}. Set that weight to 0.")
    if mean_lengths is not None:
        values = [weight and weight / mean_length for weight, mean_length in zip(values, mean_lengths, strict=True)]
    return to_integer_weights(values)


def _compute_mean_lengths(lengths: Any, source_sizes: list[int]) -> list[float]:
    values = to_number_array("lengths", lengths)
    if len(values) != sum(source_sizes):
        raise ValueError(
            f"got {len(values):,} lengths, but the sources have {sum(source_sizes):,} samples. Pass one length per "
            "sample of their concatenation."
        )
    spans = pairwise(accumulate(source_sizes, initial=0))
    return [float(values[start:stop].sum(dtype=np.float64)) / max(stop - start, 1) for start, stop in spans]
