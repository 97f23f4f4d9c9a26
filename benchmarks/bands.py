"""One large image, or two volumes: memory and time in bands, and the peak as the image grows.

It fails if a case misses its target.
"""

import argparse
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import measure
from benchmarks.cases import Problem, Stepper, Variant
from benchmarks.devices import default_device
from benchmarks.gauge import FOR_MEMORY, bytes_of, gauge_for
from benchmarks.pages import PageProblem
from memfit.autoscale.estimate import CudaEstimator
from memfit.models.sleap_unet import SleapUNet
from memfit.tasks.pose.targets import PoseLoss

_NODES, _ORGANS = 24, 3


@dataclass(frozen=True)
class VolumeProblem(Problem):
    """MONAI's residual DynUNet, with Dice and cross-entropy."""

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
    """`pose_single` with 64 filters."""

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return SleapUNet([(_NODES, 4)], 1, 64, 1.5, 64).to(self.device)

    def data(self) -> tuple[Tensor, Tensor]:
        points = torch.rand(self.batch, 1, _NODES, 2) * self.size
        return torch.rand(self.batch, 1, self.size, self.size), points

    def loss(self, logits: Any, points: Tensor) -> Tensor:
        return PoseLoss(4, 2.5, True, [], 4, 1.0, None)(logits, points)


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
    "DynUNet, 2 × 128³": Case(VolumeProblem("dynunet", 2, 128, "cpu"), 12, True, 1.7),
    "`pose_single`, 2 × 1024²": Case(PoseProblem("pose", 2, 1024, "cpu"), 4, False, 1.4),
    "`seg_pages`, 1800 × 1300": Case(PageProblem("pages", 1, 1800, "cpu"), 4, False, 1.4),
}


def targets(args: argparse.Namespace) -> bool:
    print("| Case | Offload | Plain, MB | memfit | Times less | Time | Bands | Planning, s |")
    print("|---" * 8 + "|")
    met = True
    for name, case in CASES.items():
        if not any(part in name for part in args.only):
            continue
        problem = replace(case.problem, device=args.device)
        plain = measure.memory(problem, Variant("plain")).peak
        budget = int(plain / case.less) + measure.context_bytes(problem)
        variant = Variant("memfit", {"budget": budget, "offload": case.offload})
        memory = measure.memory(problem, variant)
        before, after = measure.times(problem, [Variant("plain"), variant], args.rounds)
        less, ratio = plain / memory.peak, after.step / before.step
        sizes = f"{plain / 1e6:,.0f} | {memory.peak / 1e6:,.0f} | {less:.1f} | {ratio:.2f}"
        offload, plan = (
            "yes" if case.offload else "no",
            f"{memory.plan.bands} | {memory.planning:.0f}",
        )
        print(f"| {name} | {offload} | {sizes} | {plan} |", flush=True)
        met &= less >= case.less and ratio <= case.most_time and memory.planning < 30
    return met


def _one_step(problem: Problem, budget: int) -> tuple[int, float, Any]:
    """The peak, the seconds for planning, and the plan."""
    variant = Variant("memfit", {"budget": budget})
    measure.warm_up(problem, variant)
    model, batch = problem.build(), problem.data()
    step, gauge = Stepper(problem, variant, model), gauge_for(problem.device)
    gauge.start(held=bytes_of(model))
    start = time.perf_counter()
    step.prepare(*batch)
    planned = time.perf_counter()
    step(*batch)
    return gauge.peak(), planned - start, step.auto.plan


def _seconds(problem: Problem, budget: int, steps: int) -> float:
    variant, seconds = Variant("memfit", {"budget": budget}), []
    measure.warm_up(problem, variant)
    step, batch = Stepper(problem, variant, problem.build()), problem.data()
    step.prepare(*batch)
    for _ in range(steps):
        start = time.perf_counter()
        step(*batch)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def growth(args: argparse.Namespace) -> bool:
    print("| Side | Plain, MB (predicted) | Peak | Offloaded | s a megapixel | Planning, s |")
    print("|---" * 6 + "|")
    budget, rows, rates = 10**9, [], {}
    for side in args.sides:
        problem = replace(_HARDNET, size=side, device=args.device)
        peak, planning, plan = measure.in_fresh_process(FOR_MEMORY, _one_step, problem, budget)
        steps = 3 if side <= 2048 else 1  # The best counts. A large step is its own warm-up.
        seconds = measure.in_fresh_process(measure.FOR_TIME, _seconds, problem, budget, steps)
        rates[side] = seconds / side**2 * 1e6
        rows.append((side, plan.plain_peak_bytes, peak))
        sizes = (f"{size / 1e6:,.0f}" for size in (*rows[-1][1:], plan.offloaded_bytes))
        print(f"| {side} | {' | '.join(sizes)} | {rates[side]:.2f} | {planning:.0f} |", flush=True)
    if args.plot:
        from benchmarks.plot import draw_growth  # Only this needs matplotlib.

        draw_growth(rows, args.plot)
    fast = max(args.sides) <= 2048 or rates[max(args.sides)] <= 1.5 * rates[2048]
    return fast and all(peak <= budget for _, _, peak in rows)


def nnunet(args: argparse.Namespace) -> bool:
    """An estimate for a card, of the residual encoder's 6 stages with deep supervision."""
    from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

    widths, blocks = [32, 64, 128, 256, 320, 320], [1, 3, 4, 6, 6, 6]
    model = ResidualEncoderUNet(
        *(1, 6, widths, nn.Conv3d, 3, [1, 2, 2, 2, 2, 2], blocks, _ORGANS, [1] * 5),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )
    loss = VolumeProblem("nnunet", 2, 0, "cpu").loss

    def supervised(heads: list[Tensor], masks: list[Tensor]) -> Tensor:
        pairs = enumerate(zip(heads, masks, strict=True))
        return sum(loss(head, mask) / 2**depth for depth, (head, mask) in pairs)

    sizes = [[side >> depth for side in (224, 256, 224)] for depth in range(5)]
    masks = [torch.zeros(2, 1, *size, dtype=torch.int16) for size in sizes]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.99, nesterov=True)
    auto = CudaEstimator(model, supervised, budget="4GB", precision="fp16", optimizer=optimizer)
    start = time.perf_counter()
    print(auto.prepare(torch.zeros(2, 1, *sizes[0]), masks))
    seconds, weights = time.perf_counter() - start, sum(w.numel() for w in model.parameters())
    print(f"{weights / 1e6:.0f} million weights, planned in {seconds:.0f} s")
    return seconds < 30


def main() -> None:
    parts = {part.__name__: part for part in (targets, growth, nnunet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    parser.add_argument("--plot", type=Path, metavar="FILE", help="for the growth")
    parser.add_argument("--device", default=default_device())
    args = parser.parse_args()
    sys.exit(0 if parts[args.part](args) else "A target was missed.")


if __name__ == "__main__":
    main()
