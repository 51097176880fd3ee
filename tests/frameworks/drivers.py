"""A typical training loop for each framework. contract.py defines the drivers' signature."""

import inspect
import os

import lightning
import torch
import transformers
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from contract import DATASET_SIZE
from lightning.pytorch.callbacks import ModelCheckpoint

import rankwise.transformers
from rankwise.adapter_api import find_loader_handle

TRAINER_DEFAULTS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
ACCELERATE_REQUIRES_BATCH_SIZE = "accelerator.even_batches=False" in inspect.getsource(BatchSamplerShard.__init__)

# On the CPU, transformers 5.6 loads the optimizer state with the location "cpu:0", which torch.load rejects.
torch.serialization.register_package(
    99, lambda storage: None, lambda storage, location: storage if location == "cpu:0" else None
)


def get_world_size():
    return int(os.environ["WORLD_SIZE"])


def get_state_owner(loader):
    """Return the object that has `state_dict`: a rankwise loader, or the rankwise sampler of a torch loader."""
    if isinstance(loader, rankwise.DataLoader):
        return loader
    return loader.sampler if loader.batch_size else loader.batch_sampler


def run_training_loop(loader, num_epochs, start_epoch, save_step, save_checkpoint):
    """Iterate `loader` without calling `set_epoch`, so the epoch must advance automatically."""
    batches_by_epoch, step = [[] for _ in range(num_epochs)], 0
    for epoch in range(start_epoch, num_epochs):
        for batch in loader:
            torch.distributed.barrier()
            batches_by_epoch[epoch].append(batch.tolist())
            step += 1
            if step == save_step:
                save_checkpoint()
    return batches_by_epoch


class RecordingModule(lightning.LightningModule):
    """Records the training batches of each epoch, and the epochs in which validation ran."""

    def __init__(self, num_epochs=3, estimates_steps=False):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.estimates_steps = estimates_steps
        self.batches_by_epoch, self.validated_epochs = [[] for _ in range(num_epochs)], []

    def training_step(self, batch):
        self.batches_by_epoch[self.current_epoch].append(batch.tolist())
        return self.layer(batch[:, None].float()).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking and self.current_epoch not in self.validated_epochs:
            self.validated_epochs.append(self.current_epoch)

    def configure_optimizers(self):
        assert not self.estimates_steps or self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=0.001)


class SaveAtStep(lightning.Callback):
    """Saves a checkpoint to `path` in the hook `hook_name` when `global_step` equals `step`."""

    def __init__(self, path, step, hook_name):
        def save_checkpoint(trainer, *args):
            if trainer.global_step == step and not trainer.sanity_checking:
                trainer.save_checkpoint(path)

        setattr(self, hook_name, save_checkpoint)


def train_with_lightning(
    loader,
    num_epochs,
    directory,
    save_step,
    resume,
    hook_name="on_train_batch_end",
    estimates_steps=False,
    module=None,
    **trainer_options,
):
    module, path = module or RecordingModule(num_epochs, estimates_steps), directory / "saved.ckpt"
    callbacks = [SaveAtStep(path, save_step, hook_name), ModelCheckpoint(directory / "checkpoints", save_top_k=0)]
    defaults = {"strategy": "ddp", "devices": get_world_size(), "max_epochs": num_epochs, "callbacks": callbacks}
    trainer = lightning.Trainer(**TRAINER_DEFAULTS | defaults | trainer_options)
    trainer.fit(module, loader, rankwise.DataLoader(range(5), 2), ckpt_path=path if resume else None)
    trained_epochs = {epoch for epoch, batches in enumerate(module.batches_by_epoch) if batches}
    assert trained_epochs <= set(module.validated_epochs), "validation did not run in every trained epoch"
    return module.batches_by_epoch


def train_with_fabric(loader, num_epochs, directory, save_step, resume):
    fabric = lightning.Fabric(accelerator="cpu", devices=get_world_size(), strategy="ddp")
    fabric.launch()
    prepared_loader, path = fabric.setup_dataloaders(loader), directory / "saved.ckpt"
    state = {"data": prepared_loader if isinstance(loader, rankwise.DataLoader) else get_state_owner(loader)}
    if resume:
        fabric.load(path, state)
    start_epoch = get_state_owner(loader).epoch
    return run_training_loop(prepared_loader, num_epochs, start_epoch, save_step, lambda: fabric.save(path, state))


def train_with_accelerate(loader, num_epochs, directory, save_step, resume):
    accelerator = Accelerator(cpu=True)
    prepared_loader = accelerator.prepare(loader)
    if resume:
        accelerator.load_state(directory)
    start_epoch = get_state_owner(loader).epoch
    return run_training_loop(
        prepared_loader, num_epochs, start_epoch, save_step, lambda: accelerator.save_state(directory)
    )


def train_with_ignite(loader, num_epochs, directory, save_step, resume):
    from ignite.engine import Engine, Events

    batches_by_epoch = [[] for _ in range(num_epochs)]
    state_owner, path = get_state_owner(loader), directory / "saved.pt"

    def run_step(engine, batch):
        torch.distributed.barrier()
        batches_by_epoch[engine.state.epoch - 1].append(batch.tolist())

    engine = Engine(run_step)

    @engine.on(Events.ITERATION_COMPLETED(once=save_step or 10**9))
    def save_checkpoint():
        if torch.distributed.get_rank() == 0:
            torch.save({"engine": dict(engine.state_dict()), "data": state_owner.state_dict()}, path)

    if resume:
        checkpoint = torch.load(path)
        engine.load_state_dict(checkpoint["engine"])
        state_owner.load_state_dict(checkpoint["data"])
    engine.run(loader, max_epochs=num_epochs)
    return batches_by_epoch


def create_tiny_model():
    sizes = {"vocab_size": 32, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def create_training_arguments(directory, **overrides):
    defaults = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(str(directory), per_device_train_batch_size=2, **defaults | overrides)


def train_with_transformers(
    loader,
    num_epochs,
    directory,
    save_step,
    resume,
    trainer_class=rankwise.transformers.Trainer,
    trainer_options=None,
    **training_options,
):
    """The Trainer builds its own loader. `loader` only supplies the sampler and seed if `trainer_options` is None."""
    batches_by_epoch = [[] for _ in range(num_epochs)]

    class RecordingTrainer(trainer_class):
        def _run_epoch(self, *, epoch, **kwargs):
            self.batches = batches_by_epoch[epoch]
            super()._run_epoch(epoch=epoch, **kwargs)

        def training_step(self, model, inputs, *args):
            self.batches.append(inputs["input_ids"][:, 0].tolist())
            return super().training_step(model, inputs, *args)

    if trainer_options is None:
        trainer_options = {
            "sampler" if loader.batch_size else "batch_sampler": find_loader_handle(loader).sampler,
            "loader_options": {"seed": loader.sampler.seed},
        }
    save_options = {"save_strategy": "steps", "save_steps": save_step} if save_step else {}
    arguments = create_training_arguments(directory, num_train_epochs=num_epochs, **save_options, **training_options)
    dataset = [{"input_ids": [index, 1], "labels": [index, 1], "unused": "text"} for index in range(DATASET_SIZE)]
    checkpoint = None
    if resume:
        checkpoint = str(min(directory.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1])))
    RecordingTrainer(create_tiny_model(), arguments, train_dataset=dataset, **trainer_options).train(checkpoint)
    return batches_by_epoch


DRIVERS = {
    "lightning": train_with_lightning,
    "fabric": train_with_fabric,
    "accelerate": train_with_accelerate,
    "ignite": train_with_ignite,
    "transformers": train_with_transformers,
}
