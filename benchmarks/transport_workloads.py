"""The datasets of the transport suite. Workers import this module, so it imports no peer."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, default_collate

ROW_COUNT = 10**7
DISTINCT_ROW_COUNT = 61


class Rows(Dataset[Any]):
    """Each sample is one row of each column, and its index."""

    def __init__(self, shapes: list[tuple[int, ...]], dtype: torch.dtype, *, as_arrays: bool = False) -> None:
        columns = [torch.randint(200, (DISTINCT_ROW_COUNT, *shape)).to(dtype) for shape in shapes]
        self.columns = [column.numpy() for column in columns] if as_arrays else columns

    def __len__(self) -> int:
        return ROW_COUNT

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *(column[index % DISTINCT_ROW_COUNT] for column in self.columns), index


class VariableLengthRows(Rows):
    def __getitem__(self, index: int) -> tuple[Any, ...]:
        row = super().__getitem__(index)[0]
        return row[: 1 + hash((index // 16, index % 3)) % len(row)], index


class JpegImages(Dataset[Any]):
    def __init__(self) -> None:
        pixels = np.random.default_rng(0).integers(255, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((224, 224), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        self.data = file.getvalue()

    def __len__(self) -> int:
        return ROW_COUNT

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(np.array(Image.open(io.BytesIO(self.data)))).permute(2, 0, 1).float(), index


def collate_with_stack(samples: list[Any]) -> list[Any]:
    *columns, indices = zip(*samples, strict=True)
    return [*map(torch.stack, columns), torch.tensor(indices)]


def collate_arrays(samples: list[Any]) -> list[Any]:
    *columns, indices = zip(*samples, strict=True)
    return [*map(np.stack, columns), np.array(indices)]


def collate_with_padding(samples: list[Any]) -> list[Any]:
    rows, indices = zip(*samples, strict=True)
    return [pad_sequence(list(rows), batch_first=True), torch.tensor(indices)]


def collate_without_stack(samples: list[Any]) -> list[Any]:
    rows, indices = zip(*samples, strict=True)
    return [[row.clone() for row in rows], torch.tensor(indices)]


@dataclass
class Workload:
    """The last element of each batch has the indices."""

    dataset: Any
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] = default_collate

    def load_batch(self, step: int) -> Any:
        indices = range(step * self.batch_size, (step + 1) * self.batch_size)
        return self.collate_fn([self.dataset[index] for index in indices])

    def load_arrays(self, step: int) -> Any:
        return tree_map_only(torch.Tensor, torch.Tensor.numpy, self.load_batch(step))

    def iter_batches(self, first_step: int, stride: int) -> Iterator[Any]:
        return map(self.load_batch, count(first_step, stride))


WORKLOAD_FACTORIES: dict[str, Callable[[], Workload]] = {
    "tokens, 3 x 8 x 2048": lambda: Workload(Rows([(2048,)] * 3, torch.int64), 8),
    "tokens, custom `collate_fn`": lambda: Workload(Rows([(2048,)] * 3, torch.int64), 8, collate_with_stack),
    "table rows, 256 x 40": lambda: Workload(Rows([(40,)], torch.float32), 256),
    "small images, 128 x 3 x 32 x 32": lambda: Workload(Rows([(3, 32, 32)], torch.float32), 128),
    "large images, 32 x 3 x 224 x 224": lambda: Workload(Rows([(3, 224, 224)], torch.float32), 32),
    "large images, custom `collate_fn`": lambda: Workload(Rows([(3, 224, 224)], torch.float32), 32, collate_with_stack),
    "large images, from JPEG": lambda: Workload(JpegImages(), 32),
    "20 features, 64 x 8 each": lambda: Workload(Rows([(8,)] * 20, torch.float32), 64),
    "uint8 video, 4 x 16 x 3 x 112 x 112": lambda: Workload(Rows([(16, 3, 112, 112)], torch.uint8), 4),
    "padded audio, 16 x up to 80,000": lambda: Workload(
        VariableLengthRows([(80_000,)], torch.float32), 16, collate_with_padding
    ),
    "a list of 16 tensors, up to 500 x 64": lambda: Workload(
        VariableLengthRows([(500, 64)], torch.float32), 16, collate_without_stack
    ),
    "NumPy batches, 64 x 3 x 64 x 64": lambda: Workload(
        Rows([(3, 64, 64)], torch.float32, as_arrays=True), 64, collate_arrays
    ),
}
