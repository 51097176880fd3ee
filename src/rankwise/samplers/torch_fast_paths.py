"""Fast paths, which create a sampler's index stream without iterating the sampler.

Each stream equals the output of its sampler under the isolated RNGs. A fast path is selected by exact type, because a
subclass may iterate differently.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from ..errors import RankwiseError
from ..index_stream import (
    MIN_FIRST_BLOCK_SIZE,
    Block,
    IndexStream,
    LazyBlock,
    count_samples,
    iter_item_lists,
    materialize_block,
    to_array,
)
from ..rng.epoch_seed import EpochSeed, generate_seed
from ..utils.hashing import hash_values, to_plain_data
from ..utils.validation import get_dataset_size, to_number_array
from .base import SeededSampler
from .weighted_search import CDFTable

_REPLACEMENT_BLOCK_SIZE = 1 << 20  # Sampling with replacement generates this many items at a time.
MAX_SHUFFLE_LENGTH = 2**31 - 1
MAX_UNSIZED_SHUFFLE_SAMPLES = 1 << 24

type FastPath = Callable[[Any, EpochSeed], IndexStream]


@dataclass
class DatasetIndices:
    """The indices of `dataset`, in the order of torch's DistributedSampler."""

    dataset: Any
    shuffle: bool

    def __len__(self) -> int:
        return get_dataset_size(self.dataset)


def _generate_torch_permutation(size: int, generator: torch.Generator) -> NDArray[Any]:
    # int32 gives the same order as int64, and NumPy requests huge pages. Both reduce cache misses.
    order = np.empty(size, np.int32 if size < 2**31 else np.int64)
    torch.randperm(size, generator=generator, out=torch.from_numpy(order), device="cpu")
    return order


def _create_sequential_stream(sampler: Any, epoch_seed: EpochSeed) -> IndexStream:
    return IndexStream([LazyBlock(range(len(sampler)))], len(sampler), is_permutation=True)


def _create_dataset_stream(sampler: DatasetIndices, epoch_seed: EpochSeed) -> IndexStream:
    if not sampler.shuffle:
        return _create_sequential_stream(sampler, epoch_seed)
    generator = torch.Generator().manual_seed(epoch_seed.seed + epoch_seed.epoch)
    order = _generate_torch_permutation(len(sampler), generator)
    return IndexStream([LazyBlock(order)], len(order), is_permutation=True)


def _create_replacement_stream(
    generate_block: Callable[[int], LazyBlock], length: int, settings_checksum: int
) -> IndexStream:
    starts = range(0, length, _REPLACEMENT_BLOCK_SIZE)
    blocks = (generate_block(min(_REPLACEMENT_BLOCK_SIZE, length - start)) for start in starts)
    return IndexStream(
        blocks,
        length,
        settings_checksum,
        generate_extra_items=lambda extra_count: materialize_block(generate_block(extra_count)),
    )


def _create_random_stream(sampler: RandomSampler, epoch_seed: EpochSeed) -> IndexStream:
    size, length = len(sampler.data_source), sampler.num_samples
    generator = epoch_seed.create_torch_generator(sampler.generator)
    if sampler.generator is None:
        generator.manual_seed(generate_seed(generator))
    if length and not size:
        raise ValueError(f"RandomSampler has num_samples={length}, but data_source is empty. Pass a non-empty dataset.")

    def generate_block(item_count: int) -> LazyBlock:
        return LazyBlock(torch.randint(size, (item_count,), generator=generator, device="cpu").numpy())

    def iter_permutation_blocks() -> Iterator[LazyBlock]:
        block_size = size * -(-MIN_FIRST_BLOCK_SIZE // max(size, 1))
        for start in range(0, length, block_size or 1):
            offsets = range(0, min(block_size, length - start), size)
            orders = [_generate_torch_permutation(size, generator) for _ in offsets]
            yield LazyBlock(np.concatenate(orders) if orders[1:] else orders[0])[: length - start]

    if sampler.replacement:
        return _create_replacement_stream(generate_block, length, size)
    return IndexStream(iter_permutation_blocks(), length, size, is_permutation=size == length)


def _create_subset_stream(sampler: SubsetRandomSampler, epoch_seed: EpochSeed) -> IndexStream:
    indices = sampler.indices
    order = _generate_torch_permutation(len(indices), epoch_seed.create_torch_generator(sampler.generator))
    block = LazyBlock(order, lambda offsets: [indices[offset] for offset in offsets.tolist()])
    return IndexStream([block], len(order), compute_indices_checksum(indices))


def compute_indices_checksum(indices: Any) -> int:
    try:
        array = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else to_array(indices))
    except ValueError:  # The dataset keys have different shapes.
        return hash_values(to_plain_data(indices))
    if array.dtype.kind not in "iu":
        return hash_values(to_plain_data(array))
    return zlib.crc32(np.ascontiguousarray(array, np.int64).data)


def _create_weighted_stream(sampler: WeightedRandomSampler, epoch_seed: EpochSeed) -> IndexStream:
    weights = np.ascontiguousarray(to_number_array("weights", sampler.weights))
    length, generator = sampler.num_samples, epoch_seed.create_torch_generator(sampler.generator)
    cdf = weights.cumsum()
    if not (cdf.size and cdf[-1] > 0):
        raise ValueError("all weights are zero. At least one must be positive.")
    if not sampler.replacement and length > len(weights):
        raise ValueError(
            f"num_samples={length} exceeds len(weights)={len(weights)} with replacement=False. "
            "Reduce num_samples or pass replacement=True."
        )
    cdf /= cdf[-1]
    cdf_table = CDFTable(cdf, search_count=length)

    def generate_block(item_count: int) -> LazyBlock:
        uniform_values = torch.rand(item_count, dtype=torch.float64, generator=generator, device="cpu").numpy()
        return LazyBlock(uniform_values, cdf_table.find_indices)

    stream = _create_replacement_stream(generate_block, length, zlib.crc32(weights.data))
    if length == 1 or not sampler.replacement:  # In these cases torch.multinomial sorts by exponential variates.
        scores = sampler.weights / torch.empty_like(sampler.weights).exponential_(generator=generator)
        stream.blocks = [LazyBlock(scores.topk(length).indices.numpy())]
        stream.generate_extra_items = stream.generate_extra_items if sampler.replacement else None
    return stream


def _create_seeded_stream(sampler: SeededSampler[Any], epoch_seed: EpochSeed) -> IndexStream:
    return sampler.create_epoch_stream(epoch_seed)


_FAST_PATHS: dict[type, FastPath] = {
    DatasetIndices: _create_dataset_stream,
    SequentialSampler: _create_sequential_stream,
    RandomSampler: _create_random_stream,
    SubsetRandomSampler: _create_subset_stream,
    WeightedRandomSampler: _create_weighted_stream,
}


def find_fast_path(sampler: Any) -> FastPath | None:
    """Return the function that creates the stream of `sampler` without iterating it, or None if there is none."""
    if isinstance(sampler, SeededSampler):
        # Each rankwise sampler class defines this method. A user's subclass only inherits it.
        defines_checksum = SeededSampler.compute_settings_checksum.__name__ in vars(type(sampler))
        return _create_seeded_stream if defines_checksum and sampler.has_fast_path else None
    fast_path = _FAST_PATHS.get(type(sampler))
    weights = getattr(sampler, "weights", None) if fast_path is _create_weighted_stream else None
    if weights is not None and (weights.dtype != torch.float64 or not weights.is_cpu):
        return None
    return fast_path


def _read_all_items(stream: IndexStream) -> list[Any]:
    """Raise for a stream that cannot fit in memory, which is probably infinite."""
    items: list[Any] = []
    reported_length = stream.length or 0
    for block_items in iter_item_lists(stream.blocks):
        items += block_items
        is_beyond_length = len(items) > reported_length
        is_too_long = is_beyond_length and len(items) * count_samples(items[0]) > MAX_UNSIZED_SHUFFLE_SAMPLES
        if is_too_long or reported_length > MAX_SHUFFLE_LENGTH:
            raise RankwiseError(
                f"shuffle=True reads the whole epoch into memory, so it supports up to {MAX_SHUFFLE_LENGTH:,} items, "
                f"or {MAX_UNSIZED_SHUFFLE_SAMPLES:,} samples if __len__ is missing or too low, but the sampler has "
                f"length {stream.length} and yielded {len(items):,} items so far. Omit shuffle=True, and shuffle in "
                "the sampler."
            )
    return items


def shuffle_stream(stream: IndexStream, epoch_seed: EpochSeed) -> IndexStream:
    """Return `stream` in random order, for `DistributedSamplerWrapper(shuffle=True)`."""

    def iter_blocks() -> Iterator[Block]:
        items = _read_all_items(stream)
        generator = torch.Generator().manual_seed(hash_values(*epoch_seed, "shuffle"))
        yield [items[index] for index in _generate_torch_permutation(len(items), generator).tolist()]

    return replace(stream, blocks=iter_blocks())
