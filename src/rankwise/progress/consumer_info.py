"""What lies between an iteration and the training loop."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class ConsumerInfo:
    batch_size: int | None = None  # How many of the iteration's items make one batch of the training loop, if known.
    drop_last: bool = False
    buffer_counters: list[Callable[[], int]] = field(default_factory=list)  # Each counts the batches in one buffer.
    unknown_buffer_name: str | None = None  # Names a consumer that buffers an unknown number of items.
    has_batches_left: Callable[[], bool] = bool  # Behind such a consumer, the training loop is known to be unfinished.
    is_attached: Callable[[], bool] = lambda: True  # False once the training loop has discarded the buffers.
    is_trainer: bool = False  # A trainer's own training loop is reading, rather than one of the user's hooks.

    def count_buffered_batches(self) -> int:
        return sum(count() for count in self.buffer_counters) if self.buffer_counters else 0
