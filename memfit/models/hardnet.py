"""Defines FC-HarDNet-70, from "HarDNet: A Low Memory Traffic Network" (Chao et al., 2019)."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_STEM_WIDTHS = (16, 24, 32, 48)
_STEM_STRIDES = (2, 1, 2, 1)
# Per encoder stage: growth rate, layers in the block, width of the 1x1 unit after it.
_STAGES = ((10, 4, 64), (16, 4, 96), (18, 8, 160), (24, 8, 224), (32, 8, 320))


def conv_unit(
    in_channels: int,
    out_channels: int,
    kernel: int = 3,
    stride: int = 1,
    activation: Callable[..., nn.Module] = nn.ReLU,
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        activation(inplace=True),
    )


def _resize(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, size=like.shape[-2:], mode="bilinear", align_corners=True)


class HarmonicBlock(nn.Module):
    """Layer l reads layer l - 2^k for every 2^k that divides l. Layer 0 is the input."""

    def __init__(
        self,
        in_channels: int,
        growth: int,
        depth: int,
        widening: float = 1.7,
        unit: Callable[[int, int], nn.Module] = conv_unit,
    ) -> None:
        super().__init__()
        widths = [in_channels]
        self.links: list[list[int]] = []
        self.layers = nn.ModuleList()
        for layer in range(1, depth + 1):
            links = [layer - 2**k for k in range(layer.bit_length()) if layer % 2**k == 0]
            widths.append(2 * int((growth * widening ** (len(links) - 1) + 1) / 2))
            self.links.append(links)
            self.layers.append(unit(sum(widths[link] for link in links), widths[-1]))
        self.returned = [layer for layer in range(1, depth + 1) if layer % 2 or layer == depth]
        self.out_channels = sum(widths[layer] for layer in self.returned)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [x]
        for layer, links in zip(self.layers, self.links, strict=True):
            sources = [outputs[link] for link in links]
            outputs.append(layer(torch.cat(sources, 1) if len(sources) > 1 else sources[0]))
        return torch.cat([outputs[layer] for layer in self.returned], 1)


class FCHarDNet70(nn.Module):
    """This gives logits at the input's size, for any input of at least `stride` pixels a side.

    `xavier` draws the weights as the authors do. Torch's own are smaller, and learn sooner.
    """

    stride = 64

    def __init__(self, num_classes: int, in_channels: int = 3, xavier: bool = False) -> None:
        super().__init__()
        stem = zip(pairwise((in_channels, *_STEM_WIDTHS)), _STEM_STRIDES, strict=True)
        self.stem = nn.Sequential(*(conv_unit(*widths, 3, stride) for widths, stride in stem))

        width = _STEM_WIDTHS[-1]
        skip_widths = []
        self.encoder = nn.ModuleList()
        self.transitions = nn.ModuleList()
        for growth, depth, out_width in _STAGES:
            block = HarmonicBlock(width, growth, depth)
            self.encoder.append(block)
            self.transitions.append(conv_unit(block.out_channels, out_width, 1))
            skip_widths.append(block.out_channels)
            width = out_width

        self.decoder = nn.ModuleList()
        for (growth, depth, _), skip in zip(_STAGES[-2::-1], skip_widths[-2::-1], strict=True):
            joined = width + skip
            block = HarmonicBlock(joined // 2, growth, depth)
            self.decoder.append(nn.Sequential(conv_unit(joined, joined // 2, 1), block))
            width = block.out_channels
        self.classifier = nn.Conv2d(width, num_classes, 1)

        for module in self.modules() if xavier else ():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_normal_(module.weight)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        skips: list[Tensor] = []
        for block, transition in zip(self.encoder, self.transitions, strict=True):
            skips.append(block(F.avg_pool2d(x, 2) if skips else x))
            x = transition(skips[-1])
        for stage, skip in zip(self.decoder, skips[-2::-1], strict=True):
            x = stage(torch.cat([_resize(x, skip), skip], 1))
        return _resize(self.classifier(x), images)
