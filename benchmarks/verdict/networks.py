"""A small network with every kind of layer that a card treats in a way of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BATCH, CLASSES, IGNORED = 5, 4, -100
_SIDE, _WIDTH, _HEADS = 28, 32, 2


def _block(channels: int, activation: nn.Module) -> nn.Module:
    convolution = nn.Conv2d(channels, _WIDTH, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(_WIDTH), activation, nn.Dropout(0.1))


class _Attention(nn.Module):
    """Over 7 × 7 tokens, so that the rows of a mask are not aligned."""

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
    """BatchNorm, dropout, attention, an LSTM, pooling and resizing.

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


def mixed_batch(dtype: torch.dtype, side: int = _SIDE) -> tuple[Tensor, Tensor]:
    """The samples differ in mean, spread and labelled share, so that no part is like the whole."""
    generator = torch.Generator().manual_seed(0)
    rank = torch.arange(BATCH).view(-1, 1, 1)
    images = torch.randn(BATCH, 3, side, side, generator=generator, dtype=dtype)
    masks = images[:, 0].mul(2).add(CLASSES / 2).clamp(0, CLASSES - 1).long()
    masks[torch.rand(masks.shape, generator=generator) < rank / BATCH] = IGNORED
    return images * (1 + rank[:, None] / 2) + rank[:, None], masks
