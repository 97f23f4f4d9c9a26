"""A loop under accelerate, with its accumulation, clipping, precision and processes."""

import torch
from accelerate import Accelerator
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import memfit
from memfit.models import UNet


def train(model, data, resume=None, **options):
    accelerator = Accelerator(gradient_accumulation_steps=2, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=4))
    if resume:
        accelerator.load_state(resume)
    for images, masks in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(images), masks))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return accelerator


if __name__ == "__main__":
    images = torch.randn(32, 3, 128, 128)
    model = memfit.wrap(UNet(num_classes=2, width=8, depth=2), budget="40MB")
    train(model, TensorDataset(images, (images[:, 0] > 0).long()))
    print(memfit.plan_of(model))
