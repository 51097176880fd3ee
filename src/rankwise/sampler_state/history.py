"""What rankwise knows about one sampler object. It lives as long as the sampler, so it outlives each loader.

A history references its sampler only weakly.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..rng.epoch_seed import EpochSeed
from ..rng.handles import create_global_rng_handles, create_rng_handle, export_states, is_stateful_rng
from ..rng.isolation import is_inside_sampler_call
from ..utils.validation import validate_integer
from .fingerprint import (
    CONTENT_PREFIX,
    Attributes,
    Fingerprint,
    find_names_changed_by_iteration,
    inspect_attributes,
    to_fingerprint,
)
from .introspection import find_nested_samplers, find_sampler_rngs, has_set_epoch
from .replay_log import UNATTRIBUTED_CONTENT, Cause, ReplayLog
from .set_epoch_changes import AttributeChange, find_changes


class SetEpochCall(NamedTuple):
    """A call that the user made on one of the nested samplers."""

    sampler: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def epoch(self) -> Any:
        return (*self.args, *self.kwargs.values())[0]

    @property
    def has_extra_arguments(self) -> bool:
        return len(self.args) + len(self.kwargs) > 1


@dataclass
class AppliedEpoch:
    """The last call of set_epoch, and the RNG states that it left."""

    epoch_seed: EpochSeed
    sampler_rngs: list[Any] | None  # None if the call was made while no loader owned the sampler.
    rng_states: list[Any]  # Exported. None for an RNG that the call did not use.
    is_consumed: bool = False  # An iteration has continued beyond its first batch since the call.
    fingerprint: Fingerprint = field(default_factory=dict)  # From just after the call.


@dataclass
class IterationRecord:
    """An iteration that is not in the log yet, because it may still continue."""

    epoch_seed: EpochSeed
    start_log: ReplayLog
    item_count: int = 0
    items_checksum: int = 0
    is_fixed: bool = False  # The sampler's code has not executed since the first read.
    first_read_names: frozenset[str] = frozenset()  # The attributes that the first read changed.
    is_confirmed: bool = False  # It has continued beyond its first batch.

    @property
    def has_effect(self) -> bool:
        return bool(self.item_count and (self.is_confirmed or self.first_read_names))

    def get_log_within(self, fingerprint: Fingerprint) -> ReplayLog:
        """Return the log without this iteration's entry, but with the changes that it has made."""
        names = find_names_changed_by_iteration(self.start_log.latest, fingerprint) | self.first_read_names
        known_names = self.first_read_names | self.start_log.get_names(Cause.ITERATION)
        if content_names := {name for name in names - known_names if name.startswith(CONTENT_PREFIX)}:
            names = names - content_names | (set() if self.is_fixed else {UNATTRIBUTED_CONTENT})
        return self.start_log.with_changes(names, Cause.ITERATION, fingerprint)


@dataclass(eq=False)
class SamplerHistory:
    get_sampler: Callable[[], Any]
    log: ReplayLog = field(default_factory=ReplayLog)
    applied: AppliedEpoch | None = None
    iteration: IterationRecord | None = None
    change_count: int = 0  # Of inspections that found changes which no single call into the sampler accounts for.
    user_epoch: int | None = None  # From the user's last call on the sampler itself.
    was_iterated: bool = False
    state_structure: list[Any] = field(default_factory=list)  # Of a new sampler's states, once known, as its member.
    # The integer attributes of each nested sampler that has set_epoch, after the last call by any loader.
    integers: list[dict[str, int]] = field(default_factory=list)
    active_call_count: int = 0
    is_observing_call: bool = False
    reached_ids: set[int] = field(default_factory=set)  # The samplers whose set_epoch the current call has reached.
    listeners: list[Callable[[], Any]] = field(default_factory=list)  # Weak references to methods, newest last.

    def receive_set_epoch(self, sampler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Forward the user's call to the sampler's loaders. Return False if the sampler's method is to execute."""
        if self.is_observing_call or is_inside_sampler_call():
            self.reached_ids.add(id(sampler))
            return False
        if not (args or kwargs) or all(sampler is not nested for nested in find_nested_samplers(self.get_sampler())):
            return False
        call = SetEpochCall(sampler, args, kwargs)
        self.user_epoch = validate_integer("epoch", call.epoch)
        listeners = [method for listener in self.listeners if (method := listener())]
        for method in listeners:
            method(call, applies=method is listeners[-1])
        if not listeners:
            self._observe_call(call)
        return True

    def _observe_call(self, call: SetEpochCall) -> None:
        """No loader owns the sampler, so the call executes with the public RNGs. A later loader needs its record."""
        sampler = self.get_sampler()
        handles = [*create_global_rng_handles(), *map(create_rng_handle, find_sampler_rngs(sampler))]
        before, rng_states = inspect_attributes(sampler), export_states(handles)
        self.record_changes(to_fingerprint(before))
        self.is_observing_call, self.reached_ids = True, set()
        try:
            call.sampler.set_epoch(*call.args, **call.kwargs)
        finally:
            self.is_observing_call = False
        after = inspect_attributes(sampler)
        changes = find_changes(before, after, {})
        # The next loader repeats a call that used an RNG or did not reach all nested samplers.
        is_complete = {
            id(nested) for nested in find_nested_samplers(sampler) if has_set_epoch(nested)
        } <= self.reached_ids
        creates_rng = any(name in after and is_stateful_rng(after[name].value) for name in changes)
        is_reusable = is_complete and not creates_rng and rng_states == export_states(handles)
        applied = AppliedEpoch(EpochSeed(-1, int(call.epoch)), None, [], is_consumed=not is_reusable)
        self.record_set_epoch(applied, changes, after)

    def export(self) -> dict[str, Any]:
        """Return the fields that a pickled copy of the sampler needs."""
        names = ("log", "applied", "iteration", "user_epoch", "was_iterated", "state_structure", "integers")
        return {name: getattr(self, name) for name in names}

    def get_log(self, fingerprint: Fingerprint) -> ReplayLog:
        """Attribute the changes since the last inspection to the open iteration, or else to the training loop."""
        record = self.iteration
        if record is None or not record.has_effect:
            return self.log.with_training_loop_changes(fingerprint)
        log = record.get_log_within(fingerprint)
        if self.applied or log.get_names(Cause.ITERATION):
            return log.with_iteration(record.epoch_seed, record.item_count, record.items_checksum)
        return log

    def record_changes(self, fingerprint: Fingerprint) -> None:
        """Close the open iteration, and update the log."""
        self.change_count += fingerprint != self.log.latest
        if self.applied and self.iteration and self.iteration.has_effect:
            self.applied.is_consumed = True
        self.log, self.iteration = self.get_log(fingerprint), None

    def record_length_cache(self, attributes: Attributes, assigned_keys: set[tuple[int, str]]) -> None:
        """`assigned_keys` has (id of the owner, key) for each attribute that __len__ has just assigned."""
        digests = {
            name: value.digest for name, value in attributes.items() if (id(value.owner), value.key) in assigned_keys
        }
        self.log = self.log.with_changes(digests.keys(), Cause.LENGTH, {**self.log.latest, **digests})

    def record_set_epoch(self, applied: AppliedEpoch, changes: dict[str, AttributeChange], after: Attributes) -> None:
        epoch = applied.epoch_seed.epoch
        # Any later call with this epoch reproduces an attribute that only stores it.
        names = {name for name in changes if not (name in after and _is_epoch_value(after[name], epoch))}
        in_place_names = {name for name in names if changes[name].is_in_place}
        is_repeat = self.applied is not None and self.applied.epoch_seed.epoch == epoch
        fingerprint = applied.fingerprint = to_fingerprint(after)
        log = self.log.with_set_epoch(applied.epoch_seed, is_repeat=is_repeat)
        log = log.with_changes(names, Cause.SET_EPOCH, fingerprint)
        self.log, self.applied = log.with_changes(in_place_names, Cause.SET_EPOCH_IN_PLACE, fingerprint), applied


def _is_epoch_value(attribute: Any, epoch: int) -> bool:
    return bool(attribute.stores_epoch and type(attribute.value) is int and attribute.value == epoch)


_histories: weakref.WeakValueDictionary[int, SamplerHistory] = weakref.WeakValueDictionary()  # By the sampler's id.


def get_history(sampler: Any) -> SamplerHistory:
    """Return the history of `sampler`. One that cannot be weakly referenced keeps it only while a loader holds it."""
    history = _histories.get(id(sampler))
    if history is None or history.get_sampler() is not sampler:
        history = _histories[id(sampler)] = SamplerHistory(lambda: sampler)
        if type(sampler).__weakrefoffset__:
            history.get_sampler = weakref.ref(sampler)
            weakref.finalize(sampler, id, history)  # The finalizer's reference keeps the history alive.
    return history
