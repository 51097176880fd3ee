"""Lets `torch.load(weights_only=True)`, which the frameworks use, read the NumPy values in a sampler's own state."""

import numpy as np
import torch


def allow_numpy_unpickling() -> None:
    """Call this before each load: a `torch.serialization.safe_globals` context removes its entries when it exits."""
    constructors = [value.__reduce__()[0] for value in (np.zeros(0), np.float64(0))]  # NumPy does not export them.
    dtype_classes = {type(np.dtype(type_code)) for type_code in np.typecodes["All"]}
    torch.serialization.add_safe_globals([np.ndarray, np.dtype, *constructors, *dtype_classes])  # type: ignore[list-item]
