"""Sharding options, which are validated once and then applied to any index stream and world size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from ..index_stream import IndexStream, LazyBlock
from ..utils.validation import validate_choice
from .batches import batch_items, fill_batches, split_batches
from .layout import IterationStart, Layout, ShardingHistory
from .layout_factory import DEFAULT_LAYOUT
from .padding import PaddingSupplier
from .spec import TAILS, ShardBlock, ShardSpec


def resolve_tail(tail: Any, drop_last: bool) -> str:
    if tail is None:
        return "drop" if drop_last else "pad"
    if validate_choice("tail", tail, TAILS) != "drop" and drop_last:
        raise ValueError(f"drop_last=True means tail='drop', but got tail={tail!r}. Pass only one of them.")
    return str(tail)


@dataclass(frozen=True)
class ShardingOptions:
    tail: str
    layout: Layout
    batch_sampler: Any = None  # torch's BatchSampler. The user may change its attributes between epochs.
    shards_items: bool = False  # Shard single items, and batch them on each rank.
    splits_last_step: bool = False  # See ShardSpec.
    split_batches: bool = False

    def __post_init__(self) -> None:
        if self.split_batches and (self.layout.reads_ahead or self.tail == "uneven"):
            raise ValueError(
                "split_batches=True assigns every rank a slice of every batch, so it is incompatible with "
                f"layout={self.layout.name!r}, tail={self.tail!r}. Use the default layout and tail."
            )
        if self.tail == "fill" and self.batch_sampler is None:
            raise ValueError(
                "tail='fill' pads every batch to batch_size, but there is no batch_size here. Pass tail='fill' and "
                "batch_size= to rankwise.DataLoader, or wrap torch's BatchSampler. Otherwise pass tail='pad'."
            )

    def create_sharder(self, rank: int, world_size: int, local_world_size: int = 1) -> "Sharder":
        batch_size = None if self.batch_sampler is None else int(self.batch_sampler.batch_size)
        drop_last = batch_size is not None and bool(self.batch_sampler.drop_last)
        return Sharder(self, rank, world_size, local_world_size, batch_size, drop_last)


@dataclass(frozen=True)
class Sharder:
    """ShardingOptions bound to one rank and to the batch sampler's current `batch_size` and `drop_last`."""

    options: ShardingOptions
    rank: int
    world_size: int
    local_world_size: int
    batch_size: int | None
    drop_last: bool

    @property
    def _local_batch_size(self) -> int | None:
        """The batch size if this rank batches single items after sharding, otherwise None."""
        return self.batch_size if self.options.shards_items or self.options.layout.is_node_local else None

    @cached_property
    def _filled_batch_size(self) -> int | None:
        """The size to which this rank's incomplete batches are filled, or None if they are not."""
        if self.options.tail != "fill" or self.batch_size is None:
            return None
        slice_count = self.world_size if self.options.split_batches else 1
        if self.batch_size % slice_count:
            raise ValueError(
                f"tail='fill' with split_batches=True gives all ranks batches of one size, so batch_size must be a "
                f"multiple of the world size {self.world_size}, but got batch_size={self.batch_size}"
            )
        return None if self.drop_last else self.batch_size // slice_count

    @cached_property
    def _spec(self) -> ShardSpec:
        options = self.options
        tail = "pad" if options.tail == "fill" else options.tail
        if self._local_batch_size:
            return ShardSpec(self.rank, self.world_size, tail, local_world_size=self.local_world_size)
        if self._filled_batch_size:  # Under `split_batches`, each rank's slice is sharded as a batch of its own.
            return ShardSpec(self.rank, self.world_size, tail, self._filled_batch_size)
        rank, world_size = (0, 1) if options.split_batches else (self.rank, self.world_size)
        splits_last_step = options.splits_last_step and options.tail == "pad" and not self.drop_last
        return ShardSpec(
            rank, world_size, tail, self.batch_size, self.drop_last, splits_last_step, self.local_world_size
        )

    @property
    def stride(self) -> int:
        """The number of positions by which each step advances the cursor."""
        return self._spec.items_per_step * (self._local_batch_size or 1)

    @property
    def description(self) -> str:
        """The options that must be equal on all ranks."""
        options = self.options
        return (
            f"tail={options.tail}, layout={options.layout.name}, batch_size={self.batch_size}, "
            f"split_batches={options.split_batches}, drop_last={self.drop_last}, "
            f"world_size={self.world_size}, local_world_size={self.local_world_size}"
        )

    def extend_history(self, history: ShardingHistory, position: int) -> ShardingHistory:
        return self.options.layout.extend_history(history, self._spec, position)

    def count_steps(self, length: int, open_stream: Callable[[], IndexStream] | None = None, position: int = 0) -> int:
        """Return this rank's step count from `position` in a stream of `length` items.

        Without `open_stream`, the result is an estimate.
        """
        layout, spec = self.options.layout, self._spec
        length = max(length - position, 0) if layout.is_prefix else length
        shard_length = layout.count_steps(length, spec, open_stream) if open_stream else spec.count_steps(length)
        local_spec = ShardSpec(0, 1, batch_size=self._local_batch_size, drop_last=self.drop_last)
        step_count = local_spec.count_batches(shard_length)
        return step_count if layout.is_prefix else step_count - position // self.stride

    def count_samples(self, length: int, open_stream: Callable[[], IndexStream]) -> int:
        """Return the number of samples in this rank's batches, including padding. Requires a `batch_sampler`."""
        if self._filled_batch_size:
            return self.count_steps(length, open_stream) * self._filled_batch_size
        if self._local_batch_size:
            sample_count = self.options.layout.count_steps(length, self._spec, open_stream)
            return sample_count - sample_count % self._local_batch_size if self.drop_last else sample_count
        sharder = self
        if self.options.layout.is_prefix:  # A layout that sorts has the same batch sizes as the default layout.
            sharder = replace(self, options=replace(self.options, layout=DEFAULT_LAYOUT))
        full_step_count = max(self.count_steps(length) - 2, 0)  # Only the last two steps can be incomplete.

        def iter_batch_sizes(first_step: int) -> Iterator[int]:
            stream = IndexStream([LazyBlock(range(length))], length)
            blocks = sharder.iter_shard_blocks(stream, IterationStart(first_step * self.stride))
            return (len(batch) for block in blocks for batch in block.items)

        return full_step_count * sum(islice(iter_batch_sizes(0), 1)) + sum(iter_batch_sizes(full_step_count))

    def iter_shard_blocks(self, stream: IndexStream, start: IterationStart) -> Iterator[ShardBlock]:
        """Return an iterator over this rank's shard, beginning at `start`."""
        layout, spec, filled_size = self.options.layout, self._spec, self._filled_batch_size
        if self._local_batch_size:
            blocks = layout.iter_shard_blocks(stream, spec, start)
            blocks = batch_items(blocks, self._local_batch_size, drop_last=self.drop_last)
            # The start of the stream has indices of other local ranks, so a batch repeats its own samples.
            return fill_batches(blocks, filled_size, list) if filled_size else blocks
        if filled_size:
            padding = PaddingSupplier(stream, spec)
            blocks = layout.iter_shard_blocks(replace(stream, blocks=padding.iter_blocks()), spec, start)
            # The batches that consist only of padding have the lower indices.
            return fill_batches(
                blocks, filled_size, lambda _: padding.get_items(spec.world_size - 1, spec.world_size)[0]
            )
        blocks = layout.iter_shard_blocks(stream, spec, start)
        return split_batches(blocks, self.rank, self.world_size) if self.options.split_batches else blocks
