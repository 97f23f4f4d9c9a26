"""Views, and operators that move elements without changing them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import overwritten
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Rows, Split, Window, alike, along_other_axes
from memfit.autoscale.ops.spec import Layout, Outputs, define, unchanged
from memfit.autoscale.ops.windows import FEW_ROWS, regrouping, rows_of, shifted, with_item


def _reshape(node: Node) -> Iterator[Split]:
    """Pair an axis of the input with one of the result if as many elements lie outside both."""
    before, after = node.inputs[0].shape, node.output.shape
    for i in range(len(before)):
        for j in range(len(after)):
            if math.prod(before[:i]) == math.prod(after[:j]):
                yield Split({"self": i}, (j,), ("shape", j))


def _reshape_bands(node: Node) -> Iterator[Split]:
    for split in _reshape(node):
        i, j = split.inputs["self"], split.extent[1]  # type: ignore[index]
        assert j is not None
        before, after = node.inputs[0].shape[i], node.output.shape[j]
        if before != after and math.gcd(before, after) > 1:
            window = regrouping(j, before, after, partial(_with_rows, j))
            yield Split(split.inputs, split.outputs, window=window)


def _with_rows(axis: int, args: dict[str, Any], count: int) -> dict[str, Any]:
    return args | {"shape": with_item(args["shape"], axis, count)}


def _shuffle_bands(node: Node) -> Iterator[Split]:
    axis = node.output.ndim - 2
    heights = node.inputs[0].shape[axis], node.output.shape[axis]
    yield Split({"self": axis}, (axis,), window=regrouping(axis, *heights, lambda args, _: args))


def _pad_bands(node: Node) -> Iterator[Split]:
    for at in range(0, len(node.args["pad"]), 2):
        if any(node.args["pad"][at : at + 2]):
            yield _pad_band(node, at)


def _pad_band(node: Node, at: int) -> Split:
    pad, axis = node.args["pad"], node.output.ndim - 1 - at // 2
    top, height = pad[at], node.inputs[0].shape[axis]

    def run(op: Callable[..., Any], args: dict[str, Any], rows: Rows) -> Tensor:
        y: Tensor = op(**args | {"pad": [*pad[:at], 0, 0, *pad[at + 2 :]]})
        if args["value"]:
            inside = slice(max(0, top - rows[0]), max(0, top + height - rows[0]))
            y.movedim(axis, 0)[: inside.start] = y.movedim(axis, 0)[inside.stop :] = args["value"]
        return y

    return Split({"self": axis}, (axis,), window=Window({"self": shifted(-top)}, run))


def _slice_bands(node: Node) -> Iterator[Split]:
    """Cut the sliced axis. A slice of a few rows, as in circular padding, exists whole."""
    args = node.args
    wide = args["self"] if node.target is aten.slice else node.output
    axis = args["dim"] % wide.ndim
    start, stop, step = slice(args["start"], args["end"], args["step"]).indices(wide.shape[axis])
    if step != 1 or stop <= start:
        return
    few = stop - start <= min(FEW_ROWS, wide.shape[axis] // 2)
    part = "src" if node.target is aten.slice_scatter else "grad_output"

    def picking(op: Any, given: dict[str, Any], rows: Rows) -> Any:
        return rows_of(given["self"], axis, rows[0], (start, stop)) if few else given["self"]

    def placing(op: Any, given: dict[str, Any], rows: Rows) -> Any:
        placed = rows_of(given[part], axis, start, rows) if few else given[part]
        if "self" not in given:
            return placed
        y, inside = given["self"].clone(), (max(start, rows[0]), min(stop, rows[1]))
        if inside[0] < inside[1]:
            rows_of(y, axis, rows[0], inside).copy_(rows_of(placed, axis, rows[0], inside))
        return y

    if node.target is aten.slice:
        window = Window({} if few else {"self": shifted(start)}, picking)
        yield Split({"self": axis}, (Sum if few else axis,), window=window)
    else:
        reads = {} if few else {part: shifted(-start)}
        cut = dict.fromkeys([*reads, *(["self"] if "self" in args else [])], axis)
        yield Split(cut, (axis,), window=Window(reads, placing))


def _permute(node: Node) -> Iterator[Split]:
    for j, i in enumerate(node.args["dims"]):
        yield Split({"self": i}, (j,))


def _skipping(dim: int, ndim: int) -> Iterator[tuple[int, int]]:
    """Yield each axis but `dim`, with its position once `dim` is removed."""
    dim %= max(ndim, 1)
    return ((axis, axis - (axis > dim)) for axis in range(ndim) if axis != dim)


def _select(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.inputs[0].ndim):
        yield Split({"self": wide}, (narrow,))


def _select_backward(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"grad_output": narrow}, (wide,), ("input_sizes", wide))


def _select_scatter(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"self": wide, "src": narrow}, (wide,))


def _stack(node: Node) -> Iterator[Split]:
    for wide, narrow in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"tensors": narrow}, (wide,))


def _index_select(node: Node) -> Iterator[Split]:
    for axis, _ in _skipping(node.args["dim"], node.output.ndim):
        yield Split({"self": axis, "source": axis}, (axis,))


def _look_up(node: Node) -> Iterator[Split]:
    """Split `table[labels]`, which is how class weights are often applied."""
    indices = node.args["indices"]
    if len(indices) == 1 and indices[0].dtype in (torch.int64, torch.int32):
        for axis in range(indices[0].ndim):
            yield Split({"indices": axis}, (axis,))


def _embedding(node: Node) -> Iterator[Split]:
    for axis in range(node.args["indices"].ndim):
        if node.target is aten.embedding:
            yield Split({"indices": axis}, (axis,))
        elif not node.args["scale_grad_by_freq"]:
            yield Split({"indices": axis, "grad_output": axis}, (Sum,))


def _constant_pad(node: Node) -> Iterator[Split]:
    ndim, pad = node.output.ndim, node.args["pad"]
    for axis in range(ndim):
        at = 2 * (ndim - 1 - axis)
        if not any(pad[at : at + 2]):
            yield alike(node, axis)


def _repeat(node: Node) -> Iterator[Split]:
    added = node.output.ndim - node.inputs[0].ndim
    for axis, times in enumerate(node.args["repeats"]):
        if times == 1 and axis >= added:
            yield Split({"self": axis - added}, (axis,))


def _optionally_batched(node: Node) -> Iterator[Split]:
    if max(node.inputs[0].ndim, node.output.ndim) >= 4:
        yield alike(node, 0)


def _slice_backward(graph: Graph, node: Node) -> Outputs:
    """Turn a full slice into a copy. Older torch slices the batch for the colon in `x[:, 1]`."""
    grad = node.args["grad_output"]
    if grad.shape != node.output.shape:
        return unchanged(graph, node)
    return [graph.call(overwritten, node.output, self=grad, **node.output.layout)]


def _sort_on_gpu(node: Node) -> workspace.Bytes:
    """Count the sort's spare buffers of keys and indices."""
    return 2 * node.inputs[0].nbytes + 16 * node.inputs[0].numel, 0


_moving = partial(define, gpu_workspace=workspace.nothing)
_moving("reshape", splits=_reshape, bands=_reshape_bands)
_moving("permute", splits=_permute)
_moving("select", splits=_select)
_moving("select_backward", splits=_select_backward)
_moving("select_scatter", splits=_select_scatter)
_moving("stack", splits=_stack)
_moving("index_select index_add", splits=_index_select)
_moving("index", splits=_look_up)
_moving("constant_pad_nd", splits=_constant_pad, bands=_pad_bands)
_moving("repeat", splits=_repeat)
_moving("slice* slice_scatter cat flip gather scatter scatter_add glu*", splits=along_other_axes)
define("embedding embedding_dense_backward", splits=_embedding)
define("slice cat", layout=Layout.KEEPS)
define("slice* slice_scatter", bands=_slice_bands)
define("slice_backward", lower=_slice_backward)
define("roll", splits=along_other_axes, gpu_workspace=workspace.first_input)
define(
    "pixel_shuffle pixel_unshuffle",
    bands=_shuffle_bands,
    splits=_optionally_batched,
    gpu_workspace=workspace.first_input,
)
define("im2col col2im", splits=_optionally_batched, gpu_workspace=workspace.contiguous_copies)
define(
    "sort topk",
    splits=along_other_axes,
    cpu_workspace=lambda node: (0, 16 * node.inputs[0].shape[-1]),
)
define("sort", cpu_slowness=100, gpu_workspace=_sort_on_gpu)
define("topk", cpu_slowness=30, gpu_workspace=workspace.first_input)
define(aten.cat.out, gpu_workspace=workspace.nothing)  # It joins pieces at run time.
