"""Samplers that many tests use.

The states in tests/data contain the class names `Shuffler` and `SavedCounting`, and the key "passes".
"""

import random

import numpy as np
import torch


class ListSampler:
    """Yields `items`. `reported_length` overrides the value of `__len__`."""

    def __init__(self, items, reported_length=None):
        self.items, self.reported_length = items, reported_length

    def __iter__(self):
        yield from self.items

    def __len__(self):
        return len(self.items) if self.reported_length is None else self.reported_length


class UnsizedSampler:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(self.sampler)


class Shuffler:
    """Generates a permutation lazily from a global RNG, or from its own RNG if `rng_name` starts with "held"."""

    RNG_NAMES = ("torch", "numpy", "python", "held numpy", "held legacy", "held python", "held torch")

    def __init__(self, size, rng_name="numpy"):
        self.size, self.rng_name = size, rng_name
        rng_factories = {"numpy": np.random.default_rng, "legacy": np.random.RandomState, "python": random.Random}
        if rng_name == "held torch":
            self.rng = torch.Generator()
            self.rng.seed()
        elif rng_name.startswith("held"):
            self.rng = rng_factories[rng_name.split()[1]]()

    def _generate_index(self, bound):
        if "torch" in self.rng_name:
            return int(torch.randint(bound, (), generator=getattr(self, "rng", None)))
        return int(getattr(self, "rng", random if self.rng_name == "python" else np.random).random() * bound)

    def __iter__(self):
        remaining_indices = list(range(self.size))
        while remaining_indices:
            yield remaining_indices.pop(self._generate_index(len(remaining_indices)))

    def __len__(self):
        return self.size


class RaggedBatchSampler:
    """Splits a shuffled range into `batch_counts[epoch]` batches. It has no `batch_size` or `drop_last` attribute."""

    def __init__(self, size, batch_counts):
        self.size, self.batch_counts, self.epoch = size, batch_counts, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.batch_counts[self.epoch % len(self.batch_counts)]

    def __iter__(self):
        return (batch.tolist() for batch in np.array_split(np.random.permutation(self.size), len(self)))


class CountingSampler:
    """Yields `range(8 * k, 8 * k + 8)` in iteration k."""

    def __init__(self):
        self.iteration_count = 0

    def __iter__(self):
        self.iteration_count += 1
        return iter(range(8 * self.iteration_count - 8, 8 * self.iteration_count))

    def __len__(self):
        return 8


class SavedCounting(CountingSampler):
    def state_dict(self):
        return {"passes": self.iteration_count}

    def load_state_dict(self, state):
        self.iteration_count = state["passes"]


class ClassStateSampler:
    """Counts its iterations in a class attribute, which a fingerprint of the instance does not cover."""

    iteration_count = 0

    def __iter__(self):
        ClassStateSampler.iteration_count += 1
        return iter(range(ClassStateSampler.iteration_count, ClassStateSampler.iteration_count + 8))

    def __len__(self):
        return 8
