"""`seed_samples` over a Hugging Face dataset with a transform."""

import random

import datasets
import pytest
from torch.utils.data import Subset

from rankwise import DataLoader


def add_noise(batch):
    return {"value": [value + random.random() for value in batch["value"]]}


@pytest.mark.parametrize("max_failed_samples", [0, 1])
@pytest.mark.parametrize("is_subset", [False, True])
def test_transform_with_split_batches_does_not_depend_on_world_size(is_subset, max_failed_samples):
    dataset = datasets.Dataset.from_dict({"value": range(24)}).with_transform(add_noise)
    dataset = Subset(dataset, range(16)) if is_subset else dataset
    options = {"seed": 0, "seed_samples": True, "split_batches": True, "max_failed_samples": max_failed_samples}

    def read_values(world_size):
        loaders = [DataLoader(dataset, 8, num_replicas=world_size, rank=rank, **options) for rank in range(world_size)]
        return sorted(value for loader in loaders for batch in loader for value in batch["value"].tolist())

    assert read_values(2) == read_values(1)
    assert len({value % 1 for value in read_values(1)}) == len(dataset)
