"""Prints graphs as text."""

from collections.abc import Mapping
from typing import Any

from memfit.autoscale.ir.graph import Graph, Node, Value


class Printer:
    """Values are numbered in order. A star marks the axis along which one is cut."""

    def __init__(self, graph: Graph, axes: Mapping[Value, int] | None = None) -> None:
        self._graph, self._axes = graph, axes or {}
        values = [*graph.inputs, *graph.captured, *(v for n in graph.nodes for v in n.results)]
        self._numbers = {value: number for number, value in enumerate(values)}

    def graph(self) -> list[str]:
        graph = self._graph
        lines = [f"input {self.typed(value)}" for value in graph.inputs]
        lines += [f"captured {self.typed(value)}" for value in graph.captured]
        return [*lines, *map(self.node, graph.nodes), f"return {self.name(graph.outputs)}"]

    def node(self, node: Node) -> str:
        args = (f"{key}={self.name(arg)}" for key, arg in node.args.items() if arg is not None)
        return f"{', '.join(map(self.typed, node.results))} = {node.name}({', '.join(args)})"

    def typed(self, value: Value) -> str:
        star = self._axes.get(value)
        sizes = (f"{size}*" if axis == star else str(size) for axis, size in enumerate(value.shape))
        return f"{self.name(value)}: {self.name(value.dtype)}[{', '.join(sizes)}]"

    def name(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return f"%{self._numbers[arg]}"
        if isinstance(arg, list | tuple):
            return f"[{', '.join(map(self.name, arg))}]"
        return getattr(arg, "__name__", None) or str(arg).removeprefix("torch.")
