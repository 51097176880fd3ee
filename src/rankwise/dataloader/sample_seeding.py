"""Implements `seed_samples=True`: seeds the global RNGs for each sample from its position in the index stream.

torch's fetcher iterates over a batch's indices while it loads the samples. A list that seeds the RNGs during iteration
therefore works in any worker process, without a wrapper around the dataset.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..rng.epoch_seed import EpochSeed
from ..rng.handles import create_global_rng_handles, seed_global_rngs
from ..utils.hashing import hash_values

_SEED_STRIDE = 0x9E3779B1  # Odd, so the samples of an epoch get distinct seeds modulo 2**32.
_SEED_MASK = 2**32 - 1  # torch and NumPy use only 32 bits of a seed.


class SampleSeeds:
    """The per-sample seeds of one epoch."""

    def __init__(self, epoch_seed: EpochSeed, *, in_workers: bool) -> None:
        self._epoch_seed, self._in_workers = epoch_seed, in_workers
        self._base_seed = hash_values(*epoch_seed, "samples")

    def get_sample_seeds(self, positions: Sequence[int]) -> list[int]:
        """Return the seeds of the samples at `positions` in the index stream."""
        return [(self._base_seed + position * _SEED_STRIDE) & _SEED_MASK for position in positions]

    def get_item_seeds(self, position: int, offset: int, count: int) -> list[int]:
        """Return the seeds of `count` samples, starting at `offset`, of the batch that is the item at `position`."""
        start = hash_values(*self._epoch_seed, "item", position) + offset
        return self.get_sample_seeds(range(start, start + count))

    def attach_seeds(self, item: Any, seeds: list[int], *, is_batch: bool) -> Any:
        """Return a replacement for `item` that applies `seeds` when torch's fetcher loads it."""
        if is_batch:
            seeded_item = _SeededItem(_SeededBatch(item, seeds), seeds[0] ^ _SEED_MASK)
        else:
            seeded_item = _SeededItem(item, seeds[0])
        return seeded_item if self._in_workers else seeded_item.unwrap_item()


class _SeededBatch(list[Any]):
    """A list of indices that seeds the global RNGs before it yields each index."""

    def __init__(self, indices: Any, seeds: list[int]) -> None:
        super().__init__(indices)
        self._seeds = seeds

    def __iter__(self) -> Iterator[Any]:
        for index, seed in zip(super().__iter__(), self._seeds, strict=False):
            seed_global_rngs(seed)
            yield index
        seed_global_rngs((self._seeds[0] + _SEED_MASK // 2) & _SEED_MASK)  # For `collate_fn`.

    def __reduce__(self) -> tuple[Any, ...]:
        return _SeededBatch, (self[:], self._seeds)


def replace_indices(indices: Any, replacements: dict[int, Any]) -> list[Any]:
    """Return a copy of the batch `indices` with other indices at the given offsets, and with the same seeds."""
    replaced = [replacements.get(offset, indices[offset]) for offset in range(len(indices))]
    return _SeededBatch(replaced, indices._seeds) if type(indices) is _SeededBatch else replaced


class _SeededItem:
    """Seeds the global RNGs once before `item` is fetched, for a dataset that does not iterate over the indices.

    In a worker process, unpickling applies the seed and returns `item`.
    """

    def __init__(self, item: Any, seed: int) -> None:
        self._item, self._seed = item, seed

    def unwrap_item(self) -> Any:
        return _seed_and_return_item(self._item, self._seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return_item, (self._item, self._seed)


def _seed_and_return_item[T](item: T, seed: int) -> T:
    seed_global_rngs(seed)
    return item


def preserve_global_rng_states[T](function: Callable[[], T]) -> Callable[[], T]:
    """Wrap `function` so that the global RNG states are restored after each call."""
    handles = create_global_rng_handles()

    def call_and_restore_rngs() -> T:
        states = [handle.get_state() for handle in handles]
        try:
            return function()
        finally:
            for handle, state in zip(handles, states, strict=True):
                handle.set_state(state)

    return call_and_restore_rngs
