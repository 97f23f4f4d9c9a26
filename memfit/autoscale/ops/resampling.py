"""Pooling, resizing, padding and warping, whose first axis is the batch."""

from collections.abc import Iterator
from functools import partial

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.allocation import reads_only_the_shape
from memfit.autoscale.ops.rules import NotLocalError, Split, alike, window
from memfit.autoscale.ops.spec import Layout, define


def _spatial(node: Node) -> Iterator[Split]:
    yield alike(node, 0, ("input_size", 0) if "input_size" in node.args else None)


def _resized(reach: int, node: Node, sources: list[Value], axis: int, rank: int) -> int:
    before, after = sources[0].shape[axis - rank], node.output.shape[axis - rank]
    factor = after // before
    scale = [value for key, value in node.args.items() if key.startswith("scales")][axis]
    regular = after == before * factor and factor & (factor - 1) == 0 and scale in (None, factor)
    if node.args.get("align_corners") or not regular:
        raise NotLocalError(f"{node.name} aligns corners, or does not enlarge by a power of two")
    return reach


_resampling = partial(define, splits=_spatial, cpu_workspace=workspace.dense_copies)
_resampling(
    "avg_pool2d* _adaptive_avg_pool2d* max_pool2d_with_indices* max_pool3d_with_indices*",
    "upsample_nearest2d* upsample_bilinear2d* _upsample_nearest_exact2d*",
    cuda_workspace=workspace.dense_copies,
)
_resampling(
    "avg_pool3d* _adaptive_avg_pool3d* adaptive_max_pool2d* adaptive_max_pool3d*",
    "max_unpool2d max_unpool3d upsample_nearest1d* upsample_nearest3d* upsample_linear1d*",
    "upsample_bicubic2d* upsample_trilinear3d* _upsample_bilinear2d_aa*",
    "_upsample_nearest_exact1d* _upsample_nearest_exact3d*",
    cuda_workspace=workspace.contiguous_copies,
)
define(
    "reflection_pad1d* reflection_pad2d* reflection_pad3d*",
    "replication_pad1d* replication_pad2d* replication_pad3d*",
    splits=_spatial,
    cuda_workspace=workspace.contiguous_copies,
)
define("grid_sampler_2d* grid_sampler_3d*", splits=_spatial, cuda_workspace=workspace.nothing)
define(
    "avg_pool2d_backward avg_pool3d_backward adaptive_max_pool2d_backward",
    "adaptive_max_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward",
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward",
    lower=reads_only_the_shape,
)
define("avg_pool2d avg_pool3d", reach=window)
define("max_pool2d_with_indices max_pool3d_with_indices", reach=window, positions=1)
define("upsample_nearest2d upsample_nearest3d", reach=partial(_resized, 0))
define("upsample_bilinear2d upsample_trilinear3d", reach=partial(_resized, 1))
define("upsample_bicubic2d", reach=partial(_resized, 2), cpu_slowness=8)
define("avg_pool2d* max_pool2d_with_indices*", layout=Layout.KEEPS)
define("upsample_nearest2d* upsample_bilinear2d*", layout=Layout.KEEPS_IF_DENSE)
define("avg_pool2d upsample_bilinear2d", cpu_slowness=4)
define("upsample_trilinear3d", cpu_slowness=6)
define("upsample_bilinear2d_backward", cpu_slowness=8)
define("max_pool2d_with_indices", cpu_slowness=10)
define("upsample_trilinear3d_backward", cpu_slowness=12)
