"""View a tensor of any dtype as bytes, and back."""

import torch


def view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    is_contiguous = flat.stride(0) == 1
    return (flat if is_contiguous else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def view_as_dtype(data: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return (data.view(dtype) if data.numel() else data.to(dtype)).reshape(shape)
