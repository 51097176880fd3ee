"""Samples that fail to load: `max_failed_samples`, and StopIteration from the dataset."""

import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import RaggedBatchSampler
from support.processes import run_on_ranks
from support.simulation import flatten_batches
from torch.utils.data import BatchSampler, Subset, get_worker_info

import rankwise
from rankwise import DataLoader, RankwiseError

WORKER_OPTIONS = pytest.mark.parametrize(
    "worker_options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}], ids=["no workers", "workers"]
)


class Files(torch.utils.data.Dataset):
    """`error_cls=None` returns None for a corrupt sample."""

    def __init__(self, size, corrupt_indices=(), error_cls=OSError):
        self.size, self.corrupt_indices, self.error_cls = size, corrupt_indices, error_cls

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index not in self.corrupt_indices:
            return index
        if self.error_cls:
            raise self.error_cls(f"cannot decode the sample at index={index}")
        return None


class BatchedFiles(Files):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class CollatedFiles(Files):
    def __getitems__(self, indices):
        return torch.tensor([Files.__getitem__(self, index) for index in indices])


class ListIndexedFiles(CollatedFiles):
    __getitem__ = CollatedFiles.__getitems__


def list_failed_indices(loader):
    return [failure.index for failure in loader.failed_samples]


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_failed_samples_are_masked_and_omitted_from_gather(num_workers):
    """Indices 4 and 5 are a whole batch."""

    def read_epoch(rank):
        loader = DataLoader(Files(16, [4, 5, 11]), 2, num_workers=num_workers, max_failed_samples=2)
        batches, unmasked, step_results = [], [], []
        for batch in loader:
            dist.all_reduce(torch.zeros(1))
            batches.append(batch)
            unmasked += batch[loader.mask].tolist()
            step_results += loader.gather_step(batch).tolist()
        assert list(map(len, batches)) == [2] * 4
        assert loader.gather(batches).tolist() == loader.gather(batches, order="dataset").tolist() == step_results
        return unmasked, step_results, list_failed_indices(loader)

    unmasked, gathered, failed_indices = zip(*run_on_ranks(2, read_epoch), strict=True)
    expected = [index for index in range(16) if index not in (4, 5, 11)]
    assert sorted(unmasked[0] + unmasked[1]) == gathered[0] == gathered[1] == expected
    assert failed_indices == ([4, 5], [11])


CORRUPT_INDICES = [0, 1, 2, 3, 4, 9, 22]
LOADER_ARGUMENTS = {
    "raises": lambda: {"dataset": Files(23, CORRUPT_INDICES), "batch_size": 4},
    "returns None": lambda: {"dataset": Files(23, CORRUPT_INDICES, None), "batch_size": 4},
    "StopIteration": lambda: {"dataset": Files(23, CORRUPT_INDICES, StopIteration), "batch_size": 4},
    "Subset": lambda: {"dataset": Subset(Files(30, CORRUPT_INDICES), range(23)), "batch_size": 4, "shuffle": True},
    "getitems": lambda: {"dataset": BatchedFiles(23, CORRUPT_INDICES), "batch_size": 4},
    "getitems with None": lambda: {"dataset": BatchedFiles(23, CORRUPT_INDICES, None), "batch_size": 4},
    "collated": lambda: {"dataset": CollatedFiles(23, CORRUPT_INDICES), "batch_size": 4, "collate_fn": torch.as_tensor},
    "batch sampler": lambda: {"dataset": Files(23, CORRUPT_INDICES), "batch_sampler": RaggedBatchSampler(23, [5])},
    "unbatched": lambda: {
        "dataset": Files(23, CORRUPT_INDICES),
        "batch_size": None,
        "collate_fn": lambda index: torch.tensor([index]),
    },
    "list items": lambda: {
        "dataset": ListIndexedFiles(23, CORRUPT_INDICES),
        "batch_size": None,
        "sampler": BatchSampler(range(23), 4, drop_last=False),
    },
    "split_batches": lambda: {"dataset": Files(23, CORRUPT_INDICES), "batch_size": 7, "split_batches": True},
}


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("name", LOADER_ARGUMENTS)
def test_each_sample_is_unmasked_or_reported_once(name, world_size):
    unmasked, failed_indices, step_counts = [], [], set()
    for rank in range(world_size):
        loader = DataLoader(
            **LOADER_ARGUMENTS[name](), num_replicas=world_size, rank=rank, seed=0, max_failed_samples=7
        )
        batches = []
        for batch in loader:
            assert len(batch) == len(loader.mask) and not set(batch.tolist()) & set(CORRUPT_INDICES)
            batches.append(batch)
            unmasked += batch[loader.mask].tolist()
        failed_indices += list_failed_indices(loader)
        step_counts.add(len(batches))
    assert sorted(failed_indices) == CORRUPT_INDICES and len(step_counts) == 1
    assert sorted(unmasked + failed_indices) == list(range(23))
    if world_size == 1:
        assert loader.gather(batches).tolist() == unmasked


@WORKER_OPTIONS
def test_failures_are_logged_and_counted_for_each_epoch(worker_options, caplog):
    loader = DataLoader(
        Files(8, [3]), 2, max_failed_samples=1, persistent_workers=bool(worker_options), **worker_options
    )
    assert loader.failed_samples == []
    for _ in range(2):
        assert flatten_batches(loader) == [0, 1, 2, 2, 4, 5, 6, 7]
        assert loader.failed_samples == [(3, "OSError: cannot decode the sample at index=3")]
    assert [message for message in caplog.messages if "index=3" in message and "OSError" in message] == caplog.messages
    assert len(caplog.messages) == 2


@WORKER_OPTIONS
def test_exceeding_limit_raises_with_cause_and_resume_repeats_batch(worker_options):
    loader = DataLoader(Files(16, [1, 4, 7]), 2, max_failed_samples=2, **worker_options)
    with pytest.raises(RankwiseError, match=r"3 samples failed.*max_failed_samples=2.*index=7") as error_info:
        list(loader)
    assert isinstance(error_info.value.__cause__, OSError) and "index=7" in str(error_info.value.__cause__)
    assert list_failed_indices(loader) == [1, 4, 7]
    repaired_loader = DataLoader(Files(16), 2)
    repaired_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(repaired_loader) == list(range(6, 16))


@WORKER_OPTIONS
def test_dataset_without_any_loadable_sample_raises(worker_options):
    with pytest.raises(RankwiseError, match=r"max_failed_samples.*cannot decode"):
        list(DataLoader(Files(16, range(16)), 2, max_failed_samples=5, **worker_options))


def test_default_raises_error_of_dataset():
    with pytest.raises(OSError, match="index=3"):
        list(DataLoader(Files(8, [3]), 2))


def test_error_of_whole_batch_is_not_attributed_to_samples():
    class FailingBatches(Files):
        def __getitems__(self, indices):
            if len(indices) > 1:
                raise ValueError("unequal lengths")
            return indices

    with pytest.raises(ValueError, match="unequal lengths"):
        list(DataLoader(FailingBatches(8), 2, max_failed_samples=8))


def test_collate_fn_may_mutate_substitute():
    class Records(Files):
        def __getitem__(self, index):
            return {"label": super().__getitem__(index)}

    def pop_labels(samples):
        return [sample.pop("label") for sample in samples]

    assert list(DataLoader(Records(3, [0, 2]), 3, collate_fn=pop_labels, max_failed_samples=2)) == [[1, 1, 1]]


class AugmentedFiles(Files):
    def __getitem__(self, index):
        return super().__getitem__(index) + random.random()


class BatchedAugmentedFiles(AugmentedFiles, BatchedFiles):
    pass


@WORKER_OPTIONS
@pytest.mark.parametrize("cls", [AugmentedFiles, BatchedAugmentedFiles])
def test_failures_do_not_change_seeds_of_other_samples(cls, worker_options):
    expected = torch.cat(list(DataLoader(cls(12), 4, seed=0, seed_samples=True))).tolist()
    loader = DataLoader(cls(12, [1, 8]), 4, seed=0, seed_samples=True, max_failed_samples=2, **worker_options)
    assert loader.gather(list(loader)).tolist() == [value for value in expected if int(value) not in (1, 8)]


def repair_dataset(worker_id):
    get_worker_info().dataset.corrupt_indices = [2]


def test_worker_init_fn_receives_dataset_of_user():
    options = {"num_workers": 1, "worker_init_fn": repair_dataset, "multiprocessing_context": "forkserver"}
    loader = rankwise.distribute(torch.utils.data.DataLoader(Files(4, [1]), 2, **options), max_failed_samples=1)
    assert flatten_batches(loader) == [0, 1, 3, 3] and list_failed_indices(loader) == [2]


def test_mask_follows_tracked_prefetcher():
    loader = DataLoader(Files(8, [0, 7]), 2, max_failed_samples=2)

    def read_all_first():
        yield from list(loader)

    assert flatten_batches(batch[loader.mask] for batch in loader.track(read_all_first())) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("corrupt_index", [2, 3])
def test_gather_per_batch_refuses_partly_failed_batch(corrupt_index):
    loader = DataLoader(Files(6, [corrupt_index]), 2, max_failed_samples=1)
    with pytest.raises(RankwiseError, match="partly padding"):
        loader.gather(list(loader), per="batch")


def test_failure_does_not_keep_iterator_alive():
    gc.disable()
    try:
        iterator = iter(DataLoader(Files(8, [0]), 2, max_failed_samples=1))
        get_iterator = weakref.ref(iterator)
        next(iterator)
        del iterator
        assert get_iterator() is None
    finally:
        gc.enable()


def test_unsupported_arguments_are_refused():
    class OwnIteratorLoader(torch.utils.data.DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(ValueError, match="max_failed_samples must be at least 0"):
        DataLoader(range(4), max_failed_samples=-1)
    with pytest.raises(ValueError, match="no mask for max_failed_samples"):
        DataLoader(range(4), sampler=torch.utils.data.DistributedSampler(range(4), 2, 0), max_failed_samples=1)
    with pytest.raises(ValueError, match="OwnIteratorLoader has its own"):
        rankwise.distribute(OwnIteratorLoader(range(4)), max_failed_samples=1)


@WORKER_OPTIONS
def test_stop_iteration_in_getitem_raises_error_that_names_dataset(worker_options):
    loader = DataLoader(Files(12, [5], StopIteration), 2, **worker_options)
    with pytest.raises(RankwiseError, match="the dataset Files or collate_fn raised StopIteration"):
        list(loader)
    repaired_loader = DataLoader(Files(12), 2)
    repaired_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(repaired_loader) == list(range(4, 12))
