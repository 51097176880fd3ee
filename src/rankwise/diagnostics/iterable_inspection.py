"""LoaderUnderTest for a loader over an iterable dataset."""

from dataclasses import replace
from typing import Any, override

from ..dataloader.dataloader import DataLoader
from .epoch_recorder import EpochRecorder
from .loader_inspection import LoaderUnderTest
from .traces import IterableInfo, LoaderInfo


class IterableLoaderUnderTest(LoaderUnderTest):
    def create_single_worker_loader(self) -> "IterableLoaderUnderTest":
        """Return a loader that yields the dataset as it is, whatever its workers would do to it."""
        batch_size, init_fn = self._iterable.batch_size, self._iterable.worker_init_fn
        loader = DataLoader(self._iterable.dataset, batch_size, worker_init_fn=init_fn, num_logical_workers=1)
        return IterableLoaderUnderTest(loader)

    @override
    def collect_info(self, make_loader: Any) -> LoaderInfo:
        loader = self._iterable
        return replace(
            super().collect_info(make_loader),
            sampler_names=[type(self.dataset).__name__],
            iterable_info=IterableInfo(loader.num_workers, loader.batch_size or 1, loader.drop_last),
        )

    @override
    def start_epoch(self, epoch: int) -> EpochRecorder:
        loader = self._iterable
        if hasattr(target := loader if hasattr(loader, "set_epoch") else loader.dataset, "set_epoch"):
            target.set_epoch(epoch)
        unpadded_batches = (batch[loader.mask] for batch in loader) if isinstance(loader, DataLoader) else None
        return EpochRecorder(loader, is_batched=True, items=unpadded_batches)
