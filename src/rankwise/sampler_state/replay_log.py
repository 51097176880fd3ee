"""The immutable record of what has happened to a sampler: its iterations, and what changed each attribute."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from ..rng.epoch_seed import EpochSeed
from .fingerprint import CONTENT_PREFIX, STATE_DICT_PREFIX, Fingerprint, find_changed_names

ALL_ITEMS = -1
# Stands for all content that changed in a way that cannot be attributed to the sampler. It has no digest, because a
# dataset's cache differs between ranks and the state must not.
UNATTRIBUTED_CONTENT = CONTENT_PREFIX + "a dataset, table or namespace"


class Cause(StrEnum):
    """The values are saved in states."""

    SET_EPOCH = "set_epoch"
    SET_EPOCH_IN_PLACE = "set_epoch_in_place"
    ITERATION = "iteration"  # Includes the training loop's updates during an iteration. A replay separates the two.
    LENGTH = "length"  # A cache that __len__ fills. It is recomputed on demand, so it is neither saved nor checked.
    TRAINING_LOOP = "training_loop"  # Between iterations.


class LogEntry(NamedTuple):
    epoch_seed: EpochSeed
    item_count: int  # 0 if only set_epoch was called. May be ALL_ITEMS.
    repeats_set_epoch: bool  # set_epoch was called again for the epoch of the previous entry.


class _Span(NamedTuple):
    """Consecutive entries that differ only in their epochs, which are evenly spaced."""

    seed: int
    first_epoch: int
    epoch_step: int
    entry_count: int
    item_count: int
    repeats_set_epoch: bool


@dataclass(frozen=True)
class ReplayLog:
    spans: tuple[_Span, ...] = ()
    pending: LogEntry | None = None  # A call of set_epoch that no iteration has followed. It is not in `spans` yet.
    items_checksum: int | None = None  # Of the last entry that read items.
    initial: Fingerprint | None = None
    latest: Fingerprint = field(default_factory=dict)  # From the last inspection.
    causes: Mapping[str, frozenset[Cause]] = field(default_factory=dict)  # By attribute. Only those with no state_dict.
    is_reconfigured: bool = False  # The training loop changed the sampler between iterations.

    def get_names(self, cause: Cause) -> set[str]:
        return {name for name, causes in self.causes.items() if cause in causes}

    def get_cache_names(self) -> set[str]:
        return self.get_names(Cause.LENGTH) - self.get_names(Cause.ITERATION)

    def with_changes(self, names: Set[str], cause: Cause, fingerprint: Fingerprint) -> Self:
        if not names and fingerprint == self.latest:
            return self
        new_causes = {
            name: self.causes.get(name, frozenset()) | {cause}
            for name in names
            if not name.startswith(STATE_DICT_PREFIX)
        }
        return replace(self, latest=fingerprint, causes={**self.causes, **new_causes})

    def with_training_loop_changes(self, fingerprint: Fingerprint) -> Self:
        """Attribute all changes since the last inspection to the training loop."""
        if self.initial is None:
            return replace(self, initial=fingerprint, latest=fingerprint)
        if fingerprint == self.latest:
            return self
        names = {name for name in find_changed_names(self.latest, fingerprint) if name.startswith("sampler")}
        log = replace(self, is_reconfigured=True) if names else self
        # An attribute that did not exist at first is a cache, such as a cached_property.
        return log.with_changes(names & self.initial.keys(), Cause.TRAINING_LOOP, fingerprint)

    def with_set_epoch(self, epoch_seed: EpochSeed, *, is_repeat: bool) -> Self:
        return replace(self._with_entry(self.pending), pending=LogEntry(epoch_seed, 0, is_repeat))

    def with_iteration(self, epoch_seed: EpochSeed, item_count: int, items_checksum: int) -> Self:
        log, entry = self, LogEntry(epoch_seed, item_count, False)
        if self.pending and self.pending.epoch_seed == epoch_seed:
            entry = self.pending._replace(item_count=item_count)
        else:
            log = log._with_entry(self.pending)
        return replace(log._with_entry(entry), pending=None, items_checksum=items_checksum)

    def _with_entry(self, entry: LogEntry | None) -> Self:
        if entry is None:
            return self
        (seed, epoch), item_count, repeats_set_epoch = entry
        spans, span = self.spans, _Span(seed, epoch, 0, 1, item_count, repeats_set_epoch)
        if spans:
            last = spans[-1]
            epoch_step = epoch - last.first_epoch if last.entry_count == 1 else last.epoch_step
            is_alike = (last.seed, last.item_count, last.repeats_set_epoch) == (seed, item_count, repeats_set_epoch)
            if is_alike and epoch == last.first_epoch + epoch_step * last.entry_count:
                spans, span = spans[:-1], last._replace(epoch_step=epoch_step, entry_count=last.entry_count + 1)
        return replace(self, spans=(*spans, span))

    def iter_entries(self) -> Iterator[LogEntry]:
        for span in self.spans:
            for index in range(span.entry_count):
                epoch_seed = EpochSeed(span.seed, span.first_epoch + span.epoch_step * index)
                yield LogEntry(epoch_seed, span.item_count, span.repeats_set_epoch)

    def serialize(self, value_names: Set[str]) -> dict[str, Any]:
        """Return the extra state for all attributes except `value_names`, which are saved by value."""
        names, initial = sorted(self.causes.keys() - value_names - self.get_cache_names()), self.initial or {}
        attributes = {
            name: [
                *(None if name == UNATTRIBUTED_CONTENT else digests.get(name, 0) for digests in (initial, self.latest)),
                sorted(map(str, self.causes[name])),
            ]
            for name in names
        }
        extra_state: dict[str, Any] = {"attributes": attributes} if names else {}
        if any(self.causes[name] != {Cause.TRAINING_LOOP} for name in names):
            spans = list(map(list, self.spans))
            extra_state["replay"] = {
                "spans": spans,
                "checksum": self.items_checksum,
                "is_reconfigured": self.is_reconfigured,
            }
        return extra_state

    @classmethod
    def parse(cls, extra_state: dict[str, Any]) -> Self:
        attributes, replay = extra_state.get("attributes", {}), extra_state.get("replay", {})
        return cls(
            spans=tuple(_Span(*span) for span in replay.get("spans", ())),
            items_checksum=replay.get("checksum"),
            initial={name: initial for name, (initial, _, _) in attributes.items()},
            latest={name: latest for name, (_, latest, _) in attributes.items()},
            causes={name: frozenset(map(Cause, causes)) for name, (_, _, causes) in attributes.items()},
            is_reconfigured=replay.get("is_reconfigured", False),
        )
