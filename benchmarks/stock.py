"""Reports the saving and the gradient error of stock models from five libraries."""

import torch

from benchmarks.devices import device_named
from benchmarks.gauge import FOR_MEMORY, bytes_of, gauge_for
from benchmarks.measure import in_fresh_process
from benchmarks.session import Session
from memfit import Autoscaler
from tests.stock import STOCK
from tests.stock_parity import EXACT, parity, plain_step

_TARGETS = {
    "transformers SegFormer-B0": (16, 12),
    "transformers UperNet, Swin-T": (8, 6),
    "MONAI DynUNet, deep supervision": (8, 10),
    "transformers Mask2Former, Swin-T": (4, 3),
    "torchvision Mask R-CNN": (8, 3),
    "torchvision Keypoint R-CNN": (8, 3),
}
"""Each has a batch size, and the number of times less memory that it must take."""


def predicted(session: Session) -> None:
    """Each model must be split and exact. The saving is its smallest plan's, for a batch of 8."""
    session.columns = {"Model": "", "Side": "", "Route": "", "Plain, MB": ",.0f"}
    session.columns |= {"Times less": ".1f", "Error": ".0e"}
    device = device_named(session.device)
    for name, stock in session.chosen(STOCK):
        error, _ = parity(stock, False, device, micro_batch=2, checkpointing=True)
        model = stock.build(stock.side, False).train().to(device)
        plan = Autoscaler(model, stock.loss_fn, budget="min").prepare(*stock.data(8, stock.side))
        in_part = any("runs eagerly" in note for note in plan.notes)
        staged = plan.micro_batch < plan.batch_size
        route = "unsplit" if not staged else "staged in part" if in_part else "staged"
        sizes = plan.plain_peak_bytes / 1e6, plan.plain_peak_bytes / plan.peak_bytes
        session.add(name, stock.side, route, *sizes, error, meets_target=staged and error < EXACT)


def measured(session: Session) -> None:
    session.columns = dict.fromkeys(("Model", "Batch and side", "Plain, MB", "memfit"), ",.0f")
    session.columns["Times less"] = ".1f"
    for name, (size, target) in session.chosen(_TARGETS):
        plain = in_fresh_process(FOR_MEMORY, _peak, name, None)
        peak = in_fresh_process(FOR_MEMORY, _peak, name, plain // target)
        row = name, f"{size} × {STOCK[name].side}", plain / 1e6, peak / 1e6, plain / peak
        session.add(*row, meets_target=plain / peak >= target)


def _peak(name: str, budget: int | None) -> int:
    """Return the peak over planning and three steps."""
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
            plain_step(stock, model, batch)
    return gauge.peak()
