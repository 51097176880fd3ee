"""Random nested batches equal torch's, while a random subset of them is retained."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

import rankwise

Pair = collections.namedtuple("Pair", ["first", "second"])
TENSOR_DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32, torch.complex128]
ARRAY_DTYPES = ["?", "u1", ">i4", "f8", "U3", "M8[s]", "i2,f4", "O"]
LENGTHS = [0, 1, 3, 40, 130]
BATCH_COUNT = 24


@dataclasses.dataclass
class Record:
    value: object


def generate_tensor(rng):
    shape = [rng.choice(LENGTHS) for _ in range(rng.randint(0, 2))] + [2] * rng.randint(0, 2)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.randint(100, shape, generator=generator).to(rng.choice(TENSOR_DTYPES))


def generate_view(rng, tensor):
    if not tensor.ndim:
        return tensor.expand(3)
    tensor = tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim))
    return tensor[rng.randint(0, 2) :: rng.randint(1, 3)]


def generate_array(rng):
    shape = rng.choice(LENGTHS), rng.choice(LENGTHS)
    array = np.random.default_rng(rng.getrandbits(32)).integers(100, size=shape).astype(rng.choice(ARRAY_DTYPES))
    return rng.choice([array, array.T, array[::2], array[::-1]])


def generate_value(rng, depth):
    def generate_children():
        return [generate_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]

    leaf_factories = [
        lambda: generate_tensor(rng),
        lambda: [tensor := generate_tensor(rng), generate_view(rng, tensor), generate_view(rng, tensor)],
        lambda: generate_view(rng, default_collate([generate_tensor(rng)] * rng.randint(1, 4))),
        lambda: default_collate([generate_tensor(rng).double()] * 2).numpy(),
        lambda: generate_array(rng),
        lambda: rng.choice([None, 1.5, "text" * rng.choice(LENGTHS) ** 2, b"bytes"]),
    ]
    container_factories = [
        generate_children,
        lambda: tuple(generate_children()),
        lambda: dict(enumerate(generate_children())),
        lambda: Pair(generate_children(), None),
        lambda: Record(generate_children()),
    ]
    return rng.choice(container_factories if depth and rng.random() < 0.8 else leaf_factories)()


def generate_batch(seeds):
    return generate_value(random.Random(seeds[0]), depth=2)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
        assert actual.equal(expected) and actual.data_ptr() % actual.itemsize == 0
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, actual.strides) == (expected.dtype, expected.shape, expected.strides)
        assert np.array_equal(actual, expected) and actual.flags.writeable and actual.flags.aligned
    elif isinstance(expected, Record):
        assert_identical(actual.value, expected.value)
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for actual_child, expected_child in zip(actual, expected, strict=True):
            assert_identical(actual_child, expected_child)
    else:
        assert actual == expected


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 10)
@given(st.integers(0, 2**32), st.integers(1, 2), st.integers(1, 3), st.booleans(), st.sampled_from([0.1, 0.3, 1]))
def test_random_batches_equal_those_of_torch(seed, num_workers, prefetch_factor, persistent_workers, retained_fraction):
    rng, seeds = random.Random(seed), range(seed, seed + BATCH_COUNT)
    options = {
        "collate_fn": generate_batch,
        "num_workers": num_workers,
        "multiprocessing_context": "fork",
        "timeout": 60,
    }
    expected_batches = list(torch.utils.data.DataLoader(seeds, **options))
    loader = rankwise.DataLoader(
        seeds, prefetch_factor=prefetch_factor, persistent_workers=persistent_workers, **options
    )
    retained_pairs = []
    for _ in range(2):
        for pair in zip(loader, expected_batches, strict=True):
            assert_identical(*pair)
            if rng.random() < retained_fraction:
                retained_pairs.append(pair)
            elif retained_pairs and rng.random() < 0.2:
                assert_identical(*retained_pairs.pop(rng.randrange(len(retained_pairs))))
    del loader
    for pair in retained_pairs:
        assert_identical(*pair)
