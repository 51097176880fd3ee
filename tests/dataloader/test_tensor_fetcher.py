"""A `TensorDataset` is indexed once per batch, and the batches must be identical to those of torch's loader."""

import numpy as np
import pytest
import torch
import torch.utils.data
from torch.utils.data import Subset, TensorDataset

from rankwise import DataLoader

DATASET_SIZE = 23
SUBSET_INDICES = [5, 0, 17, 3, 3, 11, 2, 8, 16, 1, 9]


def create_dataset(*tensors):
    return TensorDataset(
        *(tensors or (torch.arange(DATASET_SIZE * 6.0).view(DATASET_SIZE, 2, 3), torch.arange(DATASET_SIZE)))
    )


def describe_batches(loader_cls, dataset, **options):
    """Return every observable property of the batches, or the type of the exception."""
    options = options or {"batch_size": 4}
    try:
        return [(type(batch), list(map(describe_tensor, batch))) for batch in loader_cls(dataset, **options)]
    except Exception as error:
        return type(error)


def describe_tensor(tensor):
    properties = type(tensor), tensor.dtype, tensor.shape, tensor.layout, tensor.requires_grad, tensor.is_conj()
    return *properties, tensor.is_contiguous(), tensor.to_dense().tolist()


def assert_matches_torch(dataset, **options):
    assert describe_batches(DataLoader, dataset, **options) == describe_batches(
        torch.utils.data.DataLoader, dataset, **options
    )


class TensorSubclass(torch.Tensor):
    pass


VALUES = torch.arange(DATASET_SIZE * 12.0).view(DATASET_SIZE, 3, 2, 2)
TENSORS = {
    **{str(dtype): VALUES.to(dtype) for dtype in (torch.bool, torch.uint8, torch.bfloat16, torch.float64)},
    "uint16": VALUES.to(torch.uint16),
    "scalar rows": torch.arange(DATASET_SIZE),
    "empty rows": torch.zeros(DATASET_SIZE, 0),
    "conjugate": (VALUES * 1j).conj(),
    "transposed": VALUES.transpose(1, 3),
    "channels last": VALUES.contiguous(memory_format=torch.channels_last),
    "expanded": torch.arange(3).expand(DATASET_SIZE, 3),
    "offset": torch.arange(DATASET_SIZE + 5)[5:],
    "requires_grad": VALUES.clone().requires_grad_(),
    "subclass": VALUES.as_subclass(TensorSubclass),
    "sparse": VALUES.to_sparse(),
}


@pytest.mark.parametrize("name", TENSORS)
def test_tensor_type_matches_torch(name):
    assert_matches_torch(create_dataset(TENSORS[name], torch.arange(DATASET_SIZE)))


INDEX_SEQUENCES = {
    "list": SUBSET_INDICES,
    "tuple": tuple(SUBSET_INDICES),
    "range": range(20, 2, -2),
    "array": np.array(SUBSET_INDICES),
    "uint8 array": np.array(SUBSET_INDICES, np.uint8),
    "tensor": torch.tensor(SUBSET_INDICES),
    "uint8 tensor": torch.tensor([0, 1, 1, 1], dtype=torch.uint8),
    "NumPy integers": list(np.array(SUBSET_INDICES)),
    "scalar tensors": list(torch.tensor(SUBSET_INDICES)),
    "column": torch.tensor(SUBSET_INDICES)[:, None],  # The shape that nonzero() returns.
    "rows of a column": list(torch.tensor(SUBSET_INDICES)[:, None]),
    "rows of an array": list(np.array(SUBSET_INDICES)[:, None]),
    "negative": [2, -1, 3, -DATASET_SIZE, 4],
    "booleans": [True, True],
    "boolean tensors": list(torch.tensor([True, True])),
    "slices": [slice(0, 2), slice(4, 6)],
    "floats": [1.0, 2.0],
    "out of range": [1, DATASET_SIZE],
    "int64 overflow": [1, 2**70],
}


@pytest.mark.parametrize("name", INDEX_SEQUENCES)
def test_subset_index_type_matches_torch(name):
    assert_matches_torch(Subset(create_dataset(), INDEX_SEQUENCES[name]))
    assert_matches_torch(Subset(Subset(create_dataset(), list(range(DATASET_SIZE))[::-1]), INDEX_SEQUENCES[name]))
    assert_matches_torch(Subset(Subset(create_dataset(), np.arange(DATASET_SIZE)[::-1]), INDEX_SEQUENCES[name]))


@pytest.mark.parametrize("name", INDEX_SEQUENCES)
def test_sampler_index_type_matches_torch(name):
    class CustomSampler:
        def __iter__(self):
            return iter(INDEX_SEQUENCES[name])

    for dataset in (
        create_dataset(),
        Subset(create_dataset(), list(range(DATASET_SIZE))[::-1]),
        Subset(create_dataset(), torch.arange(DATASET_SIZE).flip(0)),
    ):
        assert_matches_torch(dataset, batch_size=4, sampler=CustomSampler())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": None},
        {"batch_size": 5, "drop_last": True},
        {"batch_size": 4, "num_workers": 2},
        {"batch_size": 4, "collate_fn": lambda rows: rows[0]},
        {"batch_sampler": [(3, 1), np.array([2, 7]), torch.tensor([4]), range(5, 9)]},
    ],
)
def test_batching_options_match_torch(options):
    assert_matches_torch(create_dataset(), **options)
    assert_matches_torch(Subset(create_dataset(), SUBSET_INDICES), **options)


def test_overridden_getitem_is_called():
    class DoublingDataset(TensorDataset):
        def __getitem__(self, index):
            return (2 * self.tensors[0][index],)

    assert_matches_torch(DoublingDataset(VALUES))
    assert_matches_torch(Subset(DoublingDataset(VALUES), SUBSET_INDICES))


def test_batch_does_not_alias_dataset():
    dataset = create_dataset(torch.ones(DATASET_SIZE))
    for (batch,) in DataLoader(dataset, 4):
        batch.zero_()
    assert dataset.tensors[0].all()


def test_dataset_update_in_training_loop_affects_next_batch():
    def read_while_updating(loader_cls):
        subset, batches = Subset(create_dataset(torch.arange(DATASET_SIZE)), list(range(DATASET_SIZE))), []
        for (batch,) in loader_cls(subset, 4):
            batches.append(batch.tolist())
            subset.indices.reverse()
            subset.dataset.tensors = (subset.dataset.tensors[0] + 100,)
        return batches

    assert read_while_updating(DataLoader) == read_while_updating(torch.utils.data.DataLoader)


def test_each_tensor_is_indexed_once_per_batch():
    loader = DataLoader(Subset(create_dataset(), SUBSET_INDICES), 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(loader)
    event_names = [event.name for event in profile.events()]
    assert event_names.count("aten::index_select") == 2 * len(loader)
    assert "aten::stack" not in event_names
    assert type(loader.dataset) is Subset
