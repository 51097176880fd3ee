"""Checks and corrections for the consumers that `call_stack` finds, where they would lose or repeat data."""

import threading
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ..checkpoint.snapshot import Cursor
from ..errors import RankwiseError
from ..index_stream import count_samples
from ..progress.iteration_state import IterationState
from ..sharding.options import Sharder, ShardingOptions
from .call_stack import CallStackInfo

TRACK_ADVICE = "If a prefetcher reads the loader, write `for batch in loader.track(prefetcher)`."


def create_passthrough_sharder(options: ShardingOptions) -> Sharder:
    """Accelerate is going to shard the batches, so it gets the whole stream."""
    if options.layout.reads_ahead or options.split_batches:
        raise RankwiseError(
            "Accelerate shards the batches of torch's loader itself, and knows nothing of layout= or "
            "split_batches=; pass a rankwise.DataLoader to accelerator.prepare instead"
        )
    return options.create_sharder(0, 1)


def set_accelerate_remainder(chunks: Iterator[Iterator[Any]], stack: CallStackInfo) -> Iterator[Iterator[Any]]:
    """Give gather_for_metrics the unpadded size of the last step, which it would derive from the dataset's length."""
    loader, world_size = stack.accelerate_loader, stack.accelerate_world_size
    if loader is None or world_size == 1 or loader._drop_last or not hasattr(loader.batch_sampler, "even_batches"):
        return chunks
    batch_sampler = loader.batch_sampler
    step_size = (batch_sampler.batch_size or 1) * (1 if batch_sampler.split_batches else world_size)

    def iter_counted_items() -> Iterator[Any]:
        sample_count = 0
        for item_count, item in enumerate(chain.from_iterable(chunks), 1):
            sample_count = sample_count + count_samples(item) if item_count % step_size else 0
            yield item
        loader.remainder = sample_count

    return iter([iter_counted_items()])


def check_frameworks(stack: CallStackInfo, start: Cursor) -> None:
    if stack.skips_batches and (start.position or start.done):
        raise RankwiseError(
            "the loaded state already resumes at the right batch, and skipping more would lose data; "
            "leave out skip_first_batches, or with the Hugging Face Trainer use rankwise.transformers.Trainer"
        )
    if stack.lacks_lightning_callback:
        raise RankwiseError(
            "Lightning would lose data on a resume, or when the number of batches changes, without rankwise's "
            "callback; pass callbacks=[rankwise.lightning.Callback()] to the Trainer"
        )


def check_trainer_step_count(stack: CallStackInfo, sharder: Sharder, length: int | None) -> None:
    """The Hugging Face Trainer assumes that all epochs have the length of the first."""
    if (
        stack.trainer_step_count is None
        or length is None
        or stack.skips_batches
        or sharder.options.layout.is_node_local
    ):
        return
    step_count = sharder.count_steps(length) // (stack.batch_size * stack.accelerate_world_size)
    if step_count > stack.trainer_step_count:
        raise RankwiseError(
            f"this epoch has {step_count} batches, but the Trainer would stop after {stack.trainer_step_count}, as in "
            "the first epoch; use rankwise.transformers.Trainer"
        )


def require_known_buffers(iteration: IterationState, *, is_done: bool) -> None:
    consumer = iteration.consumer
    if consumer.unknown_buffer_name and (not is_done or consumer.has_batches_left()):
        raise RankwiseError(
            f"{consumer.unknown_buffer_name} reads ahead of the training loop or regroups its items, so the position "
            "is unknown; save between epochs, or pass the single-process sampler to rankwise.DataLoader"
        )


def require_known_progress(iteration: IterationState, *, is_done: bool = False) -> None:
    require_known_buffers(iteration, is_done=is_done)
    if iteration.consuming_thread is not threading.current_thread():
        raise RankwiseError(
            f"the thread {iteration.consuming_thread.name!r} reads this loader, so rankwise cannot tell which batches "
            f"have reached this thread. {TRACK_ADVICE} Between epochs, it is enough to call set_epoch with the next "
            "epoch first."
        )
