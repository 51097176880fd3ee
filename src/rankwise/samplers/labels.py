"""Conversion of class labels of any type to integer class ids."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..utils.validation import extract_column, reject_string

_MAX_CLASS_ID = 1 << 20  # Non-negative integer labels below this are their own class ids.


def encode_labels(labels: Any) -> NDArray[Any]:
    """Return an integer class id for each label. Equal labels have equal ids, and so do all missing labels."""
    reject_string("labels", labels, "one label per sample")
    labels = extract_column("labels", labels)
    if isinstance(labels, torch.Tensor):
        labels = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy(force=True)
    if isinstance(labels, np.ndarray) and labels.dtype.kind != "O":
        is_integer_vector = labels.ndim == 1 and labels.dtype.kind in "iu" and labels.size
        if is_integer_vector and 0 <= labels.min() <= labels.max() < _MAX_CLASS_ID:
            return labels.astype(np.intp)
        if labels.ndim == 1 or (labels == labels).all():  # np.unique does not merge rows that contain NaN.
            return np.unique(labels, return_inverse=True, axis=0 if labels.ndim > 1 else None)[1].ravel()
    class_ids: dict[Hashable, int] = {}
    try:
        return np.array([class_ids.setdefault(_to_key(label), len(class_ids)) for label in labels], np.intp)
    except (TypeError, ValueError) as error:
        raise TypeError(f"labels must be hashable, such as integers, strings or tuples ({error})") from None


def _to_key(label: Any) -> Any:
    """Return a value that hashes by content. Tensors hash by identity, and missing values differ from themselves."""
    if type(label) in (int, str):
        return label
    if isinstance(label, (torch.Tensor, np.ndarray, np.generic)):
        label = label.tolist()
    if isinstance(label, (tuple, list)):
        return tuple(map(_to_key, label))
    if isinstance(label, (frozenset, set)):
        return frozenset(map(_to_key, label))
    is_equal_to_itself = label == label  # pandas.NA propagates through comparisons.
    return label if isinstance(is_equal_to_itself, (bool, np.bool_)) and is_equal_to_itself else None
