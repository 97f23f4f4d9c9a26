"""What an operator costs on some hardware: time, and memory that no value shows."""

import math
from collections.abc import Hashable, Sequence

from memfit.autoscale.device.hardware import Hardware
from memfit.autoscale.ir.graph import Node, Value, aten
from memfit.autoscale.ops.matrices import has_its_own_kernel
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.ops.tiles import Tiling, tiled
from memfit.autoscale.ops.transfers import fetched
from memfit.autoscale.ops.workspace import Bytes

_THIN_WEIGHTS = 1 << 18


def flops(node: Node) -> int:
    if node.target is tiled:
        return sum(map(flops, node.args["tiling"].nodes))
    return spec_of(node).flops(node)


def seconds(node: Node, hardware: Hardware) -> float:
    """Return the time for the whole batch, without the overhead of the call itself."""
    spec = spec_of(node)
    if node.target is tiled:
        return _seconds_of_tiles(node.args["tiling"], node.args["chunk"], hardware)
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
    if node.target is tiled:
        return 0, _bytes_of_a_tile(node.args["tiling"], node.args["chunk"], hardware)
    spec = spec_of(node)
    scaling, fixed = (spec.cpu_workspace if hardware.kind == "cpu" else spec.gpu_workspace)(node)
    if spec.is_convolution:
        scaling = round(scaling * hardware.convolution_workspace)
    return scaling + node.scratch, fixed


def generated_kernels(node: Node) -> Sequence[Hashable]:
    """Return a key for each allowance of `convolution_bytes`. Like calls share their keys."""
    if has_its_own_kernel(node):  # It is twice the size of a convolution's.
        forms = tuple((value.shape, value.order) for value in node.inputs)
        return [(node.target, forms, half) for half in range(2)]
    if not spec_of(node).is_convolution:
        return ()
    x, weight = node.args["input"], node.args["weight"]
    # Fitted to measured peaks: in 16 bits, one allowance covers both passes of a thin convolution.
    is_thin = max(weight.shape[2:]) > 1 and weight.numel < _THIN_WEIGHTS
    return [(None if is_thin and x.dtype.itemsize < 4 else node.target, x.shape, weight.shape)]


def _seconds_of_tiles(tiling: Tiling, chunk: int, hardware: Hardware) -> float:
    """Each tile makes all the calls, and adds to the results that are sums over the tiles."""
    tiles = -(-tiling.units // chunk)
    work = sum(seconds(node, hardware) for node in tiling.nodes)
    calls = sum(seconds_per_call(node, hardware) for node in tiling.nodes) * tiles * tiling.samples
    moved = 2 * sum(value.nbytes for value in tiling.outputs) + 3 * tiles * _summed(tiling)
    return work + calls + moved / hardware.bytes_per_second


def _summed(tiling: Tiling) -> int:
    """Return the bytes, over all samples, of the results to which every tile contributes."""
    total = 0
    for node, split in tiling.nodes.items():
        for position, value in enumerate(node.outputs):
            if value in tiling.outputs and not isinstance(split.outputs[position], int):
                outer = tiling.by_samples.get(node)
                is_shared = outer and not isinstance(outer.outputs[position], int)
                total += (
                    value.numel
                    * max(4, value.dtype.itemsize)
                    * (tiling.samples if is_shared else 1)
                )
    return total


def _bytes_of_a_tile(tiling: Tiling, chunk: int, hardware: Hardware) -> int:
    share, live, peak = min(1, chunk / tiling.units) / tiling.samples, 0, 0.0
    for node in tiling.nodes:
        live += 0 if node.view else sum(value.nbytes for value in node.results)
        scaling, fixed = workspace(node, hardware)
        if not spec_of(node).takes_any_strides:  # A tile of an input may have to be made dense.
            outside = (node.args.get(key) for key in tiling.nodes[node].inputs)
            scaling += sum(
                v.nbytes for v in outside if isinstance(v, Value) and v.node not in tiling.nodes
            )
        peak = max(peak, (live + scaling) * share + fixed)
        live -= sum(v.nbytes for v in tiling.last_uses[node] if v.node and not v.node.view)
    return math.ceil(peak) + 2 * _summed(tiling) // tiling.samples
