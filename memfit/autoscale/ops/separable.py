"""Bands for the linear operators that treat each spatial axis by itself: resizing, average pooling
and padding by reflection or replication.

Torch's operator does the other axes. Along the rows, each result is a weighted sum of a few inputs,
and the weights are read off that operator itself, so that none of its conventions is restated here.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Node, Value, aten, memory_order
from memfit.autoscale.ops.reductions import Sum, statistics_dtype
from memfit.autoscale.ops.rules import Rows, Split, Window, alike
from memfit.autoscale.ops.windows import FEW_ROWS, blank_with_rows, for_each_axis, with_item

BILINEAR = aten.upsample_bilinear2d, aten.upsample_bilinear2d_backward


def separable(node: Node) -> Iterator[Split]:
    x, y = node.inputs[0], node.output
    rank = int(re.findall(r"(\d)d", node.name)[0])
    if x.ndim != rank + 2 or not x.dtype.is_floating_point:
        return
    if x.device.type == "mps" and not private.has_kernel("_embedding_bag", x.device):
        return  # An older torch could not blend the rows there.
    small, large = forward_maps(node)
    for key, before, after in zip(
        _scales(node.args), small.shape[2:], large.shape[2:], strict=False
    ):
        # Some of torch's kernels ignore the scale at these sizes, and others do not.
        if after in (before, 2 * before) and node.args[key] not in (None, after / before):
            return
    axes = range(2, x.ndim)
    if node.target is aten._upsample_bilinear2d_aa:
        # Torch's kernel mixes up the rows of a result one column wide, which a band could be.
        axes = axes[: int(y.shape[-1] > 1)]
    for axis in axes:
        blend, cut = Blend(node, axis), alike(node, axis).inputs
        source, between = next(iter(cut)), min(x.shape[axis], y.shape[axis])
        workspace = max(value.nbytes // value.shape[axis] for value in (x, y)) * between
        if y.shape[axis] <= FEW_ROWS < x.shape[axis]:
            yield Split({source: axis}, (Sum,), window=Window({}, blend.share, 2 * x.nbytes))
        else:
            if x.dtype.itemsize < 4 and blend.widens:
                workspace += 2 * (x.nbytes + y.nbytes)
            yield Split(cut, (axis,), window=Window({source: blend.reads}, blend.run, workspace))


def forward_maps(node: Node) -> tuple[Value, Value]:
    """Return maps shaped like the forward pass's input and result, in either pass."""
    x, y = node.inputs[0], node.output
    return (y, x) if "grad_output" in node.args else (x, y)


def _scales(args: dict[str, Any]) -> list[str]:
    return [key for key in args if key.startswith("scales")]


def _leaving_alone(args: dict[str, Any], axis: int, size: int, rank: int) -> dict[str, Any]:
    """Return the arguments for a call that leaves `axis`, of that size, unchanged."""
    args, index = dict(args), axis - 2
    if "output_size" in args:
        args["output_size"] = with_item(args["output_size"], index, size)
        args.update(dict.fromkeys(_scales(args)[index : index + 1]))
    if "input_size" in args:
        args["input_size"] = with_item(args["input_size"], axis, size)
    if "kernel_size" in args:
        args["stride"] = args["stride"] or args["kernel_size"]
        for key, item in (("kernel_size", 1), ("stride", 1), ("padding", 0)):
            args[key] = with_item(for_each_axis(args[key], rank), index, item)
    elif "padding" in args:
        at = 2 * (rank - 1 - index)
        args["padding"] = [*args["padding"][:at], 0, 0, *args["padding"][at + 2 :]]
    return args


class Blend:
    """Computes rows of an operator's result as weighted sums of its input's rows."""

    def __init__(self, node: Node, axis: int) -> None:
        self._node, self._axis, self._rank = node, axis, node.output.ndim - 2
        self._source = "grad_output" if "grad_output" in node.args else "self"
        self._heights = node.args[self._source].shape[axis], node.output.shape[axis]
        self._dtype = statistics_dtype(node.output.dtype)
        self.widens = node.target not in BILINEAR or node.output.device.type != "cpu"
        """It blends a float32 copy of a 16-bit map. Otherwise only the sums are float32."""

    def reads(self, rows: Rows) -> Rows:
        taken = self._taps[0][rows[0] : rows[1]]
        return int(taken.min()), int(taken.max()) + 1

    def run(self, op: Callable[..., Any], args: dict[str, Any], rows: Rows) -> Tensor:
        """Blend the rows, and let the operator do the other axes where there are fewer rows."""
        x = args[self._source]
        if self._heights[0] < self._heights[1]:
            return self.blended(self._across(op, args, x), rows)
        return self._across(op, args, self.blended(x, rows))

    def share(self, op: Callable[..., Any], args: dict[str, Any], rows: Rows) -> Tensor:
        """Return what those rows of the input add to each row of the result."""
        places, weights = self._on_device
        x, inside = args[self._source], (places >= rows[0]) & (places < rows[1])
        matrix = weights.new_zeros(len(places), rows[1] - rows[0])
        matrix.scatter_add_(1, (places - rows[0]) * inside, weights * inside)
        y = (x.movedim(self._axis, -1).to(self._dtype) @ matrix.T).movedim(-1, self._axis)
        return self._across(op, args, y.to(x.dtype).contiguous())

    def _across(self, op: Callable[..., Any], args: dict[str, Any], x: Tensor) -> Tensor:
        count = x.shape[self._axis]
        args = _leaving_alone(args, self._axis, count, self._rank) | {self._source: x}
        if self._source != "self" and "self" in args:
            args["self"] = blank_with_rows(args["self"], self._axis, count)
        result: Tensor = op(**args)
        return result

    def blended(self, x: Tensor, rows: Rows) -> Tensor:
        """Return those rows of the result, from the rows of the input that they read."""
        places, weights = (each[rows[0] : rows[1]] for each in self._on_device)
        dtype = self._dtype if self.widens else x.dtype
        order = (0, *(axis for axis in memory_order(x) if axis))
        flat, at = x.permute(order), order.index(self._axis)
        outer, count = math.prod(flat.shape[:at]), flat.shape[at]
        first = -self.reads(rows)[0]
        starts = torch.arange(first, first + outer * count, count, device=x.device)
        y = F.embedding_bag(
            (places + starts[:, None, None]).flatten(0, 1),
            flat.reshape(outer * count, -1).to(dtype),
            mode="sum",
            per_sample_weights=weights.to(dtype).repeat(outer, 1),
        )
        y = y.to(x.dtype).view(with_item(flat.shape, at, len(places)))
        return y.permute([order.index(axis) for axis in range(x.ndim)])

    @cached_property
    def _on_device(self) -> tuple[Tensor, Tensor]:
        device, (places, weights) = self._node.output.device, self._taps
        return torch.tensor(places, device=device), torch.tensor(weights, device=device)

    @cached_property
    def _taps(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the input rows that each row of the result reads, and their weights.

        An input with a one in every `gap`-th row yields a weight, and the same with the rows'
        indices tells whose weight it is. The gap doubles until no result reads two such rows.
        """
        height, gap = self._heights[0], 4
        rows, trial = np.arange(height), np.random.default_rng(0).random((2, height))
        expected = self._applied(trial)
        while True:
            combs = rows % gap == np.arange(gap)[:, None]
            weights, numbered = self._applied(combs).T, self._applied(combs * (rows // gap)).T
            teeth = np.divide(numbered, weights, np.zeros_like(weights), where=weights != 0)
            places = (teeth.round().astype(np.int64) * gap + np.arange(gap)).clip(0, height - 1)
            rounding = 100 * np.finfo(weights.dtype).eps * np.abs(weights).sum(1)
            error = np.abs((trial[:, places] * weights).sum(2) - expected)
            if gap >= height or (error <= rounding).all():
                break
            gap *= 2
        used = np.argsort(weights == 0, 1, kind="stable")[:, : max(1, (weights != 0).sum(1).max())]
        places, weights = (np.take_along_axis(each, used, 1) for each in (places, weights))
        nearby = np.arange(len(places))[:, None] * height // len(places)
        spare = np.where(weights[:, :1] != 0, places[:, :1], nearby)
        return np.where(weights != 0, places, spare), weights

    def _applied(self, columns: np.ndarray) -> np.ndarray:
        """Apply the operator along the rows alone, to each of the given columns.

        They lie side by side, as in an image, since kernels treat a width of one differently.
        """
        axis, rank, args = self._axis, self._rank, self._node.args
        across = 1 if axis == rank + 1 else rank + 1
        shape = with_item([1] * (rank + 2), across, len(columns))
        before, after = (with_item(shape, axis, height) for height in self._heights)
        for other in range(2, rank + 2):
            args = args if other == axis else _leaving_alone(args, other, shape[other], rank)
        with private.without_modes():
            source = torch.empty(before, dtype=self._dtype, device="cpu")
            source.movedim(across, 0).view(columns.shape).numpy()[:] = columns
            given = {
                "input_size": after,
                "self": torch.empty(after, dtype=self._dtype, device="cpu"),
                "divisor_override": args.get("divisor_override") and 1,
                self._source: source,
            }
            result = self._node.op(**{key: given.get(key, arg) for key, arg in args.items()})
            return np.asarray(result.movedim(across, 0).reshape(len(columns), -1))
