"""Defines SLEAP's UNet (Pereira et al., 2022): no normalisation, and heads at their own strides."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels, out_channels, 3, padding=1),
        nn.ReLU(inplace=True),
    )


class SleapUNet(nn.Module):
    """Gives a list of maps, one for each head. The input's sides are multiples of `max_stride`.

    Args:
        heads: The channels and the stride of each.
        in_channels: Channels of the input.
        width: Channels at full resolution.
        rate: The factor by which they grow at each level below.
        max_stride: The stride of the lowest level.
    """

    def __init__(
        self,
        heads: Sequence[tuple[int, int]],
        in_channels: int = 1,
        width: int = 16,
        rate: float = 2.0,
        max_stride: int = 16,
    ) -> None:
        super().__init__()
        depth = max_stride.bit_length() - 1
        widths = [int(width * rate**level) for level in range(depth + 1)]
        self.levels = [stride.bit_length() - 1 for _, stride in heads]
        self.encoder = nn.ModuleList(_block(a, b) for a, b in pairwise([in_channels, *widths]))
        self.decoder = nn.ModuleList(
            _block(widths[level] + widths[level + 1], widths[level])
            for level in reversed(range(min(self.levels), depth))
        )
        self.heads = nn.ModuleList(
            nn.Conv2d(widths[level], channels, 1)
            for (channels, _), level in zip(heads, self.levels, strict=True)
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                assert module.bias is not None
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)
                # The activations follow the weights' layout, in which convolutions copy nothing.
                module.weight.data = module.weight.data.contiguous(
                    memory_format=torch.channels_last
                )

    def forward(self, images: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for block in self.encoder:
            features.append(block(F.max_pool2d(features[-1], 2) if features else images))
        for level, block in zip(range(len(features) - 2, -1, -1), self.decoder, strict=False):
            below = F.interpolate(features[level + 1], scale_factor=2.0, mode="bilinear")
            features[level] = block(torch.cat([features[level], below], 1))
        return [head(features[level]) for head, level in zip(self.heads, self.levels, strict=True)]
