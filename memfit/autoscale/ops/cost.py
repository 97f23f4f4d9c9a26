"""What an operator costs on some hardware: time, and memory that no value shows."""

from collections.abc import Hashable

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Node, aten
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.ops.transfers import fetched
from memfit.autoscale.ops.workspace import Bytes

_THIN_WEIGHTS = 1 << 18


def flops(node: Node) -> int:
    return spec_of(node).flops(node)


def seconds(node: Node, hardware: Hardware) -> float:
    """Return the time for the whole batch, without the overhead of the call itself."""
    spec = spec_of(node)
    if node.view or not spec.moves_bytes:
        return 0.0
    moved: float = sum(value.nbytes for value in (*node.inputs, *node.results))
    if hardware.kind == "cpu":
        moved *= spec.cpu_slowness(node) if callable(spec.cpu_slowness) else spec.cpu_slowness
    elif node.target in (aten._to_copy, fetched) and node.args["self"].device != node.output.device:
        return node.output.nbytes / hardware.offload_bytes_per_second
    return spec.flops(node) / hardware.flops_per_second + moved / hardware.bytes_per_second


def seconds_per_call(node: Node, hardware: Hardware) -> float:
    spec = spec_of(node)
    if not spec.flops(node):
        return spec.launches * hardware.call_seconds
    weight = node.args.get("weight")
    reread = 4 * weight.nbytes / hardware.bytes_per_second if weight else 0.0
    return spec.launches * (hardware.heavy_call_seconds + reread)


def workspace(node: Node, hardware: Hardware) -> Bytes:
    spec = spec_of(node)
    scaling, fixed = (spec.cpu_workspace if hardware.kind == "cpu" else spec.gpu_workspace)(node)
    if spec.is_convolution:
        scaling = round(scaling * hardware.convolution_workspace)
    return scaling + node.scratch, fixed


def convolution_kernel(node: Node) -> Hashable:
    """Return a key that is equal for convolutions that share a kernel, and None for the rest."""
    if not spec_of(node).is_convolution:
        return None
    x, weight = node.args["input"], node.args["weight"]
    # Fitted to measured peaks: in 16 bits, one allowance covers both passes of a thin convolution.
    is_thin = max(weight.shape[2:]) > 1 and weight.numel < _THIN_WEIGHTS
    return None if is_thin and x.dtype.itemsize < 4 else node.target, x.shape, weight.shape
