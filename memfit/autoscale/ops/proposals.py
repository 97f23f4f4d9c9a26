"""Pools a detector's proposals from a pyramid of maps, in a form that is cut by images.

Each image has equally many `boxes`. `levels` names each one's map, and is -1 for mere padding.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memfit.autoscale.device.torch_private import roi_align_backward
from memfit.autoscale.ir.graph import Node
from memfit.autoscale.ops import workspace
from memfit.autoscale.ops.reductions import statistics_dtype
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import define


class Pooling(NamedTuple):
    size: tuple[int, int]
    sampling_ratio: int
    scales: tuple[float, ...]
    map_sizes: tuple[tuple[int, ...], ...]


def _by_level(boxes: Tensor, levels: Tensor, count: int) -> Iterator[tuple[Any, Tensor]]:
    """Yield the places of each level's boxes, and those in the form that torchvision takes."""
    for level in range(count):
        places = (levels == level).nonzero(as_tuple=True)
        yield places, torch.cat([places[0][:, None].to(boxes.dtype), boxes[places]], 1)


def pooled_proposals(maps: list[Tensor], boxes: Tensor, levels: Tensor, how: Pooling) -> Tensor:
    result, wide = pooled_shape(maps, boxes, levels, how).zero_(), statistics_dtype(maps[0].dtype)
    parts = zip(maps, how.scales, _by_level(boxes.to(wide), levels, len(maps)), strict=True)
    for level, scale, (places, rois) in parts:
        settings = scale, *how.size, how.sampling_ratio, False
        result[places] = torch.ops.torchvision.roi_align(level.to(wide), rois, *settings).to(result)
    return result


def pooled_proposals_backward(
    grad: Tensor, boxes: Tensor, levels: Tensor, how: Pooling
) -> list[Tensor]:
    wide, gradients = statistics_dtype(grad.dtype), []
    by_level = _by_level(boxes.to(wide), levels, len(how.scales))
    for size, scale, (places, rois) in zip(how.map_sizes, how.scales, by_level, strict=True):
        settings = scale, *how.size, len(grad), *size, how.sampling_ratio, False
        gradient = roi_align_backward(grad[places].to(wide), rois, *settings)
        gradients.append(gradient.to(grad.dtype))
    return gradients


def pooled_shape(maps: list[Tensor], boxes: Tensor, levels: Tensor, how: Pooling) -> Tensor:
    return maps[0].new_empty(*levels.shape, maps[0].shape[1], *how.size)


def gradient_shapes(grad: Tensor, boxes: Tensor, levels: Tensor, how: Pooling) -> list[Tensor]:
    return [grad.new_empty(len(grad), *size) for size in how.map_sizes]


def _by_image(node: Node) -> list[Split]:
    return [Split(dict.fromkeys(node.args.keys() - {"how"}, 0), (0,) * len(node.outputs))]


def _of_one_level(node: Node) -> workspace.Bytes:
    """Count a level's own result, and a dense copy of the largest map, in at least 32 bits."""
    values = [value for value in (*node.inputs, *node.results) if value.ndim > 3]
    of_maps, of_boxes = (max(v.numel for v in values if v.ndim == rank) for rank in (4, 5))
    return (of_maps + of_boxes) * statistics_dtype(node.output.dtype).itemsize, 0


define(
    pooled_proposals,
    pooled_proposals_backward,
    splits=_by_image,
    cpu_slowness=20,
    cpu_workspace=_of_one_level,
    gpu_workspace=_of_one_level,
)
