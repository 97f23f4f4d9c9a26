"""Checks a finished step, and makes it visible in one go."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.host_tensor import placed_like
from memfit.autoscale.state.step import Outcome


def _real_numbers(tensor: Tensor) -> Tensor:
    dense = tensor.coalesce().values() if tensor.is_sparse else tensor.data
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def _by_kind(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Return the tensors that could hold a NaN, in groups of one device and dtype."""
    groups = defaultdict(list)
    for tensor in map(_real_numbers, tensors):
        if tensor.is_floating_point() and tensor.numel():
            groups[tensor.device, tensor.dtype].append(tensor)
    return list(groups.values())


def _finite(tensors: list[Tensor]) -> Tensor:
    """Return a flag for each tensor."""
    return torch.stack(private.norms(tensors, math.inf)).isfinite()


def _buffer_faults(pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Only what has become non-finite counts: attention masks hold infinities by design."""
    comparable = [
        (old, new)
        if (old.device, old.dtype, old.shape) == (new.device, new.dtype, new.shape)
        else (torch.zeros_like(new), new)
        for old, new in pairs
    ]
    before = _by_kind([old for old, _ in comparable])
    after = _by_kind([new for _, new in comparable])
    return [(_finite(old) & ~_finite(new)).any() for old, new in zip(before, after, strict=True)]


def _unscale(gradients: list[Tensor], scale: float) -> Tensor:
    """Divide a group by `scale`, in place. Returns a flag that is set if any is not finite."""
    is_fused = private.has_kernel("_amp_foreach_non_finite_check_and_unscale_", gradients[0].device)
    if is_fused and gradients[0].dtype != torch.bfloat16:  # GPUs lack the fused kernel for bf16.
        return private.unscale_and_check(gradients, scale)
    if scale != 1:
        for gradient in gradients:
            gradient.div_(scale)
    return ~_finite(gradients).all()


def _read(numbers: list[Tensor]) -> list[float]:
    """Read the scalars, with one wait for each device."""
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        places[number.device].append(place)
    values: dict[int, float] = {}
    for group in places.values():
        together = torch.stack([numbers[place].reshape(()) for place in group])
        values.update(zip(group, together.tolist(), strict=True))
    return [values[place] for place in range(len(numbers))]


def _own_gradients(outcome: Outcome) -> list[Tensor]:
    """Return the gradients, each in memory of its own and laid out as its leaf is."""
    seen = set()
    for index, (leaf, gradient) in enumerate(outcome.gradients):
        gradient = placed_like(leaf, gradient)
        if gradient.is_sparse:
            gradient = gradient.coalesce()
        elif gradient.stride() != leaf.stride() or private.storage_key(gradient) in seen:
            gradient = torch.empty_like(leaf).copy_(gradient)
        else:
            seen.add(private.storage_key(gradient))
        outcome.gradients[index] = leaf, gradient
    return [gradient for _, gradient in outcome.gradients]


def make_ready(outcome: Outcome, scale: float, buffers: list[tuple[Tensor, Tensor]]) -> None:
    """Unscale and check the step, and do all else that could still run out of memory.

    This is the one place where the host waits for the device.

    Args:
        buffers: Each buffer's contents before the step, and the buffer.
    """
    written = {buffer.data_ptr(): new for buffer, new in outcome.writes}
    in_buffers = _buffer_faults([(old, written.get(new.data_ptr(), new)) for old, new in buffers])
    in_gradients = [_unscale(group, scale) for group in _by_kind(_own_gradients(outcome))]
    hooked = [leaf for leaf, _ in outcome.gradients if private.has_gradient_hooks(leaf)]
    outcome.fresh_gradients = [(w, torch.zeros_like(w)) for w in hooked if w.grad is None]
    outcome.loss_value, *faults = _read([outcome.result[0], *in_buffers, *in_gradients])
    in_forward = faults[: len(in_buffers)]
    outcome.forward_is_finite = math.isfinite(outcome.loss_value) and not any(in_forward)
    outcome.is_finite = outcome.forward_is_finite and not any(faults)


def commit(outcome: Outcome) -> None:
    """Add the gradients to `.grad` and write the buffers."""
    for leaf, zeros in outcome.fresh_gradients:
        leaf.grad = zeros
    through_autograd = []
    for leaf, gradient in outcome.gradients:
        if leaf.grad_fn or private.has_gradient_hooks(leaf):
            through_autograd.append((leaf, gradient))
        elif leaf.grad is None:
            leaf.grad = gradient
        else:
            leaf.grad.add_(gradient)
    if through_autograd:
        tensors, gradients = zip(*through_autograd, strict=True)
        torch.autograd.backward(tensors, gradients)
    with torch.no_grad():
        private.copy_all(
            [buffer for buffer, _ in outcome.writes], [new for _, new in outcome.writes]
        )
