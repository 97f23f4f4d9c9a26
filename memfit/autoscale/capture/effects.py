"""Turns operators with side effects into nodes without any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.capture.shadow import Meta
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.ir.graph import Graph, Node, Value, aten, name_of
from memfit.autoscale.ops.spec import Outputs, spec_of
from memfit.autoscale.state.random_state import drawing_from

_COMPARISONS = {
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not),
}


def make_functional(node: Node, written: str) -> None:
    """Make a node return a new tensor, and leave its `written` argument unchanged."""
    op: Any = node.op

    def on_copy(**args: Any) -> Any:
        return op(**args | {written: args[written].clone()})

    node.op = on_copy
    if written == "out":
        return
    variant = private.out_of_place_twin(op)
    node.pointwise |= variant is not None and torch.Tag.pointwise in variant.tags
    # An in-place result keeps its dtype, which the out-of-place variant might change.
    floating = node.output.dtype.is_floating_point and node.target not in _COMPARISONS
    same_dtype = floating and all(value.dtype == node.output.dtype for value in node.inputs)
    if variant is not None and node.pointwise and same_dtype:
        node.op = variant


def draws_random_numbers(op: private.OpOverload, args: dict[str, Any]) -> bool:
    switched_off = args.get("dropout_p") == 0 or args.get("train") is False
    return torch.Tag.nondeterministic_seeded in op.tags and not switched_off


def draws_blindly(op: private.OpOverload, args: dict[str, Any], operands: int) -> bool:
    """Say whether shapes alone decide how far a call moves its generator, whatever the values."""
    if not operands or op is aten.native_dropout.default or "dropout_p" in args:
        return True
    return operands == 1 and (_overwrites(op) or name_of(op).endswith("_like"))


def _overwrites(op: private.OpOverload) -> bool:
    return "self" in private.written_arguments(op)


def add_draw(graph: Graph, node: Node, op: Any, first: Meta | None, state: Value) -> Outputs:
    """Add a random call that starts from its own `state`, and if possible reads no activation.

    `first` is the operator's first tensor.
    """
    device = node.output.device
    if first and node.target is aten.native_dropout:
        x, p = node.args["input"], node.args["p"]
        draw = _from_state(_on_blank(op, first, 1), device)
        mask = graph.add(draw, node.outputs[1:], p=p, train=True, state=state)
        # Only this very kernel draws the plain step's mask, and it needs an input and an output.
        mask.target, mask.random, mask.scratch = node.target, True, 2 * x.nbytes
        apply, scale = aten.native_dropout_backward.default, 1 / (1 - p) if p < 1 else 0.0
        return [graph.call(apply, x, grad_output=x, mask=mask.output, scale=scale), mask.output]
    if first and "dropout_p" not in node.args:
        like = node.args.pop("self")
        node.op, node.scratch = _on_blank(op, first), 0 if _overwrites(op) else like.nbytes
    node.op, node.args["state"], node.random = _from_state(node.op, device), state, True
    return spec_of(node).lower(graph, node)


def _from_state(op: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def call(state: Tensor, **args: Any) -> Any:
        with drawing_from(state, device):
            return op(**args)

    return call


def _on_blank(op: Callable[..., Any], like: Meta, output: int | None = None) -> Callable[..., Any]:
    """Apply a random operator to new memory with the layout of `like`, so that it draws alike."""

    def call(**args: Any) -> Any:
        drawn = op(like.empty(), **args)
        return drawn if output is None else drawn[output]

    return call
