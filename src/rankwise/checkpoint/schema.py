"""The keys and types of a saved state. docs/resume.md describes them."""

import copy
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import StateMismatchError
from .dataset_change import adapt_to_dataset_size
from .migration import CURRENT_FORMAT, migrate_extra_state
from .snapshot import MIXTURE_KEY, SAVING_RANK_KEY, Cursor, SamplerSnapshot


@dataclass(frozen=True)
class LoaderIdentity:
    """What a loader must have in common with the one that saved a state. The field names are saved keys."""

    sampler: str
    dataset_size: int | None
    layout: str


# torch.distributed.checkpoint loads exactly the keys that a new loader's state has, so these must never change.
_STATE_TYPES: dict[str, tuple[type, ...]] = {
    "format": (int,),
    "sampler": (str,),
    "dataset_size": (int, type(None)),
    "layout": (str,),
    "seed": (int,),
    "epoch": (int,),
    "position": (int,),
    "done": (bool,),
    "head": (str, tuple, list),
    "shapes": (list,),
    "sampler_states": (list,),
}
_EXTRA_STATE_TYPES: dict[str, tuple[type, ...]] = {
    "set_epoch": (dict,),
    "replay": (dict,),
    "attributes": (dict,),
    "first": (list,),
    "pulled": (int,),
    "ended": (bool,),
    "states": (list,),
    "unused": (list, type(None)),
    "generators": (list,),
    "aliased": (list,),
    "pending": (int,),
    "origins": (list,),
    "start_states": (list,),
    "values_before_set_epoch": (list,),
    "checksum_covers_first_block": (bool,),
    "states_precede_set_epoch": (bool,),
    "overrides_nested_epochs": (bool,),
    SAVING_RANK_KEY: (list,),
    MIXTURE_KEY: (dict,),
    "checksum": (int,),
}
_REQUIRED_EXTRA_KEYS = {
    "unused": {"states", "pulled", "ended", "generators", "aliased", "pending"},
    MIXTURE_KEY: {"checksum"},
}
# The extra state that "checksum" covers, with the position. A checkpoint format may convert a user's own states.
_CHECKSUMMED_KEYS = (
    *("set_epoch", "replay", "attributes", "first", "pulled", "ended", "unused", "generators", "aliased", "pending"),
    *("origins", MIXTURE_KEY),
)


def serialize_state(cursor: Cursor, seed: int, identity: LoaderIdentity) -> dict[str, Any]:
    """Return a state that shares no object with the sampler or with `cursor`."""
    assert cursor.snapshot is not None
    checksum, sampler_states, extra_state = copy.deepcopy(tuple(vars(cursor.snapshot).values()))
    if cursor.position or not extra_state.keys().isdisjoint(_CHECKSUMMED_KEYS):
        extra_state["checksum"] = _compute_extra_checksum(extra_state, cursor.position)
    return {
        "format": CURRENT_FORMAT,
        **vars(identity),
        "seed": seed,
        "epoch": cursor.epoch,
        "position": cursor.position,
        "done": cursor.done,
        # A tuple, because torch.distributed.checkpoint would create a key for each entry of a dict or a list.
        "head": (checksum, extra_state) if extra_state else checksum,
        "shapes": [list(shape) for shape in cursor.sharding_history],
        "sampler_states": sampler_states,
    }


def _compute_extra_checksum(extra_state: dict[str, Any], position: int) -> int:
    """JSON has the same text for a tuple and a list, so the result survives a round trip through it."""
    values = {name: extra_state[name] for name in _CHECKSUMMED_KEYS if name in extra_state}
    return zlib.crc32(json.dumps([position, values], sort_keys=True, default=str).encode())


def parse_state(
    state: Any, identity: LoaderIdentity, *, has_sharding_history: bool, strict: bool = True
) -> tuple[Cursor, int]:
    """Validate `state`, and return its cursor and its seed."""
    if not isinstance(state, Mapping):
        raise _create_damaged_error(f"it is a {type(state).__name__}, not a dict")
    if type(state.get("format")) is int and state["format"] > CURRENT_FORMAT:
        raise StateMismatchError(
            f"the state has format {state['format']}, but this release reads up to {CURRENT_FORMAT}; upgrade rankwise"
        )
    for name, expected_types in _STATE_TYPES.items():
        if name not in state:
            raise _create_damaged_error(f"it has no {name!r}")
        if type(state[name]) not in expected_types:
            raise _create_damaged_error(f"its {name!r} is {state[name]!r:.40}, not {expected_types[0].__name__}")
    state = copy.deepcopy(dict(state))
    position, shapes, (checksum, extra_state) = state["position"], state["shapes"], _parse_head(state)
    if state["format"] < 1 or position < 0 or (position and (state["done"] or not checksum)):
        raise _create_damaged_error("its format, position, head and done are inconsistent")
    for name, local_value in (("sampler", identity.sampler), ("layout", identity.layout)):
        if local_value != state[name]:
            raise StateMismatchError(
                f"the state was saved with {name} {state[name]!r}, but here that is {local_value!r}. Build the dataset "
                "and sampler as the saving run did, or omit the state and call set_epoch to start a new epoch."
            )
    if not all(map(_is_shape, shapes)) or bool(shapes) != (position > 0 and has_sharding_history):
        raise _create_damaged_error(f"its 'shapes' is {shapes!r:.40}")
    snapshot = SamplerSnapshot(checksum, state["sampler_states"], extra_state)
    cursor = Cursor(state["epoch"], position, state["done"], shapes, snapshot)
    if identity.dataset_size is not None and state["dataset_size"] not in (None, identity.dataset_size):
        cursor = adapt_to_dataset_size(cursor, state["dataset_size"], identity.dataset_size, strict=strict)
    return cursor, state["seed"]


def _parse_head(state: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    head = state["head"]
    error = _create_damaged_error("its 'head' is invalid, or belongs to another 'position'")
    try:
        checksum, extra_state = (head, {}) if type(head) is str else head
        extra_state = migrate_extra_state(state, extra_state)
        has_valid_types = all(type(value) in _EXTRA_STATE_TYPES[name] for name, value in extra_state.items())
        saved_checksum = extra_state.get("checksum")
        is_intact = saved_checksum is None or saved_checksum == _compute_extra_checksum(extra_state, state["position"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise error from None
    is_complete = all(keys <= extra_state.keys() for name, keys in _REQUIRED_EXTRA_KEYS.items() if name in extra_state)
    has_valid_types = has_valid_types and list(map(type, extra_state.get(SAVING_RANK_KEY, [0, 1]))) == [int, int]
    if type(checksum) is not str or not has_valid_types or not is_complete or not is_intact:
        raise error
    return checksum, {name: value for name, value in extra_state.items() if name != "checksum"}


def _is_shape(shape: Any) -> bool:
    return type(shape) is list and len(shape) == 3 and all(type(n) is int and n >= 0 for n in shape) and shape[0] > 0


def _create_damaged_error(reason: str) -> StateMismatchError:
    return StateMismatchError(f"the state is damaged or not from rankwise: {reason}; pass what state_dict() returned")


def describe_structure(value: Any) -> Any:
    """Return the nested keys that torch.distributed.checkpoint sees in `value`. A leaf is a tensor shape or None."""
    if isinstance(value, Mapping):
        return {key: describe_structure(member) for key, member in value.items()}
    if isinstance(value, list) and _has_nested_keys(value):
        return [describe_structure(member) for member in value]
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _has_nested_keys(members: list[Any]) -> bool:
    member_types = set(map(type, members))
    if any(issubclass(cls, (Mapping, torch.Tensor)) for cls in member_types):
        return True
    return list in member_types and any(_has_nested_keys(member) for member in members if type(member) is list)
