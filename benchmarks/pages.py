"""The page network: a full-size step inside 2 GB, and what it learns from real manuscripts."""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import memfit
from benchmarks import commands, measure
from benchmarks.cases import Problem, Stepper, Variant
from benchmarks.devices import default_device
from memfit.models.vgsl import DEFAULT_SPEC, Spec, VGSLNetwork
from memfit.tasks.pages.targets import PageLoss

_MAPS = 4
_MERGED = ["pages.merge_lines=default", "pages.merge_regions=text"]
_FINE_TUNING = ["train.epochs=2", "train.val_every=1000"]
_TRAINING = [
    *("data.scale=0.3", *_MERGED),
    *("optim.lr=2e-3", "optim.schedule=cosine", "optim.warmup_steps=20", "train.val_every=200"),
]


@dataclass(frozen=True)
class PageProblem(Problem):
    """`size` is the page's height."""

    width: int = 1300

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return VGSLNetwork(Spec.parse(DEFAULT_SPEC), _MAPS, 3).to(self.device)

    def data(self) -> tuple[Tensor, Tensor]:
        size = self.size, self.width * self.size // 1800
        counts = torch.randint(
            17, (self.batch, _MAPS + 1, *Spec.parse(DEFAULT_SPEC).output_size(size))
        )
        counts[:, -1] = 16
        return torch.rand(self.batch, 3, *size), counts.float()

    def loss(self, logits: Tensor, counts: Tensor) -> Tensor:
        return PageLoss()(logits, counts)


def step(device: str) -> None:
    problem = PageProblem("pages", 1, 1800, device)
    plain = measure.memory(problem, Variant("plain")).peak
    budget = min(2 * 10**9, plain // 2 + measure.context_bytes(problem))
    variant = Variant("memfit", {"budget": budget, "offload": False})
    memory = measure.memory(problem, variant)
    before, after = measure.times(problem, [Variant("plain"), variant])
    auto, start = Stepper(problem, variant, problem.build()).auto, 0.0
    for width in range(1200, 1266, 6):
        auto.prepare(*PageProblem("pages", 1, 1800, device, width=width).data())
        start = start or time.perf_counter()  # The first also loads the tracer.
    print(memory.plan, "\n\n| Step | Peak, MB | Time, s | Ratio |\n|---|---|---|---|")
    print(f"| Plain | {plain / 1e6:,.0f} | {before.step:.2f} | 1.00 |")
    print(
        f"| memfit | {memory.peak / 1e6:,.0f} | {after.step:.2f} | {after.step / before.step:.2f} |"
    )
    print(f"\nPlanning for a new width: {(time.perf_counter() - start) / 10:.2f} s")


def accuracy(data: Path, steps: int, seed: int, folder: Path) -> None:
    place = f"data.root={data / 'alto-medieval-italian'}", f"run_dir={folder}"
    keys = [*_TRAINING, *place, f"train.steps={steps}", f"seed={seed}"]
    summary = memfit.train("seg_pages", keys)
    print(f"F-measure {summary['metrics']['f_measure']:.3f} after {summary['seconds']:.0f} s")


def fine_tuning(data: Path, weights: Path, folder: Path) -> None:
    """Every fifth page is kept from the run, and only scored."""
    pages = sorted((data / "alto-medieval-italian").absolute().rglob("*.xml"))
    for name, own in (("kept", pages[::5]), ("given", [p for p in pages if p not in pages[::5]])):
        (folder / f"{name}.txt").write_text("\n".join(map(str, own)))
    start, run, budget = f"weights={weights}", f"run_dir={folder / 'run'}", "memory.budget=1.5GB"
    given = f"data.root={folder / 'given.txt'}"
    commands.memfit("train", "conf=seg_pages", start, run, given, budget, *_MERGED, *_FINE_TUNING)
    lines = []
    for name, model in (("Before", [start, *_MERGED]), ("After", [run])):
        place = f"input={folder / 'kept.txt'}", f"output={folder / name}.json"
        commands.memfit("eval", *model, *place, budget)
        metrics = json.loads((folder / f"{name}.json").read_text())["metrics"]
        scores = (
            f"{key} {metrics[key]:.3f}" for key in ("f_measure", "precision", "recall", "miou")
        )
        lines.append(f"{name}, on {len(pages[::5])} pages: {', '.join(scores)}")
    peak = json.loads((folder / "run" / "summary.json").read_text())["peak_bytes"]
    print(*lines, f"Training took {peak / 1e6:,.0f} MB", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["step", "accuracy", "fine-tuning"])
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", type=Path, default=Path("blla.mlmodel"), help="kraken's")
    parser.add_argument("--keep", type=Path, help="a folder for the run")
    args = parser.parse_args()
    if args.case == "step":
        step(args.device)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if args.case == "accuracy":
            accuracy(args.data, args.steps, args.seed, folder)
        else:
            fine_tuning(args.data, args.weights, folder)


if __name__ == "__main__":
    main()
