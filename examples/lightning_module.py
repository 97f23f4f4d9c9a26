"""The autoscaler in a Lightning module, with clipping, averaged weights and logged extras."""

import lightning
import torch
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from memfit import Autoscaler
from memfit.models import UNet


def loss_with_extras(logits, masks):
    accuracy = (logits.argmax(1) == masks).float().mean()
    return F.cross_entropy(logits, masks), {"accuracy": accuracy}


class Segmenter(lightning.LightningModule):
    def __init__(self, budget="min"):
        super().__init__()
        self.automatic_optimization = False  # The autoscaler runs the backward pass.
        self.model = UNet(num_classes=2, width=8, depth=2)
        self.average = AveragedModel(
            self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True
        )
        # For 16 bits, set `precision` here and leave the Trainer's alone.
        self.auto = Autoscaler(self.model, loss_with_extras, budget=budget)

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch  # The autoscaler fetches a micro-batch at a time.

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        loss = self.auto.backward(*batch)
        if not self.auto.skipped:
            self.clip_gradients(optimizer, gradient_clip_val=1.0, gradient_clip_algorithm="norm")
            optimizer.step()
            self.average.update_parameters(self.model)
            self.log_dict({"loss": loss, **self.auto.extras}, prog_bar=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["autoscaler"] = self.auto.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.auto.load_state_dict(checkpoint["autoscaler"])


def batches(steps, size, dtype=torch.float32):
    images = torch.randn(8 * steps, 3, size, size, dtype=dtype)
    return DataLoader(TensorDataset(images, (images[:, 0] > images[:, 1]).long()), batch_size=8)


def fit(module, loader):
    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, loader)
    return trainer.callback_metrics


if __name__ == "__main__":
    segmenter = Segmenter()
    print(fit(segmenter, batches(steps=20, size=64)))
    print(segmenter.auto.plan)
