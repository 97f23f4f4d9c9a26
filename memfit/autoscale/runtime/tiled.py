"""A prediction made tile by tile, each with a halo that is thrown away."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.partition.tiles import Tiling
from memfit.autoscale.runtime.staged import StagedRoute


@dataclass
class TiledRoute:
    tiling: Tiling
    tile: tuple[int, ...]
    one_tile: StagedRoute
    """Its trace is that of the whole batch."""

    def run(self, tape: Tape) -> Iterator[list[Tensor]]:
        trace = self.one_tile.trace
        slot = trace.slots[self.tiling.image]
        images, outputs = tape.inputs[slot], [value.empty() for value in trace.graph.outputs]
        axes = zip(self.tiling.size, self.tile, self.tiling.halo, strict=True)
        grid = list(product(*(_places(*axis) for axis in axes)))
        for sample, places in product(range(len(images)), grid):
            window = (
                slice(start, start + side)
                for (start, _, _), side in zip(places, self.tile, strict=True)
            )
            tile = images[sample : sample + 1][(slice(None), slice(None), *window)]
            (parts,) = self.one_tile.run_on(tape, tape.inputs | {slot: tile})
            for whole in outputs:
                self._paste(parts.pop(0)[0], whole[sample], places)
        yield outputs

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
