"""One record for each operator, of all that the compiler knows about it."""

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
    """A slice would send it down a slow path."""
    ELEMENTWISE = auto()
    REDUCES = auto()


def unchanged(graph: Graph, node: Node) -> Outputs:
    graph.nodes.append(node)
    return node.outputs


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    """The defaults are safe for any operator: it runs whole, in the layout it was traced with."""

    lower: Callable[[Graph, Node], Outputs] = unchanged
    """Appends the node, or operators that split better, and returns the values of its outputs."""
    hidden_writes: tuple[str, ...] = ()
    """Arguments that it writes to, unknown to its schema. `lower` appends their new contents."""
    takes_any_numbers: bool = False
    """Nothing here depends on its scalar arguments, which may thus change from step to step."""
    makes_blank: bool = False
    """Its result is a constant, which code often goes on to fill."""

    splits: rules.SplitRule = rules.whole
    bands: rules.SplitRule = rules.whole
    """Further ways to cut one sample into rows. `splits` are tried for that too."""
    lower_for_bands: Callable[[Graph, Node], Outputs] = unchanged
    takes_any_strides: bool = False
    """A piece with gaps need not be made dense for it."""
    layout: Layout | None = None
    has_channels_last_kernel: Callable[[Node], bool] = lambda node: True

    joins: bool = False
    """Every argument is a list, and each item of those has outputs of its own, in turn."""

    flops: Callable[[Node], int] = lambda node: 0
    launches: int = 1
    cpu_slowness: float | Callable[[Node], float] = 1
    """How many times slower than a plain copy it moves its bytes."""
    moves_bytes: bool = True
    is_convolution: bool = False
    """Then its workspace is the device's own, and a CPU caches a kernel for each shape."""
    chunked_rows: Callable[[Node], int] | None = None
    """The rows that it works through, as many at a time as its argument `chunk` says."""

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
    """Add facts about functions of ours, or about torch's operators.

    Those are listed in a string, where a star stands for an operator and its backward.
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
    """What torch's tags say of it, with what has been defined on top."""
    return _spec(node.target, node.pointwise, node.view)


@cache
def _spec(target: Any, pointwise: bool, view: bool) -> OpSpec:
    base = _POINTWISE if pointwise else _VIEW if view else _UNKNOWN
    return replace(base, **_SPECS.get(target, {}))
