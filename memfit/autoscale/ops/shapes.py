"""Views, and operators that move elements without changing them."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import overwritten
from memfit.autoscale.ops.reductions import Sum
from memfit.autoscale.ops.rules import Split, alike, along_channels, along_other_axes, named_axes
from memfit.autoscale.ops.spec import Layout, Outputs, define, unchanged


def _reshape(node: Node) -> Iterator[Split]:
    """An axis survives where the same number of elements lies outside it."""
    before, after = node.inputs[0].shape, node.output.shape
    for i in range(len(before)):
        for j in range(len(after)):
            if math.prod(before[:i]) == math.prod(after[:j]):
                yield Split({"self": i}, (j,), ("shape", j))


def _permute(node: Node) -> Iterator[Split]:
    for j, i in enumerate(node.args["dims"]):
        yield Split({"self": i}, (j,))


def _skipping(dim: int, ndim: int) -> Iterator[tuple[int, int]]:
    """Each axis of a tensor but `dim`, and where it lies once `dim` is gone."""
    dim %= ndim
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
    for axis in sorted(
        set(range(node.output.ndim)) - named_axes(node.args["dim"], node.output.ndim)
    ):
        yield Split({"self": axis, "source": axis}, (axis,))


def _look_up(node: Node) -> Iterator[Split]:
    """`table[labels]`, as class weights are often applied."""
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
    """Older releases of torch slice the batch axis for the colon in `x[:, 1]`."""
    grad = node.args["grad_output"]
    if grad.shape != node.output.shape:
        return unchanged(graph, node)
    return [graph.call(overwritten, node.output, self=grad, **node.output.layout)]


def _sort_on_cuda(node: Node) -> workspace.Bytes:
    """A second buffer of keys, and two of indices."""
    return 2 * node.inputs[0].nbytes + 16 * node.inputs[0].numel, 0


_moving = partial(define, cuda_workspace=workspace.nothing)
_moving("reshape", splits=_reshape)
_moving("permute", splits=_permute)
_moving("select", splits=_select)
_moving("select_backward", splits=_select_backward)
_moving("select_scatter", splits=_select_scatter)
_moving("stack", splits=_stack)
_moving("index_select index_add", splits=_index_select)
_moving("index", splits=_look_up)
_moving("constant_pad_nd", splits=_constant_pad)
_moving("repeat", splits=_repeat)
_moving("slice* slice_scatter cat flip gather scatter scatter_add glu*", splits=along_other_axes)
define("embedding embedding_dense_backward", splits=_embedding)
define("slice cat", reach=along_channels, layout=Layout.KEEPS)
define("slice_backward", lower=_slice_backward)
define("roll", splits=along_other_axes, cuda_workspace=workspace.first_input)
define(
    "pixel_shuffle pixel_unshuffle",
    splits=_optionally_batched,
    cuda_workspace=workspace.first_input,
)
define("im2col col2im", splits=_optionally_batched, cuda_workspace=workspace.contiguous_copies)
define(
    "sort topk",
    splits=along_other_axes,
    cpu_workspace=lambda node: (0, 16 * node.inputs[0].shape[-1]),
)
define("sort", cpu_slowness=100, cuda_workspace=_sort_on_cuda)
define("topk", cpu_slowness=30, cuda_workspace=workspace.first_input)
define(aten.cat.out, cuda_workspace=workspace.nothing)  # It joins pieces at run time.
