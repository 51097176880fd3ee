"""Ordinary input gives the result of its plain form, or an error that names the cause."""

import math
import warnings
from collections import Counter
from decimal import Decimal
from itertools import count
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from support.fake_samplers import ListSampler, UnsizedSampler
from torch.utils.data import ChainDataset, RandomSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from rankwise import (
    DataLoader,
    DistributedSampler,
    DistributedSamplerWrapper,
    MixtureSampler,
    RankwiseError,
    ShuffleSampler,
    TokenBatchSampler,
    WeightedSampler,
)
from rankwise.samplers import torch_fast_paths


@pytest.mark.parametrize(
    "labels",
    [
        list(zip(torch.tensor([0, 0, 1]), torch.tensor([1, 1, 0]), strict=True)),
        [("a", (torch.tensor(1),)), ("a", (1,)), ("a", (torch.tensor(2),))],
        [1, torch.tensor(1), np.int8(2)],
        [torch.tensor([1, 2]), torch.tensor([1, 2]), torch.tensor([1])],
        torch.tensor([1, 1, 2], dtype=torch.bfloat16),
        [[1, 2], [1, 2], [3]],
        [(1, float("nan")), (1, float("nan")), (1, 2)],
        np.array([[1, np.nan], [1, np.nan], [1, 2]]),
        pandas.Series([None, None, "b"], dtype="string"),
        pandas.Series([None, None, True], dtype="boolean"),
        pandas.Series([None, None, 4], dtype="Int64"),
        pandas.Series([None, np.nan, "b"], dtype=object),
        pandas.Series(["a", "a", None], dtype="category", index=[7, 5, 3]),
        pandas.Series([np.array([1, 2]), np.array([1, 2]), np.array([3])]),
        pandas.to_datetime(pandas.Series([None, None, "2020-01-01"]), utc=True),
    ],
)
def test_equal_labels_are_one_class(labels):
    assert WeightedSampler.from_labels(labels).weights.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize(
    "values",
    [
        *(pandas.Series([3, 9, 4], [7, 5, 3], dtype) for dtype in (object, "Int64", "category", "int32[pyarrow]")),
        [Decimal(3), Decimal(9), Decimal(4)],
        list(torch.tensor([3.0, 9.0, 4.0], requires_grad=True)),
        Counter(a=3, b=9, c=4).values(),
    ],
)
def test_numbers_in_any_container_are_accepted(values):
    assert TokenBatchSampler(values, 16).lengths.tolist() == WeightedSampler(values).weights.tolist() == [3, 9, 4]


@pytest.mark.parametrize(
    ("create_sampler", "error", "message"),
    [
        (lambda: WeightedSampler(pandas.Series([1, None], dtype=object)), TypeError, r"weights\[1\] is None"),
        (lambda: WeightedSampler([[1, 2], [3]]), TypeError, r"weights\[0\] is \[1, 2\]"),
        (lambda: WeightedSampler.from_labels("label"), TypeError, "labels must be one label per sample"),
        (lambda: ShuffleSampler("train.jsonl"), TypeError, "n_or_sized must be a dataset"),
        (lambda: TokenBatchSampler(range(2**40), 2**30), ValueError, "at most 2,147,483,647"),
        (lambda: MixtureSampler(["web.jsonl", "code.jsonl"], [0.7, 0.3]), TypeError, r"sources\[0\]"),
        (lambda: MixtureSampler([5, Path("code")]), TypeError, r"sources\[1\]"),
        (lambda: MixtureSampler([5, 2.5]), TypeError, r"sources\[1\]"),
        (lambda: MixtureSampler([TokenBatchSampler([20] * 30, 256)]), TypeError, "sampler="),
        (lambda: MixtureSampler([RandomSampler(range(5))]), TypeError, "cannot be indexed"),
        (lambda: MixtureSampler([DataLoader(range(5))]), TypeError, "cannot be indexed"),
        (lambda: MixtureSampler([ChainDataset([])]), TypeError, "cannot be indexed"),
        (lambda: MixtureSampler([5, 5], {"web": 0.7, "code": 0.3}), ValueError, "schedule"),
        (lambda: MixtureSampler([5, 5], lengths=[1, 2]), ValueError, "2 lengths, but the sources have 10 samples"),
        (lambda: MixtureSampler([1, 1], [1, 1], lengths=[1, 0]), ValueError, "source 1 has only lengths of 0"),
    ],
)
def test_invalid_argument_raises(create_sampler, error, message):
    with pytest.raises(error, match=message):
        create_sampler()


@pytest.mark.parametrize("length_count", [79, 100])
def test_cost_needs_one_length_per_sample(length_count):
    options = {"layout": "balanced", "cost": range(length_count)}
    for create_sampler in (
        lambda: DataLoader(Subset(range(100), range(20, 100)), 4, **options),
        lambda: DistributedSampler(80, **options),
        lambda: DistributedSamplerWrapper(RandomSampler(range(80), num_samples=length_count), **options),
    ):
        with pytest.raises(ValueError, match=f"cost has {length_count} lengths, but the dataset has 80"):
            create_sampler()
    assert sorted(DistributedSamplerWrapper(SubsetRandomSampler([3, 70]), **options)) == [3, 70]


@pytest.mark.parametrize(
    "create_options",
    [
        lambda size: {"sampler": WeightedRandomSampler([1] * size, 5)},
        lambda size: {"sampler": WeightedSampler([1] * size)},
        lambda size: {"sampler": MixtureSampler([size - 1, 1])},
        lambda size: {"batch_sampler": TokenBatchSampler([1] * size, 9)},
    ],
)
def test_sampler_for_another_dataset_size_warns(create_options):
    with pytest.warns(UserWarning, match="has 6 .* the last 4 are never sampled"):
        DataLoader(range(10), **create_options(6))
    with pytest.warns(UserWarning, match="has 12 .* only 10 samples"):
        DataLoader(range(10), **create_options(12))
    with warnings.catch_warnings(action="error"):
        DataLoader(range(10), **create_options(10))


def test_too_small_mixture_inside_token_batch_sampler_warns():
    with pytest.warns(UserWarning, match="MixtureSampler has 6 .* never sampled"):
        DataLoader(range(10), batch_sampler=TokenBatchSampler([1] * 10, 9, sampler=MixtureSampler([3, 3])))


def test_shuffle_refuses_infinite_sampler(monkeypatch):
    monkeypatch.setattr(torch_fast_paths, "MAX_UNSIZED_SHUFFLE_SAMPLES", 1000)
    for sampler in (
        UnsizedSampler(count()),
        ListSampler(count(), reported_length=10),
        MixtureSampler([5], num_samples=math.inf),
        ShuffleSampler(10**12),
    ):
        with pytest.raises(RankwiseError, match="or 1,000 samples"):
            next(iter(DistributedSamplerWrapper(sampler, shuffle=True)))
    assert sorted(DistributedSamplerWrapper(ListSampler(range(2000)), shuffle=True)) == list(range(2000))
