"""Wraps any of our networks, as one that gives maps at the strides that pose estimation wants."""

from torch import Tensor, nn
from torch.nn import functional as F

from memfit.errors import require
from memfit.models.outputs import main_output
from memfit.models.settings import ModelSettings, PretrainedSettings, SleapUNetSettings

Heads = list[tuple[int, int]]
"""Each head has a number of channels and a stride."""


class Pooled(nn.Module):
    """Cuts a segmentation network's output into the heads, and averages each to its stride."""

    def __init__(self, network: nn.Module, heads: Heads) -> None:
        super().__init__()
        self.network, self.heads = network, heads

    def forward(self, images: Tensor) -> list[Tensor]:
        counts = [channels for channels, _ in self.heads]
        output = main_output(self.network(images), sum(counts))
        if output.shape[-2:] != images.shape[-2:]:
            output = F.interpolate(output, images.shape[-2:], mode="bilinear")
        parts = zip(output.split(counts, 1), self.heads, strict=True)
        return [F.avg_pool2d(part, stride) for part, (_, stride) in parts]


def build(settings: ModelSettings, heads: Heads, channels: int, download: bool) -> nn.Module:
    if isinstance(settings, SleapUNetSettings):
        most, needed = settings.max_stride, max(stride for _, stride in heads)
        require(most >= needed, "model.max_stride", most, f"at least the maps' stride, {needed}")
        return settings.with_heads(heads, channels)
    network = settings.build(sum(count for count, _ in heads), channels, download)
    if isinstance(settings, PretrainedSettings):  # Nearly all of a confidence map is 0.
        for weight in network.get_submodule("heads").parameters():
            nn.init.zeros_(weight)
    return network


def with_heads(settings: ModelSettings, network: nn.Module, heads: Heads) -> nn.Module:
    return network if isinstance(settings, SleapUNetSettings) else Pooled(network, heads)
