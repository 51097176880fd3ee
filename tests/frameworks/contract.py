"""Assertions that must hold under every framework, on real ranks whose global RNGs have different seeds.

Each framework has a driver, `train(loader, num_epochs, directory, save_step, resume)`. It trains for `num_epochs`
epochs and saves a checkpoint in `directory` after step `save_step`, or loads that checkpoint first if `resume` is true.
It returns this rank's batches, grouped by epoch.
"""

from itertools import chain

import numpy as np
import torch
from support.fake_samplers import ListSampler, RaggedBatchSampler, Shuffler
from support.iterable_datasets import ShuffleBufferDataset
from support.rng import seed_all
from support.simulation import flatten_batches, interleave_ranks

import rankwise
from rankwise.adapter_api import find_loader_handle

DATASET_SIZE, NUM_EPOCHS = 24, 3
SAMPLER_ARGUMENTS = {
    "custom_sampler": lambda: {"sampler": Shuffler(DATASET_SIZE), "batch_size": 2},
    "torch_sampler": lambda: {"sampler": torch.utils.data.RandomSampler(range(DATASET_SIZE)), "batch_size": 2},
    "fixed_order": lambda: {"sampler": ListSampler(range(DATASET_SIZE)[::-1]), "batch_size": 2},
    "batch_sampler": lambda: {"batch_sampler": RaggedBatchSampler(DATASET_SIZE, [12])},
    "varying_batch_sampler": lambda: {"batch_sampler": RaggedBatchSampler(DATASET_SIZE, [6, 12, 4])},
}


class ArrayStateSampler:
    """Rotates its order in each iteration, and has NumPy values in its state."""

    def __init__(self):
        self.order = np.arange(8)

    def __iter__(self):
        self.order = np.roll(self.order, 1)
        return iter(self.order.tolist())

    def __len__(self):
        return 8

    def state_dict(self):
        return {"order": self.order, "mean": self.order.mean(), "is_odd": self.order % 2 == 1}

    def load_state_dict(self, state):
        self.order = state["order"]


class FailingDataset:
    """Raises for the samples at `failing_indices`."""

    def __init__(self, samples, failing_indices):
        self.samples, self.failing_indices = samples, failing_indices

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index in self.failing_indices:
            raise OSError(f"sample {index} is corrupt")
        return self.samples[index]


def create_loader(loader_type, sampler_name, dataset=range(DATASET_SIZE), **options):
    """Return a rankwise loader if `loader_type` is "rankwise", and otherwise a torch loader with a rankwise sampler."""
    arguments = SAMPLER_ARGUMENTS[sampler_name]()
    if loader_type == "rankwise":
        return rankwise.DataLoader(dataset, **arguments, **options)
    argument_name = "sampler" if "sampler" in arguments else "batch_sampler"
    arguments[argument_name] = rankwise.DistributedSamplerWrapper(arguments[argument_name])
    return torch.utils.data.DataLoader(dataset, **arguments, **options)


def run_driver(rank, train, loader_type, sampler_name, directory, save_step=None, resume=False, loader_options=None):
    """Run the driver `train` with a new loader, and return this rank's batches by epoch and the loader's seed."""
    seed_all(100 * resume + rank)
    loader = create_loader(loader_type, sampler_name, **loader_options or {})
    epochs = train(loader, NUM_EPOCHS, directory, save_step, resume)
    return epochs, find_loader_handle(loader).seed


def run_iterable_driver(rank, train, directory, save_step=None, resume=False):
    """Run the driver `train` over uneven data files, which have 6 steps on two ranks. Return as `run_driver` does."""
    seed_all(100 * resume + rank)
    loader = rankwise.DataLoader(ShuffleBufferDataset(20, 4), batch_size=2)
    return train(loader, NUM_EPOCHS, directory, save_step, resume), None


def assert_reads_iterable_once(rank_results):
    """Assert that two ranks have equal step counts, and yield each sample once per epoch, in a new order."""
    epoch_orders = set()
    for shards in zip(*(epochs for epochs, _ in rank_results), strict=True):
        assert list(map(len, shards)) == [6, 6]
        epoch_orders.add(order := tuple(flatten_batches(interleave_ranks(shards))))
        assert sorted(order) == list(range(DATASET_SIZE))
    assert len(epoch_orders) == NUM_EPOCHS


def check_loader_options(prepare_loader, train, directory):
    """Check `tail="fill"`, `max_failed_samples` and `strict_resume` on each of two ranks. `train` is a driver."""
    for dataset, options, expected_samples in [
        (range(21), {"tail": "fill"}, range(21)),
        (ShuffleBufferDataset(18, 3), {"tail": "fill"}, range(21)),
        (FailingDataset(range(24), {0, 23}), {"max_failed_samples": 1}, range(1, 23)),
    ]:
        loader, samples = rankwise.DataLoader(dataset, batch_size=4, **options), []
        for batch in prepare_loader(loader):
            assert len(batch) == 4
            samples += loader.gather_step(batch).tolist()
        assert sorted(samples) == list(expected_samples)
    train(rankwise.DataLoader(range(8), batch_size=2, shuffle=True), 1, directory, 2, False)
    torch.distributed.barrier()
    loader = rankwise.DataLoader(range(12), batch_size=2, shuffle=True, strict_resume=False)
    first_epoch, second_epoch = train(loader, 2, directory, None, True)
    assert (first_epoch, sorted(loader.gather(second_epoch))) == ([], list(range(12)))


def assert_matches_single_process(rank_results, loader_type, sampler_name, shards_samples=None):
    """Assert that the ranks have equal step counts and together yield the single-process order of each epoch.

    `shards_samples` states whether samples or whole batches are assigned to the ranks.
    """
    if shards_samples is None:
        shards_samples = loader_type != "rankwise" and "sampler" in SAMPLER_ARGUMENTS[sampler_name]()
    _, seed = rank_results[0]
    reference_loader = rankwise.DataLoader(
        range(DATASET_SIZE), **SAMPLER_ARGUMENTS[sampler_name](), seed=seed, num_replicas=1, collate_fn=list
    )
    epoch_orders = set()
    assert all(len(epochs) == NUM_EPOCHS for epochs, _ in rank_results)
    for epoch in range(NUM_EPOCHS):
        shards, expected_batches = [epochs[epoch] for epochs, _ in rank_results], list(reference_loader)
        assert {len(shard) for shard in shards} == {len(expected_batches) // len(rank_results)}
        if shards_samples:
            assert interleave_ranks(list(map(flatten_batches, shards))) == flatten_batches(expected_batches)
        else:
            assert interleave_ranks(shards) == expected_batches
        assert sorted(flatten_batches(interleave_ranks(shards))) == list(range(DATASET_SIZE))
        epoch_orders.add(tuple(flatten_batches(expected_batches)))
    assert len(epoch_orders) == (1 if sampler_name == "fixed_order" else NUM_EPOCHS)


def assert_resumes_exactly(uninterrupted, resumed, save_step):
    """Assert that each epoch of `resumed` has the samples that follow `save_step` in `uninterrupted`.

    If the world sizes are equal, each rank must also yield the same batches in the same order.
    """
    if len(uninterrupted) == len(resumed):
        remaining_batches = [list(chain(*epochs))[save_step:] for epochs, _ in uninterrupted]
        assert [list(chain(*epochs)) for epochs, _ in resumed] == remaining_batches
    epoch_start_step = 0
    for epoch, batches in enumerate(uninterrupted[0][0]):
        skip_count = max(save_step - epoch_start_step, 0)
        expected = flatten_batches(interleave_ranks([epochs[epoch][skip_count:] for epochs, _ in uninterrupted]))
        actual = flatten_batches(interleave_ranks([epochs[epoch] for epochs, _ in resumed]))
        assert sorted(actual) == sorted(expected)
        epoch_start_step += len(batches)
