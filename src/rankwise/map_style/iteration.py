"""One rank's shard of an index stream, and what the ranks compare about it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..checkpoint.snapshot import Cursor, SamplerSnapshot
from ..progress.provider import IterationProgress, IterationRequest
from ..sampler_state.introspection import get_reported_length
from ..sharding.layout import IterationStart
from ..utils.hashing import hash_values
from .epoch_stream import EpochStream


class MapStyleIteration:
    waits_for_ranks = False

    def __init__(
        self,
        request: IterationRequest,
        stream: EpochStream,
        sampler_name: str,
        dataset: Any,
        create_snapshot: Callable[[Cursor, EpochStream], SamplerSnapshot],
    ) -> None:
        start, sharder, length = request.start, request.sharder, stream.length
        self.start, self.stream, self._stride, self._create_snapshot = start, stream, sharder.stride, create_snapshot
        self.reported_item_count = None if length is None else sharder.count_steps(length, None, start.position)
        self.metadata: dict[str, Any] = {
            "sampler": sampler_name,
            "length": length,
            "dataset": get_reported_length(dataset),
            "sharding": sharder.description,
            "items": stream.head_checksum if stream.position_checksums is None else None,
        }
        self.position_checksums = stream.position_checksums
        if self.position_checksums is None and sharder.options.layout.settings_checksum is not None:
            self.position_checksums = {}
        record_order = _create_order_recorder({} if self.position_checksums is None else self.position_checksums)
        iteration_start = IterationStart(start.position, start.sharding_history, request.epoch_seed, record_order)
        self.blocks = sharder.iter_shard_blocks(stream.read(), iteration_start)

    @property
    def can_read_ahead(self) -> bool:
        return self.stream.can_read_ahead

    def attach(self, progress: IterationProgress) -> None:
        self.stream.attach(progress)

    def update(self, *, is_exhausted: bool) -> None:
        self.stream.update(is_exhausted=is_exhausted)

    def mark_overtaken(self) -> None:
        self.stream.mark_overtaken()

    def get_cursor(self, item_count: int) -> Cursor:
        start = self.start
        if not item_count:
            return start if start.position else replace(start, sharding_history=[])
        return Cursor(start.epoch, start.position + item_count * self._stride, sharding_history=start.sharding_history)

    def create_snapshot(self, cursor: Cursor) -> SamplerSnapshot:
        return self._create_snapshot(cursor, self.stream)


def _create_order_recorder(position_checksums: dict[Any, Any]) -> Callable[[int], None]:
    """Return a function that accumulates the checksums of sorted windows, and records the 1st, 2nd, 4th and so on."""
    window_count = running_checksum = 0

    def record_order(checksum: int) -> None:
        nonlocal window_count, running_checksum
        window_count, running_checksum = window_count + 1, hash_values(running_checksum, checksum)
        if window_count.bit_count() == 1:
            position_checksums["order", window_count] = running_checksum

    return record_order
