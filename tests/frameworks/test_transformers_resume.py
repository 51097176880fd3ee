"""The Hugging Face Trainer's checkpoints, schedule and argument checks, for samplers and iterable datasets."""

from functools import partial
from itertools import chain

import pytest
import torch
import transformers
from contract import ArrayStateSampler
from support.fake_samplers import ListSampler, RaggedBatchSampler, UnsizedSampler
from support.processes import run_on_ranks
from support.simulation import flatten_batches, interleave_ranks
from trainer_support import MeanModel, SampleStream, create_sample, create_trainer, record_training

import rankwise.transformers

pytestmark = pytest.mark.slow
SAMPLES = list(map(create_sample, range(24)))
SAVE_EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


def list_samples(shards):
    return flatten_batches(interleave_ranks(shards))


def test_checkpoint_before_optimizer_step_repeats_its_batches(tmp_path):
    def run_training(rank, dataset, directory, **options):
        options |= {"gradient_accumulation_steps": 2, "max_steps": 6}
        expected_batches = record_training(directory, dataset, **options).batches[4:]
        trainer = create_trainer(directory, dataset, enable_jit_checkpoint=True, **options)
        [manager] = [each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]

        def request_checkpoint(*args):  # As the timer does that the handler of SIGTERM starts.
            manager.is_checkpoint_requested = trainer.state.global_step == 2

        trainer.model.register_forward_hook(request_checkpoint)
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        return record_training(directory, dataset, checkpoint_step=2, **options).batches == expected_batches

    def run_cases(rank):
        datasets = {"map_style": SAMPLES, "iterable": SampleStream(20, 4)}
        return [run_training(rank, dataset, tmp_path / name) for name, dataset in datasets.items()]

    assert run_on_ranks(2, run_cases) == [[True, True]] * 2


def test_schedule_covers_epochs_of_different_lengths_and_resumes(tmp_path):
    def check_learning_rates(rank):
        def record_rates(batch_counts, **options):
            sampler = RaggedBatchSampler(24, batch_counts)
            options = {"batch_sampler": sampler, "num_train_epochs": 3, "learning_rate": 1.0, **options}
            return record_training(tmp_path, SAMPLES, **options).learning_rates

        rates = record_rates([4, 8, 12], save_strategy="steps", save_steps=4)
        assert (len(rates), rates[0], min(rates)) == (24, 1.0, rates[-1])
        assert rates[-1] == pytest.approx(1 / 24)
        assert [record_rates([4, 8, 12], checkpoint_step=step) for step in (4, 8)] == [rates[4:], rates[8:]]
        assert record_rates([12, 8, 4])[-1] == pytest.approx(1 / 24)
        assert record_rates([4]) == pytest.approx([1 - step / 12 for step in range(12)])
        trainer = create_trainer(tmp_path, SAMPLES, batch_sampler=RaggedBatchSampler(24, [2, 4]), num_train_epochs=2)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LinearLR(trainer.create_optimizer())
        with pytest.warns(UserWarning, match="6 optimizer steps instead of 4"):
            trainer.train()
        return True

    assert run_on_ranks(1, check_learning_rates) == [True]


def test_resume_supports_numpy_state_unsized_sampler_and_model_only_checkpoint(tmp_path):
    def check_resumes(rank):
        for name, create_sampler, checkpoint_step, options in [
            ("numpy", ArrayStateSampler, 6, {}),
            ("last_step", lambda: UnsizedSampler(range(8)), 4, {}),
            ("model_only", lambda: range(8), 6, {"save_only_model": True}),
        ]:
            train = partial(record_training, tmp_path / name, SAMPLES[:8], max_steps=10)
            batches = train(sampler=create_sampler(), **SAVE_EACH_STEP, **options).batches
            assert train(sampler=create_sampler(), checkpoint_step=checkpoint_step).batches == batches[checkpoint_step:]
        return len(batches)

    assert run_on_ranks(1, check_resumes) == [10]


def test_larger_dataset_resumes_only_without_strict_resume(tmp_path):
    def resume_training(rank):
        train = partial(record_training, tmp_path, num_train_epochs=2)
        train(SAMPLES[:8], save_strategy="epoch")
        with pytest.raises(rankwise.StateMismatchError, match="strict_resume=False"):
            train(SAMPLES, checkpoint_step=2)
        recorder = train(SAMPLES, checkpoint_step=2, loader_options={"strict_resume": False})
        assert min(recorder.learning_rates) > 0
        return recorder.batches

    assert sorted(list_samples(run_on_ranks(2, resume_training))) == list(range(24))


def test_iterable_dataset_is_read_once_and_resumes_in_later_repetition_on_any_world_size(tmp_path):
    def run_training(rank, checkpoint_steps, **options):
        train = partial(record_training, tmp_path, SampleStream(10, 2), **{"max_steps": 8, **options})
        return [vars(train(checkpoint_step=step)) for step in checkpoint_steps]

    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "eval_dataset": SampleStream(3, 2)}
    records = [record for [record] in run_on_ranks(2, partial(run_training, **SAVE_EACH_STEP, **evaluation), [None])]
    samples = list_samples([record["batches"] for record in records])
    assert len(samples) == 32
    assert sorted(samples[:12]) == sorted(samples[12:24]) == list(range(12))
    assert samples[:12] != samples[12:24]
    for record, resumed_records in zip(records, run_on_ranks(2, run_training, [3, 4]), strict=True):
        for step, resumed in zip([3, 4], resumed_records, strict=True):
            assert resumed["epochs"] == record["epochs"][step:]
    for world_size, max_steps in [(1, 12), (2, 8)]:
        resumed = run_on_ranks(world_size, partial(run_training, max_steps=max_steps), [4])
        resumed_samples = list_samples([record["batches"] for [record] in resumed])
        assert sorted(resumed_samples[:8]) == sorted(samples[16:24])
        assert sorted(resumed_samples[8:]) == sorted(samples[24:])


def test_iterable_dataset_with_length_trains_for_num_train_epochs(tmp_path):
    class SizedStream(SampleStream):
        def __len__(self):
            return 12

    def run_training(rank):
        return record_training(tmp_path, SizedStream(9, 3), num_train_epochs=2).batches

    assert sorted(list_samples(run_on_ranks(2, run_training))) == sorted([*range(12)] * 2)


def test_iterable_checkpoint_without_loader_state_is_resumed_by_base_class(tmp_path):
    """Earlier releases left an iterable dataset to the base class, so their checkpoints are that class's."""

    def run_training(rank):
        train = partial(record_training, tmp_path, SampleStream(20, 4), max_steps=6, **SAVE_EACH_STEP)
        batches = train(base=transformers.Trainer).batches
        resumed_batches = train(checkpoint_step=2).batches  # This overwrites the later checkpoints.
        return batches, batches[:2] + resumed_batches, batches[:3] + train(checkpoint_step=3).batches

    results = run_on_ranks(2, run_training)
    assert all(batches == resumed == resumed_twice for batches, resumed, resumed_twice in results)
    assert sorted(flatten_batches(chain(*(batches for batches, _, _ in results)))) == list(range(24))


def test_sampler_of_base_class_is_truncated_to_its_length_with_warning(tmp_path):
    class BaseTrainer(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return ListSampler(range(24), reported_length=16)

    def run_training(rank):
        base = type("CombinedTrainer", (rankwise.transformers.Trainer, BaseTrainer), {})
        train = partial(record_training, tmp_path, SAMPLES, base=base, num_train_epochs=2)
        with pytest.warns(UserWarning, match="more items than its __len__"):
            return flatten_batches(train(save_strategy="epoch").batches + train(checkpoint_step=8).batches)

    assert run_on_ranks(1, run_training) == [[*range(16)] * 3]


def test_conflicting_arguments_raise(tmp_path):
    class FilteringTrainer(transformers.Trainer):
        def __init__(self, model, args, train_dataset, **kwargs):
            super().__init__(model, args, train_dataset=train_dataset[1:], **kwargs)

    def check_errors(rank):
        with pytest.raises(ValueError, match=r"auto_find_batch_size=True .* but batch_sampler="):
            create_trainer(tmp_path, SAMPLES, batch_sampler=[[0]], auto_find_batch_size=True)
        base = type("CombinedTrainer", (rankwise.transformers.Trainer, FilteringTrainer), {})
        with pytest.raises(ValueError, match="turned 24 rows into 23"):
            create_trainer(tmp_path, SAMPLES, MeanModel, base, sampler=range(24))
        if hasattr(transformers.TrainingArguments, "dataloader_in_order"):
            options = {"dataloader_in_order": False, "eval_strategy": "epoch", "eval_dataset": SAMPLES}
            assert len(record_training(tmp_path, SAMPLES, **options).batches) == 12
            with pytest.raises(ValueError, match="Set dataloader_in_order=True"):
                record_training(tmp_path, SAMPLES, dataloader_num_workers=1, **options)
        return True

    assert run_on_ranks(1, check_errors) == [True]


def test_unprepared_iterable_loader_of_base_class_is_used_unchanged(tmp_path):
    class BaseTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)

    def run_training(rank):
        base = type("CombinedTrainer", (rankwise.transformers.Trainer, BaseTrainer), {})
        dataset = SampleStream(4, create_sample=lambda value: create_sample(2 * value + rank))
        return flatten_batches(record_training(tmp_path, dataset, base=base, max_steps=2).batches)

    assert run_on_ranks(2, run_training) == [[0, 2, 4, 6], [1, 3, 5, 7]]
