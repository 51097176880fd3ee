"""Load and hash a few samples, to test whether an index refers to the same sample on every rank."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ..sampler_state.digest import compute_digest
from ..utils.checksums import compute_checksum
from ..utils.hashing import hash_values
from .traces import SampleChecksums

_SAMPLE_COUNT = 8
_MAX_SEQUENCE_FIELDS = 16  # A longer list or tuple is hashed as one field.


def compute_sample_checksums(dataset: Any, seed_global_rngs: Callable[[int], None], timeout: float) -> SampleChecksums:
    """Hash the fields of evenly spaced samples. Subsets are unwrapped, as they are for the recorded indices."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    checksums = SampleChecksums(load_error=f"loading {_SAMPLE_COUNT} samples took more than {timeout:g} s")

    def hash_sample(index: int) -> dict[str, int]:
        seed_global_rngs(0)
        return dict(_iter_field_checksums(dataset[index], f"dataset[{index}]"))

    def hash_samples() -> None:
        try:
            indices = np.linspace(0, len(dataset) - 1, min(_SAMPLE_COUNT, len(dataset))).astype(int)
            for index in np.unique(indices).tolist():
                # Drop the fields that differ between two loads: they depend on the dataset's own RNG.
                checksums.by_index[index] = dict(hash_sample(index).items() & hash_sample(index).items())
            checksums.load_error = None
        except Exception as error:
            checksums.load_error = f"{type(error).__name__}: {error}"

    thread = threading.Thread(target=hash_samples, daemon=True)
    thread.start()
    thread.join(timeout)
    return SampleChecksums(dict(checksums.by_index), checksums.load_error)  # A copy: the thread may still run.


def collate_sample_ids(samples: list[Any]) -> torch.Tensor:
    """A collate_fn that identifies each sample of an iterable dataset by its contents."""
    return torch.tensor([hash_values(sorted(_iter_field_checksums(sample, ""))) >> 1 for sample in samples])


def convert_to_sample_id(sample: Any) -> torch.Tensor:
    """The same for batch_size=None."""
    return collate_sample_ids([sample])


def _iter_field_checksums(value: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, Mapping) or (isinstance(value, (list, tuple)) and len(value) <= _MAX_SEQUENCE_FIELDS):
        for key, field in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_field_checksums(field, f"{path}[{key!r}]")
    elif isinstance(value, torch.Tensor):
        yield path, compute_digest(value)
    elif hasattr(value, "__array_interface__"):
        yield path, compute_digest(np.asarray(value))
    else:
        yield path, compute_checksum([value])
