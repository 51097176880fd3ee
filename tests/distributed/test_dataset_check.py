"""The comparison of datasets between ranks."""

import random
import tracemalloc
import weakref
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from distributed.training_loops import assert_complete_epoch, format_errors, run_and_record, run_training_loop
from support.list_dataset import ListDataset
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split

from rankwise import DataLoader, DistributedSampler
from rankwise.distributed.dataset_check import compute_dataset_fingerprint, find_dataset_mismatch
from rankwise.distributed.row_checksums import compute_row_checksums


class UnreadableDataset(Dataset):
    def __init__(self, length, **attributes):
        vars(self).update(attributes, length=length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        pytest.fail("a sample was loaded")


@dataclass
class Record:
    path: str
    image: object = None


def compare_datasets(local_dataset, remote_dataset):
    fingerprints = map(compute_dataset_fingerprint, (local_dataset, remote_dataset))
    return find_dataset_mismatch(local_dataset, *fingerprints)


def format_paths(ids):
    return [f"images/{value}.png" for value in ids]


def build_data_frame(ids):
    return pytest.importorskip("pandas").DataFrame({"label": [value % 3 for value in ids], "path": format_paths(ids)})


def build_arrow_table(ids):
    import pyarrow

    columns = {
        "tokens": [[value, 1] for value in ids],
        "image": [{"bytes": b"png", "path": str(value)} for value in ids],
    }
    return pyarrow.concat_tables([pyarrow.table(columns).slice(0, 10), pyarrow.table(columns).slice(10)])


COLUMN_BUILDERS = {
    "integers": list,
    "strings": format_paths,
    "paths": lambda ids: tuple(map(Path, format_paths(ids))),
    "pairs": lambda ids: [(Path(str(value)), value % 3) for value in ids],
    "string pairs": lambda ids: [(str(value), value % 3) for value in ids],
    "dicts": lambda ids: [{"file": str(value), "label": 0} for value in ids],
    "objects": lambda ids: list(map(Record, format_paths(ids))),
    "list of tensors": lambda ids: [torch.full((40,), value) for value in ids],
    "array": np.array,
    "string array": lambda ids: np.array(format_paths(ids)),
    "images": lambda ids: torch.tensor(ids).float()[:, None, None] * torch.ones(8, 8),
    "dict of columns": lambda ids: {"input_ids": [[value] for value in ids]},
    "helper object": lambda ids: SimpleNamespace(paths=format_paths(ids)),
    "data frame": build_data_frame,
    "arrow table": build_arrow_table,
}


@pytest.mark.parametrize("row_count", [20, 5000])
@pytest.mark.parametrize("column_type", COLUMN_BUILDERS)
def test_reordered_rows_are_distinguished_from_different_rows(column_type, row_count):
    def build_dataset(ids):
        return UnreadableDataset(row_count, rows=COLUMN_BUILDERS[column_type](list(ids)))

    ids = range(1, row_count + 1)
    dataset = build_dataset(ids)
    assert compare_datasets(dataset, build_dataset(ids)) is None
    cause, path = compare_datasets(dataset, build_dataset(random.sample(ids, row_count)))
    assert cause == "order"
    assert path.startswith("dataset.rows")
    assert compare_datasets(dataset, build_dataset(value + row_count for value in ids)).cause == "rows"


@pytest.mark.parametrize("row", ["a.png", ("a.png", 1)])
def test_row_checksum_does_not_depend_on_other_rows(row):
    assert compute_row_checksums([row, None], range(2))[0] == compute_row_checksums([row], range(1))[0]


def test_reordering_of_large_column_is_detected():
    paths = format_paths(range(300_000))
    assert compare_datasets(ListDataset(paths), ListDataset(paths[1000:] + paths[:1000])).cause == "order"


def test_columns_are_found_through_wrappers_and_concatenations():
    def build_dataset(ids):
        inner_dataset = Subset(UnreadableDataset(50, paths=format_paths(ids)), range(40))
        return ListDataset(ConcatDataset([TensorDataset(torch.arange(7)), inner_dataset]))

    mismatch = compare_datasets(build_dataset(range(50)), build_dataset(range(50)[::-1]))
    assert mismatch == ("order", "dataset.samples.datasets[1].dataset.paths")


def test_concatenation_in_different_order_is_a_reordering():
    parts = [UnreadableDataset(20, paths=format_paths(range(start, start + 20))) for start in (0, 20)]
    assert compare_datasets(ConcatDataset(parts), ConcatDataset(parts[::-1])).cause == "order"


@pytest.mark.slow
def test_hugging_face_dataset_shuffled_with_different_seeds_is_a_reordering():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"text": format_paths(range(100))})
    assert compare_datasets(dataset.shuffle(seed=0), dataset.shuffle(seed=0)) is None
    assert compare_datasets(dataset.shuffle(seed=0), dataset.shuffle(seed=1)).cause == "order"


@pytest.mark.parametrize("row_count", [4, 12, 48, 3000])
@pytest.mark.parametrize("value_count", [2, 10, 100, 3000])
def test_random_integers_are_never_a_reordering(value_count, row_count):
    for _ in range(30):
        mismatch = compare_datasets(*(TensorDataset(torch.randint(value_count, (row_count,))) for _ in range(2)))
        assert mismatch is None or mismatch.cause == "rows"


def test_random_permutation_beside_random_features_is_not_a_reordering():
    assert compare_datasets(*(TensorDataset(torch.randperm(50), torch.randn(50, 3)) for _ in range(2))).cause == "rows"


@pytest.mark.parametrize(
    ("create_cache", "load_sample"),
    [
        (lambda: [None] * 40, lambda index: torch.full((3,), index)),
        (lambda: [None] * 40, lambda index: index),
        (lambda: format_paths(range(40)), lambda index: np.full(3, index)),
        (lambda: [Record(str(index)) for index in range(40)], lambda index: Record(str(index), torch.ones(2))),
        (lambda: np.zeros((40, 5)), lambda index: index),
        (lambda: np.full(40, -1), lambda index: index),
        (lambda: torch.zeros(40, dtype=torch.bool), lambda index: True),
        (dict, lambda index: [index] * 40),
    ],
)
def test_partly_filled_caches_are_equal(create_cache, load_sample):
    datasets = [UnreadableDataset(40, samples=create_cache(), cached_values=torch.rand(40)) for _ in range(2)]
    for dataset, indices in zip(datasets, (range(0, 40, 2), range(0, 40, 3)), strict=True):
        for index in indices:
            dataset.samples[index] = load_sample(index)
    assert compare_datasets(*datasets) is None


def test_attributes_of_other_lengths_and_unreadable_values_are_ignored():
    def build_dataset():
        dataset = UnreadableDataset(10, noise=torch.rand(11), scalar=torch.rand(()), model=torch.nn.Linear(10, 10))
        dataset.meta, dataset.sparse = torch.empty(10, device="meta"), torch.rand(10).to_sparse()
        dataset.cycle, dataset.complex = dataset, torch.ones(10, dtype=torch.cfloat)
        return dataset

    assert compare_datasets(build_dataset(), build_dataset()) is None


def test_objects_that_fail_on_inspection_are_skipped():
    class UnsliceableArray(np.ndarray):
        def __getitem__(self, index):
            raise NotImplementedError

    class LazyDataset(UnreadableDataset):
        def __len__(self):
            pytest.fail("len was called on a dataset without columns")

    dataset = UnreadableDataset(4, array=np.ones(4).view(UnsliceableArray), lazy=LazyDataset(0), paths=list("abcd"))
    assert list(compute_dataset_fingerprint(dataset)) == ["dataset.paths"]
    assert compute_dataset_fingerprint(SimpleNamespace(scalar=np.ones(()))) == {}


def test_large_columns_are_not_copied():
    row_count = 10_000_000
    images = np.broadcast_to(np.ones(1, np.uint8), (row_count, 3, 224, 224))
    dataset = Subset(UnreadableDataset(row_count, paths=["a.png"] * row_count, images=images), range(row_count))
    tracemalloc.start()
    try:
        assert len(compute_dataset_fingerprint(dataset)) == 3
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def build_rankwise_loader(dataset):
    return DataLoader(dataset, 4, shuffle=True)


def build_torch_loader(dataset):
    return torch.utils.data.DataLoader(dataset, 4, sampler=DistributedSampler(dataset))


@pytest.mark.parametrize("build_loader", [build_rankwise_loader, build_torch_loader])
@pytest.mark.parametrize(
    ("build_samples", "message_fragments"),
    [
        (lambda: random_split(range(200), [160, 40])[0], ["dataset.samples.indices holds different", "random_split"]),
        (lambda: random.sample(range(100), 100), ["dataset.samples has the same rows in a different order", "Sort"]),
    ],
)
def test_rank_dependent_split_or_order_inside_wrapper_raises(build_samples, message_fragments, build_loader):
    results, _ = run_and_record(2, lambda rank: run_training_loop(build_loader(ListDataset(build_samples()))))
    for fragment in ["RanksDisagreeError", *message_fragments]:
        assert format_errors(results).count(fragment) == 2


def test_rank_dependent_order_raises_without_collectives():
    results, _ = run_and_record(2, lambda rank: len(list(DataLoader(random.sample(range(100), 100), 4))))
    assert "same rows in a different order" in format_errors(results)


@pytest.mark.parametrize(
    "build_samples", [lambda rank: list(range(100 * rank, 100 * rank + 48)), lambda rank: torch.randn(48)]
)
def test_different_rows_warn_once_on_each_rank(build_samples):
    def run_rank(rank):
        dataset = ListDataset(build_samples(rank))
        for _ in range(2):
            run_training_loop(build_rankwise_loader(dataset))

    results, warning_messages = run_and_record(2, run_rank)
    assert not format_errors(results)
    assert len(warning_messages) in (1, 2)
    assert len(set(warning_messages)) == len(warning_messages)
    assert all("dataset.samples has different rows" in text and "num_replicas=1" in text for text in warning_messages)


def test_cache_that_fills_during_training_causes_no_warning():
    class CachingDataset(ListDataset):
        def __getitem__(self, index):
            self.samples[index] = index
            return index

    def run_rank(rank):
        dataset = CachingDataset([None] * 48)
        return [run_training_loop(build_rankwise_loader(dataset)) for _ in range(2)][-1]

    results, warning_messages = run_and_record(2, run_rank)
    assert_complete_epoch(results, 48)
    assert not warning_messages


def test_dataset_reshuffled_equally_after_partial_iteration_on_rank_0_causes_no_error():
    def run_rank(rank):
        loader = DataLoader(ListDataset(list(range(48))), 2)
        if rank == 0:
            list(islice(loader, 3))
        for epoch in range(3):
            random.Random(epoch).shuffle(loader.dataset.samples)
            samples = run_training_loop(loader)
        return samples

    results, warning_messages = run_and_record(2, run_rank)
    assert_complete_epoch(results, 48)
    assert not warning_messages


def test_comparison_does_not_keep_dataset_alive():
    def run_rank(rank):
        dataset = ListDataset(list(range(48)))
        dataset_reference = weakref.ref(dataset)
        run_training_loop(build_rankwise_loader(dataset))
        del dataset
        dist.barrier()
        return dataset_reference() is None

    assert run_and_record(2, run_rank) == ([True, True], [])
