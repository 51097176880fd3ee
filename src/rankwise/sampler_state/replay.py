"""Restoring a sampler from a snapshot, by replaying its earlier iterations where needed, and validating the result."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ..checkpoint.snapshot import SamplerSnapshot
from ..errors import StateMismatchError
from ..index_stream import BLOCK_SIZE
from ..rng.epoch_seed import EpochSeed
from ..utils.checksums import SCALAR_TYPES, compute_checksum
from ..utils.wait_logging import WaitLogger
from .epoch_applier import EpochApplier
from .fingerprint import CONTENT_PREFIX, Attributes, Fingerprint, find_names_changed_by_iteration
from .history import AppliedEpoch
from .introspection import has_set_epoch
from .item_reader import ItemReader
from .replay_log import ALL_ITEMS, Cause, LogEntry, ReplayLog
from .user_sampler import UserSampler

_ADVICE = (
    "Give the sampler state_dict and load_state_dict. Without those, load the state into a new sampler that nothing "
    "has iterated yet, and restore what the training loop changes yourself. To continue regardless, omit the state and "
    "call set_epoch."
)


@dataclass(frozen=True)
class ResumeCheck:
    """Compares a sampler with the saved log when its first iteration begins, after the user could restore it."""

    saved: ReplayLog
    before_load: Fingerprint
    after_replay: Fingerprint
    items_match: bool = False
    rewritten_names: frozenset[str] = frozenset()  # Each iteration assigns these anew, so earlier values do not matter.
    saved_call_epoch: int | None = None  # If set_epoch changes the sampler, the epoch whose changes the state holds.

    def run(self, attributes: Attributes, applied: AppliedEpoch | None, *, is_mid_epoch: bool) -> None:
        if applied and self.saved_call_epoch not in (None, applied.epoch_seed.epoch):
            self._check_settings_at_set_epoch(applied.fingerprint)
        for name, causes in sorted(self.saved.causes.items()):
            if name.startswith(CONTENT_PREFIX) or not causes & {Cause.ITERATION, Cause.TRAINING_LOOP}:
                continue
            expected, before, replayed = (
                self.saved.latest[name],
                self.before_load.get(name, 0),
                self.after_replay.get(name, 0),
            )
            actual = attributes[name].digest if name in attributes else 0
            if expected in (None, actual) or (not is_mid_epoch and expected == replayed):
                continue
            if Cause.ITERATION not in causes:  # A setting, which the resumed training loop may have assigned anew.
                is_unrestored = self.saved.initial is not None and actual == self.saved.initial[name]
            else:
                is_unrestored = actual == before
                was_assigned = not is_mid_epoch and before == replayed
                if not (is_unrestored or was_assigned or self._is_irrelevant(name, attributes, is_mid_epoch)):
                    raise _create_mismatch_error(name, "replaying the sampler's iterations gives it another value")
            if is_unrestored:
                raise _create_mismatch_error(name, "the training loop changed it, and a replay does not")

    def _check_settings_at_set_epoch(self, fingerprint: Fingerprint) -> None:
        """set_epoch may read a setting, so an assignment after the call comes too late."""
        for name, initial in sorted((self.saved.initial or {}).items()):
            is_setting = self.saved.causes[name] == {Cause.TRAINING_LOOP}
            if is_setting and fingerprint.get(name) == initial != self.saved.latest[name]:
                raise _create_mismatch_error(
                    name, "the training loop changed it, and had not when set_epoch was called"
                )

    def _is_irrelevant(self, name: str, attributes: Attributes, is_mid_epoch: bool) -> bool:
        """A scalar such as a timer may differ if the items are equal. Within an epoch, a checksum compares those."""
        is_scalar = name in attributes and type(attributes[name].value) in SCALAR_TYPES
        may_be_timer = is_scalar and (type(attributes[name].value) is float or not self.saved.is_reconfigured)
        return name in self.rewritten_names or (may_be_timer and (self.items_match or is_mid_epoch))


def _create_mismatch_error(name: str, reason: str) -> StateMismatchError:
    return StateMismatchError(f"{name} is not what it was when the state was saved: {reason}. {_ADVICE}")


def restore_sampler(
    applier: EpochApplier, snapshot: SamplerSnapshot, open_reader: ItemReader | None, *, validates_items: bool
) -> ResumeCheck:
    """Bring the sampler to the start of the saved epoch. `open_reader` is that of a single-batch iteration."""
    user_sampler, extra_state = applier.user_sampler, snapshot.extra_state
    saved, saved_call, states = ReplayLog.parse(extra_state), extra_state.get("set_epoch"), get_start_states(snapshot)
    values = saved_call["values"] if saved_call else {}
    before, open_reader = _revert_unconfirmed_changes(applier, saved, set(values), open_reader)
    applier.load(None, [])
    user_sampler.load_states(states)

    check = ResumeCheck(saved, before, before)
    if not _restore_without_replay(applier, saved, saved_call, has_replay="replay" in extra_state):
        is_rollback = not _is_prefix(user_sampler.history.log, saved)
        entries = _find_missing_entries(saved, user_sampler.history.log, before, is_rollback=is_rollback)
        check = _replay(applier, saved, entries, before, open_reader, validates_items=validates_items)
        if saved_call and saved_call["is_pending"]:
            _apply_saved_call(applier, saved_call, is_first_call=False)
        user_sampler.load_states(states)
        if is_rollback:
            _require_rewound(saved, user_sampler.compute_fingerprint())

    older_names = _write_older_values(user_sampler, extra_state.get("values_before_set_epoch", []))
    applier.load(saved_call, states)
    applier.overrides_nested_epochs = extra_state.get("overrides_nested_epochs", False)
    user_sampler.accept_assignments()
    _adopt_log(applier, saved, saved_call, before, older_names)
    changed_epoch = saved_call["epoch"] if saved_call and (values or saved.get_names(Cause.SET_EPOCH)) else None
    return replace(check, after_replay=user_sampler.history.log.latest, saved_call_epoch=changed_epoch)


def _revert_unconfirmed_changes(
    applier: EpochApplier, saved: ReplayLog, value_names: set[str], open_reader: ItemReader | None
) -> tuple[Fingerprint, ItemReader | None]:
    """Return the fingerprint from which the restore starts, and `open_reader` if the replay can continue reading it."""
    history = applier.user_sampler.history
    record, first_epoch_seed = history.iteration, next((entry.epoch_seed for entry in saved.iter_entries()), None)
    is_first_entry = record is not None and record.epoch_seed == first_epoch_seed and not history.log.spans
    if open_reader and record and record.first_read_names and is_first_entry:
        history.iteration = None
        return record.start_log.latest, open_reader
    applier.revert_last_call()
    history.record_changes(applier.user_sampler.compute_fingerprint())
    applier.revert_first_changes(except_names={*saved.causes, *value_names})
    return history.log.latest, None


def _restore_without_replay(
    applier: EpochApplier, saved: ReplayLog, saved_call: dict[str, Any] | None, *, has_replay: bool
) -> bool:
    """Repeat at most the last call of set_epoch. Return whether that suffices."""
    if not saved_call or saved.get_names(Cause.ITERATION) or saved.get_names(Cause.SET_EPOCH_IN_PLACE):
        if not has_replay:
            applier.user_sampler.history.applied = None
        return not has_replay
    _apply_saved_call(applier, saved_call, is_first_call=True)
    names = saved.get_names(Cause.SET_EPOCH)
    if not has_replay or _matches(saved.latest, applier.user_sampler.compute_fingerprint(), names):
        return True
    applier.revert_last_call()  # Objects that set_epoch builds from their predecessors need all earlier calls.
    return False


def _write_older_values(user_sampler: UserSampler, older_values: list[dict[str, Any]]) -> set[str]:
    """Assign the values that a format 2 state has for each sampler with set_epoch. Return the attributes' names."""
    keys = set()
    for sampler, values in zip(user_sampler.find_samplers(has_set_epoch), older_values, strict=False):
        for key, value in values.items():
            setattr(sampler, key, value)
            keys.add((id(sampler), key))
    attributes = user_sampler.inspect_attributes() if keys else {}
    return {
        name for name, value in attributes.items() if (id(value.owner), value.key) in keys and not value.stores_epoch
    }


def _require_rewound(saved: ReplayLog, fingerprint: Fingerprint) -> None:
    for name in sorted(saved.get_names(Cause.SET_EPOCH) - saved.get_names(Cause.ITERATION)):
        if not name.startswith(CONTENT_PREFIX) and not _matches(saved.latest, fingerprint, {name}):
            raise _create_mismatch_error(name, "later calls of set_epoch have changed it, and cannot be reverted")


def get_start_states(snapshot: SamplerSnapshot) -> list[Any]:
    states: list[Any] = snapshot.extra_state.get("start_states", snapshot.sampler_states)
    return states


def _apply_saved_call(applier: EpochApplier, saved_call: dict[str, Any], *, is_first_call: bool) -> None:
    history = applier.user_sampler.history
    if is_first_call:
        history.applied = None
    if saved_call["is_repeat"]:
        applier.request_epoch(saved_call["epoch"])
    # The call may need arguments or attributes that the training loop supplies. It is then made again with those.
    with suppress(Exception):
        applier.apply_epoch(EpochSeed(saved_call["seed"], saved_call["epoch"]))


def _adopt_log(
    applier: EpochApplier,
    saved: ReplayLog,
    saved_call: dict[str, Any] | None,
    before: Fingerprint,
    older_names: set[str],
) -> None:
    """Continue the saved log, so that a state from the resumed run can be loaded too."""
    history, fingerprint = applier.user_sampler.history, applier.user_sampler.compute_fingerprint()
    log = replace(saved, initial={**before, **(saved.initial or {})}, latest=fingerprint)
    if saved_call:
        log = log.with_changes(saved_call["values"].keys(), Cause.SET_EPOCH, fingerprint)
        log = log.with_changes(set(saved_call["in_place"]), Cause.SET_EPOCH_IN_PLACE, fingerprint)
        if saved_call["is_pending"] and history.applied:
            log = log.with_set_epoch(history.applied.epoch_seed, is_repeat=saved_call["is_repeat"])
    history.log, history.iteration = log.with_changes(older_names, Cause.SET_EPOCH, fingerprint), None


def _matches(expected: Fingerprint | None, actual: Fingerprint, names: set[str]) -> bool:
    return expected is not None and all(expected[name] == actual.get(name, 0) for name in names)


def _is_prefix(local: ReplayLog, saved: ReplayLog) -> bool:
    local_entries = list(local.iter_entries())
    return local_entries == list(islice(saved.iter_entries(), len(local_entries)))


def _find_missing_entries(
    saved: ReplayLog, local: ReplayLog, fingerprint: Fingerprint, *, is_rollback: bool
) -> list[LogEntry]:
    entries, local_entries = list(saved.iter_entries()), list(local.iter_entries())
    has_iterator = any(digest is None and not name.startswith(CONTENT_PREFIX) for name, digest in saved.latest.items())
    if has_iterator and is_rollback:
        raise StateMismatchError(
            "the sampler holds an iterator that has advanced beyond the saved state, and cannot be rewound. "
            "Load the state into a loader with a new sampler, or give the sampler state_dict and load_state_dict."
        )
    names = saved.get_names(Cause.ITERATION) | saved.get_names(Cause.SET_EPOCH)
    is_new = not local_entries and _matches(saved.initial, fingerprint, names)
    if names and _matches(saved.latest, fingerprint, names) and not is_new:
        return []  # The user has restored the sampler, for example by unpickling it.
    return entries if is_rollback else entries[len(local_entries) :]


def _replay(
    applier: EpochApplier,
    saved: ReplayLog,
    entries: list[LogEntry],
    before: Fingerprint,
    reader: ItemReader | None,
    *,
    validates_items: bool,
) -> ResumeCheck:
    user_sampler = applier.user_sampler
    wait_logger = WaitLogger(
        f"still replaying {len(entries)} earlier iterations of {type(user_sampler.sampler).__name__}, because each "
        "changes the sampler; with state_dict and load_state_dict it would resume immediately"
    )
    last_entry, checksum = None, None
    last_iteration = next((entry for entry in reversed(entries) if entry.item_count), None)
    for entry in entries:
        if entry.repeats_set_epoch:
            applier.request_epoch(entry.epoch_seed.epoch)
        try:
            applier.apply_epoch(entry.epoch_seed)
        except TypeError as error:
            raise _create_mismatch_error("the sampler", f"a replay cannot call set_epoch ({error})") from error
        applier.keep_last_call()
        if entry.item_count:
            applier.consume_epoch()
            if saved.get_names(Cause.ITERATION):
                last_entry, checksum = (
                    entry,
                    _replay_iteration(applier, entry, wait_logger, reader, is_last=entry is last_iteration),
                )
        reader = None
        wait_logger.log_if_due()
    check = ResumeCheck(saved, before, before, items_match=checksum is not None and checksum == saved.items_checksum)
    if not validates_items or last_entry is None:
        return check
    once = user_sampler.compute_fingerprint()
    names = saved.get_names(Cause.ITERATION)
    items_differ = None not in (checksum, saved.items_checksum) and not check.items_match
    if not items_differ and (not saved.is_reconfigured or _matches(saved.latest, once, names)):
        return check
    # The replay had other settings. That is harmless if repeating the iteration gives the same result again.
    repeated_checksum = _replay_iteration(applier, last_entry, wait_logger)
    changed_names = find_names_changed_by_iteration(once, user_sampler.compute_fingerprint())
    if items_differ and repeated_checksum != checksum:
        raise _create_mismatch_error(min(changed_names, default="the sampler"), "a replay yields other items")
    rewritten_names = names - changed_names if saved.is_reconfigured else set()
    return replace(
        check,
        items_match=check.items_match and repeated_checksum == checksum,
        rewritten_names=frozenset(rewritten_names),
    )


def _replay_iteration(
    applier: EpochApplier,
    entry: LogEntry,
    wait_logger: WaitLogger,
    reader: ItemReader | None = None,
    *,
    is_last: bool = True,
) -> int | None:
    """For the last iteration, return the checksum of the items, unless `reader` has read some of them already."""
    has_checksum, checksum = is_last and reader is None, 0
    if reader is None:
        applier.user_sampler.get_length(entry.epoch_seed)  # Some samplers compute their items in __len__.
        reader = applier.user_sampler.create_reader(entry.epoch_seed)
    while not reader.is_exhausted and (entry.item_count == ALL_ITEMS or reader.item_count < entry.item_count):
        count = BLOCK_SIZE if entry.item_count == ALL_ITEMS else min(BLOCK_SIZE, entry.item_count - reader.item_count)
        items = reader.read_items(count)
        checksum = compute_checksum(items, checksum) if has_checksum else 0
        wait_logger.log_if_due()
    return reader.fixed_checksum if reader.is_fixed else checksum if has_checksum else None
