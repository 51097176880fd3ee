"""The multiprocessing context and the queue that connect the transport to torch's loader."""

import multiprocessing
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any, override
from weakref import WeakKeyDictionary, WeakSet

from .collation import install_tensor_collation
from .decoder import BatchDecoder, WorkerLeases, release_exited_workers
from .encoder import BatchEncoder, BufferMessage
from .message_pipe import MessagePipe
from .shared_buffer import is_shared_memory_writable

_RETAINED_BATCHES_PER_WORKER = 2  # Beyond the prefetched ones: the training loop's current and previous batch.
_leases_by_loader: WeakKeyDictionary[Any, WorkerLeases] = WeakKeyDictionary()
_worker_encoder: BatchEncoder | None = None  # Set in worker processes only.


def create_worker_context(loader: Any) -> Any:
    """Return the `multiprocessing_context` to use in place of `loader.multiprocessing_context`.

    `loader` is the user's loader. All its iterations share the limit on the buffers that retained batches occupy.
    The result is `loader.multiprocessing_context` itself without workers, on other systems than Linux, and for a
    context that is not the standard library's, which may use threads or its own pickler.
    """
    context = loader.multiprocessing_context
    is_standard = context is None or type(context).__module__ == BaseContext.__module__
    if not (loader.num_workers and is_standard and sys.platform == "linux" and is_shared_memory_writable()):
        return context
    max_lease_count = (loader.prefetch_factor or 0) + _RETAINED_BATCHES_PER_WORKER
    leases = _leases_by_loader.setdefault(loader, defaultdict(WeakSet))
    return TransportContext(context or multiprocessing.get_context(), loader.num_workers, max_lease_count, leases)


class TransportContext(BaseContext):
    """Starts processes as `context` does, and creates a WorkerQueue in place of a multiprocessing.Queue."""

    def __init__(self, context: Any, worker_count: int, max_lease_count: int, leases: WorkerLeases) -> None:
        self._context, self._leases, self._max_lease_count = context, leases, max_lease_count
        self._worker_count, self._worker_ids = worker_count, cycle(range(worker_count))
        self._name = context.get_start_method()

    def __reduce__(self) -> tuple[Any, ...]:
        return TransportContext, (self._context, self._worker_count, self._max_lease_count, defaultdict(WeakSet))

    @override
    def get_context(self, method: str | None = None) -> Any:
        """BaseContext creates its locks and events with this context."""
        return self._context.get_context(method)

    @override
    def Queue(self, maxsize: int = 0) -> Any:
        return WorkerQueue(MessagePipe(*self.Pipe(duplex=False)), BatchDecoder(self._leases, self._max_lease_count))

    def Process(self, *, target: Callable[..., None], args: tuple[Any, ...] = (), **options: Any) -> Any:
        return self._context.Process(target=_run_worker, args=(next(self._worker_ids), target, *args), **options)


def _run_worker(worker_id: int, target: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    global _worker_encoder
    _worker_encoder = BatchEncoder(worker_id)
    install_tensor_collation(_worker_encoder.pool)
    target(*args, **kwargs)


class WorkerQueue:
    """The methods of multiprocessing.Queue that torch's loader uses, for its index queues and its result queue.

    `put` serializes in the calling thread. So an error reaches the caller, and no thread switch delays a message.
    """

    def __init__(self, pipe: MessagePipe, decoder: BatchDecoder | None = None) -> None:
        self._pipe, self._decoder = pipe, decoder

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerQueue, (self._pipe,)

    def put(self, value: Any, block: bool = True, timeout: float | None = None) -> None:
        self._pipe.send_message(
            _worker_encoder.encode_result(value) if _worker_encoder else ForkingPickler.dumps(value)
        )

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        try:
            value = pickle.loads(self._pipe.receive_message(timeout if block else 0))
            return self._decoder.decode_result(value) if self._decoder and type(value) is BufferMessage else value
        except Exception:  # A killed worker causes a timeout, or an error from torch's SIGCHLD handler.
            release_exited_workers()
            raise

    def close(self) -> None:
        """torch closes the index queues after the workers have exited."""
        self._pipe.close()
        release_exited_workers()

    def cancel_join_thread(self) -> None:
        """A process never waits for its unsent messages when it exits."""
