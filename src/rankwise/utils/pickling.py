"""Pickling of live iterators, which a worker process can reach through its dataset or collate_fn."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, Never, override

from ..errors import RankwiseError


class ProcessLocalIterator(Iterator[Any]):
    """An iterator whose pickled copy holds no state, and raises if it is read."""

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return _DetachedIterator, ()


class ProcessLocalChain(chain[Any], ProcessLocalIterator):
    """An itertools.chain that can be pickled and weakly referenced."""

    __reduce__ = ProcessLocalIterator.__reduce__


class _DetachedIterator(ProcessLocalIterator):
    @override
    def __next__(self) -> Never:
        raise RankwiseError(
            "this iterator is a pickled copy, which cannot continue the iteration. Call iter(loader) in this process, "
            "and use state_dict() and load_state_dict() to transfer the position."
        )
