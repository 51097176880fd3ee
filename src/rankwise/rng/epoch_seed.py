"""The seed and epoch that determine all random values of an index stream."""

from typing import NamedTuple

import torch

from ..utils.hashing import hash_values

GLOBAL_RNG_COUNT = 3  # The number of global RNGs: those of torch, NumPy and Python.


class EpochSeed(NamedTuple):
    """The inputs from which the seed of each RNG is computed."""

    seed: int
    epoch: int

    def get_rng_seed(self, rng_index: int) -> int:
        """Return the seed of one RNG.

        Indices 0, 1 and 2 are the global RNGs of torch, NumPy and Python. Higher indices are the sampler's own RNGs.
        """
        if rng_index:
            return hash_values(*self, rng_index) % 2**32
        return ((self.seed and hash_values(self.seed)) + self.epoch) % 2**32

    def create_torch_generator(self, generator: torch.Generator | None) -> torch.Generator:
        """Return a new torch.Generator, seeded as the isolated RNG of a sampler whose only RNG is `generator`."""
        is_global = generator is None or generator is torch.default_generator
        return torch.Generator().manual_seed(self.get_rng_seed(0 if is_global else GLOBAL_RNG_COUNT))


def generate_seed(generator: torch.Generator | None = None) -> int:
    """Generate a seed from `generator`, in the same way as RandomSampler."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
