"""Padding counts neither in the Hugging Face Trainer's gradients nor in its evaluation."""

from functools import partial

import pytest
import torch
import transformers
from contract import FailingDataset
from drivers import create_tiny_model, create_training_arguments
from support.processes import run_on_ranks
from trainer_support import (
    MeanModel,
    SampleStream,
    TokenMeanModel,
    compute_token_mean,
    create_sample,
    create_token_sample,
    create_trainer,
    record_training,
)

import rankwise.transformers

pytestmark = pytest.mark.slow
SAMPLES, TOKEN_SAMPLES = list(map(create_sample, range(9))), list(map(create_token_sample, range(9)))


def test_padding_batch_does_not_count_in_gradient_or_logged_loss(tmp_path):
    def check_gradients(rank):
        train = partial(record_training, tmp_path, batch_sampler=[[1, 2], [3, 4], [5, 6]])
        assert train(SAMPLES).gradients == [2.5, 5.5]
        assert train(SAMPLES, gradient_accumulation_steps=2).gradients == [pytest.approx(3.5)]
        gradients = train(TOKEN_SAMPLES, TokenMeanModel, gradient_accumulation_steps=2).gradients
        assert gradients == [pytest.approx(compute_token_mean(range(1, 7)))]
        gradients = train(TOKEN_SAMPLES, TokenMeanModel, average_tokens_across_devices=False).gradients
        assert gradients[1] == pytest.approx(compute_token_mean([5, 6]))
        trainer = create_trainer(tmp_path, SAMPLES, batch_sampler=[[1, 2], [3, 4], [5, 6]])
        return trainer.train().training_loss

    assert sum(run_on_ranks(2, check_gradients)) / 2 == pytest.approx(4.0)


def test_padding_inside_batch_counts_in_neither_training_nor_evaluation(tmp_path):
    def check_options(rank):
        token_stream, fill = SampleStream(5, 2, create_sample=create_token_sample), {"tail": "fill"}
        for dataset in (TOKEN_SAMPLES[:7], token_stream):
            options = {"loader_options": fill, "gradient_accumulation_steps": 2, "max_steps": 1}
            recorder = record_training(tmp_path, dataset, TokenMeanModel, **options)
            assert list(map(len, recorder.batches)) == [2, 2]
            assert recorder.gradients == [pytest.approx(compute_token_mean(range(7)))]
        assert record_training(tmp_path, SAMPLES[:5], sampler=range(5), loader_options=fill).gradients == [1.5, 4]
        tolerate_failures = {"max_failed_samples": 3}
        dataset = FailingDataset(SAMPLES[:8], {0, 4, 5})
        recorder = record_training(tmp_path, dataset, sampler=range(8), loader_options=tolerate_failures)
        assert recorder.gradients == [(1 + 2.5) / 2, 6.5]

        for model_class, dataset, options, values in [
            (MeanModel, SAMPLES, fill, range(9)),
            (MeanModel, FailingDataset(SAMPLES, {0, 5}), tolerate_failures, [1, 2, 3, 4, 6, 7, 8]),
            (TokenMeanModel, token_stream, fill, range(7)),
        ]:
            options = {"eval_loader_options": options, "per_device_eval_batch_size": 4}
            output = create_trainer(tmp_path, None, model_class, **options).predict(dataset)
            expected_loss = sum(values) / len(values) if model_class is MeanModel else compute_token_mean(values)
            assert sorted(output.predictions[:, 0].tolist()) == list(values)
            assert output.metrics["test_loss"] == pytest.approx(expected_loss)
        return True

    assert run_on_ranks(2, check_options) == [True, True]


def test_padding_inside_flattened_batch_raises(tmp_path):
    def run_training(rank):
        options = {"data_collator": transformers.DataCollatorWithFlattening(), "loader_options": {"tail": "fill"}}
        with pytest.raises(rankwise.RankwiseError, match=r"cannot be removed because the batch\['input_ids'\] has 1 r"):
            record_training(tmp_path, TOKEN_SAMPLES[:1], **options)
        return True

    assert run_on_ranks(1, run_training) == [True]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_evaluation_counts_each_sample_and_token_once(world_size, tmp_path):
    def compute_metrics(prediction):
        assert len(prediction.losses) == len(prediction.predictions) == len(prediction.label_ids) == 9
        return {"total": prediction.predictions[:, 0].sum()}

    def check_metrics(rank):
        options = {"per_device_eval_batch_size": 4, "include_for_metrics": ["loss"], "compute_metrics": compute_metrics}
        token_stream = SampleStream(8, 1, create_sample=create_token_sample)
        for model_class, datasets, expected_loss in [
            (MeanModel, [SAMPLES, SampleStream(8, 1)], 4.0),
            (TokenMeanModel, [TOKEN_SAMPLES, token_stream], compute_token_mean(range(9))),
        ]:
            trainer = create_trainer(tmp_path, None, model_class, **options)
            for dataset in datasets:
                metrics = trainer.evaluate(dataset)
                assert (metrics["eval_loss"], metrics["eval_total"]) == (pytest.approx(expected_loss), 36)
                assert trainer.evaluation_loop(trainer.get_eval_dataloader(dataset), "Evaluation").num_samples == 9
            assert trainer.predict(datasets[0]).predictions[:, 0].tolist() == list(range(9))
        assert "eval_loss" not in create_trainer(tmp_path).evaluate([])
        return True

    assert all(run_on_ranks(world_size, check_metrics))


def test_language_model_has_same_eval_loss_as_with_one_batch(tmp_path):
    def evaluate_model(rank, trainer_class, batch_size):
        torch.manual_seed(0)
        arguments = create_training_arguments(tmp_path, per_device_eval_batch_size=batch_size)
        return trainer_class(create_tiny_model(), arguments).evaluate(TOKEN_SAMPLES)["eval_loss"]

    [expected_loss] = run_on_ranks(1, evaluate_model, transformers.Trainer, 9)
    assert run_on_ranks(2, evaluate_model, rankwise.transformers.Trainer, 2) == [pytest.approx(expected_loss)] * 2


def test_evaluation_supports_batch_metrics_and_labels_that_are_lists(tmp_path):
    class DetectionModel(MeanModel):
        def forward(self, input_ids, labels):
            return {"loss": self.weight * input_ids.float().mean(), "logits": input_ids}

    def collate_boxes(values):
        return {"input_ids": torch.tensor(values)[:, None], "labels": [{"boxes": torch.ones(n, 4)} for n in values]}

    def check_metrics(rank):
        values = []

        def accumulate_values(prediction, compute_result):
            values.extend(prediction.predictions[:, 0].tolist())
            return {"total": sum(values)} if compute_result else None

        trainer = create_trainer(tmp_path, batch_eval_metrics=True, compute_metrics=accumulate_values)
        assert [trainer.evaluate(dataset)["eval_total"] for dataset in (SAMPLES, SampleStream(3))] == [36, 39]
        options = {"data_collator": collate_boxes, "eval_do_concat_batches": False, "remove_unused_columns": False}
        output = create_trainer(tmp_path, None, DetectionModel, **options).predict(range(11))
        return [len(label["boxes"]) for labels in output.label_ids for label in labels], output.metrics["test_loss"]

    assert run_on_ranks(2, check_metrics, group_timeout=20) == [(list(range(11)), 5.0)] * 2


def test_seq2seq_trainer_generates_for_each_sample_once(tmp_path):
    class CombinedTrainer(rankwise.transformers.Trainer, transformers.Seq2SeqTrainer):
        pass

    def generate_first_tokens(rank):
        options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "per_device_eval_batch_size": 4}
        arguments = transformers.Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, **options)
        model = create_tiny_model()
        model.config.pad_token_id = 31
        output = CombinedTrainer(model, arguments).predict(TOKEN_SAMPLES, max_length=4)
        return output.predictions[:, 0].tolist()

    assert run_on_ranks(2, generate_first_tokens) == [list(range(9))] * 2
