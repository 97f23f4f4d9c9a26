"""Any segmentation network, behind one shape of input and output."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.data.geometry import Size
from memfit.models.outputs import main_output
from memfit.segmentation.metrics import labels_from


def padded(images: Tensor, fit: Callable[[Size], Size]) -> Tensor:
    """At the bottom and the right, with the edge repeated."""
    height, width = images.shape[-2:]
    new_height, new_width = fit((height, width))
    if (new_height, new_width) == (height, width):
        return images
    return F.pad(images, (0, new_width - width, 0, new_height - height), "replicate")


class OneOutput(nn.Module):
    """One tensor of logits at the input's size, which must suit the network."""

    def __init__(self, network: nn.Module, classes: int) -> None:
        super().__init__()
        self.network, self.classes = network, classes

    def forward(self, images: Tensor) -> Tensor:
        logits = main_output(self.network(images), self.classes)
        if logits.shape[-2:] != images.shape[-2:]:
            logits = F.interpolate(logits, images.shape[-2:], mode="bilinear")
        return logits


class FullSize(OneOutput):
    """For an input of any size, which is padded to what `fit` makes of it."""

    def __init__(self, network: nn.Module, classes: int, fit: Callable[[Size], Size]) -> None:
        super().__init__(network, classes)
        self.fit = fit

    def forward(self, images: Tensor) -> Tensor:
        whole = padded(images, self.fit)
        logits = super().forward(whole)
        return logits if whole is images else logits[..., : images.shape[-2], : images.shape[-1]]


class Labeller(nn.Module):
    """The model with its decoding, so that one plan covers both and no logits leave the device."""

    def __init__(self, model: FullSize) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return labels_from(self.model(images)).to(torch.int16)
