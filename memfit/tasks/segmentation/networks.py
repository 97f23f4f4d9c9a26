"""Wraps any segmentation network, behind one shape of input and output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.data.geometry import Size
from memfit.models.outputs import are_maps, main_output, named_outputs
from memfit.tasks.segmentation.metrics import labels_from


def padded(images: Tensor, fit: Callable[[Size], Size]) -> Tensor:
    """Pad at the bottom and the right, with the edge repeated."""
    height, width = images.shape[-2:]
    new_height, new_width = fit((height, width))
    if (new_height, new_width) == (height, width):
        return images
    return F.pad(images, (0, new_width - width, 0, new_height - height), "replicate")


class Logits(nn.Module):
    """This gives logits at the input's size, which must suit the network.

    With `auxiliary`, training gives a list: the main logits, and then the network's other ones.
    """

    def __init__(self, network: nn.Module, classes: int, auxiliary: bool = False) -> None:
        super().__init__()
        self.network, self.classes, self.auxiliary = network, classes, auxiliary
        self._unscored: list[str] = []
        self._has_told = False

    def forward(self, images: Tensor) -> Any:
        output, size = self.network(images), images.shape[2:]
        main = main_output(output, self.classes, len(size))
        if not self.training:
            return _resized(main, size)
        others = dict(list(named_outputs(output, len(size)).items())[1:])
        maps = {
            k: x
            for k, x in others.items()
            if self.auxiliary and are_maps(x, self.classes, len(size))
        }
        self._unscored = [k for k, x in others.items() if k not in maps and isinstance(x, Tensor)]
        if not self.auxiliary:
            return _resized(main, size)
        return [_resized(logits, size) for logits in (main, *maps.values())]

    def notices(self) -> list[str]:
        if self._has_told or not self._unscored:
            return []
        self._has_told = True
        remedy = (
            "If it holds logits, give each such output a weight, as in 'loss.aux_weights=[0.4]'"
        )
        text = f"The model's {' and '.join(self._unscored)} gets no loss."
        return [text if self.auxiliary else f"{text} {remedy}"]


def _resized(logits: Tensor, size: torch.Size) -> Tensor:
    if logits.shape[2:] == size:
        return logits
    resized: Tensor = F.interpolate(
        logits, size, mode="bilinear" if len(size) == 2 else "trilinear"
    )
    return resized


class FullSize(Logits):
    """Takes an image of any size, and pads it to what `fit` makes of that."""

    def __init__(
        self, network: nn.Module, classes: int, fit: Callable[[Size], Size], auxiliary: bool = False
    ) -> None:
        super().__init__(network, classes, auxiliary)
        self.fit = fit

    def forward(self, images: Tensor) -> Any:
        whole, (height, width) = padded(images, self.fit), images.shape[-2:]
        output = super().forward(whole)
        if whole is images:
            return output
        if isinstance(output, list):
            return [logits[..., :height, :width] for logits in output]
        return output[..., :height, :width]


class Labeller(nn.Module):
    """Joins the model with its decoding, so that no logits leave the device."""

    def __init__(self, model: FullSize) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return labels_from(self.model(images)).to(torch.int16)
