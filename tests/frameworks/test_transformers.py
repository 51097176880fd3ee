"""Hugging Face Trainer behavior that contract.py does not cover."""

import sys
from functools import partial
from itertools import batched, chain

import pytest
import torch
import transformers
from contract import assert_matches_single_process, assert_resumes_exactly, create_loader, run_driver
from drivers import create_tiny_model, create_training_arguments, train_with_transformers
from support.fake_samplers import ListSampler, Shuffler
from support.processes import run_on_ranks
from support.simulation import flatten_batches, interleave_ranks

import rankwise.transformers
from rankwise import DataLoader, DistributedSamplerWrapper, RankwiseError, StateMismatchError

pytestmark = pytest.mark.slow
TorchLoader = torch.utils.data.DataLoader
TOKEN_DATASET = [{"input_ids": [index, 1], "labels": [index, 1]} for index in range(24)]
CUSTOM_BATCHES = list(map(list, batched(range(24), 3)))


def test_trainer_resumes_with_gradient_accumulation(tmp_path):
    train = partial(train_with_transformers, gradient_accumulation_steps=4)
    driver_args = train, "rankwise", "varying_batch_sampler", tmp_path
    uninterrupted = run_on_ranks(2, run_driver, *driver_args, 2)
    assert_matches_single_process(uninterrupted, "rankwise", "varying_batch_sampler")
    assert_resumes_exactly(uninterrupted, run_on_ranks(2, run_driver, *driver_args, None, True), 7)


def test_resume_on_different_world_size_requires_max_steps(tmp_path):
    driver_args = "rankwise", "custom_sampler", tmp_path
    uninterrupted = run_on_ranks(2, run_driver, train_with_transformers, *driver_args, 8)
    [error] = run_on_ranks(1, run_driver, train_with_transformers, *driver_args, None, True, return_errors=True)
    assert isinstance(error, StateMismatchError)
    assert "Set max_steps" in str(error)
    resumed = run_on_ranks(1, run_driver, partial(train_with_transformers, max_steps=28), *driver_args, None, True)
    assert_resumes_exactly(uninterrupted, resumed, 8)


def test_base_trainer_shards_and_resumes_rankwise_sampler(tmp_path):
    class CustomSamplerTrainer(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return DistributedSamplerWrapper(Shuffler(24), seed=3)

    def run_training(rank, save_step, resume):
        return train_with_transformers(None, 3, tmp_path, save_step, resume, CustomSamplerTrainer, {}), 3

    uninterrupted = run_on_ranks(2, run_training, 8, False)
    assert_matches_single_process(uninterrupted, "rankwise", "custom_sampler")
    assert_resumes_exactly(uninterrupted, run_on_ranks(2, run_training, None, True), 8)


def test_base_trainer_raises_for_epoch_longer_than_first(tmp_path):
    class CustomLoaderTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return create_loader(
                "rankwise",
                "varying_batch_sampler",
                self.train_dataset,
                collate_fn=lambda rows: self.data_collator(rows),
            )

    def run_training(rank):
        return train_with_transformers(None, 3, tmp_path, None, False, CustomLoaderTrainer, {})

    errors = run_on_ranks(2, run_training, return_errors=True)
    assert all("use rankwise.transformers.Trainer" in str(error) for error in errors)


def test_trainer_raises_when_sampler_yields_more_than_len(tmp_path):
    def run_training(rank):
        trainer_options = {"sampler": ListSampler(range(24), reported_length=8)}
        return train_with_transformers(None, 3, tmp_path, None, False, trainer_options=trainer_options)

    [error] = run_on_ranks(1, run_training, return_errors=True)
    assert "Fix __len__" in str(error)


def test_resume_at_max_steps_trains_no_more_steps(tmp_path):
    def count_steps(rank, resume):
        loader = create_loader("rankwise", "custom_sampler")
        return sum(map(len, train_with_transformers(loader, 3, tmp_path, 12, resume, max_steps=12)))

    assert run_on_ranks(1, count_steps, False) + run_on_ranks(1, count_steps, True) == [12, 0]


def create_recording_class(*bases):
    """Return a subclass of rankwise's Trainer and `bases` that appends each training batch to `self.batches`."""

    class RecordingTrainer(rankwise.transformers.Trainer, *bases):
        def training_step(self, model, inputs, *args):
            self.batches.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    return RecordingTrainer


def record_batches(
    trainer_class,
    directory,
    dataset=TOKEN_DATASET,
    trainer_options=None,
    before_training=None,
    checkpoint=None,
    **training_options,
):
    """Train with `trainer_class`, and return this rank's batches. `before_training` receives the trainer."""
    model = create_tiny_model()
    arguments = create_training_arguments(directory, **{"num_train_epochs": 1, **training_options})
    trainer = trainer_class(model, arguments, train_dataset=dataset, **trainer_options or {})
    trainer.batches = []
    if before_training:
        before_training(trainer)
    trainer.train(checkpoint)
    return trainer.batches


class CustomBatchTrainer(transformers.Trainer):
    """Builds its own batch sampler, like the trainers of TRL and sentence-transformers."""

    def get_train_dataloader(self):
        loader = TorchLoader(TOKEN_DATASET, batch_sampler=CUSTOM_BATCHES, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


def test_batches_of_base_class_are_sharded_whole(tmp_path):
    def run_training(rank):
        trainer_class = create_recording_class(CustomBatchTrainer)
        with pytest.raises(ValueError, match="builds its own batch_sampler"):
            record_batches(trainer_class, tmp_path, trainer_options={"loader_options": {"batch_size": 4}})
        return record_batches(trainer_class, tmp_path)

    assert interleave_ranks(run_on_ranks(2, run_training)) == CUSTOM_BATCHES


def test_loader_options_configure_training_loader(tmp_path):
    def run_training(rank):
        trainer_options = {"loader_options": {"batch_size": 4, "tail": "drop"}}
        return record_batches(create_recording_class(), tmp_path, trainer_options=trainer_options)

    batches = interleave_ranks(run_on_ranks(2, run_training))
    assert list(map(len, batches)) == [4] * 6
    assert sorted(flatten_batches(batches)) == list(range(24))


class IterableTokenDataset(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(TOKEN_DATASET)


@pytest.mark.parametrize("case", ["dispatch_batches", "batch_rebalance"])
def test_data_sharded_by_base_trainer_is_not_sharded_again(case, tmp_path):
    class ReferenceTrainer(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            self.batches.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    if case == "dispatch_batches":
        options = {"dataset": IterableTokenDataset(), "max_steps": 6, "accelerator_config": {case: True}}
    elif hasattr(transformers.trainer, "BatchRebalanceSampler"):
        options = {"train_sampling_strategy": case}
    else:
        pytest.skip("this version of transformers has no batch_rebalance strategy")

    def run_trainers(rank):
        return [record_batches(cls, tmp_path, **options) for cls in (create_recording_class(), ReferenceTrainer)]

    shards, expected_shards = zip(*run_on_ranks(2, run_trainers), strict=True)
    assert shards == expected_shards
    assert sorted(flatten_batches(chain(*shards))) == list(range(24))


def test_single_batch_iterations_on_rank_0_do_not_affect_training_or_later_loaders(tmp_path):
    def run_training(rank):
        def read_single_batches(trainer):
            if rank == 0:
                for _ in range(2):
                    next(iter(trainer.get_train_dataloader()))
            else:
                trainer.get_train_dataloader()

        batches = record_batches(create_recording_class(), tmp_path, before_training=read_single_batches)
        return batches, flatten_batches(DataLoader(range(24), 2, shuffle=True))

    training_shards, later_shards = zip(*run_on_ranks(2, run_training, group_timeout=10), strict=True)
    assert sorted(flatten_batches(chain(*training_shards))) == sorted(chain(*later_shards)) == list(range(24))


class RandomTokenDataset:
    """Generates the first token of each sample with torch's global RNG, as random masking does."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        random_token = int(torch.randint(32, ()))
        return {"input_ids": [random_token, index], "labels": [random_token, index]}


@pytest.mark.parametrize("save_step", [4, 6])
@pytest.mark.parametrize("loader_options", [{}, {"seed_samples": True, "num_workers": 2}])
def test_random_masking_resumes_to_same_weights(loader_options, save_step, tmp_path):
    def run_training(rank, checkpoint):
        models = []
        torch.manual_seed(0)
        batches = record_batches(
            create_recording_class(),
            tmp_path,
            RandomTokenDataset(),
            {"loader_options": loader_options},
            before_training=lambda trainer: models.append(trainer.model),
            checkpoint=checkpoint,
            num_train_epochs=2,
            save_strategy="steps",
            save_steps=save_step,
        )
        return batches[-12 + save_step :], torch.nn.utils.parameters_to_vector(models[0].parameters()).tolist()

    uninterrupted = run_on_ranks(2, run_training, None)
    assert run_on_ranks(2, run_training, str(tmp_path / f"checkpoint-{save_step}")) == uninterrupted


@pytest.mark.parametrize("save_step", [4, 5])
def test_sequence_parallelism_resumes_at_any_sub_batch(save_step, tmp_path):
    """DeepSpeed requires GPUs, so this test simulates its loader wrapper, which yields two steps per batch."""

    class DuplicatingLoader:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return (dict(batch) for batch in self.loader for _ in range(2))

    class SequenceParallelTrainer(transformers.Trainer):
        def get_sp_size(self):
            return 2

        def _prepare_for_training(self, *args, **kwargs):
            model, loader = super()._prepare_for_training(*args, **kwargs)
            return model, DuplicatingLoader(loader)

    def run_training(rank, checkpoint):
        trainer_class = create_recording_class(SequenceParallelTrainer)
        return record_batches(
            trainer_class, tmp_path, checkpoint=checkpoint, save_strategy="steps", save_steps=save_step
        )

    uninterrupted = run_on_ranks(2, run_training, None)
    assert (len(uninterrupted[0]), sorted(flatten_batches(chain(*uninterrupted)))) == (12, sorted([*range(24)] * 2))
    resumed = run_on_ranks(2, run_training, str(tmp_path / f"checkpoint-{save_step}"))
    assert resumed == [batches[save_step:] for batches in uninterrupted]


def test_unsupported_version_raises(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.46.0")
    with pytest.raises(RankwiseError, match=r"requires transformers>=.*, but 4\.46\.0"):
        rankwise.transformers.Trainer(create_tiny_model())
