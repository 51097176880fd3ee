"""Validation of the user's arguments, and construction of a LoaderCoordinator from them."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from ..distributed.loader_ids import LoaderSignature
from ..distributed.seed_sync import SeedSync
from ..distributed.topology import Topology
from ..map_style.provider import MapStyleProvider
from ..map_style.sampler_description import SamplerDescription, get_index_count
from ..sampler_state.introspection import ShardedSamplerInfo, find_sharded_samplers, get_reported_length
from ..sampler_state.item_reader import ArraySampler
from ..samplers.torch_fast_paths import DatasetIndices, find_fast_path
from ..sharding.layout_factory import DEFAULT_LAYOUT, create_layout
from ..sharding.options import ShardingOptions, resolve_tail
from ..utils.validation import validate_choice, validate_integer
from .call_stack import ShardedMixin
from .coordinator import LoaderCoordinator


@dataclass(frozen=True)
class DistributionOptions:
    """rankwise's own arguments, as the user gave them. docs/reference.md describes them."""

    num_replicas: Any = None
    rank: Any = None
    seed: Any = None
    split_batches: Any = False
    tail: Any = None
    layout: Any = DEFAULT_LAYOUT.name
    cost: Any = None
    group: Any = None
    sync: Any = "verify"
    num_logical_workers: Any = None
    dataset_is_sharded: Any = False
    shuffle_window_size: Any = None

    def list_explicit_options(self) -> list[str]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return [
            field.name
            for field, value in values
            if value is not None and (field.default is None or value != field.default)
        ]


def is_for_one_replica(info: ShardedSamplerInfo) -> bool:
    """Such a sampler yields the whole epoch, so it can be sharded like any other."""
    return not isinstance(info.sampler, ShardedMixin) and info.rank_and_world_size[1] == 1


def format_single_process_advice(info: ShardedSamplerInfo) -> str:
    """Some samplers, such as mmengine's, take their rank from the process group and have no argument for it."""
    parameters = inspect.signature(type(info.sampler).__init__).parameters
    if info.world_size_name.lstrip("_") in parameters:
        arguments = f"{info.rank_name.lstrip('_')}=0 and {info.world_size_name.lstrip('_')}=1"
        return f"build it for one process, with {arguments}"
    return f"build it for one process, so that its {info.world_size_name} is 1, for example before init_process_group"


def create_coordinator(
    sampler: Any,
    options: DistributionOptions,
    *,
    drop_last: bool,
    shuffle: bool = False,
    dataset: Any = None,
    seeds_samples: bool = False,
) -> tuple[LoaderCoordinator, ShardingOptions]:
    """A loader passes its `dataset`. All validation precedes the generation of a seed, which advances an RNG."""
    batch_sampler = None
    if type(sampler) is BatchSampler and not shuffle:
        # Counting its samples instead of its batches lets the batch size change on a resume.
        sampler, batch_sampler = sampler.sampler, sampler
    has_fast_path = find_fast_path(sampler) is not None
    if not (has_fast_path or isinstance(sampler, Iterable) or hasattr(sampler, "__getitem__")):
        raise TypeError(f"sampler must be iterable, but got {sampler!r:.60}")
    for info in find_sharded_samplers(sampler):
        if not is_for_one_replica(info):
            raise ValueError(
                f"{type(info.sampler).__name__} is already distributed, and sharding it again would lose data; "
                f"use it as it is, or {format_single_process_advice(info)}, and wrap that"
            )
    layout = create_layout(options.layout, options.cost, sampler, get_index_count(sampler, dataset))
    yields_batches = batch_sampler is not None or hasattr(sampler, "max_tokens")
    sharding_options = ShardingOptions(
        resolve_tail(options.tail, drop_last),
        layout,
        batch_sampler,
        splits_last_step=dataset is not None and has_fast_path and yields_batches,
        split_batches=bool(options.split_batches),
    )
    seed = None if options.seed is None else validate_integer("seed", options.seed)
    topology = Topology(options.num_replicas, options.rank, options.group)
    is_broadcast = validate_choice("sync", options.sync, ("verify", "broadcast")) == "broadcast"
    description = SamplerDescription(
        ArraySampler(sampler) if isinstance(sampler, (np.ndarray, torch.Tensor)) else sampler,
        shuffle=bool(shuffle),
        is_broadcast=is_broadcast and not isinstance(sampler, DatasetIndices),  # That order follows from the seed.
    )

    is_random = description.is_random or layout.settings_checksum is not None or seeds_samples
    seed = seed if is_random or seed is not None else 0
    batch_size = sharding_options.create_sharder(0, 1).batch_size or 0
    sizes = [get_reported_length(dataset) or 0, batch_size, *description.list_sizes()]
    signature = LoaderSignature(f"a loader with a {description.name}", type(dataset).__name__, sizes, loader_index=0)
    seed_sync = SeedSync(topology, seed, description.generate_loader_seed() if seed is None else 0, signature)
    provider = MapStyleProvider(description, dataset, seed_sync)
    return LoaderCoordinator(provider, topology, seed_sync, is_random=is_random), sharding_options
