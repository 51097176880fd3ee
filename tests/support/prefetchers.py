"""Prefetchers and loader subclasses that read ahead of the training loop."""

import queue
import threading
from itertools import islice

import rankwise


class RepeatingSampler:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class MultiEpochLoader(rankwise.DataLoader):
    """Reuses its workers by reading all epochs from one iterator, as timm's MultiEpochsDataLoader does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.step_count = len(self)
        object.__setattr__(self, "batch_sampler", RepeatingSampler(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        return islice(self.iterator, self.step_count)


def prefetch_one_batch(batches):
    """Stay one batch ahead of the consumer, as a CUDA prefetcher does."""
    buffered_batches = []
    for batch in batches:
        yield from buffered_batches
        buffered_batches = [batch]
    yield from buffered_batches


def prefetch_in_thread(batches, depth=2):
    batch_queue = queue.Queue(depth)

    def fill_queue():
        try:
            for batch in batches:
                batch_queue.put(batch)
            batch_queue.put(None)
        except Exception as error:
            batch_queue.put(error)

    threading.Thread(target=fill_queue, daemon=True, name="prefetcher").start()
    while (batch := batch_queue.get()) is not None:
        if isinstance(batch, Exception):
            raise batch
        yield batch
