"""Activation of the adapters for frameworks that have no public hook between receiving a loader and reading it.

Those adapters wrap methods of the framework's classes, so they are activated only once a rankwise loader or sampler
exists. They are imported by name, since they are in a higher layer.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

_ADAPTER_BY_PACKAGE = {
    "lightning.pytorch": "lightning.patches",
    "lightning.fabric": "lightning.patches",
    "pytorch_lightning": "lightning.patches",
    "lightning_fabric": "lightning.patches",
    "ignite.engine": "ignite",
}


def activate_adapters() -> None:
    """Patch the frameworks that the program has imported."""
    for package, adapter in _ADAPTER_BY_PACKAGE.items():
        if sys.modules.get(package):
            import_module(f"..{adapter}", __package__).patch_package(package)


def wrap_function(module_name: str, qualified_name: str, wrapper: Callable[..., Any]) -> None:
    """Make calls of a function or method go to `wrapper(original, *args, **kwargs)`, unless they already do.

    A name that an unsupported version lacks is skipped, because the program may not use that framework with rankwise.
    """
    class_name, _, name = qualified_name.rpartition(".")
    module = sys.modules.get(module_name)
    owner = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, name, None)
    if original is None or getattr(original, "_rankwise_wrapper", None) is wrapper:
        return

    @wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(call_wrapper)["_rankwise_wrapper"] = wrapper
    setattr(owner, name, call_wrapper)
