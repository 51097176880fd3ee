"""The streams that one loader has opened on a user's sampler, and the transitions between them."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from weakref import WeakSet

from ..checkpoint.snapshot import Cursor, SamplerSnapshot
from ..errors import StateMismatchError
from ..rng.epoch_seed import EpochSeed
from ..sampler_state.epoch_applier import EpochApplier
from ..sampler_state.fingerprint import to_fingerprint
from ..sampler_state.replay import ResumeCheck, get_start_states, restore_sampler
from ..sampler_state.sampler_iteration import IterationOptions, SamplerIteration, create_snapshot
from ..utils.checksums import compute_checksum
from ..utils.containers import are_equal
from .epoch_stream import EpochStream, StreamOptions
from .sampler_stream import SamplerStream


@dataclass
class _Load:
    seed: int
    cursor: Cursor
    check: ResumeCheck
    previous_states: list[Any]
    is_started: bool = False


class SamplerSession:
    def __init__(self, applier: EpochApplier) -> None:
        self.applier, self.user_sampler = applier, applier.user_sampler
        self._latest: SamplerStream | None = None
        self._streams: WeakSet[SamplerStream] | None = None
        self._load: _Load | None = None

    def copy_configuration(self) -> Self:
        session = type(self)(self.applier.copy_configuration())
        session._load = replace(self._load, previous_states=[]) if self._load and not self._load.is_started else None
        return session

    @property
    def can_reread_while_running(self) -> bool:
        return self._latest is None or not self._latest.iteration.record.first_read_names

    def apply_epoch(self, epoch_seed: EpochSeed, *, follows_single_batch: bool) -> None:
        self.leave_other_epochs(epoch_seed, follows_single_batch=follows_single_batch)
        if not self.applier.is_applied(epoch_seed):
            self._suspend_streams(except_rereadable=True)
        self.applier.apply_epoch(epoch_seed)

    def leave_other_epochs(self, epoch_seed: EpochSeed, *, follows_single_batch: bool) -> None:
        """Bring the sampler to the state that an uninterrupted run has before set_epoch for `epoch_seed`."""
        latest, load = self._latest, self._load
        if latest and latest.is_rereadable:
            if not (follows_single_batch or latest.is_preview):
                latest.confirm()
            elif latest.options.epoch_seed != epoch_seed:
                latest.suspend()
        if load and not load.is_started and load.cursor.position and (load.seed, load.cursor.epoch) != epoch_seed:
            self._load = None
            self._advance_to(load.seed, load.cursor)

    def _advance_to(self, seed: int, cursor: Cursor) -> None:
        """The user discards the rest of a loaded epoch, so the sampler must be as it was at the save."""
        assert cursor.snapshot is not None
        if cursor.snapshot.sampler_states or cursor.snapshot.extra_state:
            epoch_seed = EpochSeed(seed, cursor.epoch)
            self.applier.apply_epoch(epoch_seed)
            self._rewind(epoch_seed, cursor.snapshot)
            iteration = SamplerIteration(self.applier, epoch_seed, IterationOptions(cursor))
            checksum = 0
            with suppress(StateMismatchError):
                for block in iteration.iter_blocks_up_to(cursor.position, None):
                    checksum = compute_checksum(block, checksum)
            iteration.update_record(checksum)
            iteration.record.is_confirmed = True
            self.applier.consume_epoch()

    def _suspend_streams(self, *, except_rereadable: bool) -> None:
        latest = self._latest
        if latest and not (except_rereadable and latest.is_rereadable):
            latest.suspend()
        for stream in list(self._streams or ()):
            if stream is not latest:
                stream.suspend()

    def open_stream(self, options: StreamOptions, *, follows_single_batch: bool) -> SamplerStream:
        epoch_seed, start, load = options.epoch_seed, options.iteration.start, self._load
        self.apply_epoch(epoch_seed, follows_single_batch=follows_single_batch)
        # Where the first read changed nothing, a new iteration is safer, since it sees changes that are not inspected.
        stream = self._get_rereadable(epoch_seed, start.position)
        if not (stream and (stream.is_preview or stream.iteration.record.first_read_names or options.broadcast)):
            self._suspend_streams(except_rereadable=False)
            if start.position and start.snapshot:
                self._rewind(epoch_seed, start.snapshot)
            iteration = SamplerIteration(self.applier, epoch_seed, options.iteration, options.training_thread_id)
            self._latest = None  # Free the previous epoch's items before the sampler builds the next ones.
            stream = SamplerStream(
                self.applier, iteration, options, load.check if load and not load.is_started else None
            )
            self._latest, self._streams = stream, self._streams if self._streams is not None else WeakSet()
            self._streams.add(stream)
            if load and load.is_started and not (start.snapshot and start.position):
                self._load = None
        if load:
            load.is_started = True
        return stream

    def open_nested_stream(self, options: StreamOptions, outer: EpochStream) -> SamplerStream:
        """As in torch, an iteration inside the training loop gets no set_epoch call of its own."""
        assert isinstance(outer, SamplerStream)
        outer.resume()
        iteration = SamplerIteration(
            self.applier, options.epoch_seed, options.iteration, options.training_thread_id, is_logged=False
        )
        return SamplerStream(self.applier, iteration, options, None)

    def _get_rereadable(self, epoch_seed: EpochSeed | None = None, position: int = 0) -> SamplerStream | None:
        """Return the latest stream if it starts there, has yielded at most one batch, and is still up to date."""
        stream = self._latest
        if stream is None or not stream.is_rereadable or stream.options.iteration.start.position != position:
            return None
        is_match = epoch_seed in (None, stream.options.epoch_seed)
        return stream if is_match and not self.user_sampler.was_changed_externally() else None

    def _rewind(self, epoch_seed: EpochSeed, snapshot: SamplerSnapshot) -> None:
        """Load the states from the start of the saved epoch, which has been applied."""
        self.user_sampler.load_states(get_start_states(snapshot), self.user_sampler.create_rng(epoch_seed))
        if snapshot.sampler_states and "states_precede_set_epoch" in snapshot.extra_state:
            self.user_sampler.history.applied = None
            self.applier.apply_epoch(epoch_seed)

    def create_snapshot(self, cursor: Cursor, stream: EpochStream | None) -> SamplerSnapshot:
        """`stream` is that of the iteration which `cursor` is in, or None between iterations."""
        if isinstance(stream, SamplerStream) and not (cursor.done and stream.is_finished):
            others = (other for other in self._streams or () if other is not stream)
            return stream.create_snapshot(cursor, has_open_successor=any(other.has_open_reader for other in others))
        rereadable = self._get_rereadable()
        # A single batch that was taken in the last step of `stream` is not reread, so its changes stay.
        is_reread = rereadable and (stream is None or rereadable.is_preview or rereadable.has_open_reader)
        if rereadable and is_reread and rereadable.iteration.record.first_read_names:
            return rereadable.iteration.create_start_snapshot()
        self.applier.revert_implicit_first_call()
        history, attributes = self.user_sampler.history, self.user_sampler.inspect_attributes()
        extra_state = self.applier.serialize(history.get_log(to_fingerprint(attributes)), history.applied, attributes)
        return create_snapshot(self.applier, "", self.user_sampler.get_states(), extra_state)

    def load(self, seed: int, cursor: Cursor, *, is_reproducible: bool) -> None:
        snapshot, load = cursor.snapshot, self._load
        assert snapshot is not None
        stream = self._get_rereadable(EpochSeed(seed, cursor.epoch + cursor.done), cursor.position)
        if stream and stream.iteration.record.first_read_names and load and _is_same_load(load, seed, cursor):
            return  # Frameworks load a state again after their workers have prefetched.
        previous_states = copy.deepcopy(self.user_sampler.get_states())
        try:
            self.user_sampler.load_states(get_start_states(snapshot))
        except Exception as error:
            self.user_sampler.load_states(previous_states)
            raise StateMismatchError(
                f"the sampler refuses the states that were saved for it ({error!r}); build it as the saving run did"
            ) from error
        stream = self._get_rereadable()
        check = restore_sampler(
            self.applier,
            snapshot,
            stream.iteration.reader if stream else None,
            validates_items=is_reproducible and not cursor.position,
        )
        if not is_reproducible:  # No replay gives the same values.
            check = replace(check, rewritten_names=frozenset(check.saved.causes))
        self._latest, self._streams, self._load = None, None, _Load(seed, cursor, check, previous_states)

    def undo_load(self) -> None:
        if self._load:
            self.applier.load(None, [])
            self.user_sampler.history.iteration = None
            if self._load.previous_states:
                self.user_sampler.load_states(self._load.previous_states)
        self._latest = self._load = None


def _is_same_load(load: _Load, seed: int, cursor: Cursor) -> bool:
    is_same_position = (load.seed, replace(load.cursor, snapshot=None)) == (seed, replace(cursor, snapshot=None))
    return is_same_position and are_equal(vars(load.cursor.snapshot), vars(cursor.snapshot))
