"""Tracks which value each slot of a tape holds, as views share memory and writes change it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.torch_private import OpOverload
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import (
    Graph,
    Node,
    Number,
    Value,
    aten,
    make_node,
    memory_order,
    name_of,
    target_of,
)

_RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze}
_SPLITS = {aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes}
_SCATTERS = {aten.slice: aten.slice_scatter.default, aten.select: aten.select_scatter.default}


@dataclass(eq=False)
class _Memory:
    value: Value


@dataclass
class _Alias:
    memory: _Memory
    path: tuple[Node, ...]
    """The views that lead from the memory to this tensor."""
    base: Value
    """What the memory held when `value` was derived."""
    value: Value


class Aliases:
    """Turns writes into new values, so that the graph can be reordered and recomputed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._aliases: dict[int, _Alias] = {}

    def define(self, slot: int, value: Value) -> None:
        self._aliases[slot] = _Alias(_Memory(value), (), value, value)

    def define_view(
        self, slot: int, source: int, steps: list[Node], numbers: dict[str, Number]
    ) -> None:
        """`numbers` replace the bounds of a slice that moves from step to step."""
        steps = [replace(step, args=step.args | numbers) for step in steps] if numbers else steps
        value = self._replay(self.read(source), steps)[-1]
        parent = self._aliases[source]
        self._aliases[slot] = _Alias(parent.memory, (*parent.path, *steps), parent.base, value)

    def read(self, slot: int) -> Value:
        alias = self._aliases[slot]
        if alias.base is not alias.memory.value:
            alias.base = alias.memory.value
            alias.value = self._replay(alias.base, alias.path)[-1]
        return alias.value

    def write(self, slot: int, value: Value) -> None:
        alias = self._aliases[slot]
        parents = self._replay(alias.memory.value, alias.path)[:-1]
        alias.value = value
        for step, parent in zip(alias.path[::-1], parents[::-1], strict=True):
            value = self._write_through(step, parent, value)
        alias.base = alias.memory.value = value

    def _replay(self, value: Value, steps: Any) -> list[Value]:
        values = [value]
        for step in steps:
            values.append(self._graph.call(step.op, step.output, self=values[-1], **step.args))
        return values

    def _write_through(self, step: Node, parent: Value, value: Value) -> Value:
        call = self._graph.call
        if step.target is aten.reshape:
            return call(aten.reshape.default, parent, self=value, shape=list(parent.shape))
        if step.target is aten.permute:
            return call(aten.permute.default, parent, self=value, dims=_inverse(step.args["dims"]))
        return call(_SCATTERS[step.target], parent, self=parent, src=value, **step.args)


def is_invertible(steps: list[Node]) -> bool:
    """Say whether a write to the result of these views can be carried back to their source."""
    return all(step.target in (aten.reshape, aten.permute, *_SCATTERS) for step in steps)


def is_view(op: OpOverload) -> bool:
    undeclared = op.overloadpacket in _RESHAPES or op.overloadpacket in _SPLITS
    return op.is_view or torch.Tag.inplace_view in op.tags or undeclared


def view_steps(
    op: OpOverload, args: dict[str, Any], source: Tensor, views: list[Tensor]
) -> list[list[Node]]:
    """Return, for each result of a view operator, the canonical views that derive it.

    `squeeze` in particular must go: it would also remove the batch axis of a micro-batch of one.
    """
    target, view = target_of(op), views[0]
    if target in (aten.detach, aten.alias) or (target is aten.slice and view.shape == source.shape):
        return [[]]
    if target in _RESHAPES and view.dtype == source.dtype:
        return [[_step(aten.reshape.default, view, shape=list(view.shape))]]
    if target in (aten.t, aten.transpose, aten.permute):
        dims = list(range(source.ndim))
        if target is aten.permute:
            dims = [dim % source.ndim for dim in args["dims"]]
        elif source.ndim > 1:
            a, b = args.get("dim0", 0), args.get("dim1", 1)
            dims[a], dims[b] = dims[b], dims[a]
        return [[_step(aten.permute.default, view, dims=dims)]]
    if target is aten.expand:
        return [[_step(aten.expand.default, view, size=list(view.shape))]]
    if target is aten.unbind:
        dim = args["dim"]
        return [[_step(aten.select.int, v, dim=dim, index=i)] for i, v in enumerate(views)]
    if target in _SPLITS:
        steps, dim, start = [], args["dim"], 0
        for part in views:
            end = start + part.shape[dim]
            steps.append([_step(aten.slice.Tensor, part, dim=dim, start=start, end=end, step=1)])
            start = end
        return steps
    if target is aten.as_strided:
        return [_restrided(source, view)]
    if len(views) > 1 or not op.is_view or "self" not in args:
        raise UntraceableError(f"{name_of(op)} is called, which rearranges memory")
    return [[_step(op, view, **{key: arg for key, arg in args.items() if key != "self"})]]


def _step(op: OpOverload, view: Tensor, **args: Any) -> Node:
    return make_node(op, args, [Value.of(view)])


def _inverse(permutation: Any) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _restrided(source: Tensor, view: Tensor) -> list[Node]:
    """`as_strided` between two dense layouts of the same memory is a permuted reshape."""
    before, after = memory_order(source), memory_order(view)
    flat_source, flat_view = source.permute(before), view.permute(after)
    same_memory = (source.numel(), source.storage_offset()) == (view.numel(), view.storage_offset())
    if not (same_memory and flat_source.is_contiguous() and flat_view.is_contiguous()):
        raise UntraceableError("as_strided is called, which rearranges memory")
    return [
        _step(aten.permute.default, flat_source, dims=list(before)),
        _step(aten.reshape.default, flat_view, shape=list(flat_view.shape)),
        _step(aten.permute.default, view, dims=_inverse(after)),
    ]
