"""Wraps any of our networks, as one that maps a page."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.data.geometry import Size
from memfit.data.preprocessing import Preprocessing
from memfit.files import Record
from memfit.models.outputs import main_output


class AtQuarterSize(nn.Module):
    """Averages a segmentation network's logits to the size that the page network gives."""

    STRIDE = 4

    def __init__(
        self, network: nn.Module, maps: int, fit: Callable[[Size], Size], expected: Record | None
    ) -> None:
        """`expected` is a pretrained network's normalisation. It gets white paper, as it knows."""
        super().__init__()
        self.network, self.maps, self.fit = network, maps, fit
        self.expected = expected and Preprocessing(3).following(expected)

    @classmethod
    def cells(cls, size: Size) -> Size:
        return -(-size[0] // cls.STRIDE), -(-size[1] // cls.STRIDE)

    def forward(self, pages: Tensor) -> Tensor:
        height, width = pages.shape[-2:]
        whole = self.fit((height, width))
        padded = F.pad(pages, (0, whole[1] - width, 0, whole[0] - height))
        if own := self.expected:
            planes = zip(padded.unbind(1), own.mean, own.std, strict=True)
            normal = [(1 - plane - mean) / std for plane, mean, std in planes]
            padded = torch.stack(normal[::-1] if own.bgr else normal, 1)
        logits = main_output(self.network(padded), self.maps)
        if logits.shape[-2:] != whole:
            logits = F.interpolate(logits, whole, mode="bilinear")
        return F.avg_pool2d(logits[..., :height, :width], self.STRIDE, ceil_mode=True)
