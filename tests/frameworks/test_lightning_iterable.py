"""Iterable datasets under Lightning's Trainer and Fabric."""

import random
from itertools import chain

import lightning
import pytest
import torch
from drivers import TRAINER_DEFAULTS, RecordingModule, SaveAtStep
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from support.iterable_datasets import FileDataset, RangeDataset, ShuffleBufferDataset
from support.processes import run_on_ranks
from support.simulation import flatten_batches

from rankwise import DataLoader

pytestmark = pytest.mark.slow
FILE_SIZES, NUM_EPOCHS = (13, 4, 6), 3  # On two ranks with batch_size=2, an epoch has six steps.


class GlobalShuffleDataset(FileDataset):
    def __iter__(self):
        samples = self.list_worker_samples()
        return iter(random.sample(samples, len(samples)))


class SizedDataset(RangeDataset):
    def __len__(self):
        return self.size


class StreamModule(RecordingModule):
    """Records the samples that are not padding, and the steps that Lightning regards as the last of an epoch."""

    def __init__(self):
        super().__init__()
        self.last_batch_epochs = []

    def training_step(self, batch):
        self.batches_by_epoch[self.current_epoch].append(batch[self.trainer.train_dataloader.mask].tolist())
        self.last_batch_epochs += [self.current_epoch] * self.trainer.is_last_batch
        return self.layer(batch[:, None].float()).mean()


def create_trainer(**options):
    defaults = {"strategy": "ddp", "devices": torch.distributed.get_world_size(), "enable_checkpointing": False}
    return lightning.Trainer(**TRAINER_DEFAULTS | defaults | options)


def merge_ranks(epochs_by_rank):
    """Return the sorted samples of each step of each epoch. The ranks must have equal step counts."""
    return [
        [sorted(chain(*step)) for step in zip(*shards, strict=True)] for shards in zip(*epochs_by_rank, strict=True)
    ]


def assert_epochs_resume(uninterrupted, resumed, save_step):
    epochs = merge_ranks(uninterrupted)
    assert [sorted(flatten_batches(steps)) for steps in epochs] == [list(range(sum(FILE_SIZES)))] * NUM_EPOCHS
    for steps, resumed_steps in zip(epochs, merge_ranks(resumed), strict=True):
        assert sorted(flatten_batches(resumed_steps)) == sorted(flatten_batches(steps[max(save_step, 0) :]))
        save_step -= len(steps)


FIT_CASES = [  # The dataset, the step and hook that save a checkpoint, and the Trainer's options.
    (ShuffleBufferDataset(*FILE_SIZES), 1, "on_train_batch_end", {}),
    (ShuffleBufferDataset(*FILE_SIZES), 8, "on_train_batch_end", {"limit_train_batches": 100}),
    (ShuffleBufferDataset(*FILE_SIZES), 12, "on_train_batch_end", {}),
    (ShuffleBufferDataset(*FILE_SIZES), 6, "on_train_batch_end", {"reload_dataloaders_every_n_epochs": 1}),
    (ShuffleBufferDataset(*FILE_SIZES), 12, "on_validation_end", {}),
    (ShuffleBufferDataset(*FILE_SIZES), 6, "on_train_epoch_end", {"max_steps": 1000}),
    (GlobalShuffleDataset(*FILE_SIZES), 9, "on_train_batch_end", {}),
    (SizedDataset(sum(FILE_SIZES)), 8, "on_train_batch_end", {}),
]


def test_fit_covers_each_epoch_and_resumes_on_another_world_size(tmp_path):
    def fit_cases(rank, resume):
        results = []
        for index, (dataset, save_step, hook_name, options) in enumerate(FIT_CASES):
            lightning.seed_everything(index, workers=True)
            module, path = StreamModule(), tmp_path / f"{index}.ckpt"
            callbacks = [] if resume else [SaveAtStep(path, save_step, hook_name)]
            loaders = DataLoader(dataset, 2), DataLoader(FileDataset(9, 2), 2)
            trainer = create_trainer(max_epochs=NUM_EPOCHS, callbacks=callbacks, **options)
            trainer.fit(module, *loaders, ckpt_path=path if resume else None)
            trained_epochs = [epoch for epoch, batches in enumerate(module.batches_by_epoch) if batches]
            assert module.last_batch_epochs == trained_epochs, index
            assert set(module.validated_epochs) >= set(trained_epochs), index
            results.append(module.batches_by_epoch)
        return results

    uninterrupted = run_on_ranks(2, fit_cases, False)
    resumed_runs = [run_on_ranks(world_size, fit_cases, True) for world_size in (1, 3)]
    for index, (dataset, save_step, _, _) in enumerate(FIT_CASES):
        epochs_by_rank = [results[index] for results in uninterrupted]
        for resumed in resumed_runs:
            assert_epochs_resume(epochs_by_rank, [results[index] for results in resumed], save_step)
        assert isinstance(dataset, SizedDataset) or len(set(map(str, epochs_by_rank[0]))) == NUM_EPOCHS


def test_evaluation_and_prediction_cover_each_sample_once():
    class EvaluationModule(lightning.LightningModule):
        step_count = 0

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.step_count += 1
            self.log("mean", batch.float().mean(), sync_dist=True)

        def test_step(self, batch):
            self.log("mean", batch[self.trainer.test_dataloaders.mask].float().mean(), sync_dist=True)

        def predict_step(self, batch):
            return batch * 10

    class BatchWriter(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *args):
            self.rows += prediction.tolist()

    def run_evaluation(rank):
        module, writer, loader = EvaluationModule(), BatchWriter("batch"), DataLoader(FileDataset(8, 8, 3), 2)
        writer.rows, trainer = [], create_trainer(callbacks=[writer])
        assert trainer.validate(module, loader, verbose=False) == [{"mean": pytest.approx(9)}]
        assert module.step_count == 4
        results = trainer.validate(module, [loader, DataLoader(FileDataset(7), 2)], verbose=False)
        assert [value for result in results for value in result.values()] == pytest.approx([9, 3])
        filled_loader = DataLoader(FileDataset(8, 8, 3), 2, tail="fill")
        assert trainer.test(module, filled_loader, verbose=False) == [{"mean": pytest.approx(9)}]
        assert sorted(loader.gather(trainer.predict(module, loader)).tolist()) == list(range(0, 190, 10))
        return writer.rows

    assert sorted(chain(*run_on_ranks(3, run_evaluation))) == list(range(0, 190, 10))


@pytest.mark.parametrize(("mode", "step_count"), [("max_size_cycle", 5), ("max_size", 5), ("min_size", 2)])
def test_combined_loader_ends_epoch_as_with_torch_loaders(mode, step_count):
    class CombinedModule(RecordingModule):
        def training_step(self, batch):
            self.steps.append((self.trainer.is_last_batch, [part is None or part.tolist() for part in batch]))
            return self.layer.weight.sum()

    def record_steps(loader_class):
        module = CombinedModule()
        module.steps = []
        loaders = [loader_class(RangeDataset(9), 2), loader_class(RangeDataset(4), 2)]
        loaders += [] if mode == "min_size" else [loader_class(range(6), 2)]
        lightning.Trainer(max_epochs=2, enable_checkpointing=False, **TRAINER_DEFAULTS).fit(
            module, CombinedLoader(loaders, mode), loader_class(range(2))
        )
        return module.steps, module.validated_epochs

    steps, validated_epochs = record_steps(DataLoader)
    assert (len(steps), validated_epochs) == (2 * step_count, [0, 1])
    assert [is_last for is_last, _ in steps] == ([False] * (step_count - 1) + [True]) * 2
    assert steps[:step_count] == record_steps(torch.utils.data.DataLoader)[0][:step_count]


def test_fabric_covers_each_epoch_and_resumes_on_another_world_size(tmp_path):
    save_steps = [3, 6, 8]

    def run_training(rank, resume):
        fabric = lightning.Fabric(accelerator="cpu", devices=torch.distributed.get_world_size(), strategy="ddp")
        fabric.launch()
        results = []
        for save_step in save_steps:
            fabric.seed_everything(save_step, workers=True)
            loader, path = DataLoader(GlobalShuffleDataset(*FILE_SIZES), 2), tmp_path / f"{save_step}.ckpt"
            fabric_loader, epochs = fabric.setup_dataloaders(loader), [[] for _ in range(NUM_EPOCHS)]
            if resume:
                fabric.load(path, {"loader": fabric_loader})
            for epoch in range(loader.epoch, NUM_EPOCHS):
                for batch in fabric_loader:
                    fabric.barrier()
                    epochs[epoch].append(batch[loader.mask].tolist())
                    if sum(map(len, epochs)) == save_step and not resume:
                        fabric.save(path, {"loader": fabric_loader})
            results.append(epochs)
        return results

    uninterrupted, resumed = run_on_ranks(2, run_training, False), run_on_ranks(3, run_training, True)
    for index, save_step in enumerate(save_steps):
        assert_epochs_resume(*([results[index] for results in run] for run in (uninterrupted, resumed)), save_step)
