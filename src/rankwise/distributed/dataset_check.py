"""Compare the datasets of two ranks by the checksums of evenly spaced rows of each column.

Different `Subset` indices and reordered rows are errors. Other differences can be valid, as with synthetic data or
rank-local paths. To tell the two apart, a rank searches its own column for the other rank's rows. That search runs
only after a mismatch, and stops early if the rows are not there.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import isqrt
from typing import Any, Literal, NamedTuple

import numpy as np

from ..utils.checksums import compute_checksum
from .dataset_columns import DatasetColumn, find_dataset_columns
from .row_checksums import RowChecksums, compute_row_checksums

# By column path: one checksum of a Subset's indices, or the column's length and its row checksums.
type DatasetFingerprint = dict[str, int | tuple[int, bytes]]

_MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS = 256, 2048
_SAMPLED_SUBSET_INDEX_COUNT = 1 << 14
_SEARCH_CHUNK_SIZE = 1 << 12
_MIN_REORDERED_ROWS = 8  # Fewer random values can be a permutation of each other by chance.
_MIN_EXPECTED_MATCHES = 8  # A search without a match stops once a permutation would have had this many.


class DatasetMismatch(NamedTuple):
    cause: Literal["subset", "order", "rows"]
    path: str


class DatasetCheck:
    """The comparison of one loader's dataset. It runs in the first iteration that trains or completes."""

    def __init__(self, find_dataset: Callable[[], Any]) -> None:
        self._find_dataset = find_dataset
        self.is_done = False
        self._mismatches: list[tuple[DatasetFingerprint, DatasetMismatch | None]] = []  # By remote fingerprint.

    def compute_fingerprint(self) -> DatasetFingerprint:
        return compute_dataset_fingerprint(self._find_dataset())

    def find_mismatch(
        self, local_fingerprint: DatasetFingerprint, remote_fingerprint: DatasetFingerprint
    ) -> DatasetMismatch | None:
        for fingerprint, mismatch in self._mismatches:
            if fingerprint == remote_fingerprint:
                return mismatch
        mismatch = find_dataset_mismatch(self._find_dataset(), local_fingerprint, remote_fingerprint)
        self._mismatches = [*self._mismatches[-2:], (remote_fingerprint, mismatch)]
        return mismatch


def compute_dataset_fingerprint(dataset: Any) -> DatasetFingerprint:
    fingerprint: DatasetFingerprint = {}
    for column in find_dataset_columns(dataset):
        with suppress(Exception):  # A subclass of an array or a tensor may not support slicing or conversion.
            fingerprint[column.path] = _compute_column_fingerprint(column)
    return fingerprint


def _compute_column_fingerprint(column: DatasetColumn) -> int | tuple[int, bytes]:
    values = column.values
    if column.is_subset_indices:
        indices = values[:: -(-len(values) // _SAMPLED_SUBSET_INDEX_COUNT) or 1]
        return compute_checksum(indices.tolist() if hasattr(indices, "tolist") else list(indices), len(values))
    # A search reads about `_MIN_EXPECTED_MATCHES * len(values) / sampled_count` rows, so a square root bounds both.
    sampled_count = min(max(isqrt(len(values)) * 2 // 3, _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
    row_indices = range(0, len(values), -(-len(values) // sampled_count) or 1)
    return len(values), compute_row_checksums(values, row_indices).tobytes()


def find_dataset_mismatch(
    dataset: Any, local_fingerprint: DatasetFingerprint, remote_fingerprint: DatasetFingerprint
) -> DatasetMismatch | None:
    """Classify the difference between two fingerprints. `dataset` is the local one, or None if it has been freed."""
    paths = [path for path, entry in local_fingerprint.items() if _are_different(entry, remote_fingerprint.get(path))]
    if not paths:
        return None
    for path in paths:
        if isinstance(local_fingerprint[path], int):
            return DatasetMismatch("subset", path)
    columns = {column.path: column.values for column in find_dataset_columns(dataset)}
    reordered_paths = []
    for path in paths:
        remote_entry = remote_fingerprint[path]
        assert isinstance(remote_entry, tuple)
        if remote_entry in local_fingerprint.values():  # A concatenation has its datasets in another order.
            is_reordered: bool | None = _has_distinct_rows(_get_checksums(remote_entry))
        else:
            is_reordered = _search_rows(columns.get(path, ()), _get_checksums(remote_entry))
        if is_reordered is None:
            return DatasetMismatch("rows", path)
        reordered_paths += [path] * is_reordered
    return DatasetMismatch("order", reordered_paths[0]) if reordered_paths else DatasetMismatch("rows", paths[0])


def _get_checksums(entry: tuple[int, bytes]) -> RowChecksums:
    return np.frombuffer(entry[1], np.uint64)


def _are_different(local_entry: int | tuple[int, bytes], remote_entry: int | tuple[int, bytes] | None) -> bool:
    if remote_entry is None or type(local_entry) is not type(remote_entry) or local_entry == remote_entry:
        return False
    if isinstance(local_entry, int) or isinstance(remote_entry, int) or local_entry[0] != remote_entry[0]:
        return True
    local_checksums, remote_checksums = _get_checksums(local_entry), _get_checksums(remote_entry)
    # Rows of different types are ignored: one rank has replaced a placeholder or a path with the loaded sample.
    have_same_type = local_checksums >> np.uint64(32) == remote_checksums >> np.uint64(32)
    return bool((have_same_type & (local_checksums != remote_checksums)).any())


def _has_distinct_rows(checksums: RowChecksums) -> bool:
    return len(np.unique(checksums)) > max(len(checksums) // 2, 1)


def _search_rows(column: Any, remote_checksums: RowChecksums) -> bool | None:
    """Return None if `column` lacks one of the remote rows, and otherwise whether that proves a permutation.

    It proves one only if most of those rows are unique. Labels, for example, occur in any column of labels.
    """
    expected_checksums = np.unique(remote_checksums[remote_checksums != 0])
    match_counts = np.zeros(len(expected_checksums), np.int64)
    if not _has_distinct_rows(remote_checksums):
        return False
    for indices in _iter_chunks(len(column)):
        checksums = compute_row_checksums(column, indices)
        candidates = np.searchsorted(expected_checksums, checksums).clip(max=len(expected_checksums) - 1)
        np.add.at(match_counts, candidates[expected_checksums[candidates] == checksums], 1)
        if not match_counts.any() and indices.stop * len(match_counts) >= _MIN_EXPECTED_MATCHES * len(column):
            return None
    if not match_counts.all():
        return None
    return bool(np.count_nonzero(match_counts == 1) >= max(0.75 * len(match_counts), _MIN_REORDERED_ROWS))


def _iter_chunks(row_count: int) -> Iterator[range]:
    for start in range(0, row_count, _SEARCH_CHUNK_SIZE):
        yield range(start, min(start + _SEARCH_CHUNK_SIZE, row_count))
