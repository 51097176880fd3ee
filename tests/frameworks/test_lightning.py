"""Lightning's Trainer: launch modes, checkpoint hooks, evaluation and tensor parallelism."""

import json
import sys
from functools import partial
from itertools import batched, chain
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from contract import (
    DATASET_SIZE,
    NUM_EPOCHS,
    assert_matches_single_process,
    assert_resumes_exactly,
    create_loader,
    run_driver,
)
from drivers import TRAINER_DEFAULTS, RecordingModule, SaveAtStep, get_state_owner, train_with_lightning
from lightning.pytorch.callbacks import BasePredictionWriter, OnExceptionCheckpoint
from packaging.version import Version
from support.fake_samplers import ListSampler, RaggedBatchSampler, Shuffler, UnsizedSampler
from support.processes import TESTS_DIRECTORY, run_command, run_on_ranks
from support.rng import seed_all
from support.sampler_catalog import HiddenRandom, LossDrivenSampler, Milestone
from support.simulation import flatten_batches, interleave_ranks
from torch.utils.data import BatchSampler
from tqdm import tqdm

import rankwise
from rankwise import DataLoader, DistributedSamplerWrapper

pytestmark = pytest.mark.slow
TorchLoader = torch.utils.data.DataLoader
SAVE_POINTS = {  # The step on two ranks, and the hook that saves the checkpoint.
    "mid_epoch": (8, "on_train_batch_end"),
    "last_batch": (12, "on_train_batch_end"),
    "validation_end": (12, "on_validation_end"),
    "epoch_end": (12, "on_train_epoch_end"),
}


def create_trainer(**options):
    return lightning.Trainer(enable_checkpointing=False, **TRAINER_DEFAULTS, **options)


def fit_loader(rank, loader_factory, directory, **trainer_options):
    return train_with_lightning(loader_factory(), NUM_EPOCHS, directory, None, False, **trainer_options)


@pytest.mark.parametrize("save_point", SAVE_POINTS)
@pytest.mark.parametrize(
    ("loader_type", "save_world_size", "resume_world_size", "options"),
    [
        ("rankwise", 2, 2, {"estimates_steps": True}),
        ("rankwise", 2, 1, {}),
        ("rankwise", 1, 2, {"use_distributed_sampler": False}),
        ("torch", 2, 2, {"estimates_steps": True}),
        ("torch", 1, 2, {}),
        ("rankwise", 2, 2, {"max_steps": 1000}),
    ],
)
def test_trainer_resumes_exactly(save_point, loader_type, save_world_size, resume_world_size, options, tmp_path):
    two_rank_step, hook_name = SAVE_POINTS[save_point]
    save_step, loader_options = two_rank_step * 2 // save_world_size, {"num_workers": 1}
    driver_args = partial(train_with_lightning, hook_name=hook_name, **options), loader_type, "custom_sampler", tmp_path
    uninterrupted = run_on_ranks(save_world_size, run_driver, *driver_args, save_step, False, loader_options)
    resumed = run_on_ranks(resume_world_size, run_driver, *driver_args, None, True, loader_options)
    assert_resumes_exactly(uninterrupted, resumed, save_step)


def test_on_exception_checkpoint_repeats_failed_batch(tmp_path):
    class FailingModule(RecordingModule):
        def training_step(self, batch):
            assert self.global_step < 3
            return super().training_step(batch)

    def fit_module(rank, module, checkpoint_path=None):
        trainer = lightning.Trainer(max_epochs=1, callbacks=[OnExceptionCheckpoint(tmp_path)], **TRAINER_DEFAULTS)
        trainer.fit(module, DataLoader(range(10), 2), ckpt_path=checkpoint_path)
        return module.batches_by_epoch[0]

    [error] = run_on_ranks(1, fit_module, FailingModule(), return_errors=True, init_group=False)
    assert isinstance(error, AssertionError)
    resumed = run_on_ranks(1, fit_module, RecordingModule(), tmp_path / "on_exception.ckpt", init_group=False)
    assert resumed == [[[6, 7], [8, 9]]]


@pytest.mark.parametrize("limit", [2, 0.5])
def test_epoch_advances_with_limit_train_batches(limit, tmp_path):
    loader_factory = partial(create_loader, "rankwise", "varying_batch_sampler")
    epochs, _ = run_on_ranks(2, partial(fit_loader, limit_train_batches=limit), loader_factory, tmp_path)
    assert list(map(len, epochs)) == ([2, 2, 2] if limit == 2 else [1, 3, 1])
    assert [len(batches[0]) for batches in epochs] == [4, 2, 6]


@pytest.mark.parametrize(
    "sampler",
    [ListSampler(range(24), reported_length=16), ListSampler(range(24), reported_length=40), UnsizedSampler(range(24))],
    ids=["len_too_low", "len_too_high", "unsized"],
)
def test_epoch_covers_all_yielded_items_regardless_of_len(sampler, tmp_path):
    rank_epochs = run_on_ranks(2, fit_loader, lambda: DataLoader(range(24), 2, sampler=sampler), tmp_path)
    for shards in zip(*rank_epochs, strict=True):
        assert flatten_batches(interleave_ranks(shards)) == list(range(24))


def test_unsized_loader_resumes_exactly(tmp_path):
    def run_training(rank, save_step, resume):
        loader = DataLoader(range(24), 2, sampler=UnsizedSampler(Shuffler(24)))
        return train_with_lightning(loader, NUM_EPOCHS, tmp_path, save_step, resume), None

    assert_resumes_exactly(run_on_ranks(2, run_training, 8, False), run_on_ranks(2, run_training, None, True), 8)


def test_rankwise_sampler_nested_in_batch_sampler_is_not_replaced(tmp_path):
    def create_torch_loader():
        return TorchLoader(range(24), batch_sampler=BatchSampler(DistributedSamplerWrapper(Shuffler(24)), 3, False))

    rank_epochs = run_on_ranks(2, fit_loader, create_torch_loader, tmp_path)
    for shards in zip(*rank_epochs, strict=True):
        assert sorted(flatten_batches(interleave_ranks(shards))) == list(range(24))
    assert len(rank_epochs[0][0]) == 4


def test_validation_runs_each_epoch_with_drop_last_in_torch_loader(tmp_path):
    def create_torch_loader():
        return TorchLoader(range(22), 4, sampler=DistributedSamplerWrapper(range(22)), drop_last=True)

    assert list(map(len, run_on_ranks(2, fit_loader, create_torch_loader, tmp_path)[0])) == [2, 2, 2]


def test_first_epoch_is_complete_after_lr_find(tmp_path):
    module, loader = RecordingModule(), DataLoader(range(24), 2, sampler=Shuffler(24))
    module.lr = 0.1
    trainer = create_trainer(max_epochs=1, default_root_dir=tmp_path)
    lightning.pytorch.tuner.Tuner(trainer).lr_find(module, loader, num_training=5, update_attr=False)
    module.batches_by_epoch = [[]]
    trainer.fit(module, loader)
    assert sorted(flatten_batches(module.batches_by_epoch[0])) == list(range(24))


@pytest.mark.parametrize("first_limit", [{"max_epochs": 1}, {"max_steps": 3}, {"max_steps": 5}, {"max_steps": 7}])
@pytest.mark.parametrize("second_limit", [{"max_epochs": 3}, {"max_steps": 15}])
def test_checkpoint_saved_after_fit_resumes_with_higher_limit(first_limit, second_limit, tmp_path):
    module, path = RecordingModule(), tmp_path / "after_fit.ckpt"
    for limit, checkpoint_path in ((first_limit, None), (second_limit, path)):
        trainer = create_trainer(**limit)
        trainer.fit(module, DataLoader(range(10), 2, True), DataLoader(range(4)), ckpt_path=checkpoint_path)
        trainer.save_checkpoint(path)
    assert [sorted(flatten_batches(batches)) for batches in module.batches_by_epoch] == [list(range(10))] * 3


@pytest.mark.parametrize("loader_type", ["rankwise", "torch"])
@pytest.mark.parametrize("read_loader", [list, lambda loader: next(iter(loader))], ids=["all_batches", "single_batch"])
def test_reading_training_loader_in_hook_does_not_change_progress(loader_type, read_loader, tmp_path):
    path = tmp_path / "saved.ckpt"

    class LoaderReadingModule(RecordingModule):
        def on_train_batch_end(self, *args):
            read_loader(self.trainer.train_dataloader)
            if self.global_step == 3:
                self.trainer.save_checkpoint(path)

    module, resumed_module = LoaderReadingModule(), RecordingModule()
    create_trainer(max_epochs=2).fit(module, create_loader(loader_type, "custom_sampler"), DataLoader(range(4)))
    assert (list(map(len, module.batches_by_epoch)), module.validated_epochs) == ([12, 12, 0], [0, 1])
    create_trainer(max_epochs=1).fit(resumed_module, create_loader(loader_type, "custom_sampler"), ckpt_path=path)
    assert resumed_module.batches_by_epoch[0] == module.batches_by_epoch[0][3:]


def test_validation_step_with_dataloader_iter_receives_each_sample():
    samples = []

    class FetchingModule(RecordingModule):
        def validation_step(self, dataloader_iter):
            samples.extend(next(dataloader_iter)[0].tolist())

    create_trainer().validate(FetchingModule(), DataLoader(range(5), 2), verbose=False)
    assert samples == list(range(5))


def test_loader_without_rankwise_sampler_is_sharded_by_lightning(tmp_path):
    rank_epochs = run_on_ranks(2, fit_loader, lambda: TorchLoader(range(24), 3), tmp_path)
    assert sorted(flatten_batches(rank_epochs[0][0] + rank_epochs[1][0])) == list(range(24))


class VaryingLengthDataModule(lightning.LightningDataModule):
    def train_dataloader(self):
        return create_loader("rankwise", "varying_batch_sampler", seed=7)

    def val_dataloader(self):
        return DataLoader(range(12), batch_sampler=RaggedBatchSampler(12, [2, 6, 4]))


@pytest.mark.parametrize("reload_interval", [0, 1])
@pytest.mark.parametrize("save_step", [5, 9])
def test_data_module_resumes_exactly_with_and_without_reloading(reload_interval, save_step, tmp_path):
    def run_training(rank, resume):
        validation_samples = []

        class ValidatingModule(RecordingModule):
            def validation_step(self, batch):
                if not self.trainer.sanity_checking:
                    validation_samples.extend(batch.tolist())

        module, path = ValidatingModule(), tmp_path / "saved.ckpt"
        trainer = create_trainer(
            strategy="ddp",
            devices=2,
            max_epochs=3,
            reload_dataloaders_every_n_epochs=reload_interval,
            callbacks=[SaveAtStep(path, save_step, "on_train_batch_end")],
        )
        trainer.fit(module, VaryingLengthDataModule(), ckpt_path=path if resume else None)
        assert resume or len(validation_samples) == 18
        return module.batches_by_epoch, 7

    uninterrupted = run_on_ranks(2, run_training, False)
    assert_matches_single_process(uninterrupted, "rankwise", "varying_batch_sampler")
    assert_resumes_exactly(uninterrupted, run_on_ranks(2, run_training, True), save_step)


class EvaluationModule(lightning.LightningModule):
    def __init__(self, loader_factory):
        super().__init__()
        self.loader_factory, self.mean = loader_factory, torchmetrics.MeanMetric()

    def validation_step(self, batch):
        loader = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        self.mean.update(batch[loader.mask].float())
        self.log("metric_mean", self.mean)
        self.log("tensor_mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))

    def test_step(self, batch):
        self.validation_step(batch)

    def predict_step(self, batch):
        return batch * 10

    def predict_dataloader(self):
        return self.loader_factory()


class EpochWriter(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.indices = indices[0]


@pytest.mark.parametrize(
    "sampler",
    [None, [4, 3, 2, 1, 0], ListSampler(range(5), reported_length=2)],
    ids=["default", "reversed", "len_too_low"],
)
def test_metrics_and_predictions_cover_each_sample_once(sampler):
    def run_evaluation(rank):
        loader_factory = partial(DataLoader, range(5), batch_size=2, sampler=sampler, seed=1)
        module, writer = EvaluationModule(loader_factory), EpochWriter("epoch")
        trainer = lightning.Trainer(strategy="ddp", devices=2, callbacks=[writer], **TRAINER_DEFAULTS)
        metrics = [method(module, loader_factory(), verbose=False)[0] for method in (trainer.validate, trainer.test)]
        loader = loader_factory()
        gathered_predictions = loader.gather(trainer.predict(module, loader))
        predictions = trainer.predict(module)
        assert flatten_batches(writer.indices) == [value // 10 for value in flatten_batches(predictions)]
        return metrics, gathered_predictions.tolist(), trainer.predict_dataloaders.gather(predictions).tolist()

    expected_metrics = [{"metric_mean": 2, "tensor_mean": 2}] * 2
    expected_predictions = [10 * index for index in sampler or range(5)]
    assert run_on_ranks(2, run_evaluation) == [(expected_metrics, expected_predictions, expected_predictions)] * 2


@pytest.mark.parametrize("loader_type", ["rankwise", "torch"])
@pytest.mark.parametrize("api", ["Trainer", "Fabric"])
def test_tensor_parallel_ranks_receive_same_data(api, loader_type):
    class ModelParallelModule(RecordingModule):
        def configure_model(self):
            pass

    def read_epoch(rank):
        loader = create_loader(loader_type, "custom_sampler")
        mesh_sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2}
        if api == "Fabric":
            strategy = lightning.fabric.strategies.ModelParallelStrategy(lambda model, mesh: model, **mesh_sizes)
            fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
            fabric.launch()
            return flatten_batches(fabric.setup_dataloaders(loader))
        module, strategy = ModelParallelModule(), lightning.pytorch.strategies.ModelParallelStrategy(**mesh_sizes)
        create_trainer(strategy=strategy, devices=4, max_epochs=1).fit(module, loader)
        return flatten_batches(module.batches_by_epoch[0])

    shards = run_on_ranks(4, read_epoch)
    assert (shards[0], shards[2]) == (shards[1], shards[3])
    assert sorted(shards[0] + shards[2]) == list(range(DATASET_SIZE))


def test_callback_is_added_in_both_packages_and_fit_raises_without_it():
    import pytorch_lightning

    standalone_callbacks = pytorch_lightning.Trainer(**TRAINER_DEFAULTS).callbacks
    assert sum(isinstance(callback, rankwise.lightning.StandaloneCallback) for callback in standalone_callbacks) == 1
    trainer = create_trainer(max_epochs=1, callbacks=[rankwise.lightning.Callback()])
    trainer.fit(module := RecordingModule(), DataLoader(range(4), sampler=ListSampler(range(4), reported_length=2)))
    assert flatten_batches(module.batches_by_epoch[0]) == list(range(4))
    trainer = create_trainer(max_epochs=1)
    trainer.callbacks.clear()
    with pytest.raises(rankwise.RankwiseError, match=r"rankwise.lightning.Callback\(\)"):
        trainer.fit(RecordingModule(), DataLoader(range(4)))


def test_single_device_trainer_on_rank_0_receives_all_samples_after_ddp_fit():
    def fit_and_test(rank):
        test_samples = []

        class TestingModule(RecordingModule):
            def test_step(self, batch):
                test_samples.extend(batch.tolist())

        module, loader = TestingModule(), DataLoader(range(100), 8, shuffle=True)
        create_trainer(strategy="ddp", devices=2, max_epochs=1).fit(module, loader)
        if rank == 0:
            for test_loader in (loader, DataLoader(range(100), 8, shuffle=True)):
                create_trainer(devices=1).test(module, test_loader, verbose=False)
        return len(flatten_batches(module.batches_by_epoch[0])), sorted(test_samples)

    assert run_on_ranks(2, fit_and_test)[0] == (50, sorted([*range(100)] * 2))


def test_strategy_ranks_are_used_without_process_group():
    class ExplicitRankStrategy(lightning.pytorch.strategies.SingleDeviceStrategy):
        distributed_sampler_kwargs = None

    samples = []
    for rank in range(8):
        seed_all(rank)
        strategy, module = ExplicitRankStrategy("cpu"), RecordingModule()
        strategy.distributed_sampler_kwargs = {"num_replicas": 8, "rank": rank}
        create_trainer(strategy=strategy, max_epochs=1).fit(module, DataLoader(range(32), 2, shuffle=True))
        samples += flatten_batches(module.batches_by_epoch[0])
    assert sorted(samples) == list(range(32))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_write_on_batch_end_skips_padding_batches(num_workers):
    class BatchWriter(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *args):
            self.rows += zip(indices, prediction.tolist(), strict=True)

    def write_predictions(rank):
        writer = BatchWriter("batch")
        writer.rows = []
        trainer = create_trainer(strategy="ddp", devices=2, callbacks=[writer])
        trainer.predict(EvaluationModule(None), DataLoader(range(9), 4, num_workers=num_workers))
        return writer.rows

    assert sorted(chain(*run_on_ranks(2, write_predictions))) == [(index, 10 * index) for index in range(9)]


@pytest.mark.parametrize(
    ("save_step", "hook_name"), [(9, "on_train_batch_end"), (8, "on_train_batch_end"), (6, "on_train_epoch_end")]
)
def test_cycled_loader_has_new_order_each_repetition_and_resumes_exactly(save_step, hook_name, tmp_path):
    class TwoLoaderModule(RecordingModule):
        def training_step(self, batch):
            self.cycled_samples += batch[1].tolist()
            return super().training_step(batch[0])

    def run_training(rank, save_step, resume):
        module = TwoLoaderModule()
        module.cycled_samples = []
        loaders = [create_loader("rankwise", "custom_sampler"), DataLoader(range(8), 2, shuffle=True)]
        train_with_lightning(loaders, NUM_EPOCHS, tmp_path, save_step, resume, hook_name=hook_name, module=module)
        return module.batches_by_epoch, module.cycled_samples

    uninterrupted, resumed = run_on_ranks(2, run_training, save_step, False), run_on_ranks(2, run_training, None, True)
    rank_repetitions = [batched(cycled_samples, 4) for _, cycled_samples in uninterrupted]
    orders = [tuple(chain(*shards)) for shards in zip(*rank_repetitions, strict=True)]
    assert len(orders) == len(set(orders)) == 9
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(8))}
    assert_resumes_exactly(uninterrupted, resumed, save_step)
    assert resumed[0][1] == uninterrupted[0][1][2 * save_step :]


@pytest.mark.parametrize(("save_step", "hook_name"), [(8, "on_train_batch_end"), (12, "on_train_epoch_end")])
@pytest.mark.parametrize("loader_type", ["rankwise", "torch"])
def test_stateful_sampler_resumes_when_workers_start_before_training(loader_type, save_step, hook_name, tmp_path):
    def run_training(rank, save_step, resume):
        seed_all(10 * resume + rank)
        sampler = type("SizedSampler", (HiddenRandom,), {"__len__": lambda self: 47})()
        options = {"batch_size": 4, "num_workers": 1}
        if loader_type == "rankwise":
            loader = DataLoader(range(47), sampler=sampler, **options)
        else:
            loader = TorchLoader(range(47), sampler=DistributedSamplerWrapper(sampler), **options)
        return list(chain(*train_with_lightning(loader, NUM_EPOCHS, tmp_path, save_step, resume, hook_name)))

    uninterrupted = run_on_ranks(2, run_training, save_step, False)
    assert run_on_ranks(2, run_training, None, True) == [batches[save_step:] for batches in uninterrupted]


@pytest.mark.parametrize(("save_step", "hook_name"), [(8, "on_train_batch_end"), (12, "on_train_epoch_end")])
def test_sampler_with_cumulative_set_epoch_resumes_exactly(save_step, hook_name, tmp_path):
    class CumulativeSampler(Milestone):
        def set_epoch(self, epoch):
            self.epoch, self.salt = epoch, self.salt + 3

    def run_training(rank, save_step, resume):
        seed_all(10 * resume + rank)
        loader = DataLoader(range(47), 4, sampler=CumulativeSampler())
        return list(chain(*train_with_lightning(loader, NUM_EPOCHS, tmp_path, save_step, resume, hook_name)))

    uninterrupted = run_on_ranks(2, run_training, save_step, False)
    assert run_on_ranks(2, run_training, None, True) == [batches[save_step:] for batches in uninterrupted]


def test_sampler_update_in_on_train_batch_end_applies_to_next_batch():
    class UpdatingModule(RecordingModule):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.sampler.update(batch.tolist())

    def record_batches(loader_class):
        module = UpdatingModule()
        module.sampler = type("SizedSampler", (LossDrivenSampler,), {"__len__": lambda self: 47})()
        create_trainer(max_epochs=2).fit(module, loader_class(range(47), 4, sampler=module.sampler))
        return module.batches_by_epoch

    assert record_batches(DataLoader) == record_batches(TorchLoader)


def test_unsupported_version_raises_only_for_rankwise_loaders(monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    monkeypatch.setattr("rankwise.lightning.loops.get_loaders", None)  # The callback must not access the loops.
    create_trainer(max_epochs=1).fit(RecordingModule(), *[TorchLoader(range(4))] * 2)
    with pytest.raises(rankwise.RankwiseError, match=r"requires lightning>=2\.5, but 2\.4\.0.*still work"):
        create_trainer(max_epochs=1).fit(RecordingModule(), DataLoader(range(4)))


def test_lightning_sampler_wrapper_around_rankwise_sampler_raises():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper as LightningSamplerWrapper

    with pytest.raises(rankwise.RankwiseError, match="a second time"):
        list(LightningSamplerWrapper(DistributedSamplerWrapper(range(8), 2, 0), 2, 0))


class SwitchingModule(RecordingModule):
    """Trains on 0 to 7 before epoch 2, and then on 100 to 111."""

    def train_dataloader(self):
        return DataLoader(range(8) if self.current_epoch < 2 else range(100, 112), 2, shuffle=True, seed=1)


@pytest.mark.parametrize("reload_interval", [1, 2])
@pytest.mark.parametrize(
    ("save_step", "hook_name", "options"),
    [
        (6, "on_train_batch_end", {}),
        (8, "on_train_batch_end", {}),
        (8, "on_validation_end", {}),
        (8, "on_train_epoch_end", {}),
        (8, "on_train_epoch_end", {"max_steps": 100}),
        (10, "on_train_batch_end", {}),
        (6, "after_fit", {}),
        (8, "after_fit", {}),
    ],
)
def test_resume_reloads_loaders_in_same_epoch_as_uninterrupted_run(
    save_step, hook_name, options, reload_interval, tmp_path
):
    def run_training(checkpoint_path=None, **overrides):
        module = SwitchingModule(4, estimates_steps=reload_interval == 2)
        module.val_dataloader = lambda: DataLoader(range(2))
        defaults = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": reload_interval}
        trainer = create_trainer(**defaults | options | overrides)
        trainer.fit(module, ckpt_path=checkpoint_path)
        return trainer, list(chain(*module.batches_by_epoch))

    path = tmp_path / "saved.ckpt"
    _, expected_batches = run_training(callbacks=[SaveAtStep(path, save_step, hook_name)])
    assert [batch[0] >= 100 for batch in expected_batches] == [False] * 8 + [True] * 12
    if hook_name == "after_fit":
        run_training(max_steps=save_step)[0].save_checkpoint(path)
    assert run_training(path)[1] == expected_batches[save_step:]


@pytest.mark.parametrize(("save_step", "hook_name"), [(15, "on_train_batch_end"), (24, "on_train_epoch_end")])
def test_stateful_sampler_that_reloaded_loaders_share_resumes_exactly(save_step, hook_name, tmp_path):
    def run_training(checkpoint_path, callbacks):
        module, sampler = RecordingModule(), CountingSampler()
        module.train_dataloader = lambda: DataLoader(range(24), 2, sampler=sampler, seed=1)
        trainer = create_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=callbacks)
        trainer.fit(module, ckpt_path=checkpoint_path)
        return list(chain(*module.batches_by_epoch))

    class CountingSampler:
        iteration_count = 0

        def __len__(self):
            return 24

        def __iter__(self):
            self.iteration_count += 1
            return ((index + self.iteration_count) % 24 for index in range(24))

    path = tmp_path / "saved.ckpt"
    expected_batches = run_training(None, [SaveAtStep(path, save_step, hook_name)])
    assert run_training(path, []) == expected_batches[save_step:]


@pytest.mark.parametrize("reporter_type", ["trainer", "callback", "tqdm"])
def test_sampler_that_holds_trainer_or_progress_bar_resumes_exactly(reporter_type, tmp_path):
    class ReportingSampler:
        def __init__(self, reporter):
            self.reporter = reporter

        def __len__(self):
            return 12

        def __iter__(self):
            for index in torch.randperm(12).tolist():
                if reporter_type == "tqdm":
                    self.reporter.update()
                yield index

    def run_training(checkpoint_path, callbacks):
        module, bar = RecordingModule(), lightning.pytorch.callbacks.TQDMProgressBar()
        options = TRAINER_DEFAULTS | {"enable_progress_bar": True, "callbacks": [bar, *callbacks]}
        trainer = lightning.Trainer(max_epochs=2, enable_checkpointing=False, **options)
        reporter = {"trainer": trainer, "callback": bar, "tqdm": tqdm(mininterval=0)}[reporter_type]
        trainer.fit(module, DataLoader(range(12), 2, sampler=ReportingSampler(reporter)), ckpt_path=checkpoint_path)
        return list(chain(*module.batches_by_epoch))

    path = tmp_path / "saved.ckpt"
    expected_batches = run_training(None, [SaveAtStep(path, 8, "on_train_batch_end")])
    assert run_training(path, []) == expected_batches[8:]


def test_strict_resume_false_continues_with_larger_dataset(tmp_path):
    path, module = tmp_path / "saved.ckpt", RecordingModule()
    callbacks = [SaveAtStep(path, 4, "on_train_epoch_end"), SaveAtStep(tmp_path / "last.ckpt", 4, "on_train_batch_end")]
    create_trainer(max_epochs=1, callbacks=callbacks).fit(module, DataLoader(range(8), 2, True))
    with pytest.raises(rankwise.StateMismatchError, match="strict_resume"):
        create_trainer(max_epochs=2).fit(module, DataLoader(range(12), 2, True), ckpt_path=path)
    for checkpoint_path in (path, tmp_path / "last.ckpt"):
        module, loader = RecordingModule(), DataLoader(range(12), 2, True, strict_resume=False)
        create_trainer(max_epochs=2).fit(module, loader, ckpt_path=checkpoint_path)
        assert [sorted(flatten_batches(batches)) for batches in module.batches_by_epoch] == [[], list(range(12)), []]


@pytest.mark.parametrize("loader_type", ["rankwise", "torch"])
def test_fabric_resumes_from_sharded_checkpoint(loader_type, tmp_path):
    def shard_model(model, mesh):
        return torch.distributed.fsdp.fully_shard(model, mesh=mesh["data_parallel"])

    def save_and_load(rank):
        strategy = lightning.fabric.strategies.ModelParallelStrategy(shard_model, 2, 1)
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        model, batches = fabric.setup(torch.nn.Linear(2, 2)), []
        loader, resumed_loader = (create_loader(loader_type, "custom_sampler") for _ in range(2))
        for step, batch in enumerate(fabric.setup_dataloaders(loader), 1):
            fabric.barrier()
            batches.append(batch.tolist())
            if step == 2:
                fabric.save(tmp_path / "saved", {"model": model, "data": get_state_owner(loader), "step": step})
        fabric_loader = fabric.setup_dataloaders(resumed_loader)
        data = fabric_loader if loader_type == "rankwise" else resumed_loader.sampler
        state = {"model": model, "data": data, "step": 0}
        fabric.load(tmp_path / "saved", state)
        assert state == {"model": model, "data": data, "step": 2}
        assert [batch.tolist() for batch in fabric_loader] == batches[2:]
        return (tmp_path / "saved").is_dir()

    assert run_on_ranks(2, save_and_load) == [True, True]


def test_fabric_keeps_fill_failed_samples_and_strict_resume(tmp_path):
    class CorruptDataset(list):
        def __getitem__(self, index):
            return None if index == 1 else index

    def read_epochs(rank):
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        epochs, path = [], tmp_path / "saved.ckpt"
        for size in (9, 13):
            options = {"tail": "fill", "max_failed_samples": 1, "strict_resume": False}
            loader = DataLoader(CorruptDataset(range(size)), 4, **options)
            if epochs:
                fabric.load(path, {"loader": loader})
            batches = list(fabric.setup_dataloaders(loader))
            epochs.append((set(map(len, batches)), loader.gather(batches).tolist(), loader.epoch))
            fabric.save(path, {"loader": loader})
        return epochs

    assert run_on_ranks(2, read_epochs) == [[({4}, [0, *range(2, 9)], 1), ({4}, [0, *range(2, 13)], 2)]] * 2


def test_mask_is_readable_in_compiled_module():
    class MaskingModule(lightning.LightningModule):
        def validation_step(self, batch):
            self.log("sum", (batch * self.trainer.val_dataloaders.mask).sum().float(), reduce_fx="sum")

    def validate_module(rank):
        module, loader = (
            torch.compile(MaskingModule(), backend="eager"),
            DataLoader(range(9), 4, num_replicas=2, rank=1),
        )
        return create_trainer().validate(module, loader, verbose=False)

    assert run_on_ranks(1, validate_module) == [[{"sum": 4 + 5 + 6 + 7}]]


def test_overfit_batches_raises_for_rankwise_loader():
    with pytest.raises(rankwise.RankwiseError, match=r"overfit_batches.*limit_train_batches"):
        create_trainer(max_epochs=1, overfit_batches=2).fit(RecordingModule(), DataLoader(range(8), 2, True))


@pytest.mark.skipif(Version(lightning.__version__) < Version("2.6"), reason="durations need Lightning 2.6")
@pytest.mark.parametrize(("interval", "validated_epochs"), [("00:00:30:00", []), ({"microseconds": 1}, [0, 1])])
def test_val_check_interval_may_be_duration(interval, validated_epochs):
    module = RecordingModule()
    create_trainer(max_epochs=2, val_check_interval=interval).fit(module, DataLoader(range(8), 2), DataLoader(range(2)))
    assert (list(map(len, module.batches_by_epoch)), module.validated_epochs) == ([4, 4, 0], validated_epochs)


def test_unrelated_program_is_unaffected_and_late_import_works(tmp_path):
    assert "finished" in run_command([sys.executable, Path(__file__).with_name("lightning_programs.py")], cwd=tmp_path)


class ResultWritingModule(RecordingModule):
    """Writes each rank's batches and loader seed to a file in `default_root_dir`."""

    def on_train_start(self):
        seed_all(self.global_rank)

    def on_train_end(self):
        result = [self.batches_by_epoch, self.trainer.train_dataloader.sampler.seed]
        Path(self.trainer.default_root_dir, str(self.global_rank)).write_text(json.dumps(result))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_loader_created_before_ranks_launch_matches_single_process(strategy, tmp_path):
    run_command(
        [sys.executable, __file__, strategy, tmp_path],
        env={"PYTHONPATH": f"{TESTS_DIRECTORY}:{TESTS_DIRECTORY / 'frameworks'}"},
    )
    rank_results = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(2)]
    assert_matches_single_process(rank_results, "rankwise", "varying_batch_sampler")


def launch_training(strategy, output_directory):
    trainer = lightning.Trainer(
        strategy=strategy, devices=2, max_epochs=NUM_EPOCHS, default_root_dir=output_directory, **TRAINER_DEFAULTS
    )
    train_loader = create_loader("rankwise", "varying_batch_sampler")
    trainer.fit(ResultWritingModule(), train_loader, DataLoader(range(9), 2, shuffle=True))


if __name__ == "__main__":
    launch_training(*sys.argv[1:])
