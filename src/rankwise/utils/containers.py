"""Operations on nested containers of arrays and tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .checksums import SCALAR_TYPES, canonicalize_item
from .validation import is_dense_tensor


def copy_into(target: Any, source: Any) -> bool:
    """Replace the content of `target` with that of `source`. Return False if the types or shapes do not allow it."""
    if type(target) in (np.ndarray, torch.Tensor):
        if type(source) is not type(target) or (source.shape, source.dtype) != (target.shape, target.dtype):
            return False
        target[...] = source
    elif isinstance(target, list):
        target[:] = source
    elif isinstance(target, (dict, set)):
        target.clear()
        target.update(source)
    else:
        return False
    return True


def are_equal(first: Any, second: Any) -> bool:
    """Compare by content. Lists equal tuples, since JSON does not distinguish them."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        if {*map(type, first), *map(type, second)}.issubset(SCALAR_TYPES) and list(first) == list(second):
            return True
        return len(first) == len(second) and all(map(are_equal, first, second))
    if type(first) is type(second) is torch.Tensor and is_dense_tensor(first) and is_dense_tensor(second):
        return first.shape == second.shape and torch.equal(first, second.to(first.device))
    if type(first) is type(second) is np.ndarray and not first.dtype.hasobject:
        return np.array_equal(first, second)
    return bool(canonicalize_item(first) == canonicalize_item(second))
