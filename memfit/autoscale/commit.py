"""Checks a finished step, and makes it visible in one go."""

from collections import defaultdict

import torch
from torch import Tensor

from memfit.autoscale.step import Outcome
from memfit.autoscale.torch_private import copy_all, unscale_and_check


def _all_finite(tensors: list[Tensor], scale: float = 1.0) -> bool:
    """Also divides the tensors by `scale`, in place."""
    by_device = defaultdict(list)
    for tensor in tensors:
        dense = tensor.coalesce().values() if tensor.is_sparse else tensor.data
        dense = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        if dense.is_floating_point():
            by_device[dense.device].append(dense)
    return all([unscale_and_check(group, scale) for group in by_device.values()])  # noqa: C419


def _own_gradients(outcome: Outcome) -> list[Tensor]:
    """The outcome's gradients, each made dense and given memory of its own if it lacks that."""
    seen = set()
    for index, (leaf, gradient) in enumerate(outcome.gradients):
        if gradient.is_sparse:
            gradient = gradient.coalesce()
        elif 0 in gradient.stride() or gradient.untyped_storage().data_ptr() in seen:
            gradient = gradient.clone()
        else:
            seen.add(gradient.untyped_storage().data_ptr())
        outcome.gradients[index] = leaf, gradient
    return [gradient for _, gradient in outcome.gradients]


def make_ready(outcome: Outcome, scale: float, buffers: list[tuple[Tensor, Tensor]]) -> None:
    """Unscale and check the step, and do all else that could still run out of memory.

    Args:
        buffers: Each buffer's contents before the step, and the buffer.
    """
    written = dict(outcome.writes)
    pairs = [(old, written.get(new, new)) for old, new in buffers]
    # Some buffers, such as attention masks, hold infinities by design.
    buffers_are_finite = _all_finite([new for _, new in pairs]) or all(
        _all_finite([new]) or not _all_finite([old]) for old, new in pairs
    )
    outcome.forward_is_finite = buffers_are_finite and _all_finite([outcome.result[0]])
    outcome.is_finite = outcome.forward_is_finite and _all_finite(_own_gradients(outcome), scale)
    if not outcome.hooks_ran:
        waiting = dict.fromkeys(leaf for leaf, _ in outcome.gradients if leaf.grad is None)
        outcome.fresh_gradients = [(leaf, torch.zeros_like(leaf)) for leaf in waiting]


def commit(outcome: Outcome, upstream: dict[Tensor, Tensor]) -> None:
    """Add the gradients to `.grad` and write the buffers.

    Args:
        upstream: For each stand-in among the leaves, the caller's tensor, into whose own graph
            the backward pass goes on.
    """
    for leaf, zeros in outcome.fresh_gradients:
        leaf.grad = zeros
    through_autograd = []
    for leaf, gradient in outcome.gradients:
        if leaf in upstream or not outcome.hooks_ran:
            through_autograd.append((upstream.get(leaf, leaf), gradient))
        elif leaf.grad is None:
            leaf.grad = gradient
        else:
            leaf.grad.add_(gradient)
    if through_autograd:
        tensors, gradients = zip(*through_autograd, strict=True)
        torch.autograd.backward(tensors, gradients)
    with torch.no_grad():
        copy_all([buffer for buffer, _ in outcome.writes], [new for _, new in outcome.writes])
