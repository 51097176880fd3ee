"""The ranks' reports, which they exchange through the store.

All ranks post a report, and collect those of the others later. A report adds to one counter, and writes its events
only if it has any. So a rank's store calls for a step do not depend on the world size.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..distributed.loader_ids import SINGLE_RANK_ADVICE
from ..distributed.scoped_store import ScopedStore
from ..distributed.store import StoreClosedError, compute_poll_interval
from ..errors import RankwiseError
from ..utils.finalizers import register_finalizer
from ..utils.wait_logging import WaitLogger

# The counter has three fields: the ranks that have reported, those with events, and those whose batches are expensive.
_FIELD_SIZE = 1 << 20
_SLOW_WAIT_SECONDS = 0.2  # After this, a waiting rank also looks for a reason to give up.
_LOCKSTEP_ADVICE = f"Every rank must take the same number of batches from an iterable dataset. {SINGLE_RANK_ADVICE}"


@dataclass(frozen=True)
class RankGroup:
    rank: int
    global_ranks: tuple[int, ...]  # For messages, by rank.
    timeout: float

    @property
    def size(self) -> int:
        return len(self.global_ranks)


class Reports(NamedTuple):
    events: list[list[Any]]  # Of all ranks, sorted by rank.
    is_expensive: bool  # On any rank.


@dataclass
class _Progress:
    posted_count: int = 0
    is_finished: bool = False


class ReportExchange:
    """Raises StoreClosedError if the store's server has exited."""

    def __init__(self, store: ScopedStore, group: RankGroup, description: str) -> None:
        """`description` names the iteration in messages."""
        self.store, self.group, self._description = store, group, description
        self.check_conflict: Callable[[], None] = type(None)  # Raises if the ranks are in different iterations.
        self._progress, self._counter, self._previous_keys = _Progress(), 0, list[str]()
        self._arrival_count, self._arrival_attempt = store.add("arrived", 1), store.rank_store.attempt
        register_finalizer(self, _post_departure, store, group.rank, self._progress)

    def have_all_arrived(self) -> bool:
        """Return whether every rank has started this iteration."""
        if self._arrival_count < self.group.size:
            self.store.rank_store.join_current_attempt()  # After a restart, this rank may have joined a stale one.
            previous_attempt, self._arrival_attempt = self._arrival_attempt, self.store.rank_store.attempt
            self._arrival_count = self.store.add("arrived", int(self._arrival_attempt != previous_attempt))
        return self._arrival_count >= self.group.size

    def wait_for_arrivals(self) -> None:
        self.wait_until(self.have_all_arrived, "to start")

    def post_report(self, events: list[list[Any]], *, is_expensive: bool = False) -> None:
        index = self._progress.posted_count
        if events:
            self.store.append_line(f"events/{index}", json.dumps([self.group.rank, events]))
        increment = 1 + _FIELD_SIZE * (bool(events) + _FIELD_SIZE * is_expensive)
        self._counter = self.store.add(f"counter/{index}", increment)
        self._progress.posted_count += 1

    def collect_reports(self) -> Reports:
        """Wait for the reports that match this rank's last one."""
        index = self._progress.posted_count - 1
        keys = [f"counter/{index}", f"events/{index}"]

        def is_complete() -> bool:
            if self._counter % _FIELD_SIZE < self.group.size:
                self._counter = self.store.add(keys[0], 0)
            return self._counter % _FIELD_SIZE == self.group.size

        self.wait_until(is_complete, "to continue")
        expensive_count, event_count = divmod(self._counter // _FIELD_SIZE, _FIELD_SIZE)
        reports = sorted(map(json.loads, self.store.read_lines(keys[1]))) if event_count else []
        # A rank posts only after it has collected the previous reports, so no rank needs those now.
        for key in self._previous_keys:
            if index % self.group.size == self.group.rank:
                self.store.delete_key(key, is_plain=True)
            else:
                self.store.forget_key(key)
        self._previous_keys = keys if event_count else keys[:1]
        return Reports([event for _, events in reports for event in events], expensive_count > 0)

    def finish(self) -> None:
        """Declare that this rank has its last batch. The rank that hosts the store must not exit before the others."""
        if self._progress.is_finished:
            return
        self._progress.is_finished, rank_store = True, self.store.rank_store
        with suppress(RankwiseError, StoreClosedError):
            self.post_report([])
            if rank_store.rank == 0 and not rank_store.outlives_job:
                self.collect_reports()

    def wait_until(self, is_done: Callable[[], object], action: str, peer_rank: int | None = None) -> None:
        """Poll `is_done`, which depends on `peer_rank` or else on all ranks."""
        if is_done():
            return
        wait_logger = WaitLogger(f"waiting for the other ranks {action} {self._description}. {_LOCKSTEP_ADVICE}")
        waiting_key, is_registered = f"waiting/{self._progress.posted_count}", False
        while True:
            elapsed_seconds = wait_logger.log_if_due()
            time.sleep(compute_poll_interval(elapsed_seconds, self.group.size))
            departures = self._read_departures(peer_rank) if elapsed_seconds > _SLOW_WAIT_SECONDS else []
            if is_done():
                return
            if departures:
                raise RankwiseError(
                    f"{self._format_ranks(departures)} stopped iterating {self._description}, by an error or a break, "
                    f"while {self._format_ranks([self.group.rank])} continued. {_LOCKSTEP_ADVICE}"
                )
            if elapsed_seconds > self.group.timeout:
                waiting_ranks = set(map(int, self.store.read_lines(waiting_key)))
                missing_ranks = (
                    sorted(set(range(self.group.size)) - waiting_ranks) if peer_rank is None else [peer_rank]
                )
                raise RankwiseError(
                    f"{self._format_ranks(missing_ranks)} failed {action} {self._description} within the process "
                    f"group's timeout of {self.group.timeout:g} s, and may have died or stalled. {_LOCKSTEP_ADVICE}"
                )
            if elapsed_seconds > _SLOW_WAIT_SECONDS:
                self.check_conflict()
            if elapsed_seconds > self.group.timeout / 2 and not is_registered:
                self.store.append_line(waiting_key, str(self.group.rank))
                is_registered = True

    def _read_departures(self, peer_rank: int | None) -> list[int]:
        """Return the ranks that have left before doing what this rank waits for."""
        departures = map(json.loads, self.store.read_lines("departures"))
        needed_count = max(self._progress.posted_count, 1)
        return sorted(
            rank for rank, count in departures if (count < needed_count if peer_rank is None else rank == peer_rank)
        )

    def _format_ranks(self, ranks: list[int]) -> str:
        names = ", ".join(str(self.group.global_ranks[rank]) for rank in ranks[:8])
        return f"rank {names}" if len(ranks) == 1 else f"ranks {names}{', ...' * (len(ranks) > 8)}"


def _post_departure(store: ScopedStore, rank: int, progress: _Progress) -> None:
    if not progress.is_finished:
        with suppress(StoreClosedError):
            store.append_line("departures", json.dumps([rank, progress.posted_count]))
