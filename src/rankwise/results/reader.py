"""Read the results that a ResultWriter has committed. This needs no process group."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import RankwiseError
from ..utils.validation import validate_choice, validate_integer
from .columns import Column, unflatten_results
from .result_directory import MANIFEST_NAME, ResultDirectory, require_equal_tree_specs
from .result_file import open_result_file

_MISSING_ROW, _FAILED_ROW = -2, -1
_MAX_LISTED_VALUES = 8


def read_results(output_directory: str | os.PathLike[str], order: str = "stream", *, skip_failed: bool = False) -> Any:
    """Return one row for each sample, in the structure that was written. ResultReader describes the arguments."""
    return ResultReader(output_directory, order, skip_failed=skip_failed)[:]


class ResultReader:
    """Reads slices of the results, for an output that does not fit in memory.

        for results in ResultReader(output_directory).iter_batches(65536):

    The rows are in the sampler's order, or with `order="dataset"` sorted by index. Raises if a sample has no result.
    `skip_failed=True` omits the samples that failed to load; `indices` then tells which sample a row belongs to.
    """

    def __init__(
        self, output_directory: str | os.PathLike[str], order: str = "stream", *, skip_failed: bool = False
    ) -> None:
        validate_choice("order", order, ("stream", "dataset"))
        directory = ResultDirectory(output_directory)
        if (manifest := directory.read_manifest()) is None:
            raise RankwiseError(
                f"the results are incomplete: output_directory={str(directory.path)!r} has no {MANIFEST_NAME}, so no "
                "ResultWriter has started there. Check the path, or run the job."
            )
        self._job_id, self._paths = manifest.job_id, directory.list_result_files()
        self._verified_file_indices: set[int] = set()
        self._tree_spec: Any = None
        self._file_starts = [0]  # Rows are numbered over the concatenated files.
        row_numbers, indices = self._locate_rows(manifest.sample_count)
        _require_complete(directory, row_numbers)
        is_failed = row_numbers == _FAILED_ROW
        if is_failed.any() and not skip_failed:
            raise _create_failed_samples_error(directory, is_failed, indices)
        if order == "dataset" and indices is None:
            raise ValueError("order='dataset' needs integer indices, but the sampler yielded other keys")
        positions = np.flatnonzero(~is_failed)
        if order == "dataset" and indices is not None:
            positions = positions[indices[positions].argsort(kind="stable")]
        self._row_numbers = row_numbers[positions]
        # The dataset index of each row, and of each failed sample. None if the sampler yielded other keys.
        self.indices: NDArray[np.int64] | None = None if indices is None else indices[positions]
        self.failed_indices: NDArray[np.int64] | None = None if indices is None else np.sort(indices[is_failed])

    def _locate_rows(self, sample_count: int) -> tuple[NDArray[np.int64], NDArray[np.int64] | None]:
        """Return the row number and the index at each position. Of two rows for one position, one is ignored."""
        row_numbers = np.full(sample_count, _MISSING_ROW)
        indices: NDArray[np.int64] | None = np.zeros(sample_count, np.int64)
        for path in self._paths:
            with open_result_file(path, self._job_id) as file:
                samples, failed_samples = file.read_samples(), file.read_samples(is_failed=True)
                tree_spec = file.read_tree_spec()
                row_numbers[samples.positions] = self._file_starts[-1] + np.arange(len(samples.positions))
                np.maximum.at(row_numbers, failed_samples.positions, _FAILED_ROW)
                for table in (samples, failed_samples):
                    if indices is None or table.indices is None:
                        indices = None
                    else:
                        indices[table.positions] = table.indices
            self._tree_spec = tree_spec if self._tree_spec is None else self._tree_spec
            require_equal_tree_specs((self._paths[0], self._tree_spec), (path, tree_spec))
            self._file_starts.append(self._file_starts[-1] + len(samples.positions))
        return row_numbers, indices

    def __len__(self) -> int:
        return len(self._row_numbers)

    def __getitem__(self, rows: Any) -> Any:
        """Return the results of a slice or a sequence of row numbers."""
        row_numbers = self._row_numbers[rows.numpy() if isinstance(rows, torch.Tensor) else rows]
        if row_numbers.ndim != 1:
            raise TypeError(
                f"a ResultReader takes a slice or a sequence of row numbers, but got {rows!r:.60}; "
                "use reader[i : i + 1] for one row, or iter_batches for all"
            )
        if self._tree_spec is None:
            return []
        outputs: dict[Column, NDArray[Any]] = {}

        def allocate_output(column: Column) -> None:
            row_shape, dtype = ((column.row_bytes,), np.uint8) if column.is_dense else ((), np.object_)
            outputs[column] = np.empty((len(row_numbers), *row_shape), dtype)

        unflatten_results(self._tree_spec, allocate_output)
        output_indices = row_numbers.argsort(kind="stable")
        bounds = np.searchsorted(row_numbers[output_indices], self._file_starts)
        for file_index in np.flatnonzero(np.diff(bounds)).tolist():
            targets = output_indices[bounds[file_index] : bounds[file_index + 1]]
            file_rows = row_numbers[targets] - self._file_starts[file_index]
            is_verified = file_index in self._verified_file_indices
            with open_result_file(self._paths[file_index], self._job_id, verifies_checksums=not is_verified) as file:
                for column, output in outputs.items():
                    output[targets] = file.read_rows(column, file_rows)
            self._verified_file_indices.add(file_index)
        return unflatten_results(self._tree_spec, lambda column: _convert_output(column, outputs[column]))

    def iter_batches(self, batch_size: int) -> Iterator[Any]:
        """Yield the results in order, `batch_size` rows at a time."""
        batch_size = validate_integer("batch_size", batch_size, minimum=1)
        return (self[start : start + batch_size] for start in range(0, len(self), batch_size))


def _convert_output(column: Column, output: NDArray[Any]) -> Any:
    if column.is_dense:
        return column.view_bytes_as_rows(torch.from_numpy(output))
    if column.container_type == "array":
        return np.concatenate(output.tolist()) if len(output) else np.empty((0, *column.shape), object)
    return output.tolist()


def _require_complete(directory: ResultDirectory, row_numbers: NDArray[Any]) -> None:
    if (is_missing := row_numbers == _MISSING_ROW).any():
        edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False))
        ranges = edges.reshape(-1, 2)[: _MAX_LISTED_VALUES + 1].tolist()
        labels = [f"{start}" if start + 1 == stop else f"{start} to {stop - 1}" for start, stop in ranges]
        raise RankwiseError(
            f"the results in {directory.path} are incomplete: {is_missing.sum():,} of {len(is_missing):,} samples have "
            f"no result, at positions {_format_values(labels)} of the sampler's order. Run the job again to compute "
            "them. If other ranks are still writing, call torch.distributed.barrier() after the `with` block."
        )


def _create_failed_samples_error(
    directory: ResultDirectory, is_failed: NDArray[Any], indices: NDArray[Any] | None
) -> RankwiseError:
    name, values = ("positions", np.flatnonzero(is_failed)) if indices is None else ("indices", indices[is_failed])
    return RankwiseError(
        f"the results in {directory.path} are incomplete: {len(values):,} of {len(is_failed):,} samples failed to "
        f"load, at {name} {_format_values(np.sort(values))}. Pass skip_failed=True to read the others; "
        "ResultReader.indices then has each row's index. Or repair them, and run the job with retry_failed=True."
    )


def _format_values(values: Any) -> str:
    return ", ".join(map(str, values[:_MAX_LISTED_VALUES])) + (", ..." if len(values) > _MAX_LISTED_VALUES else "")
