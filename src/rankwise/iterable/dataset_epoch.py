"""The user's own `dataset.set_epoch(epoch)`, which means `loader.set_epoch(epoch)` for each loader over the dataset."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakMethod, WeakValueDictionary

from ..rng.isolation import is_inside_sampler_call
from ..utils.set_epoch_hook import install_set_epoch_hook
from ..utils.validation import validate_integer

_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch")


class SetEpochCall(NamedTuple):
    epoch: int


class SetEpochForwarder:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset  # The hook finds this object by the dataset's id, which must not be reused.
        self.listeners: list[WeakMethod[Callable[..., None]]] = []
        install_set_epoch_hook(dataset, self)

    def receive_set_epoch(self, sampler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not is_inside_sampler_call():  # Otherwise a logical worker has made the call.
            with suppress(TypeError, IndexError):
                call = SetEpochCall(validate_integer("epoch", (*args, *kwargs.values())[0]))
                for method in filter(None, [listener() for listener in self.listeners]):
                    method(call, applies=False)
        return False


_forwarders = WeakValueDictionary[int, SetEpochForwarder]()


def forward_set_epoch(dataset: Any, method: Callable[..., None]) -> SetEpochForwarder:
    """Call `method(call, applies=False)` for each call, for as long as the result is alive."""
    forwarder = _forwarders.get(id(dataset)) or _forwarders.setdefault(id(dataset), SetEpochForwarder(dataset))
    forwarder.listeners = [*(listener for listener in forwarder.listeners if listener()), WeakMethod(method)]
    return forwarder


def read_dataset_epoch(dataset: Any) -> int | None:
    """Return the epoch that a dataset with set_epoch has stored, if it has a conventional name."""
    epochs = (getattr(dataset, name, None) for name in _EPOCH_NAMES if hasattr(dataset, "set_epoch"))
    return next((epoch for epoch in epochs if type(epoch) is int and epoch >= 0), None)
