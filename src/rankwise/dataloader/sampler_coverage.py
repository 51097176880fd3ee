"""Detects a sampler whose `weights`, `lengths` or sources do not have the size of the dataset."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, WeightedRandomSampler

from ..sampler_state.introspection import find_nested_samplers, get_reported_length
from ..samplers import MixtureSampler, TokenBatchSampler, WeightedSampler

_WRAPPER_TYPES = (BatchSampler, DistributedSampler)


def _iter_sampler_sizes(samplers: list[Any]) -> Iterator[tuple[int, str]]:
    """Yield each dataset size that the sampler assumes, with its description.

    `samplers` is a sampler followed by its nested samplers. Only the first that is not a wrapper is checked: inside a
    custom sampler, weights need not be per sample.
    """
    sampler = next((candidate for candidate in samplers if not isinstance(candidate, _WRAPPER_TYPES)), None)
    if isinstance(sampler, TokenBatchSampler):
        yield sampler.dataset_size, f"{type(sampler).__name__} has {sampler.dataset_size:,} lengths"
        sampler = sampler.sampler
    if isinstance(sampler, (WeightedRandomSampler, WeightedSampler)):
        yield len(sampler.weights), f"{type(sampler).__name__} has {len(sampler.weights):,} weights"
    elif isinstance(sampler, MixtureSampler):
        yield sampler.dataset_size, f"{type(sampler).__name__} has {sampler.dataset_size:,} samples in its sources"


def describe_unreachable_samples(samplers: list[Any], dataset: Any) -> str | None:
    """Return a message if the sampler can never yield some indices of `dataset`, and None otherwise.

    A typical cause is one weight per class instead of one per sample.
    """
    dataset_size = get_reported_length(dataset)
    for size, description in _iter_sampler_sizes(samplers):
        if dataset_size is not None and size < dataset_size:
            return (
                f"{description}, but the dataset has {dataset_size:,} samples, so the last {dataset_size - size:,} are "
                "never sampled"
            )
    return None


def warn_about_unreachable_samples(sampler: Any, dataset: Any) -> None:
    """Also warn about the opposite, which misaligns the values or raises an IndexError at some later step."""
    samplers, dataset_size = find_nested_samplers(sampler), get_reported_length(dataset)
    if message := describe_unreachable_samples(samplers, dataset):
        warnings.warn(f"{message}. Build the sampler for this dataset, or wrap the dataset in a Subset.", stacklevel=4)
    elif (
        dataset_size is not None and (largest := max(_iter_sampler_sizes(samplers), default=(0, "")))[0] > dataset_size
    ):
        warnings.warn(
            f"{largest[1]}, but the dataset has only {dataset_size:,} samples. Build the sampler for this dataset; for "
            "a Subset, select the values at its indices.",
            stacklevel=4,
        )
