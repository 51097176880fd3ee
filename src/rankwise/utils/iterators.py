"""Helpers for iterators that the user's code returns."""

from collections.abc import Iterator
from itertools import repeat


def prevent_restart[T](iterator: Iterator[T]) -> Iterator[T]:
    """Return an iterator that only calls `next` on `iterator`.

    islice, chain and `for` call `iter` on their argument, which restarts a sampler that is its own iterator.
    """
    return map(next, repeat(iterator))
