"""Common code of the examples: a long-tailed digits dataset, a small model and a single-process sampler."""

from collections.abc import Iterator

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset, TensorDataset

import rankwise


def load_datasets() -> tuple[TensorDataset, TensorDataset]:
    """Return a training set whose class sizes fall from 120 (digit 0) to 3 (digit 9), and a held-out test set."""
    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    class_sizes = np.geomspace(120, 3, 10).round().astype(int)
    train_indices = np.concatenate(
        [np.flatnonzero(labels[:1300] == digit)[:size] for digit, size in enumerate(class_sizes)]
    )
    return TensorDataset(*dataset[np.sort(train_indices)]), TensorDataset(*dataset[1300:])


class AugmentedDataset(Dataset):
    """Augments images with the global RNGs of torch and NumPy. It has no rank or seed parameter."""

    def __init__(self, dataset: TensorDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = self.dataset[index]
        return image * np.random.uniform(0.8, 1.2) + 0.05 * torch.randn(64), label


def build_classifier() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))


class ClassBalancedSampler:
    """Selects a random class, then a random sample of that class. It has no rank, seed or epoch parameter."""

    def __init__(self, labels: torch.Tensor) -> None:
        self.indices_by_class = [np.flatnonzero(labels.numpy() == label) for label in labels.unique().tolist()]

    def __len__(self) -> int:
        return sum(map(len, self.indices_by_class))

    def __iter__(self) -> Iterator[int]:
        for _ in range(len(self)):
            label = np.random.randint(len(self.indices_by_class))
            yield int(np.random.choice(self.indices_by_class[label]))


def make_loader() -> rankwise.DataLoader:
    train_set, _ = load_datasets()
    return rankwise.DataLoader(train_set, batch_size=16, sampler=ClassBalancedSampler(train_set.tensors[1]))
