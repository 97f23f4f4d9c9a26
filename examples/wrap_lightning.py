"""Lightning's Trainer, with automatic optimisation and whatever else it is set to do."""

import lightning
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import memfit
from memfit.models import UNet


class Segmenter(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)


def train(model, data, epochs=1, resume=None, **options):
    loader = DataLoader(data, batch_size=4)
    options = {"logger": False, "devices": 1} | options
    trainer = lightning.Trainer(
        max_epochs=epochs, accumulate_grad_batches=2, gradient_clip_val=0.1, **options
    )
    trainer.fit(Segmenter(model), loader, loader, ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    images = torch.randn(32, 3, 128, 128)
    model = memfit.wrap(UNet(num_classes=2, width=8, depth=2), budget="40MB")
    train(model, TensorDataset(images, (images[:, 0] > 0).long()), enable_checkpointing=False)
    print(memfit.plan_of(model))
