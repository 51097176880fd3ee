"""A model whose loss and gradient can be computed by hand, for tests of the Hugging Face Trainer."""

import torch
import transformers
from drivers import create_training_arguments
from support.iterable_datasets import FileDataset

import rankwise.transformers


class MeanModel(torch.nn.Module):
    """Its loss is `weight` times the mean of the labels, so the gradient is that mean."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return {"loss": self.weight * labels.float().mean(), "logits": input_ids}


class TokenMeanModel(MeanModel):
    """Accepts the Trainer's token count."""

    accepts_loss_kwargs = True

    def forward(self, input_ids, labels, num_items_in_batch=None):
        return {"loss": self.weight * labels[labels != -100].sum() / num_items_in_batch, "logits": input_ids}


def create_sample(value):
    return {"input_ids": [value], "labels": float(value)}


def create_token_sample(value):
    """Return a sample with `value % 3 + 1` labels that are not ignored."""
    return {"input_ids": [value] * 3, "labels": [value] * (value % 3 + 1) + [-100] * (2 - value % 3)}


def compute_token_mean(values):
    return sum(value * (value % 3 + 1) for value in values) / sum(value % 3 + 1 for value in values)


class SampleStream(FileDataset):
    """Data files of consecutive values, in another order in each epoch."""

    def __init__(self, *file_sizes, create_sample=create_sample):
        super().__init__(*file_sizes)
        self.create_sample, self.epoch = create_sample, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        values = self.list_worker_samples()
        return map(self.create_sample, values[self.epoch :] + values[: self.epoch])


class StepRecorder(transformers.TrainerCallback):
    def __init__(self):
        self.batches, self.gradients, self.learning_rates, self.epochs = [], [], [], []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
        self.gradients.append(model.weight.grad.item())
        self.learning_rates.append(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args, state, control, **kwargs):
        self.epochs.append(state.epoch)


def create_trainer(directory, dataset=None, model_class=MeanModel, base=rankwise.transformers.Trainer, **options):
    """Return a trainer whose `recorder` has its steps. `options` are arguments of it or of TrainingArguments."""
    recorder = StepRecorder()

    class RecordingTrainer(base):
        def training_step(self, model, inputs, *args):
            recorder.batches.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    field_names = transformers.TrainingArguments.__dataclass_fields__.keys() & options.keys()
    defaults = {"num_train_epochs": 1, "max_grad_norm": 0, "learning_rate": 1e-9}
    arguments = create_training_arguments(directory, **defaults | {name: options.pop(name) for name in field_names})
    trainer = RecordingTrainer(model_class(), arguments, train_dataset=dataset, callbacks=[recorder], **options)
    trainer.recorder = recorder
    return trainer


def record_training(directory, dataset, *args, checkpoint_step=None, **options):
    """Train, from the checkpoint of `checkpoint_step` if that is given, and return the StepRecorder."""
    trainer = create_trainer(directory, dataset, *args, **options)
    trainer.train(None if checkpoint_step is None else str(directory / f"checkpoint-{checkpoint_step}"))
    trainer.accelerator.wait_for_everyone()
    return trainer.recorder
