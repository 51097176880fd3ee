"""One committed file of results, in the safetensors format. docs/inference.md describes its contents."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..errors import RankwiseError
from ..utils.tensor_bytes import view_as_bytes, view_as_dtype
from .columns import Column, unflatten_results
from .row_encoding import decode_value, encode_value, format_torch_dtype, parse_torch_dtype

# Columns of other dtypes are stored as uint8, since not every release of safetensors has them.
_NATIVE_DTYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class SampleTable(NamedTuple):
    positions: NDArray[np.int64]
    indices: NDArray[np.int64] | None  # None if a dataset key is not an integer.


@dataclass(frozen=True)
class FileContents:
    samples: SampleTable  # One for each row.
    failed_samples: SampleTable  # These have no row.
    tree_spec: Any
    rows_by_column: dict[Column, Any]  # A uint8 matrix for a dense column, and otherwise a list of encoded rows.


def encode_structure(tree_spec: Any) -> bytes:
    return encode_value(unflatten_results(tree_spec, attrgetter("path")))


def write_result_file(path: Path, job_id: str, contents: FileContents) -> None:
    tensors = {"structure": _join_bytes([encode_structure(contents.tree_spec)])}
    for prefix, table in (("", contents.samples), ("failed_", contents.failed_samples)):
        arrays = table._asdict().items()
        tensors |= {prefix + name: torch.from_numpy(array) for name, array in arrays if array is not None}
    for column, rows in contents.rows_by_column.items():
        if column.is_dense:
            tensors[column.path] = _view_as_native_dtype(column, torch.from_numpy(rows))
        else:
            tensors[column.path] = _join_bytes(rows)
            tensors[f"{column.path}.offsets"] = torch.from_numpy(np.cumsum([0, *map(len, rows)], dtype=np.int64))
    description = json.dumps(
        {
            "job_id": job_id,
            "columns": {column.path: _describe_column(column) for column in contents.rows_by_column},
            "checksums": {name: zlib.crc32(view_as_bytes(tensor).numpy().data) for name, tensor in tensors.items()},
        }
    )
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"rankwise": description, "checksum": str(zlib.crc32(description.encode()))})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    with suppress(OSError):  # safetensors ignores the umask, and makes the file private. Not all mounts have modes.
        path.chmod(default_mode)


def _join_bytes(chunks: list[bytes]) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray().join(chunks), np.uint8))


def _view_as_native_dtype(column: Column, data: torch.Tensor) -> torch.Tensor:
    """Other programs can then read the column with safetensors alone."""
    dtype_name = format_torch_dtype(column.dtype) if column.container_type == "tensor" else str(column.dtype)
    if dtype_name not in _NATIVE_DTYPE_NAMES:
        return data
    return view_as_dtype(data.view(-1), parse_torch_dtype(dtype_name), (data.shape[0], *column.shape))


def _describe_column(column: Column) -> dict[str, Any]:
    dtype_name = None
    if column.is_dense:
        dtype_name = format_torch_dtype(column.dtype) if column.container_type == "tensor" else column.dtype.str
    return {"container": column.container_type, "dtype": dtype_name, "shape": column.shape}


def _parse_column(path: str, description: dict[str, Any]) -> Column:
    container_type, dtype = description["container"], description["dtype"]
    if dtype is not None:
        dtype = parse_torch_dtype(dtype) if container_type == "tensor" else np.dtype(dtype)
    return Column(path, container_type, dtype, tuple(description["shape"]))


class ResultFile:
    """An open file. Its tensors are memory-mapped."""

    def __init__(self, handle: Any, *, verifies_checksums: bool) -> None:
        self._handle, self._verifies_checksums = handle, verifies_checksums
        metadata = handle.metadata()
        if str(zlib.crc32(metadata["rankwise"].encode())) != metadata["checksum"]:
            raise ValueError("its metadata has a wrong checksum")
        self._description = json.loads(metadata["rankwise"])
        self.job_id: str = self._description["job_id"]

    def _read_bytes(self, name: str) -> NDArray[np.uint8]:
        data: NDArray[np.uint8] = view_as_bytes(self._handle.get_tensor(name)).numpy()
        if self._verifies_checksums and zlib.crc32(data.data) != self._description["checksums"][name]:
            raise ValueError(f"{name} has a wrong checksum")
        return data

    def _read_integers(self, name: str) -> NDArray[np.int64]:
        return self._read_bytes(name).copy().view(np.int64)

    def read_samples(self, *, is_failed: bool = False) -> SampleTable:
        prefix = "failed_" if is_failed else ""
        has_indices = f"{prefix}indices" in self._description["checksums"]
        indices = self._read_integers(f"{prefix}indices") if has_indices else None
        return SampleTable(self._read_integers(f"{prefix}positions"), indices)

    def read_tree_spec(self) -> Any:
        structure, columns = decode_value(self._read_bytes("structure").data), self._description["columns"]
        return unflatten_results(structure, lambda path: _parse_column(path, columns[path]))

    def read_rows(self, column: Column, row_indices: NDArray[Any]) -> Any:
        """Return a uint8 matrix for a dense column, and otherwise a vector of objects."""
        data = self._read_bytes(column.path)
        if column.is_dense:
            [row_count] = self._handle.get_slice("positions").get_shape()
            return data.reshape(row_count, column.row_bytes).take(row_indices, axis=0)
        offsets, buffer = self._read_bytes(f"{column.path}.offsets").view(np.int64), data.data
        bounds = zip(offsets[row_indices].tolist(), offsets[row_indices + 1].tolist(), strict=True)
        return np.fromiter((decode_value(buffer[start:stop]) for start, stop in bounds), object, len(row_indices))


@contextmanager
def open_result_file(path: Path, job_id: str, *, verifies_checksums: bool = True) -> Iterator[ResultFile]:
    """Raise a RankwiseError for a file of another job, and for any damage that is found while it is open."""
    try:
        with safe_open(path, framework="pt", device="cpu") as handle:
            file = ResultFile(handle, verifies_checksums=verifies_checksums)
            if file.job_id != job_id:
                raise RankwiseError(
                    f"{path} was written by another job: its job_id is {file.job_id}, but the manifest has {job_id}. "
                    "Move the file out of the directory."
                )
            yield file
    except OSError as error:
        raise RankwiseError(f"cannot read {path}: {error}") from error
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise RankwiseError(
            f"{path} is damaged ({type(error).__name__}: {error}). Delete it and run the job again, which then "
            "computes only that file's results."
        ) from error
