"""Iterable datasets, and a list-based model of the batches that torch's DataLoader yields from them."""

import random
from itertools import accumulate, batched, count, islice, zip_longest

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info


class RangeDataset(IterableDataset):
    """Never calls get_worker_info."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


class FileDataset(IterableDataset):
    """Data files of consecutive integers, which the workers take in turn."""

    def __init__(self, *file_sizes):
        self.files = [range(end - size, end) for size, end in zip(file_sizes, accumulate(file_sizes), strict=True)]

    def list_worker_samples(self):
        info = get_worker_info()
        files = self.files[info.id :: info.num_workers] if info else self.files
        return [sample for file in files for sample in file]

    def __iter__(self):
        return iter(self.list_worker_samples())


class ShuffleBufferDataset(FileDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng, buffer = random.Random(self.epoch), []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 16:
                yield buffer.pop(rng.randrange(16))
        yield from buffer


class SeekableDataset(FileDataset):
    position = 0
    read_count = 0  # Of all copies in this process.

    def __iter__(self):
        for sample in self.list_worker_samples()[self.position :]:
            SeekableDataset.read_count += 1
            self.position += 1
            yield sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return count(info.id, info.num_workers)


def list_reference_batches(dataset, batch_size, worker_count, *, drop_last=False):
    """Return the batches of a FileDataset as torch's loader with `worker_count` workers orders them."""
    samples = [
        [sample for file in dataset.files[index::worker_count] for sample in file] for index in range(worker_count)
    ]
    rounds = zip_longest(*(batched(worker_samples, batch_size) for worker_samples in samples))
    return [
        list(batch) for batches in rounds for batch in batches if batch and (len(batch) == batch_size or not drop_last)
    ]


def group_into_steps(batches, world_size):
    return [sorted(map(list, step)) for step in batched(batches, world_size)]


def merge_into_steps(batches_by_rank):
    """Return the batches of each step without those that are all padding. The ranks must have equal step counts."""
    return [sorted(filter(None, step)) for step in zip(*batches_by_rank, strict=True)]


def run_training_loop(loader, max_steps=None, group=None):
    """Return this rank's batches without padding."""
    batches = []
    for batch in islice(loader, max_steps):
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1), group=group)
        batches.append(batch[loader.mask].tolist())
    return batches
