"""Gather the results of all ranks, in order and without padding.

The ranks first exchange a header that describes their results or their error. So either all ranks raise, or all agree
on every collective that follows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import RanksDisagreeError, ResultsError
from ..utils.validation import validate_choice, validate_integer
from .batch_log import BatchPositions
from .collectives import ByteExchange
from .columns import Column, flatten_results, unflatten_results

_PER_BATCH_COLUMN = Column("results", "list")
_RESULTS_ADVICE = (
    "Pass gather a list with one entry for each batch of the last iteration, including padding. An entry that is a "
    "list must have one row for each sample; put several columns in a tuple. For other results, pass per='batch'."
)


@dataclass(frozen=True)
class GatherBatches:
    """The batches that the results belong to."""

    positions: BatchPositions
    stream_description: Any  # The iteration's epoch and checksum, which must be equal on all ranks.
    is_collated: bool  # The results are the loader's own batches.


@dataclass
class GatherPayload:
    """The part of a rank's results that is pickled. Only a rank that receives the results needs it."""

    positions: BatchPositions
    object_columns: dict[Column, Any]


@dataclass
class GatherHeader:
    """What every rank needs to know about a rank's results."""

    error_message: str | None = None
    has_padding: bool = False
    options: tuple[Any, ...] = ()
    stream_description: Any = None
    row_count: int = 0
    tree_spec: Any = None  # The structure of the results, with a Column at each leaf.
    payload: GatherPayload | None = None  # Without `dst` it is sent here, which saves a collective.
    payload_size: int = 0  # With `dst` it follows in this many bytes.


def gather_results(
    results: Any, find_batches: Callable[[], GatherBatches], group: Any, order: str, per: str, dst: Any = None
) -> Any:
    """Gather `results`, which has one entry for each batch. `group` is None if there is only one rank."""
    exchange = ByteExchange(group) if group else None
    local_error, has_padding = None, False
    try:
        batches = find_batches()
        has_padding = bool((batches.positions.slice_positions < 0).any())
        dst = _validate_dst(dst, group.size() if group else 1)
        header, payload, dense_columns = _split_results(results, batches, order, per)
        header.has_padding, header.options = has_padding, (order, per, dst)
        serialized_header, serialized_payload = _serialize_results(header, payload, dense_columns, exchange, dst)
    except Exception as error:
        local_error, header = error, GatherHeader(str(error), has_padding)
        serialized_header = exchange.serialize_object(header) if exchange else b""
    headers = [each or header for each in (exchange.all_gather_objects(serialized_header) if exchange else [None])]
    if isinstance(local_error, (torch.OutOfMemoryError, MemoryError)):
        raise local_error
    tree_spec = _validate_headers(headers)
    is_receiver = exchange is None or exchange.is_receiver(dst)
    if tree_spec is None:
        return [] if is_receiver else None
    payloads: list[Any] = [each.payload for each in headers]
    if exchange and dst is not None:
        payloads = exchange.gather_objects(serialized_payload, [each.payload_size for each in headers], dst)
        del serialized_payload
    payloads = [each or payload for each in payloads]
    stride, row_indices = max(each.row_count for each in headers), np.zeros(0, np.int64)
    if is_receiver:
        rank_positions = [each.positions for each in payloads]
        row_indices = _compute_row_indices(rank_positions, stride, sort_by_index=order == "dataset")

    def gather_column(column: Column) -> Any:
        if column.is_dense:
            return _gather_dense_column(column, dense_columns.pop(column, None), row_indices, stride, exchange, dst)
        rank_rows = [each.object_columns.get(column, []) for each in payloads]
        return _merge_object_column(column, rank_rows, row_indices, stride) if is_receiver else None

    gathered = unflatten_results(tree_spec, gather_column)
    return gathered if is_receiver else None


def _validate_dst(dst: Any, world_size: int) -> int | None:
    if dst is None:
        return None
    rank = validate_integer("dst", dst)
    if not 0 <= rank < world_size:
        raise ValueError(f"dst must be None or a rank of the loader, from 0 to {world_size - 1}, but got {rank}")
    return rank


def _split_results(
    results: Any, batches: GatherBatches, order: str, per: str
) -> tuple[GatherHeader, GatherPayload, dict[Column, Any]]:
    """Return this rank's header and payload, and its dense columns, which are sent as bytes."""
    options = validate_choice("order", order, ("stream", "dataset")), validate_choice("per", per, ("sample", "batch"))
    if options == ("dataset", "batch"):
        raise ValueError("order='dataset' sorts samples, so it cannot be combined with per='batch'")
    positions = batches.positions
    if not isinstance(results, Sequence) or len(results) != len(positions.batch_sizes):
        actual = f"{len(results)} entries" if isinstance(results, Sequence) else f"a {type(results).__name__}"
        raise ValueError(f"the loader yielded {len(positions.batch_sizes)} batches, but got {actual}")
    if order == "dataset" and positions.indices is None:
        raise ValueError("order='dataset' needs integer indices, but the sampler yields other keys")
    tree_spec: Any
    if per == "batch":
        tree_spec, columns = _PER_BATCH_COLUMN, {_PER_BATCH_COLUMN: list(results)}
        positions = _collapse_batches(positions)
    else:
        tree_spec, columns = flatten_results(results, positions.batch_sizes, is_collated=batches.is_collated)
    object_columns = {column: rows for column, rows in columns.items() if not column.is_dense}
    dense_columns = {column: rows for column, rows in columns.items() if column.is_dense}
    row_count = int(positions.batch_sizes.sum())
    header = GatherHeader(stream_description=batches.stream_description, row_count=row_count, tree_spec=tree_spec)
    return header, GatherPayload(positions, object_columns), dense_columns


def _serialize_results(
    header: GatherHeader,
    payload: GatherPayload,
    dense_columns: dict[Column, Any],
    exchange: ByteExchange | None,
    dst: int | None,
) -> tuple[bytes, bytes]:
    """Return the serialized header, and the serialized payload if it is sent separately."""
    if exchange is None:
        return b"", b""
    for tensor in filter(torch.is_tensor, dense_columns.values()):
        exchange.record_device(tensor.device)
    if dst is None:
        return exchange.serialize_object(replace(header, payload=payload)), b""
    serialized_payload = exchange.serialize_object(None if exchange.is_receiver(dst) else payload)
    header.payload_size = len(serialized_payload)
    return exchange.serialize_object(header), serialized_payload


def _collapse_batches(batch_positions: BatchPositions) -> BatchPositions:
    """Return positions in which each batch counts as one sample."""
    batch_sizes, positions = batch_positions.batch_sizes, batch_positions.slice_positions
    if len(positions) != len(batch_sizes):
        starts = batch_sizes.cumsum() - batch_sizes
        if ((np.minimum.reduceat(positions, starts) < 0) & (np.maximum.reduceat(positions, starts) >= 0)).any():
            raise ValueError(
                "a batch is partly padding, which per='batch' cannot remove; pass tail='uneven', "
                "or per='sample' if samples failed to load"
            )
        positions = positions[starts]
    ones = np.ones_like(batch_sizes)
    return BatchPositions(ones, ones, positions, None)


def _validate_headers(headers: list[GatherHeader]) -> Any:
    """Raise unless the headers are compatible. Return the common tree spec, or None if no rank has results."""
    for rank, header in enumerate(headers):
        if header.error_message is not None:
            error = ResultsError(f"cannot gather: on rank {rank}, {header.error_message}. {_RESULTS_ADVICE}")
            error.has_padding = any(each.has_padding for each in headers)
            raise error
    for rank, header in enumerate(headers):
        if header.options != headers[0].options:
            raise ResultsError(
                f"cannot gather: (order, per, dst) is {headers[0].options} on rank 0, but {header.options} on rank "
                f"{rank}. Pass the same values on every rank."
            )
        if header.stream_description != headers[0].stream_description:
            raise RanksDisagreeError(
                f"cannot gather: the iteration is {headers[0].stream_description} on rank 0, but "
                f"{header.stream_description} on rank {rank}. Every rank must iterate the loader the same number of "
                "times, or call set_epoch with the same value before each iteration."
            )
    tree_specs = [(rank, header.tree_spec) for rank, header in enumerate(headers) if header.tree_spec is not None]
    if not tree_specs:
        return None
    first_rank, first_spec = tree_specs[0]
    for rank, tree_spec in tree_specs:
        if tree_spec != first_spec:
            raise ResultsError(
                f"cannot gather: rank {first_rank} has {first_spec}, but rank {rank} has {tree_spec}. "
                "Every rank must pass the same structure, dtypes and row shapes; for rows of unequal shape pass lists."
            )
    return first_spec


def _compute_row_indices(rank_positions: list[BatchPositions], stride: int, *, sort_by_index: bool) -> NDArray[Any]:
    """Return the row of each sample in output order, where the rows of a rank start at `rank * stride`."""
    sizes = np.concatenate([each.slice_sizes for each in rank_positions])
    positions = np.concatenate([each.slice_positions for each in rank_positions])
    starts = np.concatenate(
        [rank * stride + each.slice_sizes.cumsum() - each.slice_sizes for rank, each in enumerate(rank_positions)]
    )
    order = positions.argsort(kind="stable")[np.count_nonzero(positions < 0) :]
    starts, sizes = starts[order], sizes[order]
    row_indices = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    row_indices += np.arange(len(row_indices))
    if not sort_by_index:
        return row_indices
    indices = np.concatenate([np.resize(each.indices, stride) for each in rank_positions])  # type: ignore[arg-type]
    return np.asarray(row_indices[indices[row_indices].argsort(kind="stable")])


def _merge_object_column(column: Column, rank_rows: list[Any], row_indices: NDArray[Any], stride: int) -> Any:
    row_counts = np.array([len(rows) for rows in rank_rows])
    rank_offsets = np.arange(len(rank_rows)) * stride - (row_counts.cumsum() - row_counts)
    row_indices = row_indices - rank_offsets[row_indices // max(stride, 1)]
    if column.container_type == "array":
        return np.concatenate([rows for rows in rank_rows if len(rows)])[row_indices]
    return np.fromiter(chain.from_iterable(rank_rows), object, row_counts.sum())[row_indices].tolist()


def _gather_dense_column(
    column: Column, rows: Any, row_indices: NDArray[Any], stride: int, exchange: ByteExchange | None, dst: int | None
) -> Any:
    """Gather this rank's `rows` as bytes, because no backend supports every dtype."""
    if exchange is None:
        if column.container_type == "array":
            return rows.take(row_indices, axis=0)
        return rows.index_select(0, torch.from_numpy(row_indices).to(rows.device))
    if rows is None:
        local_bytes = torch.empty((0, 0), dtype=torch.uint8, device=exchange.get_local_device(column.device))
    else:
        local_bytes = column.view_rows_as_bytes(rows)
    # Each chunk is copied straight to its rows of the output. Padding goes to one extra row.
    output = local_bytes.new_empty((len(row_indices) + 1, column.row_bytes))
    output_indices = np.full((exchange.group.size() * exchange.is_receiver(dst), stride), len(row_indices))
    output_indices.ravel()[row_indices] = np.arange(len(row_indices))
    for row_slice, byte_slice, chunk in exchange.iter_gathered_chunks(local_bytes, (stride, column.row_bytes), dst):
        _copy_rows(output[:, byte_slice], output_indices[:, row_slice].ravel(), chunk.flatten(0, 1).to(output.device))
    return column.view_bytes_as_rows(output[:-1])


def _copy_rows(output: torch.Tensor, output_indices: NDArray[Any], rows: torch.Tensor) -> None:
    if output.is_cpu:  # NumPy copies whole rows, and torch single bytes.
        output.numpy()[output_indices] = np.from_dlpack(rows)  # After `rows.numpy()` its storage could not be freed.
    else:
        output.index_copy_(0, torch.from_numpy(output_indices).to(output.device), rows)
