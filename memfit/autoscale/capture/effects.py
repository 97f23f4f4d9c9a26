"""Makes operators with side effects into nodes without."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.errors import UntraceableError
from memfit.autoscale.ir.graph import Graph, Node, aten
from memfit.autoscale.ops.spec import Outputs, spec_of

_COMPARISONS = {
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not),
}


def make_functional(node: Node, written: str) -> None:
    """Have it leave alone the argument that it would write to."""
    op: Any = node.op

    def on_copy(**args: Any) -> Any:
        return op(**args | {written: args[written].clone()})

    node.op = on_copy
    if written == "out":
        if node.output.shape != node.args["out"].shape:
            raise UntraceableError(f"{node.name} resizes its out argument")
        return
    twin = private.out_of_place_twin(op)
    node.pointwise |= twin is not None and torch.Tag.pointwise in twin.tags
    # An in-place result keeps its dtype, where the twin might promote it or return a boolean.
    floating = node.output.dtype.is_floating_point and node.target not in _COMPARISONS
    same_dtype = floating and all(value.dtype == node.output.dtype for value in node.inputs)
    if twin is not None and node.pointwise and same_dtype:
        node.op = twin


def draws_random_numbers(op: private.OpOverload, args: dict[str, Any]) -> bool:
    switched_off = args.get("dropout_p") == 0 or args.get("train") is False
    return torch.Tag.nondeterministic_seeded in op.tags and not switched_off


def add_draw(graph: Graph, node: Node, op: private.OpOverload, tensors: dict[str, Any]) -> Outputs:
    """Draws stay whole and in order. Where possible they are cut loose from the activations."""
    if node.target is aten.native_dropout:
        x, p = node.args["input"], node.args["p"]
        mask = graph.add(_on_blank(op, tensors["input"], 1), node.outputs[1:], p=p, train=True)
        # Only this very kernel draws the plain step's mask, and it needs an input and an output.
        mask.target, mask.random, mask.scratch = node.target, True, 2 * x.nbytes
        apply, scale = aten.native_dropout_backward.default, 1 / (1 - p) if p < 1 else 0.0
        return [graph.call(apply, x, grad_output=x, mask=mask.output, scale=scale), mask.output]
    in_place = "self" in private.written_arguments(op)
    if in_place or node.name.endswith("_like"):
        like = node.args.pop("self")
        node.op, node.scratch = _on_blank(op, tensors["self"]), 0 if in_place else like.nbytes
    node.random = True
    return spec_of(node).lower(graph, node)


def _on_blank(
    op: Callable[..., Any], like: Tensor, output: int | None = None
) -> Callable[..., Any]:
    """A random operator applied to fresh memory, laid out like `like` so that it draws the same."""
    size, stride, dtype, device = like.shape, like.stride(), like.dtype, like.device

    def call(**args: Any) -> Any:
        drawn = op(torch.empty_strided(size, stride, dtype=dtype, device=device), **args)
        return drawn if output is None else drawn[output]

    return call
