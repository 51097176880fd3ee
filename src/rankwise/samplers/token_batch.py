"""Batching with a limit on the number of tokens per batch."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, Self, override

from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ..index_stream import Block, IndexStream, LazyBlock, WindowBounds, iter_item_lists, skip_items
from ..rng.epoch_seed import EpochSeed, generate_seed
from ..utils.hashing import hash_values
from .base import SeededSampler
from .token_budget import TokenBudget
from .token_windows import Window, WindowBatcher, find_source_fast_path

_MAX_COUNTED_LENGTH = 1 << 26  # An epoch with more indices than this and than `lengths` is not batched in advance.
_LOGGED_WINDOW_COUNT = 4096


class CarriedWindow(NamedTuple):
    """The window during which the sampler's settings changed. It keeps the indices that it had before."""

    epoch_seed: EpochSeed
    bounds: WindowBounds
    start_counts: list[int]  # The mixture's consumed counts before the window.
    indices: NDArray[Any]


class _Epoch(NamedTuple):
    key: Any  # The inputs from which `windows` were computed.
    windows: tuple[Window, ...]

    def count_batches(self) -> int:
        return sum(bounds.first_batch_position + len(batches.order) for bounds, batches in self.windows[-1:])


class TokenBatchSampler(SeededSampler[list[int]]):
    """Yields batches of at most `max_tokens` tokens in random order, with each sample exactly once.

    A batch's token count is its size times its maximum length or, with `packed=True`, the sum of its lengths.
    With `shuffle=False`, every iteration yields the same batches, longest first, which suits inference.
    With `sampler`, the batches have the indices that it yields, which are read about 1,024 batches ahead.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        sampler: Iterable[int] | None = None,
        packed: bool = False,
        max_batch_size: int | None = None,
        shuffle: bool = True,
    ) -> None:
        self.budget = TokenBudget(lengths, max_tokens, max_batch_size, packed=bool(packed), shuffle=bool(shuffle))
        if sampler is not None:
            _validate_sampler(sampler, len(self.lengths))
        self.sampler = sampler
        self.carried_window: CarriedWindow | None = None
        self._cached_epoch: _Epoch | None = None
        # Only `__iter__` and `__len__` use these, not the fast path.
        self._next_seed: int | None = None
        self._next_epoch: _Epoch | None = None
        self._active_epoch: _Epoch | None = None

    @property
    def lengths(self) -> NDArray[Any]:
        return self.budget.lengths

    @property
    def max_tokens(self) -> int:
        return self.budget.max_tokens

    @property
    def packed(self) -> bool:
        return self.budget.packed

    @property
    def max_counted_length(self) -> int:
        """The greatest length of `sampler` for which the batches of an epoch are counted."""
        return max(_MAX_COUNTED_LENGTH, len(self.lengths))

    @property
    @override
    def dataset_size(self) -> int:
        return len(self.lengths)

    @property
    @override
    def has_fixed_length(self) -> bool:
        return self.sampler is None and not (self.packed and self.budget.shuffle)

    @property
    @override
    def has_fast_path(self) -> bool:
        return self.sampler is None or find_source_fast_path(self.sampler) is not None

    @property
    @override
    def is_random(self) -> bool:
        return self.budget.shuffle or self.sampler is not None

    @override
    def get_nested_samplers(self) -> dict[str, Any]:
        return {} if self.sampler is None else {"sampler": self.sampler}

    @override
    def compute_settings_checksum(self) -> int:
        return self.budget.checksum

    def copy_with_sampler(self, sampler: Iterable[int], carried_window: CarriedWindow | None) -> Self:
        """Return a sampler whose stream continues with `sampler` after `carried_window`."""
        batch_sampler = copy.copy(self)
        batch_sampler.sampler, batch_sampler.carried_window, batch_sampler._cached_epoch = sampler, carried_window, None
        return batch_sampler

    @override
    def apply_epoch_seed(self, epoch_seed: EpochSeed) -> None:
        """Discard any epoch that `__len__` generated from another RNG state."""
        self._next_epoch = self._active_epoch = None
        self._next_seed = None if self.sampler is None else _get_window_seed(epoch_seed)

    def __len__(self) -> int:
        """Return the batch count of the active iteration, or else of the next. `packed` and `sampler` vary it."""
        if self.has_fixed_length:
            return (self._cached_epoch or self._get_dataset_epoch(0)).count_batches()
        epoch = self._active_epoch or self._get_next_epoch()
        if epoch is None:
            raise TypeError(
                f"a TokenBatchSampler over a {type(self.sampler).__name__} has no length, because that sampler is "
                f"infinite, has over {self.max_counted_length:,} indices, or may change when it is iterated. For a "
                "custom sampler with __len__, call len on a rankwise loader."
            )
        return epoch.count_batches()

    @override
    def __iter__(self) -> Iterator[list[int]]:
        """This is a generator, so that a resume can inspect the batches that remain in the current window."""
        epoch = self._active_epoch = self._get_next_epoch()
        windows, self._next_epoch = epoch.windows if epoch else self._iterate_sampler(), None
        try:
            for window in windows:
                for batches in iter_item_lists([window.batches.create_block()]):
                    yield from batches
        finally:
            if self._active_epoch is epoch:
                self._active_epoch = None

    def _get_next_epoch(self) -> _Epoch | None:
        """Return the next iteration's batches, or None if they cannot be computed in advance."""
        if self.sampler is None:
            self._next_epoch = self._next_epoch or self._get_dataset_epoch(generate_seed())
            return self._next_epoch
        fast_path = find_source_fast_path(self.sampler)
        source = fast_path(self.sampler, EpochSeed(0, 0)) if fast_path else None
        if source is None or not self._is_counted(source):
            return None
        key = source.length, source.settings_checksum  # The user may change the weights after a call of `len`.
        if self._next_epoch is None or self._next_epoch.key != key:
            self._next_epoch = _Epoch(key, tuple(self._iterate_sampler()))
        return self._next_epoch

    def _is_counted(self, source: IndexStream) -> bool:
        return source.length is not None and source.length <= self.max_counted_length

    def _iterate_sampler(self) -> Iterator[Window]:
        assert self.sampler is not None
        seed, self._next_seed = self._next_seed, None
        # The seed is generated after the first read, so that `sampler` gets the random values that it would alone.
        get_seed = cache(generate_seed) if seed is None else partial(int, seed)
        batcher = WindowBatcher(self.budget)
        return batcher.iter_windows(batcher.iter_sampler_chunks(self.sampler), get_seed)

    def _get_dataset_epoch(self, seed: int) -> _Epoch:
        """Return the batches of all samples, which form one window."""
        seed, bounds = seed if self.budget.shuffle else 0, WindowBounds(0, 0, len(self.lengths))
        return self._get_cached_epoch(seed, lambda: [Window(bounds, self.budget.create_batches(seed))])

    def _get_cached_epoch(self, key: Any, create_windows: Callable[[], Iterable[Window]]) -> _Epoch:
        epoch = self._cached_epoch
        if epoch is None or epoch.key != key:
            epoch = self._cached_epoch = _Epoch(key, tuple(create_windows()))
        return epoch

    @override
    def create_stream(self, seed: int) -> IndexStream:
        epoch = self._get_dataset_epoch(seed)
        return IndexStream(_iter_blocks(epoch.windows, deque()), epoch.count_batches(), self.budget.checksum)

    @override
    def create_epoch_stream(self, epoch_seed: EpochSeed) -> IndexStream:
        if self.sampler is None:
            return super().create_epoch_stream(epoch_seed)
        fast_path = find_source_fast_path(self.sampler)
        assert fast_path is not None
        source = fast_path(self.sampler, epoch_seed)
        checksum = hash_values(self.budget.checksum, source.length, source.settings_checksum)
        windows: Iterable[Window] = self._iter_source_windows(source, epoch_seed)
        length, window_log = None, deque[WindowBounds](maxlen=_LOGGED_WINDOW_COUNT)
        if self._is_counted(source):
            epoch = self._get_cached_epoch((epoch_seed, checksum), lambda: windows)
            windows, length = epoch.windows, epoch.count_batches()
        return IndexStream(_iter_blocks(windows, window_log), length, checksum, windows=window_log)

    def _iter_source_windows(self, source: IndexStream, epoch_seed: EpochSeed) -> Iterator[Window]:
        batcher, carried, seed = WindowBatcher(self.budget), self.carried_window, _get_window_seed(epoch_seed)
        batch_position = source_position = 0
        if carried and carried.epoch_seed == epoch_seed:
            window = batcher.create_window(carried.indices, carried.bounds, seed)
            yield window
            batch_position = carried.bounds.first_batch_position + len(window.batches.order)
            source_position = carried.bounds.source_stop
        chunks = batcher.iter_block_chunks(skip_items(source.blocks, source_position))
        yield from batcher.iter_windows(chunks, partial(int, seed), batch_position, source_position)


def _get_window_seed(epoch_seed: EpochSeed) -> int:
    return hash_values(*epoch_seed, "windows")


def _iter_blocks(windows: Iterable[Window], window_log: deque[WindowBounds]) -> Iterator[Block]:
    for bounds, batches in windows:
        block = batches.create_block()
        if bounds.first_batch_position and not window_log:
            yield _repeat_block(block, bounds.first_batch_position)  # Consumed under earlier settings.
        window_log.append(bounds)
        yield block


def _repeat_block(block: LazyBlock, length: int) -> LazyBlock:
    return LazyBlock(range(length), lambda offsets: block.compute_at(offsets % len(block)), block.samples_per_item)


def _validate_sampler(sampler: Any, length_count: int) -> None:
    if not isinstance(sampler, Iterable) or isinstance(sampler, (str, bytes, Dataset, DataLoader)):
        raise TypeError(f"sampler must be an iterable of integer indices, but got {sampler!r:.60}")
    if isinstance(sampler, DistributedSampler) and vars(sampler).get("num_replicas") != 1:
        raise ValueError(
            f"sampler is a {type(sampler).__name__}, whose shards would give the ranks different numbers of batches. "
            "Pass the sampler written for one process, and pass the TokenBatchSampler to rankwise.DataLoader."
        )
    if isinstance(sampler, SeededSampler) and sampler.dataset_size > length_count:
        raise ValueError(
            f"sampler is a {type(sampler).__name__} over {sampler.dataset_size:,} samples, but got {length_count:,} "
            "lengths. Pass one length for each sample of the dataset."
        )
