"""A graph with the way in which each of its values and operators is cut."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from memfit.autoscale.ir.graph import Graph, Node, Value, values_in
from memfit.autoscale.ops.rules import Split, tensor_arguments
from memfit.autoscale.ops.spec import spec_of


@dataclass(frozen=True)
class Banding:
    """The smallest piece is one of `bands` bands of `samples` samples."""

    bands: int = 1
    samples: int = 1
    size: tuple[int, ...] = ()
    """The image's."""


@dataclass
class Partition:
    graph: Graph
    batch: int
    local_batch: int
    """The most samples that one process runs."""
    banding: Banding = Banding()
    training: bool = True
    axes: dict[Value, int] = field(default_factory=dict)
    """The values that only ever exist in pieces, each cut into samples along this axis."""
    splits: dict[Node, Split] = field(default_factory=dict)
    """The other nodes read and write whole values only."""
    rows: dict[Value, int] = field(default_factory=dict)
    """The axis along which a value's samples are cut into bands."""
    row_splits: dict[Node, Split] = field(default_factory=dict)
    """With bands, each split node has one, unless it only takes samples from a whole value."""
    unsplit: list[Node] = field(default_factory=list)
    """Those that force a value of the batch to exist whole."""

    @property
    def pieces(self) -> int:
        """How many of the smallest pieces one process has."""
        return -(-self.local_batch // self.banding.samples) * self.banding.bands

    def samples_in(self, pieces: int) -> int:
        """Of a micro-batch that is made of so many of the smallest pieces."""
        return min(self.local_batch, max(1, pieces // self.banding.bands) * self.banding.samples)

    def bands_for(self, pieces: int) -> int:
        return max(1, self.banding.bands // pieces)

    def height(self, value: Value, axis: int) -> int:
        """The rows of one sample. They may lie along the same axis as the samples."""
        return value.shape[axis] // (self.batch if self.axes.get(value) == axis else 1)

    def height_of(self, node: Node) -> int:
        """The rows of its result, or those that it reduces."""
        split = self.row_splits[node]
        if made := [value for value in node.results if value in self.rows]:
            return self.height(made[0], self.rows[made[0]])
        return next(self.height(value, axis) for value, axis in aligned_inputs(node, split))

    def is_derived(self, node: Node) -> bool:
        """A view costs nothing, so it is taken anew wherever it is read, and never stored."""
        if not node.view:
            return False
        source = node.args["self"]
        return source not in self.axes or node.output.numel >= source.numel

    @cached_property
    def sources(self) -> dict[Node, list[Value]]:
        """For each node that is scheduled, the values that it reads, directly or through views."""
        nodes = (node for node in self.graph.nodes if not self.is_derived(node))
        return {node: list(dict.fromkeys(map(self.root_of, node.inputs))) for node in nodes}

    def root_of(self, value: Value) -> Value:
        while value.node is not None and self.is_derived(value.node):
            value = value.node.args["self"]
        return value

    def compacted_for(self, node: Node, in_bands: bool = False) -> list[str]:
        """The arguments whose pieces may have gaps or another layout, unlike the whole value.

        Kernels do not check what they take to be their own results, such as LayerNorm's mean.
        """
        rows = self.row_splits[node].inputs if in_bands and node in self.row_splits else {}
        tensors = {} if spec_of(node).takes_any_strides else tensor_arguments(node)
        return [k for k, v in tensors.items() if v.dense and not self.lies_together(v, rows.get(k))]

    def lies_together(self, value: Value, rows: int | None) -> bool:
        """Whether a piece of a larger one has no gaps."""
        axis = self.axes.get(value)
        alone = axis if self.banding.samples == 1 else None
        by_samples = axis is None or value.is_outermost(axis)
        return by_samples and (rows is None or value.is_outermost(rows, alone))

    def is_reduced(self, value: Value) -> bool:
        """Whether it is put together from the results of all the pieces."""
        return value.node in self.splits and value not in self.axes


def cut_inputs(node: Node, split: Split | None) -> list[tuple[Value, int | None]]:
    """Return each input with the axis along which `split` cuts it, if it does."""
    axes = split.inputs if split else {}
    return [(value, axes.get(key)) for key, arg in node.args.items() for value in values_in(arg)]


def aligned_inputs(node: Node, split: Split) -> Iterator[tuple[Value, int]]:
    """Those of which it reads the very rows that it works on."""
    for key, axis in split.inputs.items():
        if not (split.window and key in split.window.reads):
            yield from ((value, axis) for value in values_in(node.args.get(key)))
