"""Adapter for Lightning's Trainer and Fabric. Both load it through entry points, so users need not import it.

The entry points run in every Lightning program that has rankwise installed. So this module and `callback` import
nothing else and patch nothing. The rest of the adapter is loaded once the program has a rankwise loader or sampler.
"""

from functools import partial
from importlib import import_module
from typing import Any

from .callback import CallbackMixin, activate_if_used

_PACKAGE_BY_CALLBACK_NAME = {"Callback": "lightning.pytorch", "StandaloneCallback": "pytorch_lightning"}


def __getattr__(name: str) -> type:
    """Create a callback class on first access. Each of Lightning's two packages requires its own base class."""
    if name not in _PACKAGE_BY_CALLBACK_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    bases = CallbackMixin, import_module(_PACKAGE_BY_CALLBACK_NAME[name]).Callback
    cls: type = globals().setdefault(name, type(name, bases, {"__module__": __name__}))
    return cls


def _create_trainer_callbacks(class_name: str) -> list[Any]:
    callback = (globals().get(class_name) or __getattr__(class_name))()
    callback.is_from_entry_point = True
    return [callback]


trainer_callbacks = partial(_create_trainer_callbacks, "Callback")
standalone_trainer_callbacks = partial(_create_trainer_callbacks, "StandaloneCallback")


def fabric_callbacks() -> list[Any]:
    """Fabric needs no callback, but may have been imported after the loader was built."""
    activate_if_used()
    return []
