"""Defines the HarDNet classifiers as the encoder of a UNet."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memfit.models.hardnet import HarmonicBlock, conv_unit
from memfit.models.unet import double_conv

_DECODER_WIDTHS = (256, 128, 64, 32)


@dataclass(frozen=True)
class Variant:
    stem: tuple[int, int]
    widening: float
    levels: tuple[tuple[tuple[int, int, int], ...], ...]
    """Each resolution lists its blocks: the growth rate, the layers and the 1x1 unit's width."""
    depthwise: bool = False
    dropout: float = 0.0
    """It comes before the last 1x1 unit."""


VARIANTS = {
    "39ds": Variant(
        (24, 48),
        1.6,
        (((16, 4, 96),), ((20, 16, 320),), ((64, 8, 640),), ((160, 4, 1024),)),
        depthwise=True,
    ),
    "68": Variant(
        (32, 64),
        1.7,
        (((14, 8, 128),), ((16, 16, 256), (20, 16, 320)), ((40, 16, 640),), ((160, 4, 1024),)),
    ),
    "85": Variant(
        (48, 96),
        1.7,
        (
            ((24, 8, 192),),
            ((24, 16, 256), (28, 16, 320)),
            ((36, 16, 480), (48, 16, 720)),
            ((256, 4, 1280),),
        ),
        dropout=0.1,
    ),
}

_unit = partial(conv_unit, activation=nn.ReLU6)


def _depthwise(channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels))


def _separable(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(_unit(in_channels, out_channels, 1), _depthwise(out_channels))


class HarDNetEncoder(nn.Module):
    """This gives features at strides 2, 4, 8, 16 and 32."""

    def __init__(self, variant: str, in_channels: int = 3) -> None:
        super().__init__()
        if variant not in VARIANTS:
            raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {variant!r}")
        spec = VARIANTS[variant]
        first, width = spec.stem
        stem = _unit(in_channels, first, 3, 2), _unit(first, width, 1 if spec.depthwise else 3)
        self.levels = nn.ModuleList([nn.Sequential(*stem)])
        self.widths = [width]
        layer = _separable if spec.depthwise else _unit
        for index, blocks in enumerate(spec.levels):
            pool = nn.MaxPool2d(2) if index else nn.MaxPool2d(3, 2, 1)
            level = nn.Sequential(_depthwise(width, 2) if spec.depthwise else pool)
            for growth, depth, out_width in blocks:
                block = HarmonicBlock(width, growth, depth, spec.widening, layer)
                level.append(block)
                if spec.dropout and index == len(spec.levels) - 1:
                    level.append(nn.Dropout(spec.dropout))
                level.append(_unit(block.out_channels, out_width, 1))
                width = out_width
            self.levels.append(level)
            self.widths.append(width)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for level in self.levels:
            x = level(x)
            features.append(x)
        return features


class HarDNetUNet(nn.Module):
    """This gives logits at the input's size. `variant` is "39ds", "68" or "85"."""

    stride = 32

    def __init__(self, num_classes: int, in_channels: int = 3, variant: str = "68") -> None:
        super().__init__()
        self.encoder = HarDNetEncoder(variant, in_channels)
        *skips, width = self.encoder.widths
        self.decoder = nn.ModuleList()
        for skip, out_width in zip(skips[::-1], _DECODER_WIDTHS, strict=True):
            self.decoder.append(double_conv(width + skip, out_width, "batch"))
            width = out_width
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = self.encoder(images)
        x = skips.pop()
        for level in self.decoder:
            skip = skips.pop()
            x = level(torch.cat([F.interpolate(x, skip.shape[-2:], mode="bilinear"), skip], 1))
        logits: Tensor = F.interpolate(self.classifier(x), images.shape[-2:], mode="bilinear")
        return logits
