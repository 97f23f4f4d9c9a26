"""Records torchvision's pooling of proposals as one operator for each pass.

Its own form takes the whole batch's maps, and makes their whole gradient once for each head.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import pad_sequence

from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ops.proposals import (
    Pooling,
    gradient_shapes,
    pooled_proposals,
    pooled_proposals_backward,
    pooled_shape,
)


def pools_proposals(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "MultiScaleRoIAlign" and kind.__module__ == "torchvision.ops.poolers"


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, args: dict[str, Any], *maps: Tensor) -> Any:
        ctx.recorder, ctx.args = recorder, args
        with private.without_modes():
            return recorder.call(pooled_proposals, (), {"maps": list(maps), **args}, pooled_shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        args = {"grad": grad, **ctx.args}
        with private.without_modes():
            gradients = ctx.recorder.call(pooled_proposals_backward, (), args, gradient_shapes)
        return None, None, *gradients


def recorded_pooling(
    recorder: Recorder, pooler: Any, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: Any
) -> Any:
    """Stand in for the module's `forward`, unless the maps exist whole anyway."""
    maps, counts = (
        [each for key, each in x.items() if key in pooler.featmap_names],
        [*map(len, boxes)],
    )
    are_recorded = recorder.is_on and all(getattr(each, "ref", None) for each in maps)
    are_alike = len({(len(each), each.shape[1], each.dtype) for each in maps}) == 1
    if not (are_recorded and are_alike and any(counts) and len(counts) == len(maps[0])):
        return type(pooler).forward(pooler, x, boxes, image_shapes)
    levels = private.pooling_levels(pooler, maps, boxes, image_shapes).split(counts)
    sizes = tuple(tuple(each.shape[1:]) for each in maps)
    args = {
        "boxes": pad_sequence([each.detach() for each in boxes], batch_first=True),
        "levels": pad_sequence(list(levels), batch_first=True, padding_value=-1),
        "how": Pooling(pooler.output_size, pooler.sampling_ratio, tuple(pooler.scales), sizes),
    }
    recorder.recording = True
    padded = _Recorded.apply(recorder, args, *maps).flatten(0, 1)
    if min(counts) == max(counts):
        return padded
    rows = [image * max(counts) + row for image, count in enumerate(counts) for row in range(count)]
    return padded.index_select(0, torch.tensor(rows, device=padded.device))
