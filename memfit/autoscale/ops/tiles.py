"""A group of operators that runs a tile at a time, so that its large values never exist whole."""

from dataclasses import dataclass
from functools import cached_property

from memfit.autoscale.ir.graph import Node, Value
from memfit.autoscale.ops.rules import Split
from memfit.autoscale.ops.spec import define


@dataclass(frozen=True, eq=False)
class Tiling:
    """Each sample is taken alone, and cut into `units` along axes such as heads or query rows."""

    nodes: dict[Node, Split]
    """These are the operators in their order, each with the way in which a sample is cut."""
    by_samples: dict[Node, Split]
    """This is empty if they work on whole values, which then count as one sample."""
    samples: int
    units: int
    outputs: list[Value]
    """These are the results, as the operators know them."""

    def __repr__(self) -> str:
        return f"{self.units} units of {' '.join(node.name for node in self.nodes)}"

    @cached_property
    def last_uses(self) -> dict[Node, list[Value]]:
        """Return the values that each operator is the last to use, directly or through a view."""
        last, bases = dict[Value, Node](), dict[Value, list[Value]]()
        for node in self.nodes:
            for value in (*node.inputs, *node.results):
                last.update(dict.fromkeys(bases.get(value, [value]), node))
            if node.view:
                source = node.args["self"]
                bases[node.output] = [node.output, *bases.get(source, [source])]
        made = {value for node in self.nodes for value in node.results}
        return {node: [v for v in last if last[v] is node and v in made] for node in self.nodes}


def tiled(inputs: list[Value], tiling: Tiling, chunk: int) -> None:
    """Mark where the program runs a `Tiling`, with so many of its units in a tile."""
    raise NotImplementedError


define(
    tiled,
    takes_any_strides=True,
    chunked_rows=lambda n: n.args["tiling"].units * n.args["tiling"].samples,
)
