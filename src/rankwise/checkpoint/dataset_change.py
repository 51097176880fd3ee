"""Loading a state although the dataset has another size."""

from dataclasses import replace
from typing import Any

from ..errors import StateMismatchError
from .snapshot import MIXTURE_KEY, Cursor


def adapt_to_dataset_size(cursor: Cursor, saved_size: int, size: int, *, strict: bool) -> Cursor:
    """Return `cursor` without what its sampler derived from the earlier dataset. Raise if it depends on that."""
    assert cursor.snapshot is not None
    extra_state, saved_call = dict(cursor.snapshot.extra_state), cursor.snapshot.extra_state.get("set_epoch")
    difference = f"the state was saved with dataset_size {saved_size}, but here that is {size}"
    is_epoch_applied = saved_call and saved_call["values"] and saved_call["epoch"] == cursor.epoch + cursor.done
    if is_epoch_applied or (cursor.position and MIXTURE_KEY not in extra_state):
        raise StateMismatchError(
            f"{difference}, and the sampler had begun epoch {cursor.epoch + cursor.done}. Build the dataset as the "
            "saving run did. To change it, load a state from the end of an epoch, saved before the next set_epoch."
        )
    if strict:
        raise StateMismatchError(
            f"{difference}. Build the dataset as the saving run did or, to continue on the new data, pass "
            "strict_resume=False to rankwise.DataLoader."
        )
    if saved_call:
        # A container that set_epoch built may hold the earlier indices, so the new sampler keeps its own.
        values = {name: value for name, value in saved_call["values"].items() if _is_scalar(value)}
        in_place_names = [name for name in saved_call["in_place"] if name in values]
        extra_state["set_epoch"] = {**saved_call, "values": values, "in_place": in_place_names}
    if "replay" in extra_state:
        extra_state["replay"] = {**extra_state["replay"], "is_reconfigured": True}
    return replace(cursor, snapshot=replace(cursor.snapshot, extra_state=extra_state))


def _is_scalar(encoded_value: Any) -> bool:
    """NumPy scalars are encoded as {"numpy": [value, dtype]}."""
    if isinstance(encoded_value, dict) and "numpy" in encoded_value:
        encoded_value = encoded_value["numpy"][0]
    return not isinstance(encoded_value, (list, dict))
