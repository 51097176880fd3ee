"""Makes a worker stack tensors directly into a shared buffer, which saves a copy and its page faults."""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from ..utils.validation import is_dense_tensor
from .buffer_pool import BufferPool

_MIN_STACKED_BYTES_PER_CALL = 1 << 18  # Copying this much costs several times more than intercepting one torch call.
_worker_pool: BufferPool | None = None  # Set in worker processes only.


def install_tensor_collation(pool: BufferPool) -> None:
    """`default_collate_fn_map` is torch's documented extension point. An entry of the user's is left in place."""
    global _worker_pool
    _worker_pool = pool
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _collate_tensors


def _collate_tensors(tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """As in torch's workers, the output is contiguous and has the dtype of the first tensor."""
    if _is_plain_tensor(tensors[0]):
        return torch.stack(tensors, out=_allocate_output(tensors))  # type: ignore[arg-type]
    return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and is_dense_tensor(value)


def _allocate_output(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    shape, size = (len(tensors), *first.shape), len(tensors) * first.nbytes
    memory = _worker_pool.allocate_bytes(size) if _worker_pool and size else None
    return first.new_empty(shape) if memory is None else torch.frombuffer(memory, dtype=first.dtype).resize_(shape)


class BufferedCollate:
    """Wraps a custom `collate_fn`, whose large results of `torch.stack` are then written into the buffer.

    That intercepts every torch call of `collate_fn`, so it stops at the first batch for which it saves no time.
    """

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn, self._intercepts_calls = collate_fn, True

    def __call__(self, samples: Any) -> Any:
        if not (self._intercepts_calls and _worker_pool):
            return self._collate_fn(samples)
        mode = _StackInterceptor()
        with mode:
            batch = self._collate_fn(samples)
        self._intercepts_calls = mode.stacked_bytes > mode.call_count * _MIN_STACKED_BYTES_PER_CALL
        return batch


class _StackInterceptor(TorchFunctionMode):
    call_count = stacked_bytes = 0

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.call_count += 1
        is_first_dimension = func is torch.stack and args[1:] in ((), (0,)) and kwargs in (None, {}, {"dim": 0})
        if not (is_first_dimension and args and _is_large_contiguous_stack(args[0])):
            return func(*args, **(kwargs or {}))
        output = _allocate_output(args[0])
        self.stacked_bytes += output.nbytes
        return torch.stack(args[0], out=output)


def _is_large_contiguous_stack(tensors: Sequence[Any]) -> bool:
    """Otherwise `torch.stack` may promote the dtype, choose another memory format or record a gradient."""
    if not (tensors and all(map(_is_plain_tensor, tensors))):
        return False
    first = tensors[0]
    if len(tensors) * first.nbytes < _MIN_STACKED_BYTES_PER_CALL:
        return False
    expected = first.dtype, torch.empty(first.shape, device="meta").stride(), False
    return all((tensor.dtype, tensor.stride(), tensor.requires_grad) == expected for tensor in tensors)
