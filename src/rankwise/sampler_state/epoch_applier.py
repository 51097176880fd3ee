"""When set_epoch is called: once for each epoch, however often the user, a framework or `len` asks for it."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self

from ..errors import RankwiseError
from ..rng.epoch_seed import GLOBAL_RNG_COUNT, EpochSeed
from .fingerprint import Attributes, find_epoch_key, to_fingerprint
from .history import AppliedEpoch, SetEpochCall
from .introspection import find_sampler_rngs
from .replay_log import Cause, ReplayLog
from .set_epoch_changes import AttributeChange, back_up_containers, encode_attributes, find_changes, write_attributes
from .user_sampler import UserSampler


@dataclass
class _UnconsumedCall:
    applied: AppliedEpoch
    previous_applied: AppliedEpoch | None
    previous_log: ReplayLog
    changes: dict[str, AttributeChange]
    is_requested: bool  # False if rankwise made the call on its own, as for `len` or a single-batch iteration.


@dataclass(frozen=True)
class _LoadedEpoch:
    """Loaded data, which is written again after each call for its epoch until an iteration consumes that."""

    saved: dict[str, Any]
    sampler_states: list[Any]


class EpochApplier:
    def __init__(self, user_sampler: UserSampler) -> None:
        self.user_sampler = user_sampler
        self.overrides_nested_epochs = False
        self._requested_epoch: int | None = None  # Until the request is applied.
        self._user_call: SetEpochCall | None = None
        self._last_call: _UnconsumedCall | None = None
        self._first_changes: dict[str, AttributeChange] = {}
        self._loaded: _LoadedEpoch | None = None

    def copy_configuration(self) -> Self:
        """Return an applier for pickling, which keeps the user's request and the loaded data but cannot revert."""
        applier = copy.copy(self)
        applier._last_call, applier._first_changes = None, {}
        return applier

    def request_epoch(self, epoch: int, user_call: SetEpochCall | None = None) -> None:
        """Record an explicit set_epoch, which `apply_epoch` executes."""
        self._requested_epoch, self._user_call = epoch, user_call or self._user_call

    def is_applied(self, epoch_seed: EpochSeed) -> bool:
        """Return True only if `apply_epoch` would leave the sampler as it is."""
        applied = self.user_sampler.history.applied
        is_current = applied is not None and applied.epoch_seed == epoch_seed and self._requested_epoch is None
        return is_current or not self.user_sampler.has_set_epoch

    def apply_epoch(self, epoch_seed: EpochSeed) -> None:
        """Call set_epoch unless the epoch is applied already. First revert a call that torch would not have made."""
        if not self.user_sampler.has_set_epoch:
            return
        is_requested, self._requested_epoch = self._requested_epoch == epoch_seed.epoch, None
        applied, last_call = self.user_sampler.history.applied, self._get_revertible_call()
        is_same_epoch = applied is not None and applied.epoch_seed.epoch == epoch_seed.epoch
        if is_same_epoch and not self._needs_another_call(epoch_seed, is_requested=is_requested):
            if last_call:
                last_call.is_requested |= is_requested
            return
        self.revert_last_call(only_if_implicit=not is_same_epoch)
        applied = self.user_sampler.history.applied
        if is_same_epoch or is_requested or not applied or applied.epoch_seed != epoch_seed:
            self._call_set_epoch(epoch_seed, is_requested=is_requested)

    def _needs_another_call(self, epoch_seed: EpochSeed, *, is_requested: bool) -> bool:
        applied, user_call = self.user_sampler.history.applied, self._get_user_call(epoch_seed.epoch)
        assert applied is not None
        if applied.is_consumed:
            return is_requested or applied.epoch_seed != epoch_seed
        if is_requested and user_call and (user_call.has_extra_arguments or self.overrides_nested_epochs):
            return True
        if self._get_revertible_call() is None:
            return False
        if self._loaded is None and applied.epoch_seed != epoch_seed:
            return True
        return (is_requested or self._loaded is not None) and self.user_sampler.was_changed_externally()

    def _get_user_call(self, epoch: int) -> SetEpochCall | None:
        return self._user_call if self._user_call and self._user_call.epoch == epoch else None

    def _call_set_epoch(self, epoch_seed: EpochSeed, *, is_requested: bool) -> None:
        user_sampler, history = self.user_sampler, self.user_sampler.history
        assigned_integers = [] if is_requested else user_sampler.find_assigned_integers()
        if not history.state_structure:
            user_sampler.get_states()
        before = user_sampler.inspect_attributes()
        history.record_changes(to_fingerprint(before))
        previous_applied, previous_log = history.applied, history.log
        backup_names = history.log.get_names(Cause.SET_EPOCH_IN_PLACE) if previous_applied else before.keys()
        backups = back_up_containers(before, backup_names)
        user_call = self._get_user_call(epoch_seed.epoch)
        applied = user_sampler.call_set_epoch(
            epoch_seed, user_call, on_all=self.overrides_nested_epochs and user_call is not None
        )
        after = user_sampler.inspect_attributes()
        changes = find_changes(before, after, backups)
        history.record_set_epoch(applied, changes, after)
        self._last_call = _UnconsumedCall(applied, previous_applied, previous_log, changes, is_requested)
        self._first_changes = changes | self._first_changes
        _check_for_missed_call(assigned_integers, epoch_seed.epoch)
        if self._loaded and self._loaded.saved["epoch"] == epoch_seed.epoch:
            self._write_loaded_data()
        else:
            self._loaded = None

    def _get_revertible_call(self) -> _UnconsumedCall | None:
        call = self._last_call
        if call is None or call.applied is not self.user_sampler.history.applied or call.applied.is_consumed:
            return None
        return call if all(change.is_revertible for change in call.changes.values()) else None

    def revert_last_call(self, *, only_if_implicit: bool = False) -> None:
        """Revert the last call if no iteration has consumed it. Attributes that were assigned since then stay."""
        call, history = self._get_revertible_call(), self.user_sampler.history
        if call is None or (only_if_implicit and call.is_requested):
            return
        attributes = self.user_sampler.inspect_attributes()
        history.record_changes(to_fingerprint(attributes))
        if call.applied.is_consumed:  # A single-batch iteration has changed the sampler, so the log has it now.
            return
        for name, change in call.changes.items():
            current, after = attributes.get(name), change.after
            if current is None or after is None or (current.value is after.value and current.digest == after.digest):
                change.revert()
        history.log = replace(history.log, spans=call.previous_log.spans, pending=call.previous_log.pending)
        history.applied, self._last_call = call.previous_applied, None
        self._accept_changes()

    def revert_implicit_first_call(self) -> None:
        """A state must not record this call, since the user may still choose another first epoch."""
        if self._last_call and self._last_call.previous_applied is None:
            self.revert_last_call(only_if_implicit=True)

    def revert_first_changes(self, except_names: set[str]) -> None:
        """Give attributes that set_epoch has changed the values that they had in the new sampler."""
        names = self.user_sampler.history.log.get_names(Cause.SET_EPOCH) - except_names
        for name, change in self._first_changes.items():
            if name in names and change.is_revertible:
                change.revert()
        self._accept_changes()

    def keep_last_call(self) -> None:
        """Treat the last call as one that the user requested, so that a call for another epoch does not revert it."""
        if self._last_call:
            self._last_call.is_requested = True

    def consume_epoch(self) -> None:
        """An iteration has continued beyond its first batch, so the last call is final."""
        self._last_call, self._loaded, self.overrides_nested_epochs = None, None, False
        if applied := self.user_sampler.history.applied:
            applied.is_consumed = True

    def serialize(self, log: ReplayLog, applied: AppliedEpoch | None, attributes: Attributes) -> dict[str, Any]:
        """Return the extra state for `log`, with the current values of the attributes that only set_epoch changes."""
        names = log.get_names(Cause.SET_EPOCH) - log.get_names(Cause.ITERATION) - log.get_cache_names()
        values = encode_attributes(attributes, names)
        extra_state = log.serialize(values.keys())
        if applied and (values or "replay" in extra_state or self.user_sampler.has_state_dict):
            extra_state["set_epoch"] = {
                **applied.epoch_seed._asdict(),
                "is_pending": log.pending is not None,
                "is_repeat": log.pending is not None and log.pending.repeats_set_epoch,
                "values": values,
                "in_place": sorted(values.keys() & log.get_names(Cause.SET_EPOCH_IN_PLACE)),
                "rng_states": [applied.rng_states[index] for index in self._list_rng_indices(applied)],
            }
        return extra_state

    def load(self, saved: dict[str, Any] | None, sampler_states: list[Any]) -> None:
        """Write what `serialize` saved over the effects of the call that the caller has made for that epoch."""
        self._loaded = _LoadedEpoch(saved, sampler_states) if saved else None
        if self._loaded:
            self.keep_last_call()
            self._write_loaded_data()

    def _write_loaded_data(self) -> None:
        assert self._loaded is not None
        user_sampler, saved = self.user_sampler, self._loaded.saved
        write_attributes(user_sampler.inspect_attributes(), saved["values"], set(saved["in_place"]))
        user_sampler.load_states(self._loaded.sampler_states)
        if applied := user_sampler.history.applied:
            applied.is_consumed = False
            for index, state in zip(self._list_rng_indices(applied), saved["rng_states"], strict=False):
                applied.rng_states[index] = state
        self._accept_changes()

    def _list_rng_indices(self, applied: AppliedEpoch) -> list[int]:
        """Leave out RNGs that the call has replaced, since a new sampler may not have had those."""
        if applied.sampler_rngs is None:
            return []
        current_ids = set(map(id, find_sampler_rngs(self.user_sampler.sampler)))
        indexed_rngs = enumerate(applied.sampler_rngs, GLOBAL_RNG_COUNT)
        return [*range(GLOBAL_RNG_COUNT), *(index for index, rng in indexed_rngs if id(rng) in current_ids)]

    def _accept_changes(self) -> None:
        """rankwise has written to the sampler, which is no change by the training loop."""
        self.user_sampler.accept_assignments()
        history = self.user_sampler.history
        history.log = replace(history.log, latest=self.user_sampler.compute_fingerprint())


def _check_for_missed_call(assigned_integers: list[tuple[Any, str, int]], epoch: int) -> None:
    """A method that was bound before the loader was built bypasses the hook, and shows only in what it assigns."""
    for sampler, key, value in assigned_integers:
        if find_epoch_key(sampler) is None and getattr(sampler, key, None) == epoch != value:
            raise RankwiseError(
                f"{type(sampler).__name__}.{key} was set to {value}, apparently through a set_epoch method that was "
                f"bound before the loader was built, but the loader is in epoch {epoch}. Call loader.set_epoch instead."
            )
