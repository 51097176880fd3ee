"""Conversion of states in older formats to the current one. No other module depends on a state's format."""

from typing import Any

CURRENT_FORMAT = 3


def migrate_extra_state(state: dict[str, Any], extra_state: dict[str, Any]) -> dict[str, Any]:
    """Return the `extra_state` of `state` in the current format. Its other keys are the same in all formats."""
    if state["format"] == 1:
        return _migrate_format_1(state)
    if state["format"] == 2:
        return _migrate_format_2(state, dict(extra_state))
    return extra_state


def _migrate_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Within an epoch, format 1 has a checksum of the first block only, and sampler states from before set_epoch.

    It also passed the epoch to nested samplers itself if the user called set_epoch on the outer one.
    """
    if not state["position"]:
        return {}
    return {"checksum_covers_first_block": True, "states_precede_set_epoch": True, "overrides_nested_epochs": True}


def _migrate_format_2(state: dict[str, Any], extra_state: dict[str, Any]) -> dict[str, Any]:
    """Format 2 logged iterations under the state's seed, and saved values from before the next set_epoch call."""
    if "values" in extra_state:
        extra_state["values_before_set_epoch"] = extra_state.pop("values")
    if "passes" in extra_state:
        extra_state["replay"] = {
            "spans": [[state["seed"], *span, False] for span in extra_state.pop("passes")],
            "checksum": None,
            "is_reconfigured": extra_state.pop("reconfigured"),
        }
        extra_state["attributes"] = {
            name: [*digests, ["iteration"]] for name, digests in extra_state["attributes"].items()
        }
    return extra_state
