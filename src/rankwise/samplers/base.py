"""The base class of the rankwise samplers, whose index stream is a pure function of one seed."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch.utils.data import Sampler

from ..index_stream import IndexStream, iter_item_lists
from ..rng.epoch_seed import EpochSeed, generate_seed


class SeededSampler[T](Sampler[T]):
    """A sampler that, like RandomSampler, generates the seed of each iteration from torch's global RNG."""

    def create_stream(self, seed: int) -> IndexStream:
        raise NotImplementedError

    def compute_settings_checksum(self) -> int:
        """Return a checksum of all inputs, other than the seed, that determine the stream."""
        raise NotImplementedError

    def compute_epoch_start_checksum(self, epoch: int) -> int | None:
        """Return a checksum of the state at the start of `epoch`, or None if it does not depend on earlier epochs."""
        return None

    @property
    def dataset_size(self) -> int:
        raise NotImplementedError

    @property
    def has_fixed_length(self) -> bool:
        """False if the length depends on the seed."""
        return True

    @property
    def has_fast_path(self) -> bool:
        """False if the stream depends on a nested sampler that must be iterated."""
        return True

    def get_nested_samplers(self) -> dict[str, Any]:
        """Return, by attribute name, the nested samplers whose state `compute_settings_checksum` does not cover."""
        return {}

    @property
    def is_random(self) -> bool:
        return True

    def create_epoch_stream(self, epoch_seed: EpochSeed) -> IndexStream:
        """Return the stream that `__iter__` would yield under the isolated RNGs for `epoch_seed`."""
        return self.create_stream(generate_seed(epoch_seed.create_torch_generator(None)))

    def apply_epoch_seed(self, epoch_seed: EpochSeed) -> None:
        """Called before rankwise runs a sampler that contains this one, under the isolated RNGs for `epoch_seed`."""

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self._iter_item_lists())

    def _create_next_stream(self) -> IndexStream:
        return self.create_stream(generate_seed())

    def _iter_item_lists(self) -> Iterator[list[T]]:
        yield from iter_item_lists(self._create_next_stream().blocks)
