"""Broadcast rank 0's index stream through the store, for sync="broadcast"."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ..errors import RankwiseError
from ..index_stream import IndexStream
from ..utils.tensor_pickling import pickle_by_value
from . import process_groups
from .loader_ids import SINGLE_RANK_ADVICE
from .store import RankStore

_RETAINED_MESSAGE_COUNT = 64
_MAX_TRACKED_MESSAGES = 4096
_recent_messages = WeakKeyDictionary[RankStore, deque[tuple[str, int]]]()  # Each key, with the collective count.


def send_stream(store: RankStore, key_prefix: str, open_stream: Callable[[], IndexStream]) -> IndexStream:
    """Publish the stream's length, then each block, then None. Errors are published too, so that no rank hangs."""
    message_indices = count()

    def publish_message(message: Any) -> Any:
        key = f"{key_prefix}/{next(message_indices)}"
        store.write(key, bytes(pickle_by_value(message)))
        _delete_unread_messages(store, key)
        return message

    def iter_messages() -> Iterator[Any]:
        try:
            stream = open_stream()
            yield publish_message(stream.length)
            yield from map(publish_message, stream.blocks)
        except Exception as error:
            publish_message(RankwiseError(f"the sampler failed on rank 0: {error!r}"))
            raise
        publish_message(None)

    return _build_stream(iter_messages())


def _delete_unread_messages(store: RankStore, new_key: str) -> None:
    """The last reader deletes a message. A rank that has run a collective far beyond one will never read it."""
    messages, collective_count = _recent_messages.setdefault(store, deque()), store.count_collectives()
    messages.append((new_key, collective_count))
    while len(messages) > _RETAINED_MESSAGE_COUNT and messages[0][1] < messages[-_RETAINED_MESSAGE_COUNT][1]:
        store.delete_key(messages.popleft()[0])
    if len(messages) > _MAX_TRACKED_MESSAGES:  # Without collectives, any rank may still read it.
        messages.popleft()


def receive_stream(store: RankStore, key_prefix: str, description: str) -> IndexStream:
    """Return the stream that `send_stream` publishes. `description` identifies it in log and error messages."""
    timeout = process_groups.get_timeout(dist.group.WORLD)

    def iter_messages() -> Iterator[Any]:
        for message_index in count():
            key = f"{key_prefix}/{message_index}"
            message = pickle.loads(store.wait(key, f"the items of {description}", SINGLE_RANK_ADVICE, timeout))
            store.release_key(key, store.world_size - 1)
            if isinstance(message, RankwiseError):
                raise message
            if message_index and message is None:
                return
            yield message

    return _build_stream(iter_messages())


def _build_stream(messages: Iterator[Any]) -> IndexStream:
    return IndexStream(messages, next(messages))
