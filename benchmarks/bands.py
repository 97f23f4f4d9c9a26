"""Measures steps that are cut inside a sample: one large image, or two volumes."""

import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import measure
from benchmarks.cases import Problem, Stepper, Variant
from benchmarks.session import Session
from memfit.models.sleap_unet import SleapUNet
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork
from memfit.tasks.pages.targets import PageLoss
from memfit.tasks.pose.targets import PoseLoss

_NODES, _ORGANS, _MAPS = 24, 3, 4


@dataclass(frozen=True)
class VolumeProblem(Problem):
    """This is MONAI's residual DynUNet, with Dice and cross-entropy."""

    def build(self) -> nn.Module:
        from monai.networks.nets import DynUNet

        torch.manual_seed(0)
        strides, filters = [1, 2, 2, 2, 2], [32, 64, 128, 256, 320]
        shape = [3] * 5, strides, strides[1:], filters
        return DynUNet(3, 1, _ORGANS, *shape, res_block=True).to(self.device)

    def data(self) -> tuple[Tensor, Tensor]:
        shape = self.batch, 1, *[self.size] * 3
        return torch.randn(shape), torch.randint(_ORGANS, shape)

    def loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        from monai.losses import DiceCELoss

        return DiceCELoss(to_onehot_y=True, softmax=True)(logits, masks)


@dataclass(frozen=True)
class PoseProblem(Problem):
    """This is `pose_single` with 64 filters."""

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return SleapUNet([(_NODES, 4)], 1, 64, 1.5, 64).to(self.device)

    def data(self) -> tuple[Tensor, Tensor]:
        points = torch.rand(self.batch, 1, _NODES, 2) * self.size
        return torch.rand(self.batch, 1, self.size, self.size), points

    def loss(self, logits: Any, points: Tensor) -> Tensor:
        return PoseLoss(4, 2.5, True, [], 4, 1.0, None)(logits, points)


@dataclass(frozen=True)
class PageProblem(Problem):
    """`size` is the page's height."""

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return VGSLNetwork(Spec.parse(DEFAULT_SPEC), _MAPS, 3).to(self.device)

    def data(self) -> tuple[Tensor, Tensor]:
        size = self.size, 1300 * self.size // 1800
        counts = torch.randint(
            17, (self.batch, _MAPS + 1, *Spec.parse(DEFAULT_SPEC).output_size(size))
        )
        counts[:, -1] = 16
        return torch.rand(self.batch, 3, *size), counts.float()

    def loss(self, logits: Tensor, counts: Tensor) -> Tensor:
        return PageLoss()(logits, counts)


@dataclass(frozen=True)
class Case:
    problem: Problem
    less: float
    offload: bool
    most_time: float


_HARDNET = Problem("hardnet", 1, 2048, "cpu")
CASES = {
    "FC-HarDNet-70, 1 × 2048², 1/4": Case(_HARDNET, 4, False, 1.25),
    "FC-HarDNet-70, 1 × 2048², 1/10": Case(_HARDNET, 10, False, 1.7),
    "UNet, ResNet-34, 1 × 2048²": Case(Problem("unet-resnet34", 1, 2048, "cpu"), 12, True, 1.7),
    "MONAI's DynUNet, 2 × 128³": Case(VolumeProblem("dynunet", 2, 128, "cpu"), 12, True, 1.7),
    "`pose_single`, 2 × 1024²": Case(PoseProblem("pose", 2, 1024, "cpu"), 4, False, 1.4),
    "`seg_pages`, 1800 × 1300": Case(PageProblem("pages", 1, 1800, "cpu"), 4, False, 1.4),
}


def targets(session: Session) -> None:
    session.columns = {"Case": "", "Offload": "", "Plain, MB": ",.0f", "memfit": ",.0f"}
    session.columns |= {"Times less": ".1f", "Time": ".2f", "Bands": "", "Planning, s": ".0f"}
    for name, case in session.chosen(CASES):
        problem = replace(case.problem, device=session.device, precision=session.precision)
        plain = measure.memory(problem, Variant("plain")).peak
        budget = int(plain / case.less) + measure.context_bytes(problem)
        variant = Variant("memfit", {"budget": budget, "offload": case.offload})
        memory = measure.memory(problem, variant)
        before, after = measure.times(problem, [Variant("plain"), variant], rounds=2)
        less, ratio = plain / memory.peak, after.step / before.step
        sizes = "yes" if case.offload else "no", plain / 1e6, memory.peak / 1e6, less
        met = less >= case.less and ratio <= case.most_time and memory.planning < 30
        session.add(name, *sizes, ratio, memory.plan.bands, memory.planning, meets_target=met)


def _seconds(problem: Problem, variant: Variant, steps: int) -> float:
    measure.warm_up(problem, variant)
    step, batch, seconds = Stepper(problem, variant, problem.build()), problem.data(), []
    step.prepare(*batch)
    for _ in range(steps):
        start = time.perf_counter()
        step(*batch)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def growth(session: Session) -> None:
    """FC-HarDNet-70 has 1 GB. A pixel may take 1.5 times as long as it does at a side of 2048."""
    session.columns = dict.fromkeys(("Side", "Plain, MB (predicted)", "Peak", "Offloaded"), ",.0f")
    session.columns |= {"s a megapixel": ".2f", "Planning, s": ".0f"}
    variant, rates = Variant("memfit", {"budget": 10**9}), {}
    for side in (1024, 2048, 4096, 8192):
        problem = replace(_HARDNET, size=side, device=session.device)
        memory = measure.memory(problem, variant, steps=1)
        steps = 3 if side <= 2048 else 1  # A large step is its own warm-up.
        seconds = measure.in_fresh_process(measure.FOR_TIME, _seconds, problem, variant, steps)
        rates[side] = rate = seconds / side**2 * 1e6
        sizes = memory.plan.plain_peak_bytes, memory.peak, memory.plan.offloaded_bytes
        met = memory.peak <= 10**9 and rate <= 1.5 * rates.get(2048, rate)
        row = str(side), *(size / 1e6 for size in sizes), rate, memory.planning
        session.add(*row, meets_target=met)
