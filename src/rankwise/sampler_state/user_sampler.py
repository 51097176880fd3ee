"""The owner of the user's sampler, which makes every call to it, with isolated RNGs."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..checkpoint.schema import describe_structure
from ..errors import RankwiseError
from ..rng.cuda_isolation import export_cuda_state
from ..rng.epoch_seed import EpochSeed
from ..rng.handles import create_global_rng_handles, create_rng_handle, export_states
from ..rng.isolation import IsolatedRNG
from ..samplers.base import SeededSampler
from ..utils.checksums import get_attributes
from .fingerprint import Attributes, Fingerprint, find_epoch_key, inspect_attributes, to_fingerprint
from .history import AppliedEpoch, SetEpochCall, get_history
from .introspection import find_nested_samplers, find_sampler_rngs, get_reported_length, has_set_epoch, has_state_dict
from .item_reader import ItemReader
from .set_epoch_hook import install_set_epoch_hook


class UserSampler:
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.was_just_loaded = False  # load_state_dict was called since the last iteration began.
        self._epoch_samplers = self.find_samplers(has_set_epoch)
        self._attach_history()
        self.accept_assignments()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "history": self.history.export()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The sampler may not be fully unpickled yet, so this must not inspect it."""
        vars(self).update(state)
        self._attach_history()
        vars(self.history).update(state["history"])

    def _attach_history(self) -> None:
        self.history = get_history(self.sampler)
        for sampler in self._epoch_samplers:
            install_set_epoch_hook(sampler, self.history)

    @property
    def has_set_epoch(self) -> bool:
        return bool(self._epoch_samplers)

    @property
    def has_state_dict(self) -> bool:
        return bool(self.find_samplers(has_state_dict))

    def find_samplers(self, predicate: Callable[[Any], bool]) -> list[Any]:
        return list(filter(predicate, find_nested_samplers(self.sampler)))

    def inspect_attributes(self) -> Attributes:
        return inspect_attributes(self.sampler)

    def compute_fingerprint(self) -> Fingerprint:
        return to_fingerprint(self.inspect_attributes())

    def was_changed_externally(self) -> bool:
        return self.compute_fingerprint() != self.history.log.latest

    def create_rng(self, epoch_seed: EpochSeed) -> IsolatedRNG:
        """Return the RNG states with which an iteration begins."""
        applied = self.history.applied
        if applied and applied.sampler_rngs is not None and applied.epoch_seed.epoch == epoch_seed.epoch:
            return IsolatedRNG(epoch_seed, applied.sampler_rngs, applied.rng_states)
        return IsolatedRNG(epoch_seed, find_sampler_rngs(self.sampler))

    def get_length(self, epoch_seed: EpochSeed) -> int | None:
        if type(self.sampler) in (list, tuple, range) or not hasattr(self.sampler, "__len__"):
            return get_reported_length(self.sampler)
        self._seed_nested_samplers(epoch_seed)
        before = [(sampler, get_attributes(sampler)) for sampler in find_nested_samplers(self.sampler)]
        length = self._call(self.create_rng(epoch_seed), get_reported_length, self.sampler)
        assigned_keys = {
            (id(sampler), key)
            for sampler, values in before
            for key, value in get_attributes(sampler).items()
            if key not in values or values[key] is not value
        }
        if assigned_keys:
            self.history.record_length_cache(self.inspect_attributes(), assigned_keys)
        return length

    def create_reader(self, epoch_seed: EpochSeed, training_thread_id: int | None = None) -> ItemReader:
        was_iterated, self.history.was_iterated = self.history.was_iterated, True
        self._seed_nested_samplers(epoch_seed)
        rng = self.create_rng(epoch_seed).copy(training_thread_id)
        return ItemReader(self.sampler, rng, self._call, was_iterated=was_iterated)

    def get_states(self, rng: IsolatedRNG | None = None) -> list[Any]:
        """Return the state_dict of each sampler that has one, uncopied. It may be None before the first iteration."""

        def get_state(sampler: Any) -> Any:
            try:
                return sampler.state_dict()
            except Exception as error:
                if not self.history.was_iterated:
                    return None
                raise RankwiseError(f"the state of {type(sampler).__name__} cannot be saved: {error!r}") from error

        samplers = self.find_samplers(has_state_dict)
        states: list[Any] = self._call(self._copy_rng(rng), list, map(get_state, samplers)) if samplers else []
        if not self.history.state_structure:
            self.history.state_structure = [describe_structure(states)]
        return states

    def load_states(self, states: list[Any], rng: IsolatedRNG | None = None) -> None:
        def load_all() -> None:
            for sampler, state in zip(samplers, states, strict=True):
                if state is not None:
                    sampler.load_state_dict(copy.deepcopy(state))

        if (samplers := self.find_samplers(has_state_dict)) or states:
            self.was_just_loaded = True
            self._call(self._copy_rng(rng), load_all)

    def call_set_epoch(self, epoch_seed: EpochSeed, user_call: SetEpochCall | None, *, on_all: bool) -> AppliedEpoch:
        """Call set_epoch on each sampler that an outer one has not passed an epoch to or, with `on_all`, on each."""

        def call_all() -> list[Any]:
            seeded_states = [handle.get_state() for handle in handles]
            self.history.reached_ids.clear()
            for sampler in self._epoch_samplers:
                if user_call and user_call.sampler is sampler:
                    sampler.set_epoch(*user_call.args, **user_call.kwargs)
                elif on_all or id(sampler) not in self.history.reached_ids:
                    sampler.set_epoch(epoch_seed.epoch)
            return [handle.export_if_changed(state) for handle, state in zip(handles, seeded_states, strict=True)]

        rngs = find_sampler_rngs(self.sampler)
        handles = [*create_global_rng_handles(), *map(create_rng_handle, rngs)]
        rng_states = self._call(isolated_rng := IsolatedRNG(epoch_seed, rngs), call_all)
        new_rngs = [rng for rng in find_sampler_rngs(self.sampler) if all(rng is not known for known in rngs)]
        rng_states += export_states(list(map(create_rng_handle, new_rngs))) + export_cuda_state(isolated_rng.cuda_state)
        return AppliedEpoch(epoch_seed, rngs + new_rngs, rng_states)

    def add_listener(self, method: Callable[..., None]) -> None:
        """Call `method(call, applies=...)` for each set_epoch on the sampler. Only the newest listener applies it."""
        live_listeners = [listener for listener in self.history.listeners if listener()]
        self.history.listeners = [*live_listeners, weakref.WeakMethod(method)]

    def get_first_epoch(self) -> int:
        """Return the epoch that the sampler had before this loader was built."""
        epoch = self.history.user_epoch
        if epoch is None and self._epoch_samplers:
            epoch = self.history.integers[0].get(find_epoch_key(self._epoch_samplers[0]) or "")
        return max(epoch or 0, 0)

    def find_assigned_integers(self) -> list[tuple[Any, str, int]]:
        """Return (sampler, key, value) for each integer attribute that other code has assigned since the last call."""
        previous_integers, integers = self.history.integers, self._read_integers()
        # In this order, another thread's call into the sampler is detected either during or after its execution.
        if self.history.active_call_count or self.history.integers is not previous_integers:
            return []
        return [
            (sampler, key, value)
            for sampler, previous, current in zip(self._epoch_samplers, previous_integers, integers, strict=True)
            for key, value in current.items() - previous.items()
        ]

    def poll_assigned_epoch(self) -> int | None:
        """Return the epoch that was assigned to the sampler's epoch attribute since the last call, if any."""
        for sampler, key, value in self.find_assigned_integers() if self._epoch_samplers else ():
            if key == find_epoch_key(sampler):
                self.accept_assignments()
                return value
        return None

    def restore_epoch_attributes(self, integers: list[dict[str, int]]) -> None:
        """`integers` is an earlier value of `history.integers`. Some samplers increment their epoch in __iter__."""
        for sampler, earlier, current in zip(self._epoch_samplers, integers, self.history.integers, strict=True):
            if earlier != current and (key := find_epoch_key(sampler)) in earlier:
                setattr(sampler, key, earlier[key])
                self.accept_assignments()

    def accept_assignments(self) -> None:
        self.history.integers = self._read_integers()

    def _read_integers(self) -> list[dict[str, int]]:
        return [
            {key: int(value) for key, value in get_attributes(sampler).items() if type(value) in (int, np.int64)}
            for sampler in self._epoch_samplers
        ]

    def _call[T](self, rng: IsolatedRNG, function: Callable[..., T], *args: Any) -> T:
        self.history.active_call_count += 1
        try:
            return rng.call(function, *args)
        finally:
            if self._epoch_samplers:
                self.accept_assignments()
            self.history.active_call_count -= 1

    def _copy_rng(self, rng: IsolatedRNG | None) -> IsolatedRNG:
        return rng.copy() if rng else IsolatedRNG(EpochSeed(0, 0), find_sampler_rngs(self.sampler))

    def _seed_nested_samplers(self, epoch_seed: EpochSeed) -> None:
        for sampler in self.find_samplers(lambda sampler: isinstance(sampler, SeededSampler)):
            sampler.apply_epoch_seed(epoch_seed)
