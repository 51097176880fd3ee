"""Implements `max_failed_samples`: another sample replaces one that fails to load, and counts as padding.

The process that loads a batch substitutes the samples, and attaches the failures to the batch. The main process then
clears their positions in the batch log, from which `mask` and `gather` follow.
"""

import logging
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from torch._utils import ExceptionWrapper
from torch.utils.data import Subset, get_worker_info

from ..errors import RankwiseError
from ..results.batch_log import BatchLog, FailedSample
from ..sampler_state.introspection import get_reported_length
from ..utils.validation import validate_integer
from .sample_seeding import replace_indices

_MAX_PROBED_SAMPLES = 100  # For a substitute, if no sample has loaded in this process yet.
_MAX_BATCH_ATTEMPTS = 3


@dataclass
class _Failure:
    offset: int  # In the batch.
    index: Any
    message: str
    wrapper: ExceptionWrapper  # The error's type and traceback. The error itself would keep its frames alive.

    def rebuild_error(self) -> Exception | None:
        try:
            self.wrapper.reraise()
        except Exception as error:
            return error
        return None


class BatchWithFailures(NamedTuple):
    """torch's `pin_memory` preserves a named tuple."""

    batch: Any
    failures: list[_Failure]


class SubstitutingDataset:
    """Wraps `dataset` for torch's fetcher. Returns a BatchWithFailures only if a sample has failed."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._loads_batches = dataset, _has_own_getitems(dataset)
        self._last_loaded_indices: Sequence[Any] = ()

    def __getitems__(self, indices: Any) -> Any:
        if self._loads_batches:
            return self._load_together(self.dataset.__getitems__, indices)
        return self._load_separately(indices)

    def __getitem__(self, item: Any) -> Any:
        """With `batch_size=None`, the sampler yields an index, or a batch of them for the dataset's `__getitem__`."""
        if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0:
            return self._load_together(self.dataset.__getitem__, item)
        samples = self._load_separately([item])
        return samples._replace(batch=samples.batch[0]) if type(samples) is BatchWithFailures else samples[0]

    def _load_separately(self, indices: Any) -> Any:
        dataset, samples, failures = self.dataset, list[Any](), list[_Failure]()
        for index in indices:
            try:
                if (sample := dataset[index]) is None:
                    raise _create_none_error()
            except Exception as error:
                sample = None
                failures.append(_create_failure(len(samples), index, error))
            samples.append(sample)
        if not failures:
            self._last_loaded_indices = indices
            return samples
        for failure in failures:  # Each gets its own object, since `collate_fn` may mutate the samples.
            samples[failure.offset] = self._find_substitute(dataset.__getitem__, indices, failures)[1]
        return BatchWithFailures(samples, failures)

    def _load_together(self, load_batch: Callable[[Any], Any], indices: Any) -> Any:
        """`load_batch` may return a collated batch, so it is called again with the substitutes' indices."""

        def load_sample(index: Any) -> Any:
            return _require_samples(load_batch([index]))

        failures: dict[int, _Failure] = {}
        for attempt in range(1, _MAX_BATCH_ATTEMPTS + 1):
            try:
                batch = _require_samples(load_batch(indices))
                break
            except Exception:
                if attempt == _MAX_BATCH_ATTEMPTS:
                    raise  # The samples load separately, so the error concerns the batch.
            new_failures = list(_iter_failures(load_sample, indices))
            if new_failures:
                substitute = self._find_substitute(load_sample, indices, new_failures)[0]
                indices = replace_indices(indices, {failure.offset: substitute for failure in new_failures})
                failures = {failure.offset: failure for failure in new_failures} | failures
        self._last_loaded_indices = indices
        return BatchWithFailures(batch, [failures[offset] for offset in sorted(failures)]) if failures else batch

    def _find_substitute(self, load: Callable[[Any], Any], indices: Any, failures: list[_Failure]) -> tuple[Any, Any]:
        """Return the index and the sample of the first candidate that loads."""
        failed_offsets = {failure.offset for failure in failures}
        loaded_indices = [indices[offset] for offset in range(len(indices)) if offset not in failed_offsets]
        self._last_loaded_indices = loaded_indices or self._last_loaded_indices
        for index in self._iter_candidates(failures[0].index):
            try:
                if (sample := load(index)) is not None:
                    self._last_loaded_indices = loaded_indices or [index]
                    return index, sample
            except Exception:
                continue
        raise RankwiseError(
            f"all {len(indices)} samples of a batch failed to load, and max_failed_samples found no sample that loads "
            f"to replace them. The last one, at index={failures[-1].index!r}, failed with {failures[-1].message}"
        ) from failures[-1].rebuild_error()

    def _iter_candidates(self, failed_index: Any) -> Iterator[Any]:
        indices = self._last_loaded_indices
        yield from (indices[offset] for offset in range(len(indices)))  # Iterating `indices` would apply its seeds.
        if isinstance(failed_index, Integral) and (size := get_reported_length(self.dataset)):
            yield from random.Random(0).sample(range(size), min(size, _MAX_PROBED_SAMPLES))


def _has_own_getitems(dataset: Any) -> bool:
    """A Subset only forwards to its parent's `__getitems__`, if there is one."""
    while getattr(getattr(dataset, "__getitems__", None), "__func__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _require_samples(batch: Any) -> Any:
    if batch is None or (type(batch) is list and (not batch or any(sample is None for sample in batch))):
        raise _create_none_error()
    return batch


def _create_none_error() -> ValueError:
    return ValueError("the dataset returned None")


def _iter_failures(load_sample: Callable[[Any], Any], indices: Iterable[Any]) -> Iterator[_Failure]:
    for offset, index in enumerate(indices):
        try:
            load_sample(index)
        except Exception as error:
            yield _create_failure(offset, index, error)


def _create_failure(offset: int, index: Any, error: Exception) -> _Failure:
    index = index.item() if getattr(index, "ndim", None) == 0 else index
    cls = RuntimeError if "<locals>" in type(error).__qualname__ else type(error)  # A local class cannot be pickled.
    wrapper = ExceptionWrapper((cls, error, error.__traceback__), f"while loading the sample at index={index!r}")
    return _Failure(offset, index, "".join(traceback.format_exception_only(error)).strip(), wrapper)


def collate_with_failures(collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    if type(samples) is BatchWithFailures:
        return samples._replace(batch=collate_fn(samples.batch))
    return collate_fn(samples)


def initialize_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make `get_worker_info().dataset` the user's dataset. torch's fetcher keeps its own reference to the wrapper."""
    worker_info: Any = get_worker_info()
    object.__setattr__(worker_info, "dataset", worker_info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def validate_max_failed_samples(value: Any, loader: Any, *, uses_torch_iterator: bool) -> int:
    max_failed_samples = validate_integer("max_failed_samples", value, minimum=0)
    if max_failed_samples and not uses_torch_iterator:
        raise ValueError(
            f"max_failed_samples={max_failed_samples} needs torch's iterator, but {type(loader).__name__} has its own. "
            "Pass its dataset, sampler and collate_fn to rankwise.DataLoader."
        )
    return max_failed_samples


def record_failures(failures: list[_Failure], batch_log: BatchLog, batch_index: int, max_failed_samples: int) -> None:
    """A sample that was padding already is not counted, since it repeats one that is counted at its own position."""
    mask = batch_log.get_mask(batch_index)
    failures = [failure for failure in failures if mask[failure.offset]]
    for failure in failures:
        logging.getLogger("rankwise").warning(
            "the sample at index=%r failed to load: %s", failure.index, failure.message
        )
    batch_log.add_failures(batch_index, {each.offset: FailedSample(each.index, each.message) for each in failures})
    if failures and len(batch_log.failed_samples) > max_failed_samples:
        raise RankwiseError(
            f"{len(batch_log.failed_samples)} samples failed to load on this rank in this epoch, but "
            f"max_failed_samples={max_failed_samples}. The last one, at index={failures[-1].index!r}, failed with "
            f"{failures[-1].message}. loader.failed_samples lists them; repair them, or increase max_failed_samples."
        ) from failures[-1].rebuild_error()
