"""A MONAI 3-D UNet with a Dice loss over the whole batch, a volume at a time."""

import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from memfit import Autoscaler, IoU


def volumes(count, side):
    """Noisy volumes, each with a bright ball to find."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(side)] * 3, indexing="ij"))
    centres = side * (0.25 + 0.5 * torch.rand(count, 3, 1, 1, 1))
    labels = (grid - centres).norm(dim=1, keepdim=True) < side / 4
    return labels + 0.3 * torch.randn(labels.shape), labels.long()


def train(steps=30, side=32):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1, norm="batch").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    loss_fn = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)
    auto = Autoscaler(model, loss_fn, optimizer=optimizer, micro_batch=1)

    for step in range(steps):
        optimizer.zero_grad()
        loss = auto.backward(*volumes(4, side))
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
    print(auto.plan)

    images, labels = volumes(1, 2 * side)
    iou = IoU(num_classes=2)
    iou.update(sliding_window_inference(images, side, 4, auto.predict), labels[:, 0])
    print(f"mIoU on a volume of twice the side: {iou.compute():.3f}")
    return iou.compute()


if __name__ == "__main__":
    train()
