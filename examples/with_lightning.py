"""python examples/with_lightning.py"""

import lightning
import torch
from long_tail import build_classifier, load_datasets, make_loader
from torchmetrics.classification import MulticlassAccuracy

import rankwise


class DigitClassifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.accuracy = build_classifier(), MulticlassAccuracy(10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy.update(self.model(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=10, logger=False)
    trainer.fit(DigitClassifier(), make_loader(), rankwise.DataLoader(load_datasets()[1], batch_size=64))
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.1%}")
