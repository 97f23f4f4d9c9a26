"""Has a CPU enlarge maps one axis at a time, by blending whole rows.

In the usual layout torch's own kernels take one number at a time, and are several times slower.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from memfit.autoscale.ir.graph import Graph, Node
from memfit.autoscale.ops.separable import BILINEAR, Blend, forward_maps, separable

_SHORTEST_ROW = 32
_BYTES_FOR_A_ROW = 48
"""The places and weights of its sources take so many."""


def resize_by_blends(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in BILINEAR and _gains(node):
            torchs_own, (small, large) = replace(node), forward_maps(node)
            node.op = partial(_resized, Blend(torchs_own, 2), Blend(torchs_own, 3))
            between = large.nbytes // large.shape[2] * small.shape[2]
            rows = large.numel // large.shape[3]
            node.scratch = small.nbytes + 2 * between + _BYTES_FOR_A_ROW * rows


def _gains(node: Node) -> bool:
    small, large = (value.shape[2:] for value in forward_maps(node))
    grows = all(1 < a <= (b + 1) / 2 for a, b in zip(small, large, strict=True))
    is_slow = node.output.order == (0, 1, 2, 3) and node.output.device.type == "cpu"
    return grows and is_slow and large[1] >= _SHORTEST_ROW and any(separable(node))


def _resized(of_rows: Blend, of_columns: Blend, **args: Any) -> Tensor:
    """The columns are blended where there are fewer rows. A band leaves one axis as it is."""
    is_backward = "grad_output" in args
    x: Tensor = args["grad_output" if is_backward else "self"]
    height, width = args["input_size"][2:] if is_backward else args["output_size"]
    if is_backward and x.shape[2] != height:
        x = of_rows.blended(x, (0, height))
    if x.shape[3] != width:
        x = of_columns.blended(x.mT.contiguous().mT, (0, width)).contiguous()
    if x.shape[2] != height:
        x = of_rows.blended(x, (0, height))
    return x.contiguous()
