"""Small networks and batches for the tests of single behaviours."""

import torch
from torch import nn

from tests.parity import images, labels, placed

CLASSES = 3


def net(*middle):
    """Convolution and BatchNorm on both sides of the layers under test, which see 6 channels."""
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        *middle,
        nn.Conv2d(6, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, CLASSES, 1),
    )
    return placed(model.double())


def batch(size=5, side=8, seed=0):
    """Half as wide again as it is high, so that a rule cannot mix the two axes up unseen."""
    shape = side, side * 3 // 2
    return images(size, 3, *shape, seed=seed), labels(size, shape, CLASSES, seed)


class Apply(nn.Module):
    """A layer made of `function(x, layer)`, with a weight, a buffer and any other parts given."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.rand(6, 1, 1) + 0.5)
        self.register_buffer("state", torch.ones(6, 1, 1))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(x * self.weight, self)
