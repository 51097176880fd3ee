"""Random augmentation. By default rankwise never repeats random values; `seed_samples` derives them from positions."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
import pytest
import torch
from support.fake_samplers import RaggedBatchSampler
from support.prefetchers import prefetch_in_thread
from support.rng import get_global_rng_states

from rankwise import DataLoader, DistributedSampler, RankwiseError, TokenBatchSampler


class AugmentedDataset:
    """Each sample is its index, followed by a random value from each global RNG."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return index, torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()


def create_loader(batch_size=4, **options):
    return DataLoader(AugmentedDataset(), batch_size, shuffle=True, seed=1, collate_fn=list, **options)


def read_samples(batches):
    return [sample for batch in batches for sample in batch]


def collect_torch_values(samples):
    return {sample[1] for sample in samples}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_seeded_samples_are_identical_after_resume(options):
    reference_loader, loader, resumed_loader = (create_loader(seed_samples=True, **options) for _ in range(3))
    expected = read_samples(reference_loader) + read_samples(reference_loader)
    for _ in islice(loader, 5):
        state = loader.state_dict()
    resumed_loader.load_state_dict(state)
    assert read_samples(resumed_loader) + read_samples(resumed_loader) == expected[20:]


def test_seeded_samples_do_not_depend_on_world_size_workers_or_batch_size():
    loaders = [create_loader(2, num_replicas=3, rank=rank, num_workers=rank, seed_samples=True) for rank in range(3)]
    assert sorted(read_samples(chain(*loaders))) == sorted(read_samples(create_loader(6, seed_samples=True)))


def test_ranks_with_same_global_seed_generate_distinct_values():
    random_values = []
    for rank in range(2):
        torch.manual_seed(0)
        samples = read_samples(create_loader(num_replicas=2, rank=rank, num_workers=2))
        random_values += [value for sample in samples for value in sample[1:]]
    assert len(set(random_values)) == 48 * 3


def test_epoch_after_resumed_epoch_has_new_random_values():
    loader, resumed_loader = (create_loader(num_workers=2) for _ in range(2))
    for _ in islice(loader, 5):
        state = loader.state_dict()
    resumed_loader.load_state_dict(state)
    resumed_epoch, next_epoch = read_samples(resumed_loader), read_samples(resumed_loader)
    assert not collect_torch_values(resumed_epoch) & collect_torch_values(next_epoch)


def wrap_in_list(sample):
    return [sample]


SAMPLER_OPTIONS = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 3},
    "sequential": lambda: {"batch_size": 3},
    "unbatched": lambda: {"shuffle": True, "batch_size": None, "collate_fn": wrap_in_list},
    "batches": lambda: {"batch_sampler": RaggedBatchSampler(48, [7])},
    "tokens": lambda: {"batch_sampler": TokenBatchSampler(np.arange(48) % 9, 20)},
}
LAYOUT_OPTIONS = [
    {},
    {"split_batches": True},
    {"layout": "contiguous"},
    {"layout": "node_local"},
    {"layout": "balanced", "cost": np.arange(48) % 5},
]


def read_all_ranks(sampler_name, world_size, state=None, step_count=None, **options):
    """Return the sorted samples of all ranks without padding, and the state after reading them."""
    samples = []
    for rank in range(world_size):
        arguments = {"collate_fn": list, "seed": 1, "seed_samples": True, **SAMPLER_OPTIONS[sampler_name](), **options}
        loader = DataLoader(AugmentedDataset(), num_replicas=world_size, rank=rank, **arguments)
        if state:
            loader.load_state_dict(state)
        for batch in islice(loader, step_count):
            samples += [sample for sample, keep in zip(batch, loader.mask, strict=True) if keep]
    return sorted(samples), loader.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("options", LAYOUT_OPTIONS, ids=lambda options: next(iter(options.items()), "default")[-1])
@pytest.mark.parametrize("sampler_name", SAMPLER_OPTIONS)
def test_random_values_depend_only_on_position_in_every_layout(sampler_name, options):
    has_batch_sampler = "batch_sampler" in SAMPLER_OPTIONS[sampler_name]()
    if (has_batch_sampler and options.get("layout") == "node_local") or (
        sampler_name == "unbatched" and "split_batches" in options
    ):
        options = {"tail": "uneven"}
    expected = read_all_ranks(sampler_name, 1)[0]
    assert read_all_ranks(sampler_name, 5, **options)[0] == expected
    assert len({value for sample in expected for value in sample[1:]}) == 48 * 3
    if options.get("layout") in (None, "balanced"):
        first_samples, state = read_all_ranks(sampler_name, 2, step_count=2, **options)
        middle_samples, state = read_all_ranks(sampler_name, 1, state, step_count=2, **options)
        last_samples = [] if state["done"] else read_all_ranks(sampler_name, 3, state, **options)[0]
        assert sorted(first_samples + middle_samples + last_samples) == expected


class BatchFetchDataset(AugmentedDataset):
    def __getitems__(self, indices):
        return list(zip(indices[:], torch.rand(len(indices)).tolist(), strict=True))


def append_random_value(samples):
    return [*samples, random.random()]


@pytest.mark.parametrize(
    "dataset", [AugmentedDataset(), BatchFetchDataset(), torch.utils.data.Subset(BatchFetchDataset(), range(48))]
)
@pytest.mark.parametrize(
    "worker_options",
    [{"num_workers": 2}, pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow)],
)
def test_collate_fn_and_getitems_are_seeded_by_batch_position(dataset, worker_options):
    expected, batches = (
        list(DataLoader(dataset, 4, seed=1, collate_fn=append_random_value, seed_samples=True, **options))
        for options in ({}, worker_options)
    )
    assert batches == expected
    assert len({batch[-1] for batch in expected}) == len({batch[0][1] for batch in expected}) == 12


def test_unbatched_samples_are_seeded_in_workers():
    assert read_all_ranks("unbatched", 2, num_workers=1)[0] == read_all_ranks("unbatched", 1)[0]


def test_samples_of_distributed_sampler_do_not_depend_on_world_size():
    def read_sorted_samples(world_size):
        samples = []
        for rank in range(world_size):
            sampler = DistributedSampler(48, world_size, rank)
            loader = DataLoader(AugmentedDataset(), 4, sampler=sampler, collate_fn=list, seed_samples=True)
            samples += read_samples(loader)
        return sorted(samples)

    assert read_sorted_samples(1) == read_sorted_samples(3)


def test_seed_samples_preserves_global_rngs_and_varies_by_epoch():
    loader = create_loader(seed_samples=True)
    iterator = iter(loader)
    next(iterator)
    np.random.randn()
    rng_states = get_global_rng_states()
    first_epoch = read_samples(iterator)
    assert get_global_rng_states() == rng_states
    assert not collect_torch_values(first_epoch) & collect_torch_values(read_samples(loader))


def test_restart_with_same_global_seed_does_not_repeat_worker_values_by_default():
    def read_numpy_values(state):
        torch.manual_seed(0)
        loader = create_loader(num_workers=1)
        if state:
            loader.load_state_dict(state)
        return {sample[2] for sample in read_samples(loader)}, loader.state_dict()

    first_values, state = read_numpy_values(None)
    assert not first_values & read_numpy_values(state)[0]


def test_samples_of_nested_subset_do_not_depend_on_batch_size():
    dataset = torch.utils.data.Subset(torch.utils.data.Subset(AugmentedDataset(), range(40)), range(8, 32))
    small_batch_samples, large_batch_samples = (
        read_samples(DataLoader(dataset, batch_size, seed=1, collate_fn=list, seed_samples=True))
        for batch_size in (2, 6)
    )
    assert small_batch_samples == large_batch_samples


@pytest.mark.parametrize("num_workers", [0, 1])
def test_seed_samples_in_background_thread_requires_worker(num_workers):
    loader = create_loader(seed_samples=True, num_workers=num_workers)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(read_samples, loader)
    if num_workers:
        assert future.result() == read_samples(create_loader(seed_samples=True))
    else:
        assert "pass num_workers=1" in str(future.exception())


@pytest.mark.parametrize("prefetches_before_track", [False, True])
def test_tracked_prefetch_thread_that_calls_set_epoch_still_requires_worker(prefetches_before_track):
    def iter_epoch():
        loader.set_epoch(0)
        yield from loader

    loader = create_loader(seed_samples=True)
    batches = prefetch_in_thread(iter_epoch(), 1)
    batches = chain([next(batches)], batches) if prefetches_before_track else batches
    with pytest.raises(RankwiseError, match="pass num_workers=1"):
        list(loader.track(batches))
