"""Convolutions of every kind."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from memfit.autoscale.device.torch_private import (
    has_bf16_instructions,
    has_matrix_tiles,
    has_onednn_kernels,
)
from memfit.autoscale.ir.graph import Graph, Node, Value, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import blank_like
from memfit.autoscale.ops.reductions import SumInPlace
from memfit.autoscale.ops.rules import Rows, Split, Window, by_sample
from memfit.autoscale.ops.spec import Layout, Outputs, define, unchanged
from memfit.autoscale.ops.windows import Sliding, blank_with_rows, for_each_axis, rows_of, with_item

_SMALL_TO_TORCH = 20480


def _convolution_backward(graph: Graph, node: Node) -> Outputs:
    wanted = node.args["output_mask"]
    node.outputs = [
        value if want else None for value, want in zip(node.outputs, wanted, strict=True)
    ]
    if not wanted[1]:
        node.args["input"] = blank_like(graph, node.args["input"])
    return unchanged(graph, node)


def _gradients_apart(graph: Graph, node: Node) -> Outputs:
    """Make a call for each gradient, as the input's and the weight's are cut by different rows."""
    args, (of_input, of_weight, of_bias) = node.args, node.outputs
    grad, x = args["grad_output"], args["input"]
    if of_bias and (args["transposed"] or not of_weight):
        axes = dict(dim=[0, *range(2, grad.ndim)], keepdim=False, dtype=of_bias.dtype)
        summed, of_bias = graph.call(aten.sum.dim_IntList, of_bias, self=grad, **axes), None
    else:
        summed = None
    if of_weight:
        mask = {"output_mask": [False, True, of_bias is not None]}
        _, of_weight, of_bias = graph.add(
            node.op, [None, of_weight, of_bias], **args | mask
        ).outputs
    if of_input:
        alone = {"input": blank_like(graph, x), "output_mask": [True, False, False]}
        of_input = graph.add(node.op, [of_input, None, None], **args | alone).output
    return [of_input, of_weight, summed or of_bias]


def _bands(node: Node) -> Iterator[Split]:
    for axis in range(2, node.args["input"].ndim):
        yield _band(node, axis)


def _band(node: Node, axis: int) -> Split:
    """Return the split along `axis`. A band arrives padded, so the call does not pad that axis."""
    args, rank = node.args, node.args["input"].ndim - 2
    sliding = Sliding.of(args, args["weight"].shape[2:], rank, axis - 2)
    backward = "grad_output" in args
    source = "grad_output" if backward else "input"

    def padded(padding: int) -> dict[str, Any]:
        settings = {"padding": padding, "output_padding": 0}
        return {
            k: with_item(for_each_axis(args[k], rank), axis - 2, v) for k, v in settings.items()
        }

    unpadded, fully_padded = padded(0), padded(sliding.span - 1)

    def gathering(op: Callable[..., Any], given: dict[str, Any], rows: Rows) -> Any:
        return _call(op, given | unpadded)

    def fitting(op: Callable[..., Any], given: dict[str, Any], rows: Rows) -> Any:
        return _call(op, given | fully_padded)

    def spreading(op: Callable[..., Any], given: dict[str, Any], rows: Rows) -> Any:
        start, stop = sliding.under(sliding.over(rows))
        if backward:
            given["input"] = blank_with_rows(given["input"], axis, stop - start)
        result = _call(op, given | unpadded)
        return rows_of(result[0] if backward else result, axis, start, rows)

    cut = {"input": axis, source: axis}
    if backward and args["output_mask"][1]:
        wider = "grad_output" if args["transposed"] else "input"
        return Split(cut, (SumInPlace,) * 3, window=Window({wider: sliding.under}, gathering))
    if backward == args["transposed"]:
        window = Window({source: sliding.under}, gathering)
    elif sliding.stride == 1:
        window = Window({source: sliding.over}, fitting)
    else:
        window = Window({source: sliding.over}, spreading, node.output.nbytes)
    return Split(cut, (axis,) * len(node.outputs), window=window)


def _unfolds(x: Any, weight: Any, transposed: bool) -> bool:
    """Say whether torch would copy such a volume once for each cell of the kernel.

    On a CPU it takes oneDNN by the size of the first four axes alone, and a band's is small.
    """
    is_volume = len(x.shape) == 5 and x.device.type == "cpu" and not transposed
    return is_volume and max(weight.shape[2:]) > 1 and math.prod(x.shape[1:4]) <= _SMALL_TO_TORCH


def _call(op: Callable[..., Any], given: dict[str, Any]) -> Any:
    x, weight = given["input"], given["weight"]
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not (_unfolds(x, weight, given["transposed"]) and x.dtype == torch.float32 and has_onednn):
        return op(**given)
    if "grad_output" in given:
        return op(**given | {"input": x.to_mkldnn()})
    padding, stride, gaps = (for_each_axis(given[k], 3) for k in ("padding", "stride", "dilation"))
    return torch.mkldnn_convolution(
        x, weight, given["bias"], padding, stride, gaps, given["groups"]
    )


def _maps(node: Node) -> tuple[Value, Value]:
    """Return a convolution's input and output, in either pass."""
    return node.args["input"], node.args.get("grad_output") or node.output


def _flops(node: Node) -> int:
    """Count from the forward pass, since torch's count for the backward pass ignores groups."""
    (x, y), args = _maps(node), node.args
    places = (x if args["transposed"] else y).shape
    forward = 2 * args["weight"].numel * places[0] * math.prod(places[2:])
    return int(forward * sum(args.get("output_mask", [1])[:2]))


def _is_dilated_in_groups(node: Node) -> bool:
    """oneDNN has no direct kernel for such a convolution, and its fallback is slow."""
    return bool(node.args["groups"] > 1 and max(node.args["dilation"]) > 1)


def _slowness_on_cpu(node: Node) -> int:
    if _is_dilated_in_groups(node):
        return 20
    return 1 if node.args["input"].is_channels_last else 3


def _has_a_good_kernel(node: Node) -> bool:
    """Say whether the channels-last kernel is fast, and known to agree with the usual one."""
    args, x = node.args, node.args["input"]
    is_native = x.device.type != "cpu" or (x.dtype == torch.bfloat16 and has_bf16_instructions())
    if (x.dtype.itemsize < 4 and not is_native) or _is_dilated_in_groups(node):
        return False
    # With other channel counts, oneDNN's strided 1 x 1 kernel gives wrong gradients or crashes.
    regular = x.shape[1] % 16 == 0 and args["groups"] == 1 and not args["transposed"]
    return bool(regular or max(args["stride"]) == 1 or max(args["weight"].shape[2:]) > 1)


def _on_cpu(node: Node) -> workspace.Bytes:
    args, backward = node.args, "grad_output" in node.args
    (x, y), weight = _maps(node), node.args["weight"]
    if not has_onednn_kernels(x.dtype) or _unfolds(x, weight, args["transposed"]):
        positions = x if args["transposed"] else y
        columns = math.prod(weight.shape[1:]) * (positions.numel // positions.shape[1])
        folds = args["output_mask"][0] if backward else args["transposed"]
        times = 3 if folds and x.dtype.itemsize < 4 else 1  # It then sums them in float32.
        return times * columns * x.dtype.itemsize + y.nbytes * backward, weight.nbytes
    if x.dtype.itemsize < 4:
        return _in_16_bits(node)
    if x.is_channels_last or weight.is_channels_last:
        weights = 1 + 2 * backward + (not weight.is_channels_last)
        scaling, fixed = _columns_on_one_thread(node)
        return scaling + _not_channels_last(x, y), fixed + weights * weight.nbytes
    # Otherwise oneDNN works on copies in a layout of its own.
    copies = [value.nbytes if value.shape[1] < 4 else _blocked(value) for value in (x, y)]
    if backward and max(args["stride"]) > 1 and args["output_mask"][0]:
        return copies[0] + max(copies), 3 * weight.nbytes
    if backward:
        return sum(copies), 3 * weight.nbytes
    return max(copies[0] + copies[1] - y.nbytes, copies[1]), weight.nbytes


@cache
def _in_16_bits(node: Node) -> workspace.Bytes:
    """Count oneDNN's copies, and the buffers in which each of its threads holds a sample."""
    args, (x, y), weight = node.args, _maps(node), node.args["weight"]
    of_input, of_weight, _ = args.get("output_mask", [False] * 3)
    pointwise = max(weight.shape[2:]) == 1
    reads_image = x.shape[1] < 4 and not (pointwise or of_input)  # That kernel needs no padding.
    both = (x.nbytes if reads_image else _blocked(x)) + _blocked(y)
    is_channels_last = x.is_channels_last or weight.is_channels_last
    if is_channels_last:
        copies = for_map = _not_channels_last(x, y)
    else:
        source, result = (y, x) if of_input else (x, y)
        # A 1 x 1 kernel keeps its partial sums over many channels in float32.
        sums = 2 * _blocked(result) if pointwise and source.shape[1] > 64 else 0
        spreads = of_input != args["transposed"] and max(args["stride"]) > 1
        copies = both
        for_map = max(both - result.nbytes + sums, (1 + spreads) * _blocked(result))
    if not of_weight:
        return for_map, (1 + is_channels_last) * weight.nbytes
    # The weight's gradient is taken from transposed copies, and summed in float32.
    is_direct = pointwise and (is_channels_last or not has_matrix_tiles())
    transposed = 0 if is_direct or reads_image or args["groups"] > 1 else both
    threads, fixed = torch.get_num_threads(), 3 * weight.nbytes
    if not of_input or threads > 2:  # See `_columns_on_one_thread`.
        return max(for_map * of_input, copies + transposed), fixed
    return max(for_map, copies), fixed + threads * transposed // x.shape[0]


def _not_channels_last(*values: Value) -> int:
    return sum(value.nbytes for value in values if not (value.is_channels_last and value.dense))


def _columns_on_one_thread(node: Node) -> workspace.Bytes:
    """Count the sample-sized buffer of torch's own 1 x 1 kernel, which it uses on one thread."""
    args, x = node.args, node.args["input"]
    of_input, of_weight, _ = args.get("output_mask", [False] * 3)
    pointwise = max(*args["weight"].shape[-2:], *args["stride"], *args["dilation"]) == 1
    if not (of_input and pointwise and torch.get_num_threads() == 1):
        return 0, 0
    # Apart from the weight's gradient it may run in bands, and the buffer then shrinks with them.
    # One share cannot follow both samples and rows, so several samples are then counted in full.
    return (0, x.nbytes // x.shape[0]) if of_weight else (x.nbytes, 0)


def _blocked(value: Value) -> int:
    """Return a map's bytes with its channels padded to whole vector registers."""
    channels = value.shape[1]
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return value.nbytes // channels * -(-channels // block) * block


def _on_gpu(node: Node) -> workspace.Bytes:
    """cuDNN works on copies in a layout of its own."""
    copies = sum(value.nbytes for value in _maps(node)) + workspace.dense_copies(node)[0]
    return copies, 3 * node.args["weight"].nbytes


define(
    "convolution*",
    bands=_bands,
    layout=Layout.GAINS,
    has_channels_last_kernel=_has_a_good_kernel,
    flops=_flops,
    cpu_slowness=_slowness_on_cpu,
    is_convolution=True,
    cpu_workspace=_on_cpu,
    gpu_workspace=_on_gpu,
)
define("convolution", splits=by_sample("input", 0))
define(
    "convolution_backward",
    lower=_convolution_backward,
    splits=by_sample("grad_output input", 0, SumInPlace, SumInPlace),
    lower_for_bands=_gradients_apart,
    launches=3,
)
