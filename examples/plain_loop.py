"""An ordinary training loop. autoscaled_loop.py is the same loop inside a memory budget."""

import torch
from torch import nn

from memfit.models import UNet


def train(steps=10, size=96, dtype=torch.float32):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = UNet(num_classes=2, width=8, depth=3).to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loss_fn = nn.CrossEntropyLoss()

    for step in range(steps):
        images = torch.randn(16, 3, size, size, dtype=dtype)
        masks = (images[:, 0] > images[:, 1]).long()
        optimizer.zero_grad()
        loss = loss_fn(model(images.to(device)), masks.to(device))
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
    return model


if __name__ == "__main__":
    train()
