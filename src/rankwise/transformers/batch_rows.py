"""Excludes the padding rows of a collated batch from its loss."""

from collections.abc import Mapping
from typing import Any

import torch

from ..errors import RankwiseError

_IGNORED_LABEL = -100
_LABEL_KEYS = ("labels", "shift_labels")


def exclude_padding(batch: Any, mask: torch.Tensor) -> Any:
    """Return `batch` with no loss from the rows at which `mask` is false. At least one row must remain."""
    if has_token_labels(batch, len(mask)):
        return ignore_labels(batch, mask)
    return select_rows(batch, mask.nonzero().flatten().tolist(), len(mask), path="the batch")


def has_token_labels(batch: Any, row_count: int) -> bool:
    """Return whether `batch` has one integer label for each token, for which every loss ignores the value -100."""
    if not isinstance(batch, Mapping):
        return False
    labels, input_ids = batch.get("labels"), batch.get("input_ids")
    if not (isinstance(labels, torch.Tensor) and isinstance(input_ids, torch.Tensor)):
        return False
    return (
        labels.dtype == torch.int64 and labels.ndim > 1 and labels.shape == input_ids.shape and len(labels) == row_count
    )


def ignore_labels(batch: Any, mask: torch.Tensor | None = None) -> Any:
    """Return a copy of `batch` whose labels are -100 in the rows at which `mask` is false, or by default in all."""
    if not isinstance(batch, Mapping):
        return batch
    batch = dict(batch)
    for key in _LABEL_KEYS:
        if isinstance(labels := batch.get(key), torch.Tensor):
            batch[key] = torch.full_like(labels, _IGNORED_LABEL, dtype=torch.int64)
            if mask is not None:
                batch[key][mask] = labels[mask]
    return batch


def select_rows(value: Any, indices: list[int], row_count: int, path: str | None = None) -> Any:
    """Select `indices` from each tensor and list in `value` that has `row_count` rows.

    A tensor with another number of rows raises an error if `path` names `value`, and is otherwise left unchanged.
    """
    if isinstance(value, Mapping):
        return {key: select_rows(value[key], indices, row_count, path and f"{path}[{key!r}]") for key in value}
    if isinstance(value, tuple):
        return tuple(select_rows(member, indices, row_count, path) for member in value)
    if isinstance(value, list) and len(value) == row_count:
        return [value[index] for index in indices]
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    if len(value) == row_count:
        return value[indices]
    if path:
        raise RankwiseError(
            f"a batch of {row_count} samples contains padding from tail='fill' or max_failed_samples, which cannot be "
            f"removed because {path} has {len(value)} rows. Omit that option, or use a data collator that returns one "
            "row for each sample."
        )
    return value
