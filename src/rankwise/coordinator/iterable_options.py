"""Validation of the user's arguments for an iterable dataset, and construction of a LoaderCoordinator from them."""

from collections import Counter
from typing import Any

from ..distributed.loader_ids import LoaderSignature
from ..distributed.seed_sync import SeedSync
from ..distributed.topology import Topology
from ..iterable.opener import LoaderConfiguration
from ..iterable.options import IterableOptions, LoaderSettings
from ..iterable.provider import IterableProvider
from ..rng.epoch_seed import generate_seed
from ..sharding.layout_factory import DEFAULT_LAYOUT
from ..sharding.options import ShardingOptions, resolve_tail
from ..utils.validation import validate_integer
from .coordinator import LoaderCoordinator
from .options import DistributionOptions

_REFUSAL_REASONS = {
    "split_batches": "each logical worker collates whole batches; divide batch_size by the world size instead",
    "layout": "there are no indices to arrange; assign the data files to workers in the dataset instead",
    "cost": "there are no indices to sort; group the samples by cost in the dataset instead",
    "sync": "there is no sampler to broadcast; pass num_logical_workers=1 to read the dataset on one rank",
    "seed_samples": "a sample has no position before it is loaded; each logical worker is seeded instead",
    "max_failed_samples": "an iterator cannot continue after an exception; catch it inside the dataset's __iter__",
}
# A training and a validation dataset often have the same class and no length, so only their order tells them apart.
_loader_counts = Counter[tuple[str, int | None]]()


def create_iterable_coordinator(loader: Any, options: DistributionOptions) -> tuple[LoaderCoordinator, ShardingOptions]:
    """All validation precedes the generation of a seed, which advances an RNG."""
    for name, reason in _REFUSAL_REASONS.items():
        if name in options.list_explicit_options() or getattr(loader, name, None):
            raise ValueError(f"{name}= has no meaning for an IterableDataset, because {reason}")
    settings, tail = LoaderSettings.from_loader(loader), resolve_tail(options.tail, loader.drop_last)
    if tail == "fill" and settings.batch_size is None:
        raise ValueError("tail='fill' pads each batch to batch_size rows, but got batch_size=None; use tail='pad'")
    iterable_options = IterableOptions(
        _validate_optional_count("num_logical_workers", options.num_logical_workers),
        bool(options.dataset_is_sharded),
        _validate_optional_count("shuffle_window_size", options.shuffle_window_size),
        tail,
    )
    seed = None if options.seed is None else validate_integer("seed", options.seed)
    topology = Topology(options.num_replicas, options.rank, options.group)

    key = type(loader.dataset).__name__, settings.batch_size
    _loader_counts[key] += topology.explicit_world_size != 1
    name = f"loader {_loader_counts[key]} over {key[0]} with batch_size={key[1]}"
    generated_seed = generate_seed(loader.generator) % 2**53 if seed is None else 0
    seed_sync = SeedSync(topology, seed, generated_seed, LoaderSignature(name, key[0], [], loader_index=0))
    provider = IterableProvider(LoaderConfiguration(name, iterable_options, settings, topology))
    sharding_options = ShardingOptions("pad" if tail == "fill" else tail, DEFAULT_LAYOUT)  # The provider fills batches.
    return LoaderCoordinator(provider, topology, seed_sync, is_random=True), sharding_options


def refuse_iterable_options(options: DistributionOptions) -> None:
    for name in options.list_explicit_options():
        if name in ("num_logical_workers", "dataset_is_sharded", "shuffle_window_size"):
            raise ValueError(
                f"{name}= applies only to an IterableDataset, and this dataset has indices; use shuffle=True to "
                "shuffle it, or num_replicas=1 if each rank has its own data"
            )


def _validate_optional_count(name: str, value: Any) -> int | None:
    return None if value is None else validate_integer(name, value, minimum=1)
