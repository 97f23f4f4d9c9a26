"""Holds a graph together with the way in which each of its values and operators is cut."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from memfit.autoscale.device.host_tensor import loaded
from memfit.autoscale.ir.graph import Graph, Node, Value, aten, values_in
from memfit.autoscale.ops.rules import Split, tensor_arguments
from memfit.autoscale.ops.spec import spec_of


@dataclass(frozen=True)
class Banding:
    """The smallest piece is one of `bands` bands of `samples` samples."""

    bands: int = 1
    samples: int = 1
    size: tuple[int, ...] = ()
    """The image's spatial size."""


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
    """How each node is split by samples. The other nodes read and write whole values only."""
    rows: dict[Value, int] = field(default_factory=dict)
    """The axis along which a value's samples are cut into bands."""
    row_splits: dict[Node, Split] = field(default_factory=dict)
    """With bands, each split node has one, unless it only takes samples from a whole value."""
    unsplit: list[Node] = field(default_factory=list)
    """The nodes that force a value of the batch to exist whole."""

    @property
    def pieces(self) -> int:
        """How many of the smallest pieces one process has."""
        return -(-self.local_batch // self.banding.samples) * self.banding.bands

    def samples_in(self, pieces: int) -> int:
        """Return the samples in a micro-batch of so many of the smallest pieces."""
        return min(self.local_batch, max(1, pieces // self.banding.bands) * self.banding.samples)

    def bands_for(self, pieces: int) -> int:
        return max(1, self.banding.bands // pieces)

    def height(self, value: Value, axis: int) -> int:
        """Return the rows of one sample. They may lie along the same axis as the samples."""
        return value.shape[axis] // (self.batch if self.axes.get(value) == axis else 1)

    def height_of(self, node: Node) -> int:
        """Return the rows of a node's result, or else the rows that it reduces."""
        split = self.row_splits[node]
        if made := [value for value in node.results if value in self.rows]:
            return self.height(made[0], self.rows[made[0]])
        return next(self.height(value, axis) for value, axis in aligned_inputs(node, split))

    def is_derived(self, node: Node) -> bool:
        """Say whether a node's result is made anew wherever it is read, and never kept."""
        if not node.view:
            return self.loads(node)
        source = node.args["self"]
        return source not in self.axes or node.output.numel >= source.numel

    def loads(self, node: Node) -> bool:
        """Say whether a node brings an offloaded weight to the device, or casts one that it has."""
        if node.target is aten._to_copy and self.graph.on_host and node not in self.splits:
            return self.load_behind(node.args["self"]) is not None
        return node.target is loaded

    def load_behind(self, value: Value) -> Node | None:
        """Return the load or the cast of which a value is the result, or a view of it."""
        while value.node is not None and value.node.view:
            value = value.node.args["self"]
        return value.node if value.node is not None and self.loads(value.node) else None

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
        """Return the arguments whose pieces may have gaps, and so must be made dense first.

        Kernels do not check what they take to be their own results, such as LayerNorm's mean.
        """
        rows = self.row_splits[node].inputs if in_bands and node in self.row_splits else {}
        tensors = {} if spec_of(node).takes_any_strides else tensor_arguments(node)
        return [k for k, v in tensors.items() if v.dense and not self.lies_together(v, rows.get(k))]

    def lies_together(self, value: Value, rows: int | None) -> bool:
        """Say whether a piece that is taken from a larger piece has no gaps."""
        axis = self.axes.get(value)
        alone = axis if self.banding.samples == 1 else None
        by_samples = axis is None or value.is_outermost(axis)
        return by_samples and (rows is None or value.is_outermost(rows, alone))

    def is_reduced(self, value: Value) -> bool:
        """Say whether a value is put together from the results of all the pieces."""
        return value.node in self.splits and value not in self.axes


def cut_inputs(node: Node, split: Split | None) -> list[tuple[Value, int | None]]:
    """Return each input with the axis along which `split` cuts it, if it does."""
    axes = split.inputs if split else {}
    return [(value, axes.get(key)) for key, arg in node.args.items() for value in values_in(arg)]


def aligned_inputs(node: Node, split: Split) -> Iterator[tuple[Value, int]]:
    """Yield the inputs of which a node reads just the rows that it works on, with their axes."""
    for key, axis in split.inputs.items():
        if not (split.window and key in split.window.reads):
            yield from ((value, axis) for value in values_in(node.args.get(key)))
