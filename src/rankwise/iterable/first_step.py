"""The first step of an iteration, which may be the only one, and may happen on some ranks only.

`next(iter(loader))` on one rank cannot wait for the others. So a rank that holds a batch of the first step yields it
after a short wait, and a thread completes the step if the other ranks arrive later. They cannot tell such an iteration
from this rank's next one. So the next iteration at the same cursor continues this one instead of starting again.
"""

import copy
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice
from typing import Any
from weakref import ref

from ..distributed.store import StoreClosedError, compute_poll_interval
from ..errors import RankwiseError
from .step_reader import RankBatch, StepReader
from .step_schedule import Assignment

_ARRIVAL_WAIT_SECONDS = 1.0
_ABANDONED_WAIT_SECONDS = 10.0  # After its loader is freed or the program ends, the thread waits this long.


class FirstStep:
    def __init__(self, reader: StepReader, *, reads_in_process: bool) -> None:
        self._reader: StepReader | None = reader
        self._result: Future[None] | None = None  # The thread's.
        self._is_cancelled = threading.Event()
        self._batch = self._find_own_batch(reader)
        if self._batch is None or _wait_briefly(reader, reads_in_process=reads_in_process):
            reader.exchange.wait_for_arrivals()
            self._batch = reader.read_step()
        else:
            self._result = Future()
            arguments = reader, self._result, self._is_cancelled, ref(self)
            threading.Thread(target=_complete_step, args=arguments, name="rankwise-first-step").start()

    @staticmethod
    def _find_own_batch(reader: StepReader) -> RankBatch | None:
        """Return the batch that this rank gets, if that does not depend on the other ranks."""
        reader.buffer.read_rounds(1)
        outputs = reader.buffer.outputs
        if reader.plan.skipped_batch_count or any(info.failure for info, _ in outputs.values()):
            return None
        keys = ((worker_id, 0) for worker_id in islice(reader.plan.owner_ranks, reader.exchange.group.size))
        return next((reader.get_local_batch(Assignment(key)) for key in keys if key in outputs), None)

    @property
    def reader(self) -> StepReader:
        if self._reader is None:
            raise RankwiseError(
                "two iterators of one loader are read alternately, as in zip(loader, loader), and would yield the "
                "same batches. Use two loaders."
            )
        return self._reader

    def get_batch(self) -> RankBatch | None:
        """With other ranks, return a copy: the training loop may modify a batch that is yet to be sent or reused."""
        if self._batch is None or self.reader.exchange.group.size == 1:
            return self._batch
        return self._batch._replace(batch=copy.deepcopy(self._batch.batch), is_local=False)

    def wait_if_all_arrived(self) -> None:
        if self._result and self._reader and self._reader.exchange.have_all_arrived():
            self._result.result()

    def cancel(self) -> None:
        """All ranks have started a later iteration, so none will arrive."""
        self._is_cancelled.set()

    def take_reader(self, commit_iteration: Callable[[], None]) -> StepReader:
        """Complete the step, for an iteration that continues beyond it."""
        reader, self._reader = self.reader, None
        commit_iteration()
        if self._result:
            reader.exchange.wait_for_arrivals()
            self._result.result()
        return reader


def _wait_briefly(reader: StepReader, *, reads_in_process: bool) -> bool:
    """Return whether all ranks have arrived. If not, the thread has the batches that it needs from this process."""
    buffer, exchange, deadline = reader.buffer, reader.exchange, time.monotonic() + _ARRIVAL_WAIT_SECONDS
    while not exchange.have_all_arrived():
        if reads_in_process and len(buffer.outputs) < exchange.group.size and not buffer.is_exhausted:
            buffer.read_rounds(buffer.round_count + 1)  # In the thread, this would race for the global RNGs.
        elif (remaining_seconds := deadline - time.monotonic()) > 0:
            time.sleep(0.0002 + (_ARRIVAL_WAIT_SECONDS - remaining_seconds) / 10)
        else:
            return False
    return True


def _complete_step(
    reader: StepReader, result: Future[None], is_cancelled: threading.Event, get_owner: Callable[[], Any]
) -> None:
    last_owned_time, interval = time.monotonic(), compute_poll_interval(1.5, reader.exchange.group.size)
    try:
        while not reader.exchange.have_all_arrived():
            if get_owner() is not None and threading.main_thread().is_alive():
                last_owned_time = time.monotonic()
            if is_cancelled.wait(interval) or time.monotonic() > last_owned_time + _ABANDONED_WAIT_SECONDS:
                raise StoreClosedError
        if reader.read_step() is None:
            raise RankwiseError(
                "the dataset has fewer batches than there are ranks, so tail='drop' leaves no step; pass tail='pad'"
            )
    except Exception as error:
        if not isinstance(error, StoreClosedError):  # The training loop may be in a collective, and never get this.
            logging.getLogger("rankwise").error("rankwise: %s", error)
        result.set_exception(error)
    else:
        result.set_result(None)
