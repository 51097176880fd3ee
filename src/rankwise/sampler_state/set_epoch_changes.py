"""The attributes that a call of set_epoch changes, detected by comparing them before and after the call."""

import copy
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..checkpoint.encoding import decode_value, encode_value
from ..utils.checksums import SCALAR_TYPES
from ..utils.containers import copy_into
from .fingerprint import CONTENT_PREFIX, Attribute, Attributes

_MAX_BACKUP_LENGTH = 1 << 20


@dataclass(frozen=True)
class AttributeChange:
    before: Attribute | None  # None if the call created the attribute.
    after: Attribute | None  # None if the call deleted it.
    backup: Any  # A copy of the earlier content, for a container that the call changed in place.

    @property
    def is_in_place(self) -> bool:
        return self.before is not None and self.after is not None and self.before.value is self.after.value

    @property
    def is_revertible(self) -> bool:
        return self.backup is not None or not self.is_in_place

    def revert(self) -> None:
        before, after = self.before, self.after
        if before is not None and self.backup is not None:
            copy_into(before.value, _copy_container(self.backup))
        if before is not None and before.owner is not None:
            setattr(before.owner, before.key, before.value)
        elif before is None and after is not None:
            with suppress(AttributeError):
                delattr(after.owner, after.key)


def back_up_containers(attributes: Attributes, names: Iterable[str]) -> dict[str, Any]:
    return {name: _copy_container(attributes[name].value) for name in names if name in attributes}


def _copy_container(value: Any, depth: int = 0) -> Any:
    """Return a copy of a list, set, dict or vector of bounded length, and None for any other value."""
    cls = type(value)
    is_vector = cls in (np.ndarray, torch.Tensor) and value.ndim == 1
    if not (is_vector or issubclass(cls, (list, set, dict))) or len(value) > _MAX_BACKUP_LENGTH:
        return None
    container = value.detach().clone() if cls is torch.Tensor else copy.copy(value)
    if isinstance(container, dict) and not depth:  # Samplers often hold one list of indices for each class.
        member_copies = ((key, _copy_container(member, depth + 1)) for key, member in value.items())
        container.update({key: member for key, member in member_copies if member is not None})
    return container


def find_changes(before: Attributes, after: Attributes, backups: dict[str, Any]) -> dict[str, AttributeChange]:
    return {
        name: AttributeChange(before.get(name), after.get(name), backups.get(name))
        for name in before.keys() | after.keys()
        if _has_changed(before.get(name), after.get(name))
    }


def _has_changed(before: Attribute | None, after: Attribute | None) -> bool:
    if before is None or after is None:
        return True
    if before.value is after.value:
        return before.digest != after.digest and not after.is_expanded
    return type(after.value) not in SCALAR_TYPES or before.digest != after.digest


def encode_attributes(attributes: Attributes, names: Set[str]) -> dict[str, Any]:
    """Return the encoded values of those attributes in `names` that are plain data."""
    values = {}
    for name in sorted(names & attributes.keys()):
        if attributes[name].owner is not None and not name.startswith(CONTENT_PREFIX):
            try:
                values[name] = encode_value(attributes[name].value)
            except (TypeError, RecursionError):
                continue
    return values


def write_attributes(attributes: Attributes, values: dict[str, Any], in_place_names: Set[str]) -> None:
    """Assign the encoded `values`. An attribute that already has its value keeps its identity."""
    current_values = encode_attributes(attributes, values.keys())
    for name, encoded_value in values.items():
        if name in current_values and current_values[name] == encoded_value:
            continue
        value, current = decode_value(encoded_value), attributes.get(name)
        if current is not None and type(value) is type(current.value) is torch.Tensor:
            value = value.to(current.value.device)
        if current is None or name not in in_place_names or not copy_into(current.value, value):
            owner_name, _, key = name.rpartition(".")
            if owner_name in attributes:
                setattr(attributes[owner_name].value, key, value)
