"""MONAI's SupervisedTrainer on volumes."""

import torch
from monai.data import DataLoader
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

import memfit


def trainer_for(model, data, epochs=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer.register_step_pre_hook(lambda *_: clip(model))
    loss_fn, device = DiceCELoss(to_onehot_y=True, softmax=True), next(model.parameters()).device
    loader = DataLoader(data, batch_size=4)
    return SupervisedTrainer(
        device, epochs, loader, model, optimizer, loss_fn, accumulation_steps=2, **options
    )


def clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


if __name__ == "__main__":
    model = memfit.wrap(UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2), budget="80MB")
    data = [{"image": x, "label": (x > 0).long()} for x in torch.randn(16, 1, 64, 64, 64)]
    trainer_for(model, data).run()
    print(memfit.plan_of(model))
