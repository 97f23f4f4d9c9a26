"""Reports the saving and the gradient error of stock models from five libraries."""

import torch

from benchmarks.devices import device_named
from benchmarks.gauge import FOR_MEMORY, bytes_of, gauge_for
from benchmarks.measure import in_fresh_process
from benchmarks.session import Session
from memfit import Autoscaler, BudgetError
from tests.stock import STOCK
from tests.stock_parity import EXACT, parity, plain_step

_TRANSFORMERS = "UperNet", "DPT", "BEiT", "ViTPose", "DETR", "BERT", "ViT-B", "timm Swin", "DeiT"
_TARGETS = {
    "transformers SegFormer-B0": (16, 12),
    **{name: (8, 10) for name in STOCK if any(part in name for part in _TRANSFORMERS)},
    "MONAI DynUNet, deep supervision": (8, 10),
    "transformers Mask2Former, Swin-T": (4, 8),
    "torchvision Mask R-CNN": (8, 8),
    "torchvision Keypoint R-CNN": (8, 8),
}
"""Each has a batch size, and the number of times less memory that it must take."""
_AIM = 0.9
"""The budget is this share of the target, since the planner's own objects count here too."""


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
    """A model lies in memory whole until its first step offloads it, so later steps stand apart."""
    sizes = "Model", "Batch and side", "Plain, MB", "memfit", "After the first step"
    session.columns = dict.fromkeys(sizes, ",.0f") | {"Times less": ".1f"}
    for name, (size, target) in session.chosen(_TARGETS):
        (plain,) = in_fresh_process(FOR_MEMORY, _peaks, name, None)
        peaks = in_fresh_process(FOR_MEMORY, _peaks, name, int(_AIM * plain / target))
        row = (
            name,
            f"{size} × {STOCK[name].side}",
            plain / 1e6,
            max(peaks) / 1e6,
            max(peaks[1:]) / 1e6,
        )
        savings = [plain / max(peaks), plain / max(peaks[1:])]
        session.add(*row, savings, meets_target=savings[0] >= target)


def _peaks(name: str, budget: int | None) -> list[int]:
    """Return the peak of one plain step, or of each of two in the budget, with their planning."""
    stock, size = STOCK[name], _TARGETS[name][0]
    torch.manual_seed(0)
    model = stock.build(stock.side, False).train()
    warming = stock.data(2, stock.small_side)
    tiny = stock.build(stock.small_side, True).train()
    Autoscaler(tiny, stock.loss_fn, micro_batch=1).backward(*warming)
    del tiny
    batches, peaks = [stock.data(size, stock.side) for _ in range(2 if budget else 1)], []
    auto = Autoscaler(model, stock.loss_fn, budget=budget or "auto")
    gauge = gauge_for("cpu")
    gauge.start(held=bytes_of(model))
    for batch in batches:
        model.zero_grad()
        try:
            auto.backward(*batch) if budget else plain_step(stock, model, batch)
        except BudgetError as error:  # The row then shows how far it does get.
            auto = Autoscaler(model, stock.loss_fn, budget=int(1.02 * error.minimum_bytes))
            auto.backward(*batch)
        peaks.append(gauge.peak())
        gauge.reset_peak()
    return peaks
