"""plain_loop.py inside a memory budget. It prints the same losses, in far less memory."""

import torch
from torch import nn

from memfit import Autoscaler
from memfit.models import UNet


def train(steps=10, size=96, dtype=torch.float32):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = UNet(num_classes=2, width=8, depth=3).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loss_fn = nn.CrossEntropyLoss()
    auto = Autoscaler(model, loss_fn, budget="min")  # Or "6GB", "80%" or "auto".

    for step in range(steps):
        images = torch.randn(16, 3, size, size, dtype=dtype)
        masks = (images[:, 0] > images[:, 1]).long()
        optimizer.zero_grad()
        loss = auto.backward(images, masks)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
    print(auto.plan)
    return model


if __name__ == "__main__":
    train()
