"""What an operator costs on a kind of device: time, and memory that no tensor shows."""

from dataclasses import dataclass

import torch

from memfit.autoscale.ir.graph import Node
from memfit.autoscale.ops import workspace

MB = 10**6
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


@dataclass(frozen=True, kw_only=True)
class Allocator:
    """How far its reserve exceeds the live tensors."""

    factor: float
    gaps: float = 0.0
    """Between the tensors, as a share of them, up to `most_gap_bytes`."""
    most_gap_bytes: int = 0

    def reserved(self, live: float) -> float:
        return live * self.factor + min(live * self.gaps, self.most_gap_bytes)

    def live(self, reserved: float) -> float:
        past_the_gaps = (reserved - self.most_gap_bytes) / self.factor
        return max(reserved / (self.factor + self.gaps), past_the_gaps)


# Torch's two ways on CUDA. The figures are from benchmarks/allocator.py.
EXPANDABLE_SEGMENTS = Allocator(factor=1.03, gaps=0.7, most_gap_bytes=400 * MB)
FIXED_SEGMENTS = Allocator(factor=1.05, gaps=0.85, most_gap_bytes=1000 * MB)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Only ratios of times matter to the planner, so one set of rates serves all processors."""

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
    allocator: Allocator
    prefers_channels_last: bool = False
    """Only where it has been measured to be faster, and checked to be right."""
    overlaps_offload: bool = False
    """Whether a piece is copied to the store while the work goes on."""
    convolution_workspace: float = 1.0
    """cuDNN's, in units of a convolution's input and output."""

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
        if node.name in workspace.ANYWHERE:
            scaling, fixed = workspace.ANYWHERE[node.name](node)
        elif self.kind == "cpu":
            scaling, fixed = workspace.on_cpu(node)
        else:
            scaling, fixed = workspace.on_cuda(node, self.convolution_workspace)
        return scaling + node.scratch, fixed


def is_dilated_in_groups(node: Node) -> bool:
    """oneDNN has no direct kernel for such a convolution, and its fallback is slow."""
    return bool(node.args.get("groups", 1) > 1 and max(node.args["dilation"]) > 1)


def _slowness_on_cpu(node: Node) -> int:
    if node.name not in ("convolution", "convolution_backward"):
        return _SLOW_ON_CPU.get(node.name, 1)
    return 20 if is_dilated_in_groups(node) else 1 if node.args["input"].is_channels_last else 3


CPU = Hardware(
    kind="cpu",
    flops_per_second=2.4e11,
    bytes_per_second=3e10,
    offload_bytes_per_second=1.5e9,
    call_seconds=15e-6,
    heavy_call_seconds=120e-6,
    context_bytes=2 * MB,
    convolution_bytes=300_000,
    allocator=Allocator(factor=1.01),
    prefers_channels_last=_X86,
)
GPU = Hardware(
    kind="cuda",
    flops_per_second=8e12,
    bytes_per_second=2.5e11,
    offload_bytes_per_second=6e9,
    call_seconds=15e-6,
    heavy_call_seconds=60e-6,
    context_bytes=500 * MB,
    convolution_bytes=0,
    allocator=EXPANDABLE_SEGMENTS,
    overlaps_offload=True,
)
"""An entry-level card, from data sheets and reports, for estimates. A real card is measured."""
