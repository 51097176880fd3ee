"""Trainers and progress bars, whose counters and timers change while a sampler holds them, but are not its state."""

from typing import Any

from ..utils.checksums import get_attributes

_LIGHTNING_CLASS_NAMES = {"Trainer", "Fabric", "ProgressBar"}
_CLASS_NAMES_BY_PACKAGE = {
    "lightning": _LIGHTNING_CLASS_NAMES,
    "pytorch_lightning": _LIGHTNING_CLASS_NAMES,
    "lightning_fabric": _LIGHTNING_CLASS_NAMES,
    "ignite": {"Engine", "ProgressBar"},
    "tqdm": {"tqdm"},
    "rich": {"Progress"},
}


def is_progress_reporter(cls: type) -> bool:
    return any(
        base.__name__ in _CLASS_NAMES_BY_PACKAGE.get(base.__module__.partition(".")[0], ()) for base in cls.__mro__
    )


def get_state_attributes(sampler: Any) -> dict[str, Any]:
    """Return the attributes of a nested sampler. Of a tqdm, which is iterable, only the iterable that it wraps."""
    attributes = get_attributes(sampler)
    return {"iterable": attributes.get("iterable")} if is_progress_reporter(type(sampler)) else attributes
