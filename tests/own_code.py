"""A user's own models and data, for `_target_`."""

import os

import torch
from torch import nn

from tests.runs import scene


class Net(nn.Sequential):
    """With dropout, and logits at half the size inside a dict."""

    def __init__(self, num_classes, in_channels, width=4, failing_rank=None):
        super().__init__(
            nn.Conv2d(in_channels, width, 3, 2, 1),
            nn.BatchNorm2d(width),
            nn.Dropout(0.2),
            nn.ReLU(),
            nn.Conv2d(width, num_classes, 1),
        )
        if str(failing_rank) == os.environ.get("RANK", "0"):
            raise KeyError("a fault in the user's code")

    def forward(self, images):
        return {"out": super().forward(images)}


class Scenes:
    class_names = ("dark", "grey", "bright")

    def __init__(self, split, count=6):
        self.numbers = range(count) if split == "train" else range(count, count + 2)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        image, mask = scene(self.numbers[index])
        image = torch.from_numpy(image).permute(2, 0, 1) / 255
        return {"image": image, "mask": torch.from_numpy(mask).long()}


class Tiles:
    def __init__(self, split, count):
        self.count, self.tile = count if split == "val" else 4, scene(0, (256, 256))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return [array.copy() for array in self.tile]


NET = "model._target_=tests.own_code.Net", "model.stride=2"
