"""A Lightning program whose workers reach the Trainer, its loaders and their iterators through collate_fn."""

import multiprocessing

import lightning
import torch

import rankwise


class PermutationSampler:
    def __len__(self):
        return 12

    def __iter__(self):
        yield from torch.randperm(12).tolist()


class DataModule(lightning.LightningDataModule):
    def collate(self, samples):
        return torch.tensor(samples, dtype=torch.float32)[:, None]

    def train_dataloader(self):
        return rankwise.DataLoader(range(12), 2, sampler=PermutationSampler(), num_workers=1, collate_fn=self.collate)

    val_dataloader = train_dataloader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.sample_count = torch.nn.Linear(1, 1), 0

    def training_step(self, batch):
        self.sample_count += len(batch)
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.log("mean", batch.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["lightning", "rankwise.dataloader"])
    module = Module()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, val_check_interval=3, logger=False)
    trainer.fit(module, datamodule=DataModule())
    print(module.sample_count, "samples")
