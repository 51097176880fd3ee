"""The layout interface. To add a layout, subclass Layout in a new module and register it in `layout_factory.py`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import override

from ..errors import StateMismatchError
from ..index_stream import IndexStream
from ..rng.epoch_seed import EpochSeed
from .spec import ShardBlock, ShardSpec

# One entry, [*shape, start_position], for each shape (see Layout.get_shape) that was used in this epoch.
type ShardingHistory = list[list[int]]


@dataclass(frozen=True)
class IterationStart:
    """The state from which an iteration starts."""

    position: int = 0
    sharding_history: ShardingHistory = field(default_factory=list)
    epoch_seed: EpochSeed = field(default_factory=lambda: EpochSeed(0, 0))
    # Receives the checksum of each ordering that the ranks compute independently.
    record_order_checksum: Callable[[int], object] = int


class Layout:
    name: str
    reads_ahead = True  # Sharding one step requires items beyond that step.
    is_prefix = True  # The remaining items of an epoch depend on the position only, not on the rank.
    is_node_local = False  # Single indices are sharded by local rank, and each rank batches its own shard.
    settings_checksum: int | None = None  # A checksum of the inputs, other than the stream, that determine the order.

    def iter_shard_blocks(self, stream: IndexStream, spec: ShardSpec, start: IterationStart) -> Iterator[ShardBlock]:
        """Yield this rank's shard, beginning at `start`."""
        raise NotImplementedError

    def count_steps(self, length: int, spec: ShardSpec, open_stream: Callable[[], IndexStream]) -> int:
        """Return this rank's step count for a stream of `length` items."""
        return spec.count_steps(length)

    def get_shape(self, spec: ShardSpec) -> list[int] | None:
        """Return the values of `spec` that a resume needs to find the remaining items, or None if it needs none."""
        return [spec.world_size, spec.batch_size or 0]

    def extend_history(self, history: ShardingHistory, spec: ShardSpec, position: int) -> ShardingHistory:
        """Return `history` extended by the shape of `spec`, which applies from `position`."""
        shape = self.get_shape(spec)
        history = [entry for entry in history if entry[2] < position]
        return history if shape is None or (history and history[-1][:2] == shape) else [*history, [*shape, position]]


class FixedLayout(Layout):
    """A layout that fixes each rank's shard for the whole epoch, so its shape can change only between epochs."""

    is_prefix = False
    shape_description = "(world_size, batch_size)"

    @override
    def extend_history(self, history: ShardingHistory, spec: ShardSpec, position: int) -> ShardingHistory:
        history = super().extend_history(history, spec, position)
        if len(history) > 1:
            raise StateMismatchError(
                f"layout={self.name!r} cannot be resized within an epoch: {self.shape_description} was "
                f"{tuple(history[0][:2])} and is now {tuple(history[1][:2])}. Resume with the previous values, or "
                "call set_epoch with the next epoch."
            )
        return history
