"""One epoch's index stream while it is read, and the snapshot for any position that a reader has reached."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ..checkpoint.snapshot import create_stream_mismatch_error
from ..index_stream import MIN_FIRST_BLOCK_SIZE, IndexStream, materialize_block
from ..progress.provider import IterationProgress
from ..rng.epoch_seed import EpochSeed
from ..sampler_state.sampler_iteration import IterationOptions
from ..samplers.torch_fast_paths import shuffle_stream
from ..utils.hashing import hash_values, to_plain_data


@dataclass(frozen=True)
class StreamOptions:
    epoch_seed: EpochSeed
    iteration: IterationOptions
    shuffle: bool = False
    layout_checksum: int | None = None
    is_compared: bool = False  # The ranks compare checksums of the items.
    broadcast: Callable[[int, Callable[[], IndexStream]], IndexStream] | None = None
    training_thread_id: int | None = None


class EpochStream:
    """The stream of a sampler that has a fast path. No code of the user's executes, so it has no state to save."""

    position_checksums: dict[Any, Any] | None = None  # For ranks to compare, if `head_checksum` does not cover all.

    def __init__(self, stream: IndexStream, options: StreamOptions) -> None:
        self.options, self.length, self.head_checksum = options, stream.length, ""
        self.windows = stream.windows
        self._stream = shuffle_stream(stream, options.epoch_seed) if options.shuffle else stream
        if self._validates_head():
            blocks = iter(self._stream.blocks)
            first_block = next(blocks, [])
            self._stream = replace(self._stream, blocks=chain(iter([first_block]), blocks))
            head = to_plain_data(materialize_block(first_block[:MIN_FIRST_BLOCK_SIZE]))
            checksum = hash_values(head, stream.length, stream.settings_checksum, options.layout_checksum)
            self.head_checksum = f"{checksum:016x}"
            self._require_saved_checksum(self.head_checksum)

    def _validates_head(self) -> bool:
        return True

    def _require_saved_checksum(self, checksum: str) -> None:
        start = self.options.iteration.start
        if start.position and start.snapshot and checksum != start.snapshot.checksum:
            difference = "has another length, other items or other weights than when it was saved"
            raise create_stream_mismatch_error(start.epoch, difference)

    @property
    def can_read_ahead(self) -> bool:
        """Whether the next step can be read early without executing the sampler before torch would."""
        return True

    def read(self) -> IndexStream:
        """Transfer ownership of the stream, so that it is freed with its iteration."""
        stream, self._stream = self._stream, IndexStream([], self.length)
        return stream

    def attach(self, progress: IterationProgress) -> None:
        """`progress` is that of an iteration which reads this stream."""

    def update(self, *, is_exhausted: bool = False) -> None:
        """The training loop has continued beyond the first batch, or has reached the end."""

    def mark_overtaken(self) -> None:
        """A prefetcher has read all items, and starts the next epoch while the training loop is in this one."""
