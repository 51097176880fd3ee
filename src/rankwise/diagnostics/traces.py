"""The messages that a child process sends to the launcher: status strings, then one result."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

INITIAL_STATUS = "starting"


@dataclass
class EpochTrace:
    """The output of one iteration of the loader in one process."""

    indices: NDArray[Any]  # In order. int64, or an object array of reprs if the sampler yields other types.
    batch_sizes: NDArray[Any]  # One per step.
    reported_length: int | None
    is_truncated: bool  # Reading stopped before the iterator was exhausted.
    rng_checksums: dict[str, int] = field(default_factory=dict)  # Of the global RNG states after the iteration.

    @property
    def step_count(self) -> int:
        return len(self.batch_sizes)

    @property
    def sample_count(self) -> int:
        return len(self.indices)


@dataclass
class IterableInfo:
    """The properties of a loader over an iterable dataset."""

    num_workers: int
    batch_size: int
    drop_last: bool


@dataclass
class LoaderInfo:
    """The properties of a loader that are known without iterating it."""

    sampler_names: list[str]  # Class names, outermost first.
    suggested_arguments: str  # The arguments that pass the user's sampler to rankwise.DataLoader.
    call_site: str  # The source line that builds the loader.
    is_sharded: bool
    rank_and_world_size: tuple[int, int] | None  # The sampler's `rank` and `num_replicas`.
    uses_rng: bool
    has_custom_sampler: bool
    has_grouped_batches: bool  # A custom sampler defines the batch boundaries.
    is_rankwise_loader: bool
    unreachable_samples_message: str | None  # Set if the sampler has too few weights or lengths for the dataset.
    iterable_info: IterableInfo | None = None


@dataclass
class SampleChecksums:
    by_index: dict[int, dict[str, int]] = field(default_factory=dict)  # Dataset index -> field path -> checksum.
    load_error: str | None = None


@dataclass
class RankTrace:
    """Everything that one process recorded."""

    loader_info: LoaderInfo
    initial_rng_checksums: dict[str, int]  # Of the global RNG states after the loader was built.
    epochs: list[EpochTrace]
    resume_error: str | None = None
    sample_checksums: SampleChecksums | None = None  # None if there is no dataset.
    fixed_order: NDArray[Any] | None = None  # The sampler's indices, if they depend on neither seed nor epoch.
    # For an iterable dataset, the reference's `epochs` come from one worker, and this from the loader's own workers.
    all_workers_epoch: EpochTrace | None = None


@dataclass
class RankDisagreement:
    """Sent instead of a trace if the loader raised RanksDisagreeError."""

    message: str
