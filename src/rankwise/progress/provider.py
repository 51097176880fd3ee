"""The interface through which a LoaderCoordinator sees its data.

iteration = provider.open_iteration(request)
for block in iteration.blocks: ...          # This rank's items.
cursor = iteration.get_cursor(item_count)   # The same on all ranks.
snapshot = iteration.create_snapshot(cursor)
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ..checkpoint.schema import LoaderIdentity
from ..checkpoint.snapshot import Cursor, SamplerSnapshot
from ..rng.epoch_seed import EpochSeed
from ..sharding.options import Sharder
from ..sharding.spec import ShardBlock


class IterationProgress(Protocol):
    """What a provider may know about the training loop's progress through one iteration."""

    @property
    def is_single_batch(self) -> bool: ...

    @property
    def is_open(self) -> bool: ...

    @property
    def may_be_saved(self) -> bool: ...

    def get_position(self) -> int: ...


class ProviderIteration(Protocol):
    """The provider's side of one iteration."""

    start: Cursor
    blocks: Iterator[ShardBlock]
    reported_item_count: int | None  # This rank's items in `blocks`, as far as the data has announced their number.
    metadata: dict[str, Any]  # Equal on all ranks that read the same data.
    position_checksums: dict[Any, Any] | None  # Grows as `blocks` is read. Equal wherever two ranks have a key.
    waits_for_ranks: bool  # Reading `blocks` involves the other ranks, which also detects their differences.

    @property
    def can_read_ahead(self) -> bool:
        """Whether reading the next block early has no effect that the training loop could observe."""

    def attach(self, progress: IterationProgress) -> None: ...

    def update(self, *, is_exhausted: bool) -> None:
        """The training loop has continued beyond the first batch, or the loader has reached the end."""

    def mark_overtaken(self) -> None:
        """A prefetcher has read all items, and starts the next epoch while the training loop is in this one."""

    def get_cursor(self, item_count: int) -> Cursor:
        """Return the cursor after each rank has consumed `item_count` of its items."""

    def create_snapshot(self, cursor: Cursor) -> SamplerSnapshot: ...


@dataclass(frozen=True)
class IterationRequest:
    seed: int
    start: Cursor
    sharder: Sharder
    batch_size: int = 1  # How many of this rank's items the consumer reads at once.
    has_training_loop: bool = False  # A loader reads the items, so a training loop may act between two steps.
    follows_single_batch: bool = False  # The previous iteration should leave no effect.
    outer: ProviderIteration | None = None  # The iteration whose training loop makes this one, if any.
    training_thread_id: int | None = None

    @property
    def epoch_seed(self) -> EpochSeed:
        return EpochSeed(self.seed, self.start.epoch)


class BatchProvider(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def reshuffles(self) -> bool:
        """Whether two iterations of torch's loader in one epoch may have different orders."""

    @property
    def has_set_epoch(self) -> bool: ...

    def find_dataset(self) -> Any:
        """Return the dataset that the ranks compare, or None if it is not known."""

    def get_identity(self, layout_name: str) -> LoaderIdentity: ...

    def listen_for_set_epoch(self, method: Callable[..., None]) -> None:
        """Call `method(call, applies=...)` when the user calls set_epoch on the data itself."""

    def get_first_epoch(self) -> int: ...

    def poll_assigned_epoch(self) -> int | None: ...

    def request_epoch(self, epoch: int, call: Any) -> None:
        """Record an explicit set_epoch. `call` is what a listener received, or None."""

    def apply_epoch(self, epoch_seed: EpochSeed, *, follows_single_batch: bool) -> None: ...

    def count(
        self,
        get_request: Callable[[], IterationRequest],
        sharder: Sharder,
        running: ProviderIteration | None,
        unit: str,
    ) -> int:
        """Return this rank's "steps", "remaining_steps" or "samples" in an epoch. `get_request` may wait for rank 0."""

    def open_iteration(self, request: IterationRequest) -> ProviderIteration: ...

    def create_snapshot(self, seed: int, cursor: Cursor, *, follows_single_batch: bool) -> SamplerSnapshot:
        """Return the snapshot for a cursor that is between two iterations."""

    def adapt_cursor(self, seed: int, cursor: Cursor, *, strict: bool) -> Cursor:
        """Return a loaded cursor as this data would have saved it, if its settings have changed. Has no effect."""

    def load_snapshot(self, seed: int, cursor: Cursor) -> None: ...

    def undo_load(self) -> None: ...

    def copy_configuration(self) -> Self:
        """Return a picklable provider for the same data that has no open iteration."""
