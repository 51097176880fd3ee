"""Forwarding of `set_epoch(epoch)` on a sampler or an iterable dataset to the loader that owns it.

The hook is a descriptor on the class, because users copy and save an instance's __dict__.
"""

import functools
import inspect
import operator
from types import MethodType
from typing import Any, Protocol
from weakref import WeakValueDictionary


class SetEpochReceiver(Protocol):
    def receive_set_epoch(self, sampler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return False to let the call proceed to the sampler's own method."""


_receivers: WeakValueDictionary[int, SetEpochReceiver] = WeakValueDictionary()  # By the id of the sampler.


class SetEpochHook:
    """Resolves to the original method, except on an instance that has a receiver."""

    def __init__(self, method: Any) -> None:
        @functools.wraps(method)
        def forward_call(sampler: Any, *args: Any, **kwargs: Any) -> Any:
            receiver = _receivers.get(id(sampler))
            if receiver is None or not receiver.receive_set_epoch(sampler, args, kwargs):
                return method(sampler, *args, **kwargs)
            return None

        self._method, self._forward_call = method, forward_call

    def __get__(self, sampler: Any, cls: type | None = None) -> Any:
        is_forwarded = id(sampler) in _receivers
        return MethodType(self._forward_call, sampler) if is_forwarded else self._method.__get__(sampler, cls)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the original method, so that a class which cloudpickle copies by value does not need rankwise."""
        return operator.getitem, ([self._method], 0)


def install_set_epoch_hook(sampler: Any, receiver: SetEpochReceiver) -> None:
    """Forward the calls of `sampler.set_epoch` for as long as `receiver` is alive."""
    _receivers[id(sampler)] = receiver
    cls = next((cls for cls in type(sampler).__mro__ if "set_epoch" in vars(cls)), None)
    if cls is not None and inspect.isfunction(method := vars(cls)["set_epoch"]):
        cls.set_epoch = SetEpochHook(method)  # type: ignore[attr-defined]
