"""Defines a light decoder for any backbone: a feature pyramid with a branch for fine detail."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.models.backbones import Backbone

_WIDTHS = {2: 32, 4: 64, 8: 96}
_WIDEST = 128
_DETAIL = 16, 32, 64
"""The branch on the image has these channels, at the strides 2, 4 and 8."""


def _layer(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class _Lateral(nn.Sequential):
    """Each pixel is normalised by itself, since a transformer has a few very large tokens."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.LayerNorm(in_channels), nn.Linear(in_channels, out_channels))

    def forward(self, maps: Tensor) -> Tensor:
        projected: Tensor = super().forward(maps.movedim(1, 3))
        return projected.movedim(3, 1)


class Pyramid(nn.Module):
    """Gives maps at half the input's size. The input's sides are multiples of 32.

    Each level corrects the logits of the coarser one, so that rare classes are learnt early.
    """

    def __init__(self, backbone: Backbone, num_classes: int, in_channels: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.colours = nn.Identity() if in_channels == 3 else _mixer(in_channels)
        own = [max(2, stride) for stride, _ in backbone.levels]
        self._strides = sorted({*own, *_WIDTHS}, reverse=True)
        self._of_maps = own
        widths = [_WIDTHS.get(stride, _WIDEST) for stride in self._strides]
        self.laterals = nn.ModuleList(
            _Lateral(channels, _WIDTHS.get(stride, _WIDEST))
            for stride, (_, channels) in zip(own, backbone.levels, strict=True)
        )
        self.detail = nn.ModuleList(
            _layer(a, b, 3, 2) for a, b in pairwise([in_channels, *_DETAIL])
        )
        self.skips = nn.ModuleList(
            nn.Conv2d(a, b, 1) for a, b in zip(_DETAIL, _WIDTHS.values(), strict=True)
        )
        self.blocks = nn.ModuleList(_layer(width, width, 3) for width in widths)
        self.narrowing = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths))
        self.heads = nn.ModuleList(_head(width, num_classes) for width in widths)

    def forward(self, images: Tensor) -> Tensor:
        terms: dict[int, list[Tensor]] = {stride: [] for stride in self._strides}
        maps = self.backbone(self.colours(images))
        for stride, lateral, each in zip(self._of_maps, self.laterals, maps, strict=True):
            terms[stride].append(lateral(each))
        detail = images.contiguous(memory_format=torch.channels_last)
        for stride, layer, skip in zip(_WIDTHS, self.detail, self.skips, strict=True):
            terms[stride].append(skip(detail := layer(detail)))
        above = logits = None
        for level, stride in enumerate(self._strides):
            if above is not None:
                terms[stride].append(self.narrowing[level - 1](above))
            size = [(side + stride - 1) // stride for side in images.shape[2:]]
            first, *others = (_resized(term, size) for term in terms[stride])
            own = self.heads[level](above := self.blocks[level](sum(others, first)))
            logits = own if logits is None else own + _resized(logits, size)
        assert isinstance(logits, Tensor)
        return logits


def _head(in_channels: int, num_classes: int) -> nn.Conv2d:
    head = nn.Conv2d(in_channels, num_classes, 1)
    assert head.bias is not None
    nn.init.normal_(head.weight, std=0.05)
    nn.init.zeros_(head.bias)
    return head


def _resized(maps: Tensor, size: list[int]) -> Tensor:
    if list(maps.shape[2:]) == size:
        return maps
    resized: Tensor = F.interpolate(maps, size, mode="bilinear")
    return resized


def _mixer(channels: int) -> nn.Conv2d:
    """It learns three channels for the backbone, and starts with the first ones, repeated."""
    mixer = nn.Conv2d(channels, 3, 1, bias=False)
    mixer.weight.data = F.one_hot(torch.arange(3) % channels, channels).float()[..., None, None]
    return mixer
