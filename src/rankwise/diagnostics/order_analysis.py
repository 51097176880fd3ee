"""Measure whether the ranks preserve the order and the batches of the reference process.

The functions here take traces whose indices `IndexEncoder` has encoded.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.hashing import generate_random_bits
from .coverage import IndexEncoder
from .traces import EpochTrace


def compute_inversion_rate(
    shards: list[EpochTrace], repeat_positions: list[NDArray[Any]], order: NDArray[Any], encoder: IndexEncoder
) -> float:
    """Return the fraction of a rank's consecutive samples that `order` has in reverse, or 0 if it has duplicates."""
    if encoder.count_occurrences(order).max() > 1:
        return 0
    position_by_id = np.full(encoder.id_count, -1)
    position_by_id[order] = np.arange(len(order))
    shard_positions = [
        position_by_id[np.delete(shard.indices, repeats)]
        for shard, repeats in zip(shards, repeat_positions, strict=True)
    ]
    differences = np.concatenate([np.diff(positions[positions >= 0]) for positions in shard_positions])
    return float((differences < 0).mean()) if len(differences) else 0


def is_interleaved_by_sample(shards: list[EpochTrace], reference: EpochTrace) -> bool:
    """Return whether each rank's shard starts with `reference.indices[rank::world_size]`."""
    world_size = len(shards)
    length = min(reference.sample_count // world_size, *(shard.sample_count for shard in shards))
    return all(
        np.array_equal(shard.indices[:length], reference.indices[rank::world_size][:length])
        for rank, shard in enumerate(shards)
    )


def count_preserved_batches(shards: list[EpochTrace], reference: EpochTrace) -> tuple[int, int]:
    """Return the number of the ranks' batches that match a reference batch, and the number of all their batches.

    A batch matches either by itself or, as with `split_batches=True`, combined with the other batches of its step.
    """
    shard_hashes, reference_hashes = [_hash_batches(shard) for shard in shards], _hash_batches(reference)
    step_count = min(map(len, shard_hashes))
    step_hashes = np.sum([hashes[:step_count] for hashes in shard_hashes], axis=0, dtype=np.uint64)
    split_match_count = np.isin(step_hashes, reference_hashes).sum() * len(shards)
    whole_match_count = np.isin(np.concatenate(shard_hashes), reference_hashes).sum()
    return int(max(whole_match_count, split_match_count)), sum(map(len, shard_hashes))


def _hash_batches(trace: EpochTrace) -> NDArray[np.uint64]:
    """Hash each batch as the sum of its samples' hashes, which is order-independent and additive."""
    prefix_sums = np.append(np.uint64(0), generate_random_bits(1, trace.indices).cumsum())
    return np.asarray(np.diff(prefix_sums[np.append(0, trace.batch_sizes.cumsum())]))


def has_recurring_groups(first_epoch: EpochTrace, second_epoch: EpochTrace, encoder: IndexEncoder) -> bool:
    """Return whether adjacent samples of one epoch are in the same batch of the other far more often than by chance."""
    sample_ids = first_epoch.indices
    if len(sample_ids) < 2 or np.array_equal(sample_ids, second_epoch.indices):
        return False
    step_by_id = np.full(encoder.id_count, -1)
    step_by_id[second_epoch.indices] = np.repeat(np.arange(second_epoch.step_count), second_epoch.batch_sizes)
    steps = step_by_id[sample_ids]
    is_valid_pair = (steps[1:] >= 0) & (steps[:-1] >= 0) & (sample_ids[1:] != sample_ids[:-1])
    step_probabilities = np.bincount(steps[steps >= 0]) / len(steps)
    expected_count = is_valid_pair.sum() * (step_probabilities**2).sum()
    observed_count = (steps[1:] == steps[:-1])[is_valid_pair].sum()
    return bool(observed_count > 1.2 * expected_count + 4 * expected_count**0.5 + 3)
