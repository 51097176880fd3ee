"""Checksums of samples, in a time that does not depend on their size.

Saved states contain these checksums, so the results must never change.
"""

from typing import Any

import numpy as np
import torch

from ..utils.checksums import compute_checksum, get_attributes
from ..utils.validation import is_dense_tensor

_MAX_ELEMENTS = 32  # Read from each container, array or tensor.
_MAX_CHARACTERS = 2048
_MAX_DEPTH = 4


def compute_sample_checksum(samples: list[Any], initial_checksum: int = 0) -> int:
    """Extend `initial_checksum` by `samples`. The result does not depend on how they are split into lists."""
    return compute_checksum([repr(_summarize_value(sample, _MAX_DEPTH)) for sample in samples], initial_checksum)


def _summarize_value(value: Any, depth: int) -> Any:
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, (str, bytes)):
        data = value[:_MAX_CHARACTERS]
        return len(value), (data.encode(errors="surrogatepass") if isinstance(data, str) else data).hex()
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), _select_elements(value.reshape(-1)).tolist() if is_dense_tensor(value) else None
    if not depth:
        return None
    if hasattr(type(value), "__array_interface__"):  # Also a NumPy scalar or a PIL image.
        array = np.asarray(value)
        return array.shape, _summarize_value(_select_elements(array.reshape(-1)).tolist(), depth)
    if isinstance(value, (list, tuple)):
        return len(value), [_summarize_value(element, depth - 1) for element in _select_elements(value)]
    if callable(getattr(type(value), "items", None)):
        fields = {str(key): field for key, field in value.items()}
    else:  # Private attributes of a decoder or a file hold addresses and descriptors.
        fields = {name: field for name, field in get_attributes(value).items() if not name.startswith("_")}
    return [_summarize_value(fields[name], depth - 1) for name in sorted(fields)[:_MAX_ELEMENTS]]


def _select_elements(sequence: Any) -> Any:
    return sequence[:: len(sequence) // _MAX_ELEMENTS + 1]
