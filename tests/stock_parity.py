"""Compares two steps of a stock model with its plain ones, in float64."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from memfit import Autoscaler, plan_of, wrap
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import plain_mappings
from memfit.autoscale.state.step import Step, device_of, own_loss
from tests.stock import Batch, Stock

EXACT = 1e-9
_CPU = torch.device("cpu")


@contextmanager
def _in_float64() -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def plain_step(stock: Stock, model: nn.Module, batch: Batch) -> Tensor:
    step = Step(model, stock.loss_fn or own_loss, device_of(model, batch), None, False)
    loss, _ = step.loss(step.forward(plain_mappings(batch[0])), batch[1])
    loss.backward()
    return loss.detach()


def _state(loss: Tensor, model: nn.Module) -> list[Tensor]:
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    buffers = [buffer.flatten().double() for buffer in model.buffers()]
    model.zero_grad()
    parts = [loss], gradients, [torch.ones(1), *buffers], [torch.get_rng_state().double()]
    return [torch.cat([tensor.flatten().cpu() for tensor in part]) for part in parts]


def parity(
    stock: Stock, tiny: bool, device: torch.device = _CPU, wraps: bool = False, **options: Any
) -> tuple[float, Plan]:
    """The largest relative error in the loss, the gradient, the buffers or the generator."""
    with _in_float64():
        torch.manual_seed(0)
        model = stock.build(stock.small_side, tiny).train().to(device)
        twin, errors = copy.deepcopy(model), []
        auto = Autoscaler(model, stock.loss_fn, **options)
        step = auto.backward
        if wraps:
            step = lambda *batch: plain_step(stock, wrapped, batch)  # noqa: E731
            wrapped = wrap(model, **options)
        for seed in (1, 2):
            torch.manual_seed(seed)
            expected = _state(plain_step(stock, twin, stock.data(3, stock.small_side)), twin)
            torch.manual_seed(seed)
            actual = _state(step(*stock.data(3, stock.small_side)), model)
            pairs = zip(actual, expected, strict=True)
            errors += [float((a - b).norm() / b.norm()) for a, b in pairs]
    return max(errors), plan_of(model) if wraps else auto.plan
