"""Lightning programs that need an interpreter in which rankwise has not been imported."""

import copy
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import lightning
import torch

TRAINER_OPTIONS = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "enable_checkpointing": False}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.samples = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.samples += batch.tolist()
        return self.layer(batch[:, None].float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class LateImportModule(Module):
    def train_dataloader(self):
        import rankwise

        sampler = rankwise.DistributedSampler(range(12), shuffle=False)
        return torch.utils.data.DataLoader(range(12), batch_sampler=torch.utils.data.BatchSampler(sampler, 2, False))

    def on_train_end(self):
        assert self.samples == list(range(self.global_rank, 12, 2)) * 2
        Path(f"rank{self.global_rank}").touch()


def list_attribute_ids():
    """Return the identity of each function in Lightning's modules and their classes."""
    modules = [module for name, module in sys.modules.items() if name.startswith("lightning.")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    owners = [owner for owner in classes if owner.__module__.startswith("lightning.")] + modules
    return {(id(owner), name, id(value)) for owner in owners for name, value in vars(owner).items() if callable(value)}


def run_without_rankwise():
    attribute_ids = list_attribute_ids()
    fabric, trainer = lightning.Fabric(accelerator="cpu"), lightning.Trainer(max_epochs=1, **TRAINER_OPTIONS)
    assert len(list(fabric.setup_dataloaders(torch.utils.data.DataLoader(range(4))))) == 4
    trainer.fit(Module(), torch.utils.data.DataLoader(range(4)))
    trainer.save_checkpoint("saved.ckpt")
    assert b"rankwise" not in pickle.dumps((trainer, fabric, torch.load("saved.ckpt")))
    assert attribute_ids <= list_attribute_ids()
    module_names = [name for name in sys.modules if name.startswith("rankwise")]
    assert len(module_names) <= 5, module_names
    assert type(copy.deepcopy(trainer.callbacks)[-1]) is type(trainer.callbacks[-1])
    assert type(pickle.loads(ForkingPickler.dumps(trainer.callbacks))[-1]) is type(trainer.callbacks[-1])  # ddp_spawn.


def run_with_late_import():
    lightning.Trainer(max_epochs=2, devices=2, strategy="ddp_fork", **TRAINER_OPTIONS).fit(LateImportModule())
    assert Path("rank0").exists() and Path("rank1").exists()


if __name__ == "__main__":
    run_without_rankwise()
    run_with_late_import()
    torch.distributed.is_available = lambda: False
    for name in ("ProcessGroup", "Store", "PrefixStore", "TCPStore", "DistError", "Work", "group"):
        delattr(torch.distributed, name)
    run_without_rankwise()
    print("finished")
