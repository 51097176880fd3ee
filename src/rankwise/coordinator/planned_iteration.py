"""Read a loader's whole epoch into a BatchPlan, and build the coordinator that then loads the planned batches."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

from torch.utils.data import SequentialSampler

from ..checkpoint.snapshot import Cursor
from ..index_stream import count_samples
from ..progress.provider import IterationRequest
from ..results.batch_plan import BatchPlan, PlannedLayout
from ..rng.epoch_seed import EpochSeed
from ..rng.isolation import SAMPLER_LOCK
from ..sharding.interleaved import Interleaved
from ..sharding.options import Sharder, ShardingOptions
from ..sharding.spec import ShardBlock
from .coordinator import LoaderCoordinator
from .options import DistributionOptions, create_coordinator

MAX_UNREPORTED_SAMPLES = 1 << 24  # A sampler that yields this many beyond its __len__ is taken to be infinite.


class _WholeEpochLayout(Interleaved):
    reads_ahead = True  # No training loop acts between two steps, so the sampler is read in large blocks.


class _WholeEpochProgress:
    """An IterationProgress that is never saved, so the provider retains no item."""

    is_single_batch = is_open = may_be_saved = False

    def get_position(self) -> int:
        return sys.maxsize


def get_next_epoch_seed(coordinator: LoaderCoordinator) -> EpochSeed:
    """Return the seed and the epoch of the loader's next iteration. This may wait for rank 0."""
    epoch, cursor = coordinator.get_next_epoch(), coordinator.live.epochs.get_next_cursor()
    if cursor.position or cursor.done:
        raise ValueError(
            f"the loader has loaded a state from within epoch {epoch}, but a ResultWriter covers a whole epoch and "
            "resumes from output_directory; do not call load_state_dict"
        )
    seed = coordinator.seed_sync.get_seed()
    coordinator.seed_sync.finalize_loader_id()
    return EpochSeed(seed, epoch)


def iter_epoch_blocks(
    coordinator: LoaderCoordinator, options: ShardingOptions, epoch_seed: EpochSeed
) -> Iterator[ShardBlock]:
    """Yield the items that one process would load. The loader's own epoch and seed do not change."""
    sharder = ShardingOptions("uneven", _WholeEpochLayout(), options.batch_sampler).create_sharder(0, 1)
    follows_single_batch, progress = coordinator.live.epochs.follows_single_batch(), _WholeEpochProgress()
    request = IterationRequest(
        epoch_seed.seed, Cursor(epoch_seed.epoch), sharder, follows_single_batch=follows_single_batch
    )
    with SAMPLER_LOCK:
        source = coordinator.live.provider.open_iteration(request)
    source.attach(progress)
    reported_count, item_count, unreported_sample_count = source.reported_item_count or 0, 0, 0
    for block in source.blocks:
        unreported_sample_count += sum(map(count_samples, block.items[max(reported_count - item_count, 0) :]))
        item_count += len(block.items)
        if unreported_sample_count > MAX_UNREPORTED_SAMPLES:
            raise ValueError(
                f"ResultWriter needs a finite epoch, but {coordinator.live.provider.name} has yielded more than "
                f"{MAX_UNREPORTED_SAMPLES:,} samples that no __len__ reports. Pass a finite sampler with __len__."
            )
        yield block
    source.update(is_exhausted=True)


@dataclass(frozen=True)
class _PlannedShardingOptions(ShardingOptions):
    rank: int = 0
    world_size: int = 1

    @override
    def create_sharder(self, rank: int, world_size: int, local_world_size: int = 1) -> Sharder:
        """Keep the real rank, from which the workers' seeds are derived."""
        return replace(super().create_sharder(self.rank, self.world_size), drop_last=False)


def create_plan_coordinator(
    plan: BatchPlan, options: ShardingOptions, epoch_seed: EpochSeed, *, is_random: bool
) -> tuple[LoaderCoordinator, ShardingOptions]:
    """Return a coordinator whose epoch is `plan`. It is local to this process, so it never contacts another rank."""
    plan_options = _PlannedShardingOptions(
        "uneven", PlannedLayout(plan), options.batch_sampler, rank=plan.rank, world_size=plan.world_size
    )
    # The layout ignores this sampler, whose length only gives the step count.
    sampler = SequentialSampler(range(plan.batch_count * plan_options.create_sharder(0, 1).stride))
    local_options = DistributionOptions(num_replicas=1, seed=epoch_seed.seed)
    coordinator, _ = create_coordinator(sampler, local_options, drop_last=False, seeds_samples=is_random)
    coordinator.set_epoch(epoch_seed.epoch)
    return coordinator, plan_options
