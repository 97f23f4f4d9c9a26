"""Wraps any of our networks, as one that maps a page."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from memfit.data.geometry import Size
from memfit.models.outputs import main_output


class AtQuarterSize(nn.Module):
    """Averages a segmentation network's logits to the size that the page network gives."""

    STRIDE = 4

    def __init__(self, network: nn.Module, maps: int, fit: Callable[[Size], Size]) -> None:
        super().__init__()
        self.network, self.maps, self.fit = network, maps, fit

    @classmethod
    def cells(cls, size: Size) -> Size:
        return -(-size[0] // cls.STRIDE), -(-size[1] // cls.STRIDE)

    def forward(self, pages: Tensor) -> Tensor:
        height, width = pages.shape[-2:]
        whole = self.fit((height, width))
        padded = F.pad(pages, (0, whole[1] - width, 0, whole[0] - height))
        logits = main_output(self.network(padded), self.maps)
        if logits.shape[-2:] != whole:
            logits = F.interpolate(logits, whole, mode="bilinear")
        return F.avg_pool2d(logits[..., :height, :width], self.STRIDE, ceil_mode=True)
