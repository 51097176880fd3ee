"""Logged values and torchmetrics metrics under Lightning, when batches have padding."""

import warnings

import lightning
import pytest
import torch
from drivers import TRAINER_DEFAULTS
from support.processes import run_on_ranks
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

from rankwise import DataLoader

pytestmark = pytest.mark.slow
SCORES = torch.rand(33, 3, generator=torch.Generator().manual_seed(0)).softmax(1)
LABELS = torch.arange(33) % 3


def create_metrics():
    return MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3), MulticlassAUROC(3)])


class MetricModule(lightning.LightningModule):
    def __init__(self, uses_mask, update_method="update"):
        super().__init__()
        self.uses_mask, self.update_method = uses_mask, update_method
        self.metrics, self.index_mean = create_metrics(), MeanMetric()

    def validation_step(self, batch):
        indices = batch[self.trainer.val_dataloaders.mask] if self.uses_mask else batch
        getattr(self.metrics, self.update_method)(SCORES[indices], LABELS[indices])
        self.log_dict(self.metrics)
        self.log("mean", indices.float().mean(), sync_dist=True)
        self.log("explicit_mean", indices.float().mean(), sync_dist=True, batch_size=len(batch))
        self.log("sum", indices.float().sum(), sync_dist=True, reduce_fx="sum")
        return indices

    def on_validation_batch_end(self, indices, *args):
        self.index_mean.update(indices.float())
        self.log("index_mean", self.index_mean)


class CorruptDataset:
    def __init__(self, corrupt_indices):
        self.corrupt_indices = corrupt_indices

    def __len__(self):
        return 33

    def __getitem__(self, index):
        return None if index in self.corrupt_indices else index


def assert_exact(module, loader, indices):
    trainer = lightning.Trainer(strategy="ddp", devices=2, **TRAINER_DEFAULTS)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the batch has padding rows")
        [results] = trainer.validate(module, loader, verbose=False)
    indices = torch.tensor(indices)
    metrics = {name: type(metric)(3, sync_on_compute=False) for name, metric in create_metrics().items()}
    expected = {name: metric(SCORES[indices], LABELS[indices]).item() for name, metric in metrics.items()}
    expected |= dict.fromkeys(["mean", "explicit_mean", "index_mean"], indices.float().mean().item())
    assert results == pytest.approx({**expected, "sum": indices.sum().item()})


def test_padding_batch_is_excluded_with_and_without_mask():
    def validate_cases(rank):
        for arguments in ([True], [False], [True, "forward"], [False, "forward"]):
            assert_exact(MetricModule(*arguments), DataLoader(range(33), 16), range(33))
            # Rank 1 has nothing but padding.
            assert_exact(MetricModule(*arguments), DataLoader(range(33), batch_sampler=[list(range(9))]), range(9))

    run_on_ranks(2, validate_cases)


def test_padding_rows_are_exact_with_mask_and_warn_without():
    def validate_cases(rank):
        loader = DataLoader(range(33), 8, tail="fill")
        assert_exact(MetricModule(True), loader, range(33))
        corrupt_indices = {1, 8, 9, 10, 11, 21}
        loader_with_failures = DataLoader(CorruptDataset(corrupt_indices), 4, max_failed_samples=6)
        assert_exact(MetricModule(True), loader_with_failures, sorted(set(range(33)) - corrupt_indices))
        with warnings.catch_warnings(record=True, action="always") as records:
            lightning.Trainer(strategy="ddp", devices=2, **TRAINER_DEFAULTS).validate(MetricModule(False), loader)
        return [str(record.message) for record in records if "padding rows" in str(record.message)]

    [message], other_messages = run_on_ranks(2, validate_cases)
    assert all(name in message for name in ("'mean'", "'sum'", "MulticlassAUROC", "loader.mask"))
    assert other_messages == []
