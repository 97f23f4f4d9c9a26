"""Cuts a partition into stages. One ends where a reduction over the whole batch is needed."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.allocation import gather
from memfit.autoscale.ops.cost import flops
from memfit.autoscale.partition.partition import Partition

_LARGE = 1 / 16
"""The share of the widest value's bytes from which an output counts as large."""


@dataclass(frozen=True)
class Stage:
    nodes: list[Node]
    loops: bool
    """Whether it runs once for each micro-batch, or once on whole values."""


def cut_into_stages(partition: Partition, fine: bool = False, late: bool = False) -> list[Stage]:
    """With `fine`, a stage also ends after each convolution or matrix product.

    That lets a step with few reductions, or a batch of one, recompute and offload in depth. With
    `late`, the `large_outputs` are gathered in a last stage of their own.
    """
    levels, members = _Levels(partition, fine).of, defaultdict(list)
    if late:
        levels |= dict.fromkeys(large_outputs(partition), (max(levels.values()) + 1) | 1)
    for node, level in levels.items():
        members[level].append(node)
    return [Stage(members[level], level % 2 == 1) for level in sorted(members)]


def large_outputs(partition: Partition) -> list[Node]:
    """Return a training step's gathers of large values that only the caller reads, like logits."""
    made = (partition.root_of(value).node for value in partition.graph.outputs)
    gathers = [node for node in made if node and node.target is gather]
    if not (gathers and partition.training):
        return []
    read = set().union(*partition.sources.values())
    least = _LARGE * max(value.nbytes for value in partition.axes)
    return [node for node in gathers if node.output.nbytes >= least and node.output not in read]


class _Levels:
    """Whole operators get even levels, and the micro-batch loops between them odd ones."""

    def __init__(self, partition: Partition, fine: bool) -> None:
        self._partition = partition
        self._inputs = partition.sources
        self.of = dict.fromkeys(self._inputs, 0)
        self._ready: dict[Value, int] = defaultdict(int)
        self._from_model: set[Node] = set()
        given = set(partition.graph.model_inputs)
        for node, inputs in self._inputs.items():
            if any(value in given or value.node in self._from_model for value in inputs):
                self._from_model.add(node)
        self._place_early(fine)
        self._delay()

    def _mismatch(self, node: Node, level: int) -> int:
        return level % 2 != (node in self._partition.splits)

    def _place(self, node: Node, floor: int) -> None:
        level = max([floor, *(self._ready[value] for value in self._inputs[node])])
        self.of[node] = level + self._mismatch(node, level)
        for value in node.results:
            self._ready[value] = self.of[node] + self._partition.is_reduced(value)

    def _place_early(self, fine: bool) -> None:
        # What depends on the labels alone, such as a count of valid pixels, is reduced first. Then
        # a model without BatchNorm goes forward and back in a single loop: gradient accumulation.
        for node in takewhile(lambda node: not node.pauses, self._inputs):
            if node not in self._from_model:
                self._place(node, 0)
        reduced = filter(self._partition.is_reduced, self._ready)
        start = max((self._ready[value] for value in reduced), default=0)
        resumed, is_reduced = 0, self._partition.is_reduced
        for node in self._inputs:
            self._place(node, max(start, resumed) if node in self._from_model else resumed)
            if node.pauses:
                resumed = self.of[node] + 1
            if fine and flops(node) and not (self._partition.rows and is_reduced(node.output)):
                start = max(start, self.of[node] + 1)

    def _delay(self) -> None:
        """Move masks, casts of weights and the like to the stage that first needs them."""
        splits, is_reduced = self._partition.splits, self._partition.is_reduced
        needed: dict[Node | None, int] = {}
        for node, inputs in reversed(self._inputs.items()):
            reads_pieces_whole = node not in splits and any(v.node in splits for v in inputs)
            early = node.pauses or node in self._from_model or any(map(is_reduced, node.results))
            if node in needed and not early and not reads_pieces_whole:
                self.of[node] = needed[node] - self._mismatch(node, needed[node])
            for value in inputs:
                level = self.of[node] - is_reduced(value)
                needed[value.node] = min(needed.get(value.node, level), level)
