"""Iterations that overlap, are rolled back, or continue after an exception. The reference is torch's DataLoader."""

import contextlib
from itertools import chain, islice, repeat

import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import SavedCounting, Shuffler
from support.prefetchers import MultiEpochLoader, prefetch_in_thread, prefetch_one_batch
from support.processes import run_on_ranks
from support.simulation import flatten_batches

from rankwise import DataLoader, DistributedSampler, DistributedSamplerWrapper, RankwiseError


def create_torch_loader(sampler, **options):
    return torch.utils.data.DataLoader(range(1000), 10, sampler=DistributedSamplerWrapper(sampler, seed=0), **options)


SHUFFLING_LOADERS = {
    "shuffle": lambda: DataLoader(range(1000), 10, shuffle=True, seed=0),
    "own sampler": lambda: DataLoader(range(1000), 10, sampler=Shuffler(1000), seed=0),
    "torch's loader": lambda: create_torch_loader(Shuffler(1000)),
}


@pytest.mark.slow
@pytest.mark.parametrize("loader_name", SHUFFLING_LOADERS)
@pytest.mark.parametrize("inner_batch_count", [1, 3])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_iteration_inside_training_loop_is_reshuffled_at_each_step(loader_name, inner_batch_count, sets_epoch):
    """Mixup takes a second batch this way. The outer iterations must equal those with no inner ones."""
    loader, reference_loader = SHUFFLING_LOADERS[loader_name](), SHUFFLING_LOADERS[loader_name]()
    for epoch in range(2):
        outer_batches, inner_batches = [], set()
        if sets_epoch or (inner_batch_count > 1 and loader_name == "torch's loader"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            outer_batches.append(batch)
            inner_batches.add(tuple(flatten_batches(islice(loader, inner_batch_count))))
        assert len(inner_batches) >= 97
        assert flatten_batches(outer_batches) == flatten_batches(reference_loader)


def test_inner_iteration_does_not_call_set_epoch_or_disturb_state():
    class AnnealingSampler:
        offset = 0

        def set_epoch(self, epoch):
            self.offset += 100

        def __iter__(self):
            return (self.offset + index for index in range(12))

    loader, batches, states = DataLoader(range(1000), 2, sampler=AnnealingSampler()), [], []
    for step, batch in enumerate(loader):
        if step >= 2:
            next(iter(loader))
        batches.append(batch)
        states.append(loader.state_dict())
    assert flatten_batches(batches) + flatten_batches(loader) == [*range(100, 112), *range(200, 212)]
    for step, state in enumerate(states[:-1], 1):
        resumed_loader = DataLoader(range(1000), 2, sampler=AnnealingSampler())
        resumed_loader.load_state_dict(state)
        assert flatten_batches(resumed_loader) == list(range(100 + 2 * step, 112))


def test_inner_iteration_of_distributed_sampler_repeats_its_order_as_in_torch():
    sampler = DistributedSampler(40)
    sampler.set_epoch(3)
    loader = DataLoader(range(40), 4, sampler=sampler)
    assert len({tuple(next(iter(loader)).tolist()) for _ in loader}) == 1


@pytest.mark.parametrize("loader_name", SHUFFLING_LOADERS)
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_zip_of_one_shuffling_loader_raises(loader_name, sets_epoch):
    loader, pairs = SHUFFLING_LOADERS[loader_name](), []
    if sets_epoch:
        loader.sampler.set_epoch(1)
    with pytest.raises(RankwiseError, match="Use two loaders"):
        pairs.extend(zip(loader, loader, strict=True))
    assert len(pairs) <= 2


def test_zip_of_one_sequential_loader_yields_equal_pairs_as_in_torch():
    loader = DataLoader(range(6), 2, collate_fn=list)
    assert list(zip(loader, loader, strict=True)) == [([0, 1], [0, 1]), ([2, 3], [2, 3]), ([4, 5], [4, 5])]


def read_with_rollback(batches, state_holder):
    indices = []
    for step, batch in enumerate(islice(batches, 13), 1):
        indices.append(int(batch))
        if step == 2:
            state = state_holder.state_dict()
        if step == 5:
            state_holder.load_state_dict(state)
        if step == 6:
            assert state_holder.state_dict()["position"] == 3
    return indices


ROLLED_BACK_INDICES = [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("prefetch", [None, prefetch_one_batch, prefetch_in_thread])
def test_load_state_dict_inside_training_loop_applies_to_next_batch(options, prefetch):
    loader = DataLoader(range(10), 1, **options)
    batches = iter(loader) if prefetch is None else loader.track(prefetch(loader))
    assert read_with_rollback(batches, loader) == ROLLED_BACK_INDICES


def test_load_state_dict_inside_training_loop_applies_to_loader_with_one_iterator():
    loader = MultiEpochLoader(range(10), 1)
    assert read_with_rollback(chain.from_iterable(repeat(loader)), loader) == ROLLED_BACK_INDICES


def test_load_state_dict_inside_training_loop_rolls_back_sampler_state():
    loader, indices = DataLoader(range(99), 2, sampler=SavedCounting()), []
    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), 10), 1):
        indices += batch.tolist()
        if step == 2:
            state = loader.state_dict()
        if step == 6:
            loader.load_state_dict(state)
    assert indices == [*range(12), *range(4, 12)]


def test_load_state_dict_inside_torch_loader_applies_to_next_batch_or_raises_with_workers():
    sampler = DistributedSamplerWrapper(range(10))
    assert read_with_rollback(torch.utils.data.DataLoader(range(10), sampler=sampler), sampler) == ROLLED_BACK_INDICES
    sampler = DistributedSamplerWrapper(range(10))
    with pytest.raises(RankwiseError, match="already prefetched"):
        read_with_rollback(torch.utils.data.DataLoader(range(10), sampler=sampler, num_workers=1), sampler)


def test_exhausted_iterator_stays_exhausted_after_load():
    loader = DataLoader(range(4), 2)
    state, iterator = loader.state_dict(), iter(loader)
    assert len(list(iterator)) == 2
    loader.load_state_dict(state)
    assert (list(iterator), len(list(loader))) == ([], 2)


class CorruptDataset:
    def __init__(self, *corrupt_indices):
        self.corrupt_indices = corrupt_indices

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index in self.corrupt_indices:
            raise OSError(f"cannot decode the sample at index={index}")
        return index


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("corrupt_indices", [(5,), (0, 5), (9, 15)])
def test_indices_after_dataset_error_are_those_of_failed_batch(num_workers, corrupt_indices):
    loader = DataLoader(CorruptDataset(*corrupt_indices), 4, num_workers=num_workers)
    iterator, failed_starts = iter(loader), []
    for start in range(0, 16, 4):
        try:
            next(iterator)
        except OSError:
            failed_starts.append(start)
        assert loader.indices == list(range(start, start + 4))
    assert failed_starts == [index // 4 * 4 for index in corrupt_indices]


def test_state_after_dataset_error_does_not_skip_failed_batch():
    """A handler that saves and exits must not lose the batch. Reading the next batch makes it count."""

    def read_positions(rank):
        loader = DataLoader(CorruptDataset(5), 2)
        iterator, positions = iter(loader), []
        for _ in range(3):
            with contextlib.suppress(OSError):
                next(iterator)
            dist.all_reduce(torch.zeros(1))
            positions.append(loader.state_dict()["position"])
        return positions

    assert run_on_ranks(2, read_positions) == [[4, 4, 12], [4, 8, 12]]
