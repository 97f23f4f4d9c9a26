"""Has a processor with bfloat16 instructions resize by two matrix products.

Torch's own kernels take one number at a time there, and are several times slower.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import CHANNELS_LAST, Graph, Node, aten

_LONGEST_SIDE = 512
"""The work for each pixel grows with the sides of the smaller map."""
_RESIZES = aten.upsample_bilinear2d, aten.upsample_bilinear2d_backward


def resize_by_products(graph: Graph) -> None:
    for node in graph.nodes if private.has_bf16_instructions() else ():
        if node.target in _RESIZES and _gains(node):
            node.op = partial(_resized, node.op, node.output.order == CHANNELS_LAST)
            node.scratch = max(node.inputs[0].nbytes, node.output.nbytes)


def _gains(node: Node) -> bool:
    x, y, is_backward = node.inputs[0], node.output, "grad_output" in node.args
    small, large = (value.shape[2:] for value in ((y, x) if is_backward else (x, y)))
    grows = all(1 < a <= min(_LONGEST_SIDE, (b + 1) / 2) for a, b in zip(small, large, strict=True))
    is_slow = y.order == (0, 1, 2, 3) or (is_backward and y.order == CHANNELS_LAST)
    return grows and is_slow and y.device.type == "cpu" and y.dtype == torch.bfloat16


def _resized(op: Callable[..., Tensor], is_channels_last: bool, **args: Any) -> Tensor:
    is_backward = "grad_output" in args
    x: Tensor = args["grad_output" if is_backward else "self"]
    if x.dtype != torch.bfloat16:  # Bands read their weights off the operator, in float32.
        return op(**args)
    small = args["input_size"][2:] if is_backward else x.shape[2:]
    scales = args.get("scales_h"), args.get("scales_w")
    matrices = map(partial(_matrix, args["align_corners"]), small, args["output_size"], scales)
    rows, columns = (m.T if is_backward and m is not None else m for m in matrices)
    if is_channels_last:
        y = x.permute(0, 2, 3, 1)
        y = y if rows is None else (rows @ y.flatten(2)).unflatten(2, y.shape[2:])
        return (y if columns is None else columns @ y).permute(0, 3, 1, 2)
    if rows is not None and not is_backward:  # The rows are taken where the map is narrow.
        x = rows @ x
    x = x if columns is None else x @ columns.T
    return rows @ x if rows is not None and is_backward else x


@lru_cache(64)
def _matrix(align_corners: bool, small: int, large: int, scale: float | None) -> Tensor | None:
    """Return each new pixel's weights, as torch's own kernel has them."""
    if small == large:
        return None
    with private.without_modes():
        units = torch.eye(small, dtype=torch.float32, device="cpu")[None, None]
        weights: Tensor = aten.upsample_bilinear2d(
            units, [large, small], align_corners, scale, None
        )
        return weights[0, 0].bfloat16()
