"""Builds networks from a VGSL string, as kraken's baseline segmenter has them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from memfit.errors import UserError

DEFAULT_SPEC = (
    "[1,1800,0,3 Cr7,7,64,2,2 Gn32 Cr3,3,128,2,2 Gn32 Cr3,3,128 Gn32 Cr3,3,256 Gn32 Cr3,3,256 Gn32 "
    "Lbx32 Lby32 Cr1,1,32 Gn32 Lby32 Lbx32]"
)
_BLOCK = re.compile(r"(C(?:lr|r|t|l)|Gn|L[fb][xy]|Mp|Do|O)(?:\{(\w+)\})?(?:2l)?([\d.,]*)")
_COUNTS = {"C": (3, 5), "G": (1,), "L": (1,), "M": (2, 4), "D": (0, 1, 2), "O": (1,)}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "Cr": lambda: nn.ReLU(inplace=True),
    "Ct": nn.Tanh,
    "Clr": nn.LeakyReLU,
    "Cl": nn.Identity,
}
_LARGEST_STRIDE = 32


@dataclass(frozen=True)
class Block:
    kind: str
    name: str
    numbers: tuple[float, ...]

    @property
    def window(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the kernel and the stride of a convolution or a pooling."""
        y, x, *rest = map(int, self.numbers)
        stride = (rest[1:] or [1, 1]) if self.kind[0] == "C" else (rest or [y, x])
        return (y, x), (stride[0], stride[1])

    @property
    def padding(self) -> tuple[int, int]:
        y, x = self.window[0]
        return ((y - 1) // 2, (x - 1) // 2) if self.kind[0] == "C" else (0, 0)


@dataclass(frozen=True)
class Spec:
    height: int
    channels: int
    blocks: tuple[Block, ...]
    """The output layer is not among them."""
    output_name: str

    @classmethod
    def parse(cls, text: str) -> "Spec":
        header, *words = text.strip().strip("[]").split() or [""]
        if not re.fullmatch(r"\d+,\d+,\d+,[13]", header):
            raise UserError(f"model.spec={text} must start like [1,1800,0,3, for 1 or 3 channels.")
        blocks = [_block(word, index) for index, word in enumerate(words)]
        output = blocks.pop().name if blocks and blocks[-1].kind == "O" else f"l_{len(blocks)}"
        _, height, _, channels = map(int, header.split(","))
        spec = cls(height, channels, tuple(blocks), output)
        if not blocks or any(b.kind == "O" for b in blocks) or max(spec.strides) > _LARGEST_STRIDE:
            raise UserError(f"model.spec={text} gives no map of the page. Use a segmentation spec.")
        return spec

    @property
    def strides(self) -> tuple[int, int]:
        strides = [block.window[1] for block in self.blocks if block.kind[0] in "CM"]
        return math.prod(y for y, _ in strides), math.prod(x for _, x in strides)

    def output_size(self, size: tuple[int, int]) -> tuple[int, int]:
        for block in (block for block in self.blocks if block.kind[0] in "CM"):
            axes = zip(size, block.padding, *block.window, strict=True)
            height, width = ((n + 2 * pad - k) // s + 1 for n, pad, k, s in axes)
            size = height, width
        return size

    def text(self, height: int, maps: int) -> str:
        words = (
            f"{b.kind}{{{b.name}}}{','.join(f'{n:g}' for n in b.numbers)}" for b in self.blocks
        )
        return f"[1,{height},0,{self.channels} {' '.join(words)} O{{{self.output_name}}}2l{maps}]"


def _block(word: str, index: int) -> Block:
    match = _BLOCK.fullmatch(word)
    numbers = re.findall(r"\d*\.?\d+", match[3]) if match else []
    if (
        not match
        or len(numbers) not in _COUNTS[match[1][0]]
        or (match[1] == "O" and "2l" not in word)
    ):
        raise UserError(
            f"model.spec: {word} is not a layer that keeps a map of the page, so this may be a "
            "recognition network. Use C, Gn, Lb, Lf, Mp, Do and O2l."
        )
    prefix = match[1][0] if match[1][0] in "CL" else match[1]
    return Block(match[1], match[2] or f"{prefix}_{index}", tuple(map(float, numbers)))


class AxisLSTM(nn.Module):
    """Each row, or each column, is a sequence."""

    def __init__(self, channels: int, units: int, bidirectional: bool, vertical: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(channels, units, batch_first=True, bidirectional=bidirectional)
        self.vertical = vertical
        for name, weight in self.lstm.named_parameters():
            if name.startswith("weight"):
                nn.init.orthogonal_(weight)
            else:
                nn.init.ones_(weight[units : 2 * units])  # The forget gate starts open.

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 2, 1) if self.vertical else x.permute(0, 2, 3, 1)
        y: Tensor = self.lstm(x.contiguous().flatten(0, 1))[0].unflatten(0, x.shape[:2])
        return (y.permute(0, 3, 2, 1) if self.vertical else y.permute(0, 3, 1, 2)).contiguous()


class VGSLNetwork(nn.Sequential):
    """This gives logits at the spec's strides. Layer i is block i, and the last is the output."""

    def __init__(self, spec: Spec, maps: int, in_channels: int) -> None:
        super().__init__()
        channels = in_channels
        for block in spec.blocks:
            layer, channels = _layer(block, channels)
            self.append(layer)
        self.append(nn.Conv2d(channels, maps, 1))
        with torch.no_grad():
            for conv in (module for module in self.modules() if isinstance(module, nn.Conv2d)):
                for weight in conv.parameters():
                    weight.uniform_(-0.1, 0.1)


def _layer(block: Block, channels: int) -> tuple[nn.Module, int]:
    kind, numbers = block.kind, block.numbers
    if kind[0] == "C":
        conv = nn.Conv2d(channels, int(numbers[2]), *block.window, block.padding)
        return nn.Sequential(conv, _ACTIVATIONS[kind]()), conv.out_channels
    if kind[0] == "L":
        units, both = int(numbers[0]), kind[1] == "b"
        return AxisLSTM(
            channels, units, both, vertical=kind[2] == "y"
        ), 2 * units if both else units
    if kind == "Gn":
        if not numbers[0] or channels % numbers[0]:
            raise UserError(f"model.spec: Gn{numbers[0]:g} must divide its {channels} channels.")
        return nn.GroupNorm(int(numbers[0]), channels), channels
    if kind == "Mp":
        return nn.MaxPool2d(*block.window), channels
    dropout = nn.Dropout2d if numbers[1:] == (2,) else nn.Dropout
    return dropout(numbers[0] if numbers else 0.5), channels
