"""Stock models from five libraries: their route, their saving and their gradient error.

The saving is the smallest plan's, as predicted for a batch of 8. The error is that of two steps in
float64 on 3 small inputs, 2 at a time. With `--targets`, memory is measured instead.
It fails if a model is inexact or unsplit, or misses its target.
"""

import argparse
import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.devices import device_named
from benchmarks.gauge import FOR_MEMORY, bytes_of, gauge_for
from benchmarks.measure import in_fresh_process
from benchmarks.stock import STOCK, Batch, Stock
from memfit import Autoscaler, plan_of, wrap
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import plain_mappings
from memfit.autoscale.state.step import Step, device_of, own_loss

EXACT = 1e-9
_TARGETS = {
    "transformers SegFormer-B0": (16, 12),
    "transformers UperNet, Swin-T": (8, 6),
    "MONAI DynUNet, deep supervision": (8, 10),
    "transformers Mask2Former, Swin-T": (4, 3),
    "torchvision Mask R-CNN": (8, 3),
    "torchvision Keypoint R-CNN": (8, 3),
}
"""A batch size, and how many times less memory it is to take."""
_CPU = torch.device("cpu")


@contextmanager
def _in_float64() -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _plain_step(stock: Stock, model: nn.Module, batch: Batch) -> Tensor:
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
            step = lambda *batch: _plain_step(stock, wrapped, batch)  # noqa: E731
            wrapped = wrap(model, **options)
        for seed in (1, 2):
            torch.manual_seed(seed)
            expected = _state(_plain_step(stock, twin, stock.data(3, stock.small_side)), twin)
            torch.manual_seed(seed)
            actual = _state(step(*stock.data(3, stock.small_side)), model)
            pairs = zip(actual, expected, strict=True)
            errors += [float((a - b).norm() / b.norm()) for a, b in pairs]
    return max(errors), plan_of(model) if wraps else auto.plan


def _row(name: str) -> tuple[str, bool]:
    stock = STOCK[name]
    error, _ = parity(stock, tiny=False, micro_batch=2, checkpointing=True)
    auto = Autoscaler(stock.build(stock.side, False).train(), stock.loss_fn, budget="min")
    plan = auto.prepare(*stock.data(8, stock.side))
    in_part = any("runs eagerly" in note for note in plan.notes)
    staged = plan.micro_batch < plan.batch_size
    route = "unsplit" if not staged else "staged in part" if in_part else "staged"
    saving = plan.plain_peak_bytes / plan.peak_bytes
    for note in plan.notes:
        print(f"{name}: {note}", file=sys.stderr)
    cells = name, stock.side, route, f"{plan.plain_peak_bytes / 1e6:,.0f}", f"{saving:.1f}"
    return f"| {' | '.join(map(str, cells))} | {error:.0e} |", staged and error < EXACT


def _device_row(name: str, device: torch.device) -> tuple[str, bool]:
    results = [parity(STOCK[name], True, device, wraps, micro_batch=2) for wraps in (False, True)]
    row = " | ".join([name, *(f"{error:.0e}" for error, _ in results)])
    return f"| {row} |", all(error < EXACT and plan.micro_batch == 2 for error, plan in results)


def _measured(name: str, budget: int | None) -> int:
    """The peak over planning and three steps."""
    stock, size = STOCK[name], _TARGETS[name][0]
    torch.manual_seed(0)
    model = stock.build(stock.side, False).train()
    warming = stock.data(2, stock.small_side)
    Autoscaler(stock.build(stock.small_side, True).train(), stock.loss_fn, budget="min").backward(
        *warming
    )
    batches = [stock.data(size, stock.side) for _ in range(3)]
    auto = Autoscaler(model, stock.loss_fn, budget=budget or "auto")
    gauge = gauge_for("cpu")
    gauge.start(held=bytes_of(model))
    for batch in batches:
        model.zero_grad()
        if budget:
            auto.backward(*batch)
        else:
            _plain_step(stock, model, batch)
    return gauge.peak()


def _target_row(name: str) -> tuple[str, bool]:
    size, target = _TARGETS[name]
    plain = in_fresh_process(FOR_MEMORY, _measured, name, None)
    peak = in_fresh_process(FOR_MEMORY, _measured, name, plain // target)
    cells = f"{plain / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{plain / peak:.1f}", target
    row = name, f"{size} × {STOCK[name].side}", *cells
    return f"| {' | '.join(map(str, row))} |", plain / peak >= target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the models' names")
    parser.add_argument("--device", help="check narrow versions for parity there, and no more")
    args = parser.parse_args()
    if args.targets:
        print("| Model | Batch and side | Plain, MB | memfit | Times less | Target |")
    elif args.device:
        print("| Model | Error with Autoscaler | With wrap |")
    else:
        print("| Model | Side | Route | Plain, MB | Times less | Error |")
    print("|---" * (3 if args.device else 6) + "|")
    row_of = _target_row if args.targets else _row
    row_of = partial(_device_row, device=device_named(args.device)) if args.device else row_of
    failed = []
    for name in _TARGETS if args.targets else STOCK:
        if any(part in name for part in args.only):
            row, passed = row_of(name)
            print(row, flush=True)
            failed += [] if passed else [name]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
