"""One iteration of the user's sampler: reading it up to a saved position and beyond, and taking snapshots of it."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..checkpoint.encoding import decode_value, encode_value
from ..checkpoint.schema import describe_structure
from ..checkpoint.snapshot import Cursor, SamplerSnapshot, create_stream_mismatch_error
from ..errors import RankwiseError, StateMismatchError
from ..index_stream import BLOCK_SIZE, MIN_FIRST_BLOCK_SIZE, count_samples
from ..rng.epoch_seed import EpochSeed
from ..utils.checksums import compute_checksum
from ..utils.containers import are_equal
from ..utils.wait_logging import WaitLogger
from .epoch_applier import EpochApplier
from .fingerprint import STATE_DICT_PREFIX, find_names_changed_by_iteration, to_fingerprint
from .generator_frames import UNKNOWN_CHECKSUM, checksum_pending_items, find_aliased_attributes, restore_alias
from .history import IterationRecord
from .replay import ResumeCheck
from .replay_log import ALL_ITEMS


@dataclass(frozen=True)
class IterationOptions:
    start: Cursor
    step_size: int = 1  # The items of one step of all ranks.
    reads_ahead: bool = True  # The sharding options need more than one step's items at a time.
    is_prefix: bool = True  # Every rank has consumed the first `start.position` items, and has read few others.
    has_training_loop: bool = False  # A loader reads the items, so a training loop may act between two steps.


@dataclass(frozen=True)
class SamplerCapture:
    states: list[Any]  # May share objects with the sampler.
    extra_state: dict[str, Any]


class SamplerIteration:
    """The caller has applied the epoch. An iteration that is not `is_logged` is nested inside another."""

    def __init__(
        self,
        applier: EpochApplier,
        epoch_seed: EpochSeed,
        options: IterationOptions,
        training_thread_id: int | None = None,
        *,
        is_logged: bool = True,
    ) -> None:
        self._applier, self._user_sampler, self._options = applier, applier.user_sampler, options
        user_sampler, history = self._user_sampler, self._user_sampler.history
        self._saved = options.start.snapshot.extra_state if options.start.snapshot and options.start.position else {}
        self.length = user_sampler.get_length(epoch_seed)
        self._start_states: list[Any] | RankwiseError
        try:
            self._start_states = copy.deepcopy(user_sampler.get_states()) if is_logged else []
        except RankwiseError as error:  # This prevents a save, but not the iteration.
            self._start_states = error
        if is_logged:
            history.record_changes(user_sampler.compute_fingerprint())
        self.record, self._applied = IterationRecord(epoch_seed, history.log), history.applied
        self.is_logged, self._start_integers = is_logged, history.integers
        history.iteration = self.record if is_logged else history.iteration
        self._training_thread_id = training_thread_id
        self.reader = user_sampler.create_reader(epoch_seed, training_thread_id)
        self._first_step: list[int] = []  # The count and checksum of the first items, which no update has affected.
        self.was_updated = False  # The saving run's training loop updated the sampler, so the replayed items differ.

    @property
    def start_states(self) -> list[Any]:
        if isinstance(self._start_states, RankwiseError):
            raise self._start_states
        return self._start_states

    @property
    def is_stepwise(self) -> bool:
        """False if reading ahead is required, or has no effect."""
        reader, options = self.reader, self._options
        return not options.reads_ahead and (reader.executes_code or (options.has_training_loop and not reader.is_fixed))

    def iter_blocks(self, check: ResumeCheck | None) -> Iterator[list[Any]]:
        options = self._options
        position = options.start.position if options.is_prefix else 0
        if check and not options.start.position:
            check.run(self._user_sampler.inspect_attributes(), self._applied, is_mid_epoch=False)
        block: list[Any] = []
        for block in self.iter_blocks_up_to(position, check):
            yield block
        reader, first_items, block_size = self.reader, block[:MIN_FIRST_BLOCK_SIZE], MIN_FIRST_BLOCK_SIZE
        # Each block costs every rank of a broadcast a store call, so it holds at least 16 steps.
        max_size = max(BLOCK_SIZE, 16 * options.step_size) * len(first_items)
        max_size = max(max_size // max(1, sum(map(count_samples, first_items))), MIN_FIRST_BLOCK_SIZE)
        is_stepwise = self.is_stepwise
        while not reader.is_exhausted:
            if is_stepwise:
                yield reader.read_items(options.step_size - (reader.item_count - position) % options.step_size)
            else:
                block_size = max_size if reader.is_fixed else min(8 * block_size, max_size)
                yield reader.read_items(block_size)

    def iter_blocks_up_to(self, position: int, check: ResumeCheck | None) -> Iterator[list[Any]]:
        """Yield the first step or, on a resume, as many items as the saving run had read."""
        saved, epoch = self._saved, self.record.epoch_seed.epoch
        block = self._read_first_step()
        if self._options.start.position:
            wait_logger = WaitLogger(f"still replaying the sampler to position {position:,} of epoch {epoch}")
            reader = self.reader
            while reader.item_count + BLOCK_SIZE < position and not reader.is_exhausted:
                yield block
                block = reader.read_items(BLOCK_SIZE)
                wait_logger.log_if_due()
            saved_count = saved.get("pulled", 0) + saved.get("ended", 0)
            block = block + reader.read_items(max(saved_count, position) - reader.item_count)
            if check:
                check.run(self._user_sampler.inspect_attributes(), self._applied, is_mid_epoch=True)
            if "states" in saved and not are_equal(self._user_sampler.get_states(reader.rng), saved["states"]):
                block = self._restore_training_loop_updates(block)
        if self.is_logged:
            self.record_own_changes()
        yield block

    def record_own_changes(self) -> None:
        """Attribute the changes since the start to the sampler. No training loop has had a batch yet."""
        record, history, fingerprint = self.record, self._user_sampler.history, self._user_sampler.compute_fingerprint()
        record.first_read_names |= find_names_changed_by_iteration(record.start_log.latest, fingerprint)
        history.log = record.get_log_within(fingerprint)

    def update_record(self, items_checksum: int) -> None:
        """`items_checksum` covers all items that have been read."""
        reader, record = self.reader, self.record
        if reader.fixed_checksum is not None:
            record.is_fixed, record.item_count, record.items_checksum = True, 1, reader.fixed_checksum
        else:
            record.item_count = ALL_ITEMS if reader.is_exhausted else reader.item_count
            record.items_checksum = items_checksum

    def _read_first_step(self) -> list[Any]:
        options, user_sampler, saved_step = self._options, self._user_sampler, self._saved.get("first")
        minimum = MIN_FIRST_BLOCK_SIZE if options.reads_ahead or "checksum_covers_first_block" in self._saved else 1
        count = saved_step[0] if saved_step else max(minimum, 1 if options.reads_ahead else options.step_size)
        was_just_loaded, user_sampler.was_just_loaded = user_sampler.was_just_loaded, False
        block = self.reader.read_items(count)
        if was_just_loaded and (not block or (saved_step and saved_step[1] != compute_checksum(block))):
            # Many samplers treat a loaded state as a position to skip to, once. This one is from the last iteration.
            self.reader = user_sampler.create_reader(self.record.epoch_seed, self._training_thread_id)
            block = self.reader.read_items(count)
        self._first_step = [count, compute_checksum(block)]
        if saved_step and saved_step != self._first_step:
            difference = "begins with other items than when the state was saved"
            raise create_stream_mismatch_error(self.record.epoch_seed.epoch, difference)
        return block

    def _restore_training_loop_updates(self, block: list[Any]) -> list[Any]:
        """Load the sampler's state from the moment of the save. Return `block` with the items that were read then."""
        reader, saved, user_sampler = self.reader, self._saved, self._user_sampler
        aliases = find_aliased_attributes(reader.iterator, user_sampler.sampler)
        user_sampler.load_states(saved["states"], reader.rng)
        user_sampler.was_just_loaded = False
        if "unused" not in saved:  # The sampler was read far ahead, so its items must match the checksum.
            return block
        if reader.item_count < saved["pulled"] or saved["unused"] is None:
            difference = "cannot be replayed as far as it had been read"
            raise create_stream_mismatch_error(self.record.epoch_seed.epoch, difference)
        name, pending_checksum = type(user_sampler.sampler).__name__, checksum_pending_items(reader.iterator)
        if UNKNOWN_CHECKSUM in (pending_checksum, saved["pending"]):
            raise StateMismatchError(
                f"the training loop updated {name}, and rankwise cannot inspect the generator of its __iter__ on the "
                "Python version that saved or loads the state. Upgrade rankwise, or save between epochs."
            )
        has_aliases = all(restore_alias(*aliases[alias]) for alias in saved["aliased"] if alias in aliases)
        if not has_aliases or pending_checksum != saved["pending"]:
            raise StateMismatchError(
                f"the __iter__ of {name} held values at the save that depend on the training loop and are not in its "
                "state_dict. Keep them in attributes that state_dict covers, or save between epochs."
            )
        reader.rng.import_states(saved["generators"])
        replayed_items = block[: len(block) - (reader.item_count - saved["pulled"] + len(saved["unused"]))]
        reader.item_count, reader.is_exhausted, self.was_updated = saved["pulled"], saved["ended"], True
        return [*replayed_items, *decode_value(saved["unused"])]

    def revert_first_read(self) -> None:
        """Restore the epoch, and the samplers that have state_dict unless other code has changed them since."""
        user_sampler, names = self._user_sampler, self.record.first_read_names
        user_sampler.restore_epoch_attributes(self._start_integers)
        if any(name.startswith(STATE_DICT_PREFIX) for name in names) and not self._options.start.position:
            after_read, current = user_sampler.history.log.latest, user_sampler.compute_fingerprint()
            if all(current.get(name) == after_read.get(name) for name in names):
                user_sampler.load_states(self.start_states)
                self.record.first_read_names = frozenset(
                    name for name in names if not name.startswith(STATE_DICT_PREFIX)
                )

    def create_start_snapshot(self) -> SamplerSnapshot:
        attributes = self._user_sampler.inspect_attributes()
        log = replace(self.record.get_log_within(to_fingerprint(attributes)), latest=self.record.start_log.latest)
        extra_state = self._applier.serialize(log, self._applied, attributes)
        return create_snapshot(self._applier, "", self.start_states, extra_state)

    def capture_state(self, *, is_done: bool) -> SamplerCapture:
        """Return the sampler's current state, as that of a position in this iteration or as that of its end."""
        attributes, record = self._user_sampler.inspect_attributes(), self.record
        log = record.get_log_within(to_fingerprint(attributes))
        if self.reader.is_interrupted and log.latest != record.start_log.latest:
            raise RankwiseError(
                f"{type(self._user_sampler.sampler).__name__} raised or was interrupted part-way through a step, so "
                "its state at the last batch is unknown. Resume from an earlier checkpoint."
            )
        if is_done and record.item_count:
            log = log.with_iteration(record.epoch_seed, record.item_count, record.items_checksum)
        states = self._user_sampler.get_states(self.reader.rng)
        return SamplerCapture(states, self._applier.serialize(log, self._applied, attributes))

    def create_mid_epoch_snapshot(self, capture: SamplerCapture, checksum: str, unused: list[Any]) -> SamplerSnapshot:
        """`unused` are the items that were read from the sampler and have not reached the training loop."""
        reader, states, extra_state = self.reader, capture.states, dict(capture.extra_state)
        if reader.item_count and ("replay" in extra_state or not are_equal(states, self.start_states)):
            extra_state["first"] = self._first_step
            if not reader.is_fixed:
                extra_state |= {"pulled": reader.item_count, "ended": reader.is_exhausted}
            if states:
                extra_state["states"] = states
            if states and self.is_stepwise and reader.executes_code:
                extra_state |= {
                    "unused": None,
                    "generators": reader.rng.export_states(),
                    "aliased": list(find_aliased_attributes(reader.iterator, self._user_sampler.sampler)),
                    "pending": checksum_pending_items(reader.iterator),
                }
                with suppress(TypeError):  # They are needed only if the training loop has updated the sampler.
                    extra_state["unused"] = list(map(encode_value, unused))
        return create_snapshot(self._applier, checksum, self.start_states, extra_state)


def create_snapshot(
    applier: EpochApplier, checksum: str, states: list[Any], extra_state: dict[str, Any]
) -> SamplerSnapshot:
    """torch.distributed.checkpoint loads the keys that a new sampler's state has, so other states must be opaque."""
    [structure] = applier.user_sampler.history.state_structure or [None]
    if describe_structure(states) == structure:
        return SamplerSnapshot(checksum, states, extra_state)
    return SamplerSnapshot(
        checksum, _replace_leaves_with_none(structure) or [], {**extra_state, "start_states": states}
    )


def _replace_leaves_with_none(structure: Any) -> Any:
    if isinstance(structure, dict):
        return {key: _replace_leaves_with_none(member) for key, member in structure.items()}
    return list(map(_replace_leaves_with_none, structure)) if isinstance(structure, list) else None
