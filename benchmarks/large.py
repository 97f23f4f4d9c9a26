"""Plans and measures the models whose weights, attention or masks exceed a small GPU."""

import time
from functools import partial

import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional as F

import memfit
from benchmarks.devices import device_named
from benchmarks.gauge import FOR_MEMORY, gauge_for
from benchmarks.measure import in_fresh_process
from benchmarks.session import Session
from memfit.autoscale.plan import Plan


class Sam(nn.Module):
    """It is prompted with a box for each image."""

    loss = staticmethod(F.binary_cross_entropy_with_logits)

    def __init__(self, **sizes: object) -> None:
        super().__init__()
        self.sam = hf.SamModel(hf.SamConfig(vision_config=sizes))

    def forward(self, images: Tensor, boxes: Tensor) -> Tensor:
        return self.sam(images, input_boxes=boxes, multimask_output=False).pred_masks

    @staticmethod
    def batch(size: int) -> tuple[object, Tensor]:
        inputs = torch.randn(size, 3, 1024, 1024), 1024 * torch.rand(size, 1, 4)
        return inputs, torch.rand(size, 1, 1, 256, 256)


class Dino(nn.Module):
    """It has a linear head for 21 classes."""

    loss = staticmethod(F.cross_entropy)

    def __init__(self, **sizes: object) -> None:
        super().__init__()
        self.backbone = hf.Dinov2Model(config := hf.Dinov2Config(image_size=518, **sizes))
        self.head = nn.Conv2d(config.hidden_size, 21, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone(images).last_hidden_state[:, 1:].mT.unflatten(2, (37, 37))
        return F.interpolate(self.head(maps), 518, mode="bilinear")

    @staticmethod
    def batch(size: int) -> tuple[object, Tensor]:
        return torch.randn(size, 3, 518, 518), torch.randint(21, (size, 518, 518))


def _sizes(width: int, layers: int, heads: int) -> dict[str, int]:
    return dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads)


_HUGE = _sizes(1280, 32, 16) | dict(global_attn_indexes=[7, 15, 23, 31], mlp_dim=5120)
_ESTIMATED = {
    "SAM ViT-B, 1024²": (Sam, 4, 2, None),
    "DINOv2-L, 518²": (partial(Dino, **_sizes(1024, 24, 16)), 8, 2, None),
    "SAM ViT-H, 1024²": (partial(Sam, **_HUGE), 4, 4, 1.6),
    "DINOv2-g, 518²": (partial(Dino, **_sizes(1536, 40, 24), use_swiglu_ffn=True), 8, 3, None),
}
"""Each has a batch size, the gigabytes that it must fit, and any limit on its time."""


def estimated(session: Session) -> None:
    session.columns = dict.fromkeys(("Model", "Batch", "Budget, GB"), "")
    session.columns |= dict.fromkeys(("Plain, GB", "On the host", "Transferred"), ".1f")
    session.columns |= {"Time": ".2f", "Planning, s": ".0f"}
    for name, (build, size, gigabytes, most_time) in session.chosen(_ESTIMATED):
        with torch.device("meta"):
            model = build().train()
            batch = model.batch(size)
        options = dict(optimizer=torch.optim.AdamW(model.parameters()), precision="bf16")
        start = time.perf_counter()
        plan = memfit.estimate(
            model, *batch, loss_fn=model.loss, budget=f"{gigabytes}GB", **options
        )
        seconds = time.perf_counter() - start
        sizes = (n / 1e9 for n in (plan.plain_peak_bytes, plan.host_bytes, plan.transferred_bytes))
        met = seconds < 60 and plan.relative_time <= (most_time or plan.relative_time)
        session.add(name, size, gigabytes, *sizes, plan.relative_time, seconds, meets_target=met)


def _step_of_sam(budget: int) -> tuple[Plan, int]:
    device = device_named("sim")
    model = memfit.wrap(Sam().train(), budget=budget).to(device)
    optimizer, batch = torch.optim.AdamW(model.parameters()), Sam.batch(1)
    auto = memfit.Autoscaler(model, model.loss, budget=budget, optimizer=optimizer)
    (gauge := gauge_for("sim")).start()
    auto.backward(*batch)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return auto.plan, gauge.peak()


def _masks_at_full_size(budget: int) -> tuple[Plan, int]:
    """A convolution stands in for the model. The rest is transformers' own code for SAM."""
    model, processor = memfit.wrap(nn.Conv2d(3, 100, 1), budget=budget), hf.SamImageProcessor()
    for size in ((40, 50), (4000, 5000)):
        (gauge := gauge_for("cpu")).start()
        with torch.no_grad():
            logits = model(torch.randn(1, 3, 256, 256))[:, :, None]
        processor.post_process_masks(logits, [size], [(819, 1024)])[0].numpy()
    return memfit.plan_of(model), gauge.peak()


_MEASURED = {
    "SAM ViT-B's step with AdamW, 1 × 1024², on the simulated GPU": (_step_of_sam, 600_000_000),
    "100 masks to 4000 × 5000, which take 2,000 MB, on the CPU": (_masks_at_full_size, 3 * 10**9),
}


def measured(session: Session) -> None:
    session.columns = dict.fromkeys(
        ("Work", "Plain, MB", "Budget", "Predicted", "Measured"), ",.0f"
    )
    for name, (work, budget) in session.chosen(_MEASURED):
        plan, peak = in_fresh_process(FOR_MEMORY, work, budget)
        sizes = (size / 1e6 for size in (plan.plain_peak_bytes, budget, plan.peak_bytes, peak))
        session.add(name, *sizes, meets_target=0.9 * plan.peak_bytes <= peak <= budget)
