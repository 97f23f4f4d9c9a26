"""What an operator costs on a kind of device: time, and memory that no tensor shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from memfit.autoscale.graph import CHANNELS_LAST, Node, Value

MB = 10**6
_LSTM_CHUNK_BYTES = 64 * MB
_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_MATRIX_PRODUCTS = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1"}
# How many times slower than a plain copy an operator moves its bytes on a CPU.
_SLOW_ON_CPU = {
    "upsample_bilinear2d": 4,
    "upsample_bilinear2d_backward": 8,
    "upsample_trilinear3d": 6,
    "upsample_trilinear3d_backward": 12,
    "upsample_bicubic2d": 8,
    "avg_pool2d": 4,
    "max_pool2d_with_indices": 10,
    "_log_softmax": 2,
    "_softmax": 2,
    "bn_moments": 3,
    "overwritten": 3,
    "bn_input_gradient": 2,
    "sort": 100,
    "topk": 30,
}


def flops(node: Node) -> int:
    args = node.args
    if node.name in ("convolution", "convolution_backward"):
        backward = node.name.endswith("backward")
        wide = args["grad_output"] if backward else node.output
        positions = args["input"] if args["transposed"] else wide
        passes = sum(args["output_mask"][:2]) if backward else 1
        return int(2 * passes * args["weight"].numel * (positions.numel // positions.shape[1]))
    if node.name in _MATRIX_PRODUCTS:
        return int(2 * node.output.numel * args[_MATRIX_PRODUCTS[node.name]].shape[-1])
    if node.name.startswith("lstm_rows"):  # Its small products run at about a third of full speed.
        passes = 4 if node.name.endswith("backward") else 1
        weights = sum(weight.numel for weight in args["weights"])
        return int(6 * passes * weights * (args["x"].numel // args["x"].shape[2]))
    if "attention" in node.name and "key" in args:
        passes = 5 if node.name.endswith("backward") else 2
        return int(2 * passes * args["query"].numel * args["key"].shape[-2])
    return 0


def lstm_bytes_per_row(x: Sequence[int], states: Sequence[int], dtype: torch.dtype) -> int:
    """What an LSTM keeps for its backward pass, as measured on a CPU."""
    steps = x[0] * x[1] // states[1]
    return steps * states[0] * (7 * states[2] + 2 * x[2]) * dtype.itemsize


def lstm_chunk(bytes_per_row: int) -> int:
    return max(1, _LSTM_CHUNK_BYTES // bytes_per_row)


@dataclass(frozen=True)
class Hardware:
    """Only ratios of times matter to the planner, so one set of rates serves a kind of device."""

    kind: str
    flops_per_second: float
    bytes_per_second: float
    offload_bytes_per_second: float
    call_seconds: float
    heavy_call_seconds: float
    """For a convolution or a matrix product, which needs a large micro-batch to fill the device."""
    context_bytes: int
    """The driver's context, and library state."""
    convolution_bytes: int
    """The kernels that are generated and cached for each distinct convolution."""
    slack: float
    """The factor by which the allocator's reserve exceeds the live tensors."""
    prefers_channels_last: bool
    """Only where it has been measured to be faster, and checked to be right."""

    def seconds(self, node: Node) -> float:
        """For the whole batch, without the cost of the call itself."""
        if node.view or node.name == "blank":
            return 0.0
        moved = sum(value.nbytes for value in (*node.inputs, *node.results))
        if self.kind == "cpu":
            moved *= _slowness_on_cpu(node)
        elif node.name == "_to_copy" and node.args["self"].device != node.output.device:
            return node.output.nbytes / self.offload_bytes_per_second
        return flops(node) / self.flops_per_second + moved / self.bytes_per_second

    def seconds_per_call(self, node: Node) -> float:
        if not flops(node):
            return self.call_seconds * (4 if node.name.startswith("bn_") else 1)
        weight = node.args.get("weight")
        passes = 3 if node.name.endswith("backward") else 1
        reread = 4 * weight.nbytes / self.bytes_per_second if weight else 0.0
        return passes * (self.heavy_call_seconds + reread)

    def workspace(self, node: Node) -> tuple[int, int]:
        """Bytes that exist only inside a call: those that scale with the batch, and the rest."""
        args = node.args
        if node.name in ("convolution", "convolution_backward"):
            return self._convolution_workspace(node)
        if node.name == "bn_moments" and self.kind == "cpu":
            x = args["x"]
            if x.order == CHANNELS_LAST and x.dense and x.dtype.itemsize >= 4:
                return 0, 8 * x.nbytes // (x.shape[0] * x.shape[2])
            return x.numel * max(4, x.dtype.itemsize), 0
        if node.name.startswith("lstm_rows"):
            row = lstm_bytes_per_row(args["x"].shape, args["h"].shape, args["x"].dtype)
            return 0, 5 * row * min(lstm_chunk(row), args["h"].shape[1]) // 2
        if node.name == "gathered_loss":
            return 0, args["workspace"]
        if node.name == "target_weight":
            return args["target"].numel * (17 if args["weight"] else 9), 0
        if node.name in ("sort", "topk"):
            x = args["self"]
            return 3 * x.nbytes * (self.kind != "cpu"), 16 * x.shape[-1]
        if node.name in ("native_layer_norm", "native_layer_norm_backward", "native_group_norm"):
            return _reordered(args["input"]), 0
        if "softmax" in node.name:
            return sum(map(_reordered, node.inputs)), 0
        if "upsample" in node.name or "pool" in node.name:
            return sum(value.nbytes for value in node.inputs if not value.dense), 0
        return 0, 0

    def _convolution_workspace(self, node: Node) -> tuple[int, int]:
        args = node.args
        backward = node.name.endswith("backward")
        x, weight = args["input"], args["weight"]
        y = args["grad_output"] if backward else node.output
        if self.kind == "cpu" and x.dtype == torch.float64:  # Unfolds its input into columns.
            positions = x if args["transposed"] else y
            columns = math.prod(weight.shape[1:]) * (positions.numel // positions.shape[1])
            return columns * 8 + y.nbytes * backward, weight.nbytes
        if self.kind == "cpu" and any(_is_channels_last(value) for value in (x, weight)):
            copied = (value for value in (x, y) if not (_is_channels_last(value) and value.dense))
            weights = 1 + 2 * backward + (not _is_channels_last(weight))
            return sum(value.nbytes for value in copied), weights * weight.nbytes
        # Otherwise oneDNN and cuDNN both work on copies in a layout of their own.
        copies = [_blocked(value) if self.kind == "cpu" else value.nbytes for value in (x, y)]
        if backward and max(args["stride"]) > 1 and args["output_mask"][0]:
            return copies[0] + max(copies), 3 * weight.nbytes
        if backward or self.kind != "cpu":
            return sum(copies), 3 * weight.nbytes
        return max(copies[0] + copies[1] - y.nbytes, copies[1]), weight.nbytes


def is_dilated_in_groups(node: Node) -> bool:
    """oneDNN has no direct kernel for such a convolution, and its fallback is slow."""
    return bool(node.args.get("groups", 1) > 1 and max(node.args["dilation"]) > 1)


def _slowness_on_cpu(node: Node) -> int:
    if node.name not in ("convolution", "convolution_backward"):
        return _SLOW_ON_CPU.get(node.name, 1)
    return 20 if is_dilated_in_groups(node) else 1 if _is_channels_last(node.args["input"]) else 3


def _blocked(value: Value) -> int:
    """Its size with the channels padded to whole vector registers."""
    channels = value.shape[1]
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return (
        value.nbytes if channels < 4 else value.nbytes // channels * -(-channels // block) * block
    )


def _is_channels_last(value: Value) -> bool:
    return value.ndim > 3 and value.order == (0, *range(2, value.ndim), 1)


def _reordered(value: Value) -> int:
    return 0 if value.dense and value.order == tuple(range(value.ndim)) else value.nbytes


CPU = Hardware("cpu", 2.4e11, 3e10, 1.5e9, 15e-6, 120e-6, 2 * MB, 300_000, 1.01, _X86)
# An entry-level 8 GB card. These figures come from data sheets and reports, not from measurement.
GPU = Hardware("cuda", 8e12, 2.5e11, 6e9, 15e-6, 60e-6, 500 * MB, 0, 1.1, False)


def hardware_of(device: torch.device) -> Hardware:
    return CPU if device.type == "cpu" else GPU
