"""The record of what the compiler knows about an operator, and the registry of those records."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from memfit.autoscale.ir.graph import Graph, Node, Value, aten
from memfit.autoscale.ops import rules, workspace

Outputs = list[Value | None]


class Layout(Enum):
    """How an operator takes channels-last feature maps."""

    GAINS = auto()
    """It runs faster on them."""
    KEEPS = auto()
    KEEPS_IF_DENSE = auto()
    """It keeps the layout, but is slow on a slice of channels."""
    ELEMENTWISE = auto()
    REDUCES = auto()


def unchanged(graph: Graph, node: Node) -> Outputs:
    graph.nodes.append(node)
    return node.outputs


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """The defaults are safe for any operator: it runs whole, in the layout it was traced with."""

    lower: Callable[[Graph, Node], Outputs] = unchanged
    """This appends the node, or operators that split better, and returns its outputs' values."""
    hidden_writes: tuple[str, ...] = ()
    """It writes to these arguments, unknown to its schema. `lower` returns their new values too."""
    takes_any_numbers: bool = False
    """No rule depends on its scalar arguments, so they may change without a new plan."""
    makes_blank: bool = False
    """Its result is a constant, which code often goes on to fill."""

    splits: rules.SplitRule = rules.whole
    bands: rules.SplitRule = rules.whole
    """These are further ways to cut one sample into bands of rows. `splits` are tried too."""
    tiles: rules.SplitRule = rules.whole
    """These are further ways to cut one sample into tiles, which have no halo."""
    lower_for_bands: Callable[[Graph, Node], Outputs] = unchanged
    takes_any_strides: bool = False
    """A piece with gaps need not be made dense for it."""
    layout: Layout | None = None
    has_channels_last_kernel: Callable[[Node], bool] = lambda node: True

    joins: bool = False
    """Its arguments are lists with an item for each layer, so several calls can become one."""

    flops: Callable[[Node], int] = lambda node: 0
    launches: int = 1
    cpu_slowness: float | Callable[[Node], float] = 1
    """It moves its bytes so many times slower than a plain copy does."""
    moves_bytes: bool = True
    is_convolution: bool = False
    """A convolution's workspace is measured on each GPU, and a CPU caches a kernel per shape."""
    chunked_rows: Callable[[Node], int] | None = None
    """This counts its sequences, of which it takes as many at a time as its `chunk` says."""

    cpu_workspace: workspace.Rule = workspace.nothing
    gpu_workspace: workspace.Rule = workspace.unknown


_UNKNOWN = OpSpec()
_VIEW = OpSpec(takes_any_strides=True, gpu_workspace=workspace.nothing, moves_bytes=False)
_POINTWISE = OpSpec(
    takes_any_numbers=True,
    takes_any_strides=True,
    splits=rules.elementwise,
    layout=Layout.ELEMENTWISE,
    cpu_workspace=workspace.promoted,
    gpu_workspace=workspace.nothing,
)
_SPECS: dict[Any, dict[str, Any]] = {}


def define(*operators: str | Callable[..., Any], **facts: Any) -> None:
    """Set fields of the `OpSpec` of memfit's functions, or of torch's operators.

    Torch's are named in a string, where `gelu*` stands for `gelu` and `gelu_backward`.
    """
    for target in (t for listed in operators for t in _targets(listed)):
        _SPECS[target] = _SPECS.get(target, {}) | facts
    _spec.cache_clear()


def _targets(listed: str | Callable[..., Any]) -> Iterable[Any]:
    if not isinstance(listed, str):
        return [listed]
    names = (name.replace("*", end) for name in listed.split() for end in ("", "_backward"))
    return [getattr(aten, name) for name in dict.fromkeys(names)]


def is_defined(target: Any) -> bool:
    return target in _SPECS


def hidden_writes(target: Any) -> tuple[str, ...]:
    return _spec(target, False, False).hidden_writes


def spec_of(node: Node) -> OpSpec:
    """Return the defaults that the operator's tags imply, with what `define` has set on top."""
    return _spec(node.target, node.pointwise, node.view)


@cache
def _spec(target: Any, pointwise: bool, view: bool) -> OpSpec:
    base = _POINTWISE if pointwise else _VIEW if view else _UNKNOWN
    return replace(base, **_SPECS.get(target, {}))
