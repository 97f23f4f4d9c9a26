"""A prediction made tile by tile, each with a halo that is thrown away."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from memfit.autoscale.capture.trace import Trace
from memfit.autoscale.device.torch_private import tree_leaves, tree_map_only
from memfit.autoscale.ir.graph import Value
from memfit.autoscale.partition.tiles import Tiling
from memfit.autoscale.runtime.staged import StagedRoute
from memfit.autoscale.state.step import Outcome, tensors_in


@dataclass
class TiledRoute:
    tiling: Tiling
    tile: tuple[int, ...]
    one_tile: StagedRoute

    @property
    def trace(self) -> Trace:
        """Of the whole batch."""
        return self.one_tile.trace

    def run(self, inputs: Any, targets: Any, scale: float) -> Outcome:
        (images,) = tensors_in(inputs)
        result = tree_map_only(Value, Value.empty, self.trace.result)
        axes = zip(self.tiling.size, self.tile, self.tiling.halo, strict=True)
        grid = list(product(*(_places(*axis) for axis in axes)))
        for sample, places in product(range(len(images)), grid):
            window = (
                slice(start, start + side)
                for (start, _, _), side in zip(places, self.tile, strict=True)
            )
            tile = images[sample : sample + 1][(slice(None), slice(None), *window)]
            outcome = self.one_tile.run(tile, None, scale)
            assert isinstance(outcome, Outcome)  # There is no loss to go wrong.
            parts = tree_leaves(outcome.result)
            for whole, part in zip(tree_leaves(result), parts, strict=True):
                if isinstance(whole, Tensor):
                    self._paste(part[0], whole[sample], places)
            del parts, outcome
        return Outcome(result)

    def _paste(self, part: Tensor, whole: Tensor, places: Sequence[tuple[int, int, int]]) -> None:
        for axis, (start, first, last) in enumerate(places, -len(places)):
            length, size = whole.shape[axis], self.tiling.size[axis]
            count = (last - first) * length // size
            part = part.narrow(axis, (first - start) * length // size, count)
            whole = whole.narrow(axis, first * length // size, count)
        whole.copy_(part)


def _places(size: int, tile: int, halo: int) -> list[tuple[int, int, int]]:
    """Where each tile starts along an axis, and the range that is taken from it."""
    places, done = [], 0
    while done < size:
        start = max(0, min(done - halo, size - tile))
        end = size if start + tile == size else start + tile - halo
        places.append((start, done, end))
        done = end
    return places
