"""Small networks with every kind of layer that a GPU treats in a way of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BATCH, CLASSES, IGNORED = 5, 4, -100
_SIDE, _WIDTH, _HEADS = 28, 32, 2


def _block(channels: int, activation: nn.Module) -> nn.Module:
    convolution = nn.Conv2d(channels, _WIDTH, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(_WIDTH), activation, nn.Dropout(0.1))


class _Attention(nn.Module):
    """It has 7 × 7 tokens, so that the rows of a mask are not aligned."""

    def __init__(self, masked: bool) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH)
        self.masked = masked

    def forward(self, x: Tensor) -> Tensor:
        # As CUDA's autocast does. In torch 2.6 the CPU would sum this bias's gradient in 16 bits.
        normalised = self.norm(x.to(self.norm.weight.dtype))
        q, k, v = self.qkv(normalised).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mask = None
        if self.masked:  # Each sample has its own.
            feature = x.detach()[:, None, :, 0].tanh()
            mask = (feature[..., None] * feature[..., None, :]).to(q.dtype)
        return x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class Mixed(nn.Module):
    """It has BatchNorm, dropout, attention, an LSTM, pooling and resizing.

    It is smooth, so that rounding flips no ReLU and no maximum, and tolerances can be tight.

    Args:
        traceable: If not, a size depends on the values.
    """

    def __init__(self, masked: bool = True, traceable: bool = True) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*(_block(n, nn.SiLU(True)) for n in (3, _WIDTH, _WIDTH)))
        self.attention = nn.Sequential(_Attention(False), _Attention(masked))
        self.linear = nn.Linear(_WIDTH, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.Sequential(_block(2 * _WIDTH, nn.GELU()), nn.Conv2d(_WIDTH, CLASSES, 1))
        self.traceable = traceable

    def forward(self, images: Tensor) -> Tensor:
        skip = self.encoder(images)
        if not self.traceable:
            skip = skip[skip.isfinite()].view(skip.shape) * skip.tanh()
        tokens = self.attention(F.avg_pool2d(skip, 4).flatten(2).transpose(1, 2))
        tokens = tokens + F.dropout(self.lstm(self.linear(tokens))[0], 0.3, self.training)
        maps = F.logsigmoid(tokens).transpose(1, 2).unflatten(2, (_SIDE // 4, -1))
        maps = F.interpolate(maps, _SIDE, mode="bilinear")
        return self.decoder(torch.cat([skip, maps], 1))


class Specialised(nn.Module):
    """It has the layers for which some GPUs pick operators that the CPU does not have."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.flow = _block(3, nn.Tanh()), nn.Conv2d(_WIDTH, 2, 1)
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(_WIDTH))
        self.norm, self.head = nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, CLASSES)
        self.gru, self.lstm = nn.GRUCell(_WIDTH, _WIDTH), nn.LSTMCell(_WIDTH, _WIDTH)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stem(images)
        # The points stay inside one cell, where the interpolation is smooth.
        grid = self.flow(maps).tanh().permute(0, 2, 3, 1) / (2 * _SIDE)
        maps = maps + F.grid_sample(maps, grid, align_corners=True) + self.pooled(maps)
        pixels = self.norm(maps.permute(0, 2, 3, 1).flatten(0, 2).to(self.norm.weight.dtype))
        logits = self.head(self.lstm(self.gru(pixels))[0])
        return logits.view(len(images), *images.shape[2:], CLASSES).permute(0, 3, 1, 2)


class Volumetric(nn.Module):
    """This is a UNet in 3-D, with InstanceNorm as in nnU-Net."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.down = self._unit(3, 1), self._unit(_WIDTH // 4, 2)
        self.up = nn.ConvTranspose3d(_WIDTH // 4, _WIDTH // 4, 2, 2, bias=False)
        self.head = nn.Sequential(self._unit(_WIDTH // 2, 1), nn.Conv3d(_WIDTH // 4, CLASSES, 1))

    @staticmethod
    def _unit(channels: int, stride: int) -> nn.Module:
        convolution = nn.Conv3d(channels, _WIDTH // 4, 3, stride, 1, bias=False)
        return nn.Sequential(convolution, nn.InstanceNorm3d(_WIDTH // 4, affine=True), nn.SiLU())

    def forward(self, volumes: Tensor) -> Tensor:
        skip = self.stem(volumes)
        return self.head(torch.cat([skip, self.up(self.down(skip))], 1))


def mixed_batch(dtype: torch.dtype, side: int = _SIDE, rank: int = 2) -> tuple[Tensor, Tensor]:
    """The samples differ in mean, spread and labelled share, so that no part is like the whole."""
    generator = torch.Generator().manual_seed(0)
    place = torch.arange(BATCH).view(-1, *[1] * rank)
    images = torch.randn(BATCH, 3, *[side] * rank, generator=generator, dtype=dtype)
    masks = images[:, 0].mul(2).add(CLASSES / 2).clamp(0, CLASSES - 1).long()
    masks[torch.rand(masks.shape, generator=generator) < place / BATCH] = IGNORED
    return images * (1 + place[:, None] / 2) + place[:, None], masks
