"""Pooling, resizing, padding and warping, whose first axis is the batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from memfit.autoscale.ir.graph import Node
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import reads_only_the_shape
from memfit.autoscale.ops.rules import Rows, Split, Window, alike
from memfit.autoscale.ops.separable import separable
from memfit.autoscale.ops.spec import Layout, define
from memfit.autoscale.ops.windows import Sliding, blank_with_rows, for_each_axis, rows_of, with_item

_SMALL_TO_TORCH = 128


def _spatial(node: Node) -> Iterator[Split]:
    yield alike(node, 0, ("input_size", 0) if "input_size" in node.args else None)


def _max_pool_bands(node: Node) -> Iterator[Split]:
    """Cut the outermost spatial axis, along which a band's indices differ by an offset alone."""
    x, rank = node.args["self"], 3 if "3d" in node.name else 2
    if x.ndim != rank + 2:
        return
    axis = next((axis for axis in range(2, x.ndim) if x.shape[axis] > 1), 2)
    sliding = Sliding.of(node.args, node.args["kernel_size"], rank, axis - 2)
    row, height = math.prod(x.shape[axis + 1 :]), x.shape[axis]

    def under(rows: Rows) -> Rows:
        """Start at a multiple of the stride. Rows that meet the band's padding are dropped."""
        start, stop = sliding.under(rows)
        return max(0, start // sliding.stride * sliding.stride), min(stop, height)

    def pooling(op: Callable[..., Any], args: dict[str, Any], rows: Rows) -> Any:
        start = under(rows)[0]
        maxima, places = (rows_of(t, axis, start // sliding.stride, rows) for t in op(**args))
        return maxima, places.add_(start * row)

    def over(rows: Rows) -> Rows:
        (start, stop), count = sliding.over(rows), node.args["indices"].shape[axis]
        return min(max(start, 0), count - 1), min(max(stop, 1), count)

    def unpooling(op: Callable[..., Any], args: dict[str, Any], rows: Rows) -> Any:
        start, stop = sliding.under(over(rows))
        args["self"] = blank_with_rows(args["self"], axis, stop - start)
        args["padding"] = with_item(for_each_axis(args["padding"], rank), axis - 2, 0)
        return rows_of(op(**args | {"indices": args["indices"] - start * row}), axis, start, rows)

    if "indices" in node.args:
        reads = {"grad_output": over, "indices": over}
        window = Window(reads, unpooling, node.output.nbytes + node.args["indices"].nbytes)
    else:
        window = Window({"self": under}, pooling, sum(value.nbytes for value in node.results))
    yield replace(alike(node, axis), window=window)


def _resize_on_cpu(node: Node) -> workspace.Bytes:
    """In 16 bits, count float32 sums, and the channels-last copies that small maps go through."""
    (copies, _), x, y = workspace.dense_copies(node), node.inputs[0], node.output
    if y.dtype.itemsize >= 4:
        return copies, 0
    if "grad_output" in node.args:
        return copies + 4 * y.numel * x.is_channels_last, 0
    is_small = sum(y.shape[2:]) <= _SMALL_TO_TORCH and not x.is_channels_last
    return x.nbytes + y.nbytes if is_small else copies, 0


_POOLS = "avg_pool2d* _adaptive_avg_pool2d* avg_pool3d* _adaptive_avg_pool3d*"
_MAX_POOLS = "max_pool2d_with_indices* max_pool3d_with_indices*"
_ADAPTIVE_MAX_POOLS = "adaptive_max_pool2d* adaptive_max_pool3d*"
_PADS = " ".join(f"reflection_pad{n}d* replication_pad{n}d*" for n in (1, 2, 3))
_RESIZES = (
    *(f"upsample_nearest{n}d* _upsample_nearest_exact{n}d*" for n in (1, 2, 3)),
    "upsample_linear1d* upsample_bilinear2d* upsample_trilinear3d*",
    "upsample_bicubic2d* _upsample_bilinear2d_aa*",
)

_resampling = partial(define, splits=_spatial, gpu_workspace=workspace.contiguous_copies)
_resampling(_PADS, bands=separable)
_resampling(_POOLS, *_RESIZES, bands=separable, cpu_workspace=workspace.dense_copies)
_resampling(_MAX_POOLS, bands=_max_pool_bands, cpu_workspace=workspace.dense_copies)
_resampling(_ADAPTIVE_MAX_POOLS, "max_unpool2d max_unpool3d", cpu_workspace=workspace.dense_copies)
_resampling("grid_sampler_2d* grid_sampler_3d*", gpu_workspace=workspace.nothing)
for _names in (_POOLS, _MAX_POOLS, _ADAPTIVE_MAX_POOLS, _PADS):
    define(_names.replace("*", "_backward"), lower=reads_only_the_shape)

_RESIZES_2D = "upsample_nearest2d* upsample_bilinear2d*"
define(  # A GPU has channels-last kernels for these.
    _RESIZES_2D,
    _MAX_POOLS,
    "avg_pool2d* _adaptive_avg_pool2d* _upsample_nearest_exact2d*",
    gpu_workspace=workspace.dense_copies,
)
define(_RESIZES_2D, layout=Layout.KEEPS_IF_DENSE, cpu_workspace=_resize_on_cpu)
define("avg_pool2d* max_pool2d_with_indices*", layout=Layout.KEEPS)
define("avg_pool2d upsample_bilinear2d", cpu_slowness=4)
define("upsample_trilinear3d", cpu_slowness=6)
define("upsample_bicubic2d upsample_bilinear2d_backward", cpu_slowness=8)
define("max_pool2d_with_indices", cpu_slowness=10)
define("upsample_trilinear3d_backward", cpu_slowness=12)
