"""The results that a rank has not committed yet."""

from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ResultsError
from ..index_stream import to_integer_array
from .columns import Column, flatten_results
from .result_file import FileContents, SampleTable, encode_structure
from .row_encoding import encode_rows

_MAX_BUFFERED_BYTES = 1 << 25
_ROW_OVERHEAD_BYTES = 64  # About the memory of a row's index, or of one bytes object.


@dataclass(frozen=True)
class _BufferedBatch:
    first_position: int
    indices: Any
    mask: NDArray[np.bool_]
    stop_row: int  # The number of rows in the buffer, up to and including this batch.


class ResultBuffer:
    """Holds copies on the CPU, so that the caller may overwrite or free a result."""

    def __init__(self, tree_spec: Any) -> None:
        """`tree_spec` is that of the committed results, or None if there are none."""
        self.tree_spec = tree_spec
        self._batches: list[_BufferedBatch] = []
        # As in FileContents. Only the rows of `_batches` are valid, so an interrupted add_batch has no effect.
        self._rows_by_column: dict[Column, Any] = {}
        self._byte_count = 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def is_full(self) -> bool:
        return self._byte_count >= _MAX_BUFFERED_BYTES

    def add_batch(
        self, result: Any, first_position: int, indices: Any, mask: NDArray[np.bool_], *, is_collated: bool
    ) -> None:
        """`mask` is false for the samples that failed to load. An error leaves the buffer unchanged."""
        try:
            batch_sizes = np.array([len(indices)])
            tree_spec, columns = flatten_results([result], batch_sizes, is_collated=is_collated, root_path="result")
            if self.tree_spec is None:
                encode_structure(tree_spec)  # An unsupported dict key must raise here, not at the commit.
            encoded_columns = [(column, _encode_column(column, rows)) for column, rows in columns.items()]
        except (TypeError, ValueError) as error:
            raise ResultsError(f"cannot write the result: {error}") from error
        if self.tree_spec is not None and tree_spec != self.tree_spec:
            raise ResultsError(
                f"cannot write the result: it has {tree_spec}, but the earlier results in output_directory have "
                f"{self.tree_spec}. All results must have the same structure, dtypes and row shapes; for rows of "
                "unequal shape pass lists. Give each job its own output_directory."
            )
        self.tree_spec = tree_spec
        start_row = self._batches[-1].stop_row if self._batches else 0
        for column, rows in encoded_columns:
            if column.is_dense:
                self._store_dense_rows(column, rows, start_row)
                self._byte_count += rows.nbytes
            else:
                self._rows_by_column.setdefault(column, [])[start_row:] = rows
                self._byte_count += sum(map(len, rows)) + _ROW_OVERHEAD_BYTES * len(rows)
        self._byte_count += _ROW_OVERHEAD_BYTES * len(indices)
        self._batches.append(_BufferedBatch(first_position, indices, mask, start_row + len(indices)))

    def _store_dense_rows(self, column: Column, rows: NDArray[np.uint8], start_row: int) -> None:
        """Allocate for a full buffer at once. The system provides only the pages that are written."""
        matrix, stop_row = self._rows_by_column.get(column, rows[:0]), start_row + len(rows)
        if stop_row > len(matrix):
            capacity = stop_row + _MAX_BUFFERED_BYTES // (rows.shape[1] + _ROW_OVERHEAD_BYTES)
            previous_rows, matrix = matrix[:start_row], np.empty((capacity, rows.shape[1]), np.uint8)
            matrix[:start_row] = previous_rows
            self._rows_by_column[column] = matrix
        matrix[start_row:stop_row] = rows

    def build_file_contents(self) -> FileContents:
        batches = self._batches
        mask = np.concatenate([batch.mask for batch in batches])
        sizes = np.array([len(batch.mask) for batch in batches])
        first_positions = np.array([batch.first_position for batch in batches], np.int64)
        positions = np.repeat(first_positions - (sizes.cumsum() - sizes), sizes) + np.arange(len(mask))
        try:
            indices = to_integer_array(list(chain.from_iterable(batch.indices for batch in batches)))
        except TypeError:
            indices = None
        rows_by_column: dict[Column, Any] = {}
        for column, rows in self._rows_by_column.items():
            if column.is_dense:
                rows_by_column[column] = rows[: len(mask)] if mask.all() else rows[: len(mask)][mask]
            else:
                rows_by_column[column] = list(compress(rows, mask.tolist()))
        samples, failed_samples = (
            SampleTable(positions[selection], None if indices is None else indices[selection])
            for selection in (mask, ~mask)
        )
        return FileContents(samples, failed_samples, self.tree_spec, rows_by_column)


def _encode_column(column: Column, rows: Any) -> Any:
    if column.is_dense:
        return column.view_rows_as_bytes(rows).cpu().numpy()
    # An array of strings or objects has no fixed row size. A row is stored as a slice, which keeps the dtype.
    return encode_rows(rows[:, None] if column.container_type == "array" else rows)
