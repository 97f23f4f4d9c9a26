"""Represents a step as a list of operators without side effects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.torch_private import OpOverload

aten = torch.ops.aten

CHANNELS_LAST = (0, 2, 3, 1)
_LISTS = list, tuple


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of the whole-batch step."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]
    """Its axes as they lie in memory, outermost first."""
    node: Node | None = field(default=None, repr=False)
    dense: bool = True
    """False for a view with gaps or repeats, such as a slice of channels."""

    @classmethod
    def of(cls, tensor: Tensor) -> Value:
        return cls.strided(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def strided(
        cls,
        shape: tuple[int, ...],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Value:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return cls(shape, dtype, device, _order(shape, strides), dense=extent == math.prod(shape))

    def like(self, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Value:
        """Return a new value without a node. With another shape or dtype, it is dense."""
        order = self.order if shape is None else tuple(range(len(shape)))
        dense = self.dense or shape is not None or dtype is not None
        shape = self.shape if shape is None else tuple(shape)
        return Value(shape, dtype or self.dtype, self.device, order, None, dense)

    def as_made(self, piece: Tensor, *axes: int | None) -> Value:
        """Return the value that the kernel really makes, judging by a piece cut along `axes`.

        Torch's shape functions are wrong about some results that only a backward pass reads.
        """
        shape = tuple(self.shape[i] if i in axes else size for i, size in enumerate(piece.shape))
        if (shape, piece.dtype) == (self.shape, self.dtype):
            return self
        order = self.order if len(shape) == self.ndim else memory_order(piece)
        return replace(self, shape=shape, dtype=piece.dtype, order=order)

    def empty(self, shape: Sequence[int] | None = None) -> Tensor:
        """Return uninitialised memory in the traced layout, which some kernels count on."""
        shape = self.shape if shape is None else shape
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=self.device)

    def dense_piece(self, piece: Tensor) -> Tensor:
        """Return the piece, or a copy of it that lies in memory as the value does."""
        if piece.ndim != self.ndim or piece.permute(self.order).is_contiguous():
            return piece
        return torch.empty_permuted(
            piece.shape, self.order, dtype=piece.dtype, device=piece.device
        ).copy_(piece)

    def is_outermost(self, axis: int, but_for: int | None = None) -> bool:
        outer = self.order[: self.order.index(axis)]
        return all(self.shape[other] == 1 or other == but_for for other in outer)

    @property
    def layout(self) -> dict[str, Any]:
        """The keyword arguments with which `blank` and its like allocate this value."""
        return dict(size=list(self.shape), order=self.order, dtype=self.dtype, device=self.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_channels_last(self) -> bool:
        return self.ndim > 3 and self.order == (0, *range(2, self.ndim), 1)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def unambiguous(x: Tensor) -> Tensor:
    """Give a leading axis of one the stride that it would have in a larger batch.

    Views leave that stride arbitrary. Some kernels then mistake the layout, and the CPU's
    BatchNorm backward silently returns wrong sums.
    """
    if x.ndim < 2 or len(x) != 1:
        return x
    inner = x.stride()[1:]
    extent = max(size * stride for size, stride in zip(x.shape[1:], inner, strict=True))
    return x if x.stride(0) >= extent else x.as_strided(x.shape, (extent, *inner))


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    return _order(tensor.shape, tensor.stride())


def _order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    axes = range(len(shape))
    contiguous = all(shape[i] == 1 or strides[i] == math.prod(shape[i + 1 :]) for i in axes)
    if contiguous or 0 in shape or 0 in strides:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


@dataclass(eq=False, slots=True)
class Number:
    """A scalar argument that is given anew at each step."""

    value: float
    on_fixing: Callable[[], None] | None = None
    """A slice's bound has this. It is called if a program comes to depend on the present value."""

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(eq=False, slots=True)
class Node:
    """One call: `outputs = op(**args)`."""

    target: Any
    """Which operator it is: one of torch's, whatever the overload, or a function of ours."""
    op: Callable[..., Any]
    args: dict[str, Any]
    outputs: list[Value | None]
    view: bool = False
    """Its output shares the memory of `args["self"]`."""
    pointwise: bool = False
    random: bool = False
    """It draws random numbers, and so runs on the whole batch."""
    pauses: bool = False
    """It is a graph break: the user's code gets its inputs, and later nodes wait for that."""
    scratch: int = 0
    """Bytes of tensors that `op` makes for itself, and that are neither inputs nor outputs."""
    place: str = ""
    """The file and line in the user's code that made the call."""
    position: int | None = None
    """Where that call is on the tape, unless a pass has added this node."""

    @property
    def name(self) -> str:
        return name_of(self.target)

    @property
    def inputs(self) -> list[Value]:
        values = []
        for arg in self.args.values():  # Planning spends much of its time here.
            if type(arg) is Value:
                values.append(arg)
            elif type(arg) in _LISTS:
                values += values_in(arg)
        return values

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0] or self.results[0]


_fields_of_node = attrgetter(*(item.name for item in fields(Node)))


def values_in(arg: Any) -> Sequence[Value]:
    if type(arg) in _LISTS:
        return [item for item in arg if type(item) is Value]
    return (arg,) if type(arg) is Value else ()


def map_values(function: Callable[[Value], Value], arg: Any) -> Any:
    if type(arg) in _LISTS and Value in map(type, arg):
        return [function(item) if type(item) is Value else item for item in arg]
    return function(arg) if type(arg) is Value else arg


@cache
def name_of(target: Any) -> str:
    """Return an operator's name for people to read, such as `add_`."""
    if not private.is_operator(target):
        return str(target.__name__)
    return str(getattr(target, "overloadpacket", target)).removeprefix("aten.")


@cache
def target_of(op: OpOverload) -> Any:
    """Return the operator whose rules apply: `add` for `add_`. An `out` overload has its own."""
    written = private.written_arguments(op)
    if written == ["out"]:
        return op
    name = op.overloadpacket.__name__.removesuffix("_")
    return getattr(aten, name, op.overloadpacket) if written else op.overloadpacket


def make_node(
    op: Callable[..., Any], args: dict[str, Any], outputs: Iterable[Value | None]
) -> Node:
    """Return a node for `op`, with new values shaped like `outputs`."""
    node = Node(op, op, args, [value and value.like() for value in outputs])
    if isinstance(op, OpOverload):
        node.target, node.view = target_of(op), op.is_view
        node.pointwise = torch.Tag.pointwise in op.tags
    for value in node.results:
        value.node = node
    return node


def node_of_call(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Iterable[Tensor]
) -> Node:
    """Describe a call that a dispatch mode has seen as a node, for the cost model."""
    named = private.named_arguments(op, args, kwargs)
    # A node and its values are a cycle, which would keep a tensor in it until the next collection.
    values = {key: _described(arg) for key, arg in named.items()}
    return make_node(op, values, map(Value.of, results))


def _described(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [_described(item) for item in arg]
    return Value.of(arg) if is_strided(arg) else arg


def is_strided(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.layout == torch.strided and not arg.is_nested


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    """The batch, and whatever else holds a row for each sample."""
    model_inputs: list[Value] = field(default_factory=list)
    """The inputs that the model is called with."""
    captured: list[Value] = field(default_factory=list)
    """The other tensors that it reads: weights, buffers and constants."""
    outputs: list[Value] = field(default_factory=list)
    on_host: frozenset[Value] = frozenset()
    """These of the tensors that it reads are offloaded."""
    to_host: frozenset[int] = frozenset()
    """The outputs in these places are the gradients of offloaded weights."""

    def add(self, op: Callable[..., Any], outputs: Iterable[Value | None], /, **args: Any) -> Node:
        self.nodes.append(make_node(op, args, outputs))
        return self.nodes[-1]

    def call(self, op: Callable[..., Any], output: Value, /, **args: Any) -> Value:
        return self.add(op, [output], **args).output

    def copy(self) -> Graph:
        """Return a graph with new nodes and results, which shares this one's inputs."""
        copies: dict[Value, Value] = {}

        def copy_of(value: Value) -> Value:
            return copies.get(value, value)

        nodes = []
        for old in self.nodes:
            node = Node(*_fields_of_node(old))
            node.args = {key: map_values(copy_of, arg) for key, arg in old.args.items()}
            node.outputs = [value and value.like() for value in old.outputs]
            for value, copy in zip(old.results, node.results, strict=True):
                copies[value], copy.node = copy, node
            nodes.append(node)
        outputs = list(map(copy_of, self.outputs))
        return replace(self, nodes=nodes, outputs=outputs)

    def drop_unused(self) -> None:
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if node.pauses or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        self.nodes = kept[::-1]
