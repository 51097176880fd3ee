"""The iterator of a distributed sampler, which torch's loader or the user reads directly."""

from collections.abc import Iterator
from typing import Any
from weakref import ref

from ..errors import RankwiseError
from ..utils.pickling import ProcessLocalChain
from . import call_stack, usage_checks
from .call_stack import ShardedMixin


def create_sampler_iterator(sampler: ShardedMixin) -> Iterator[Any]:
    """Nothing happens until the first `next`, because loaders create iterators that they never read."""
    coordinator = sampler._coordinator

    def iter_item_chunks() -> Iterator[Iterator[Any]]:
        if start_wrapped_iteration := coordinator.live.start_wrapped_iteration:
            yield from start_wrapped_iteration().iter_item_chunks(runs_checks=False)
            return
        while True:
            stack = call_stack.inspect_call_stack(sampler)
            iteration = coordinator.start_iteration(sampler._sharding_options, stack, get_items())
            yield from usage_checks.set_accelerate_remainder(iteration.iter_item_chunks(runs_checks=True), stack)
            if not iteration.is_cancelled:
                iteration.finish()
                return
            if stack.consumer.buffer_counters or stack.consumer.unknown_buffer_name:
                raise RankwiseError(
                    "load_state_dict was called during an iteration, and torch's loader has already prefetched batches "
                    "from before the load. Break out of the loop and start a new one, or use rankwise.DataLoader."
                )

    items = ProcessLocalChain.from_iterable(iter_item_chunks())
    get_items = ref(items)
    if not coordinator.live.start_wrapped_iteration:  # Otherwise the loader's own iterator represents the iteration.
        coordinator.live.epochs.expect_iteration(items)
    return items
