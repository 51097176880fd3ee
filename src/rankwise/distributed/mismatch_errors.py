"""Build the messages of `RanksDisagreeError`."""

import threading
from typing import Any

from ..errors import RanksDisagreeError
from .dataset_advice import SAME_ORDER_ADVICE, SAME_SPLIT_ADVICE, SHARDED_DATASET_ADVICE
from .dataset_check import DatasetMismatch
from .loader_ids import SINGLE_RANK_ADVICE
from .rank_history import IterationRecord

_SAME_DATA_ADVICE = "Every rank must build the same dataset and sampler."
_SAME_ITEMS_ADVICE = (
    "The sampler depends on something that differs by rank, such as an RNG created inside __iter__, the order of a "
    "set of strings, random values generated in __init__, its data, or updates from one rank's losses. Make that "
    "equal on all ranks (sort the set or launch with PYTHONHASHSEED=0, store the RNG as an attribute, set the same "
    "seed before building the sampler, update it from loader.gather_step), or pass sync='broadcast' so that only "
    "rank 0 iterates it."
)
_DATASET_MESSAGES = {
    "subset": ("holds different Subset indices", f"{SAME_SPLIT_ADVICE} {SHARDED_DATASET_ADVICE}"),
    "order": ("has the same rows in a different order", SAME_ORDER_ADVICE),
    "rows": (
        "has different rows",
        f"Each rank reads only its own shard of them. {SHARDED_DATASET_ADVICE} Otherwise build the same dataset on "
        "every rank. Ignore this warning for synthetic data or rank-local paths.",
    ),
}
# A template and a fix for each metadata key. Root causes come before their consequences.
_METADATA_MESSAGES = {
    "sampler": ("has a {}", _SAME_DATA_ADVICE),
    "length": ("has {} items", _SAME_DATA_ADVICE),
    "dataset": ("has a dataset of {} samples", _SAME_DATA_ADVICE),
    "sharding": ("shards with {}", "Every rank must pass the same options."),
    "epoch": (
        "is in epoch {}",
        f"Call set_epoch with the same value on every rank before each iteration. {SINGLE_RANK_ADVICE}",
    ),
    "seed": (
        "has seed {}",
        f"Pass the same seed= on every rank, or none; do not add the rank to it. {SINGLE_RANK_ADVICE}",
    ),
    "items": ("has items with checksum {}", _SAME_ITEMS_ADVICE),
}


def build_metadata_error(
    rank: int, local_record: IterationRecord, remote_rank: int, remote_record: IterationRecord
) -> RanksDisagreeError:
    local_metadata, remote_metadata = local_record.metadata, remote_record.metadata
    key = next(key for key in _METADATA_MESSAGES if local_metadata.get(key) != remote_metadata.get(key))
    template, advice = _METADATA_MESSAGES[key]
    values = {rank: local_metadata.get(key), remote_rank: remote_metadata.get(key)}
    return _build_error(local_record, template, values, advice)


def build_position_error(
    rank: int, local_record: IterationRecord, remote_rank: int, remote_record: IterationRecord
) -> RanksDisagreeError:
    positions = {rank: local_record.start_positions[-1], remote_rank: remote_record.start_positions[-1]}
    return _build_error(local_record, "starts at position {}", positions, "Load the same state on every rank.")


def build_shard_error(rank: int, record: IterationRecord, remote_rank: int) -> RanksDisagreeError:
    return RanksDisagreeError(
        f"ranks {rank} and {remote_rank} both have rank={record.shard_rank} for {_describe_loader(record)}, so they "
        "read the same shard and no rank reads another. Omit num_replicas and rank, or pass each process its global "
        "rank, not its local rank."
    )


def format_dataset_mismatch(rank: int, remote_rank: int, mismatch: DatasetMismatch) -> str:
    difference, advice = _DATASET_MESSAGES[mismatch.cause]
    return f"ranks disagree on the dataset: {mismatch.path} {difference} on ranks {rank} and {remote_rank}. {advice}"


def build_checksum_error(
    rank: int, record: IterationRecord, remote_rank: int, position: Any, local_checksum: Any, remote_checksum: Any
) -> RanksDisagreeError:
    if isinstance(position, tuple):
        template = "balances items into an order with checksum {}"
        advice = "cost= must return the same values on every rank."
    elif position == "end" and local_checksum[0] != remote_checksum[0]:
        template, advice = "read {0[0]} items from the sampler", f"{_SAME_DATA_ADVICE} {_SAME_ITEMS_ADVICE}"
    else:
        location = "{0[1]} at the end" if position == "end" else f"{{}} up to position {position}"
        template = f"has items with checksum {location}"
        advice = _SAME_ITEMS_ADVICE if record.is_in_training_thread else _format_thread_advice() + _SAME_ITEMS_ADVICE
    return _build_error(record, template, {rank: local_checksum, remote_rank: remote_checksum}, advice)


def format_unmatched_iteration(rank: int, record: IterationRecord, remote_rank: int) -> str:
    return (
        f"rank {rank} completed an iteration of {_describe_loader(record)}, but rank {remote_rank} did not start it, "
        f"so rank {rank} read only its own shard of the data. {SINGLE_RANK_ADVICE}"
    )


def _format_thread_advice() -> str:
    return (
        f"The sampler runs in the thread {threading.current_thread().name!r}. If it and another thread both use a "
        "global RNG, give the sampler its own, such as self.rng = numpy.random.default_rng(). Otherwise: "
    )


def _describe_loader(record: IterationRecord) -> str:
    metadata = record.metadata
    epoch_suffix = f" in epoch {metadata['epoch']}" if "epoch" in metadata else ""
    return f"a loader with a {metadata['sampler']}{epoch_suffix}"


def _build_error(
    record: IterationRecord, template: str, values_by_rank: dict[int, Any], advice: str
) -> RanksDisagreeError:
    difference = ", but ".join(f"rank {rank} {template.format(value)}" for rank, value in values_by_rank.items())
    return RanksDisagreeError(f"ranks disagree on {_describe_loader(record)}: {difference}. {advice}")
