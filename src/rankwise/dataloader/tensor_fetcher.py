"""Fetches a batch from a TensorDataset with one indexing operation per tensor."""

from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset, default_collate

from ..index_stream import to_integer_array
from ..utils.validation import is_dense_tensor


class TensorFetcher:
    """Replaces both `dataset` and `default_collate`, and returns the same batches as they would."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Any) -> Any:
        dataset: Any = self._dataset
        row_indices = indices
        try:
            while type(dataset) is Subset:
                row_indices = _resolve_subset_indices(dataset.indices, row_indices)
                dataset = dataset.dataset
            index_tensor = torch.from_numpy(_to_index_array(row_indices))
            return [tensor.index_select(0, index_tensor) for tensor in dataset.tensors]
        except (TypeError, IndexError, OverflowError, RuntimeError):
            pass  # Fall back to torch's results and errors for negative indices, slices, masks and invalid indices.
        return default_collate([self._dataset[index] for index in indices])


def _resolve_subset_indices(subset_indices: Any, indices: Any) -> Any:
    """Convert `indices` into a Subset to indices into its parent dataset."""
    if isinstance(subset_indices, (np.ndarray, torch.Tensor)):
        return subset_indices[_to_index_array(indices)]
    return itemgetter(*indices)(subset_indices) if len(indices) > 1 else [subset_indices[indices[0]]]


def _to_index_array(indices: Any) -> NDArray[np.int64]:
    if type(indices[0]) is not int and not _is_scalar_index(indices[0]):
        raise TypeError("indices must be integer scalars")
    if isinstance(indices, (np.ndarray, torch.Tensor)):
        return np.asarray(indices).astype(np.int64)
    return to_integer_array(indices)


def _is_scalar_index(index: Any) -> bool:
    """Return whether `index` is a NumPy or torch scalar that selects one row.

    `operator.index` accepts more: a tensor with `ndim > 0` keeps its dimensions, and a uint8 tensor acts as a mask.
    """
    if type(index) is torch.Tensor:
        return index.ndim == 0 and index.dtype in (torch.int32, torch.int64)
    return isinstance(index, np.integer)


def identity_collate(batch: Any) -> Any:
    """Return `batch`. This is the `collate_fn` for a TensorFetcher, whose batches are already collated."""
    return batch


def supports_tensor_fetcher(dataset: Any) -> bool:
    """Return whether TensorFetcher supports `dataset`. Types must match exactly: a subclass may transform samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and all(map(_is_supported_tensor, dataset.tensors))


def _is_supported_tensor(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and is_dense_tensor(tensor)
    return is_dense and tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad
