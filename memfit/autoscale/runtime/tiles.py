"""Runs a group of operators on each sample of a piece, one tile after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.ir.graph import Node, Number, Value, unambiguous
from memfit.autoscale.ops.reductions import Reduction, narrow
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import spec_of
from memfit.autoscale.ops.tiles import Tiling
from memfit.autoscale.partition.partition import Partition
from memfit.autoscale.runtime.calls import Call, set_extent
from memfit.autoscale.runtime.instructions import Frame

Part = tuple[int, int, int]
"""It has the number of equal parts along an axis, and a range of them."""


class TiledCall(Call):
    def __init__(
        self, node: Node, partition: Partition, reduced: Sequence[Value] = (), chunk: int = 0
    ) -> None:
        super().__init__(node, partition, reduced, chunk)
        self._tiling: Tiling = node.args["tiling"]
        self._chunk: int = self._given["chunk"]
        wanted = (*self._results, *(position for position, _ in self._reduced))
        self._wanted = {self._tiling.outputs[position]: position for position in wanted}

    def run(self, frame: Frame) -> None:
        count = frame.stop - frame.start if self._split else 1
        results: dict[Value, Tensor] = {}
        for sample in range(count):
            for value, total in self._one_sample(
                frame, (count, sample, sample + 1), results
            ).items():
                position, first = self._wanted[value], frame.offset + frame.start + sample
                reduction = self._reduction(frame, position, self._node.results[position])
                reduction.add(total, first, first + 1)
        for value, tensor in results.items():
            frame.tensors[self._node.results[self._wanted[value]]] = tensor

    def _one_sample(
        self, frame: Frame, sample: Part, results: dict[Value, Tensor]
    ) -> dict[Value, Tensor]:
        """Fill the sample's part of the results, and return those that are reduced over samples."""
        tiling, sums, own = self._tiling, dict[Value, Reduction](), dict[Value, Tensor]()

        def put(value: Value, part: Tensor, tile: Part | None) -> None:
            node = value.node
            assert node is not None
            position, outer = node.outputs.index(value), tiling.by_samples.get(node)
            axes = outer and outer.outputs[position], tiling.nodes[node].outputs[position]
            cuts = [
                (a, p)
                for a, p in zip(axes, (sample, tile), strict=True)
                if isinstance(a, int) and p
            ]
            _place(own if callable(axes[0]) else results, value, part, cuts)

        for start in range(0, tiling.units, self._chunk):
            tile = tiling.units, start, min(start + self._chunk, tiling.units)
            tensors: dict[Any, Any] = {}
            for node, split in tiling.nodes.items():
                returned = self._on_tile(node, tensors, frame, sample, tile)
                for value, way, part in zip(node.outputs, split.outputs, returned, strict=False):
                    tensors[value] = part
                    if value is None or value not in self._wanted:
                        continue
                    if isinstance(way, int):
                        put(value, part, tile)
                    else:
                        sums.setdefault(value, way(value, tiling.units, 0)).add(part, *tile[1:])
                returned = part = None
                for value in tiling.last_uses[node]:
                    del tensors[value]
        for value in list(sums):
            put(value, sums.pop(value).result(), None)
        return own

    def _on_tile(
        self, node: Node, tensors: dict[Any, Tensor], frame: Frame, sample: Part, tile: Part
    ) -> Any:
        outer, split = self._tiling.by_samples.get(node), self._tiling.nodes[node]
        compacts = not spec_of(node).takes_any_strides

        def argument(key: str, arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return [argument(key, item) for item in arg]
            if not isinstance(arg, Value):
                return arg.value if isinstance(arg, Number) else arg
            if (tensor := tensors.get(arg)) is None:
                tensor = _cut(_cut(frame.tensors[arg], outer, key, sample), split, key, tile)
            return (
                arg.dense_piece(tensor)
                if compacts and arg.dense and key in split.inputs
                else tensor
            )

        args = {key: argument(key, arg) for key, arg in node.args.items()}
        for each, (count, start, stop) in ((outer, (self._tiling.samples, 0, 1)), (split, tile)):
            if each and each.extent:
                key, item = each.extent
                size = args[key] if item is None else args[key][item]
                set_extent(args, each.extent, size // count * (stop - start))
        returned = node.op(**args)
        if not isinstance(returned, Tensor):
            return returned
        return [unambiguous(returned) if node.view else returned]


def _cut(tensor: Tensor, split: Split | None, key: str, part: Part) -> Tensor:
    axis = split.inputs.get(key) if split else None
    return tensor if axis is None else unambiguous(narrow(tensor, axis, *part))


def _place(
    wholes: dict[Value, Tensor], value: Value, part: Tensor, cuts: list[tuple[int, Part]]
) -> None:
    """Copy a part into its place in a result, which the first part allocates."""
    if value not in wholes:
        shape = list(part.shape)
        for axis, (count, start, stop) in reversed(cuts):
            shape[axis] = shape[axis] // (stop - start) * count
        order = value.order if value.ndim == part.ndim else range(part.ndim)
        wholes[value] = torch.empty_permuted(
            shape, tuple(order), dtype=part.dtype, device=part.device
        )
    target = wholes[value]
    for axis, own in cuts:
        target = narrow(target, axis, *own)
    target.copy_(part)
