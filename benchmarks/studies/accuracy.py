"""Compares the ways to fit a small budget by FC-HarDNet-70's accuracy on CamVid."""

import statistics
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.cases import Problem, Stepper, Variant
from benchmarks.session import Session
from memfit import Autoscaler, IoU
from memfit.models import FCHarDNet70

_CLASSES = _VOID = 11
_HALF_SIZE = (240, 180)
_PLAIN = Variant("plain")
SEEDS = 0, 1, 2

Split = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class CamVid(Problem):
    """`size` is the crop."""

    def build(self) -> nn.Module:
        return FCHarDNet70(_CLASSES).to(self.device)

    def loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        return F.cross_entropy(logits, masks, ignore_index=_VOID)


def _read(root: Path, split: str) -> Split:
    """Return the images at half size. Validation masks keep their own."""
    files = sorted((root / split).iterdir())
    images = [Image.open(file).resize(_HALF_SIZE, Image.Resampling.BILINEAR) for file in files]
    masks = [Image.open(root / f"{split}annot" / f"{file.stem}.png") for file in files]
    if split == "train":
        masks = [mask.resize(_HALF_SIZE, Image.Resampling.NEAREST) for mask in masks]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()
    return (pixels - 110.0) / 70, torch.from_numpy(np.stack(masks)).long()


def _crops(data: Split, problem: Problem, random: np.random.Generator) -> Split:
    samples, size = [], problem.size
    for index in random.choice(len(data[0]), problem.batch, replace=False):
        left, top = (random.integers(length - size + 1) for length in _HALF_SIZE)
        flip = [-1] if random.random() < 0.5 else []
        samples.append(
            [t[index, ..., top : top + size, left : left + size].flip(flip) for t in data]
        )
    images, masks = zip(*samples, strict=True)
    return torch.stack(images), torch.stack(masks)


def _optimiser(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)


def _plain_peak(problem: Problem) -> int:
    model = problem.build()
    auto = Autoscaler(model, problem.loss, budget="1TB", optimizer=_optimiser(model))
    return auto.prepare(*problem.data()).plain_peak_bytes


def _arms(recipe: Problem, budget: int) -> dict[str, tuple[Problem, Variant]]:
    batch, crop = recipe, recipe
    while _plain_peak(batch) > budget:  # As accelerate's and Lightning's finders do.
        batch = replace(batch, batch=batch.batch // 2)
    while _plain_peak(crop) > budget:
        crop = replace(crop, size=crop.size - 32)
    arms = {
        "The recipe, with no budget": (recipe, _PLAIN),
        "memfit": (recipe, Variant("memfit", {"budget": budget, "offload": False})),
    }
    for micro in sorted({batch.batch, 2, 1}, reverse=True):
        accumulation = Variant("accumulation", {"micro_batch": micro})
        arms[f"Accumulation, {micro} at a time"] = recipe, accumulation
    return arms | {f"Batch {batch.batch}": (batch, _PLAIN), f"Crop {crop.size}": (crop, _PLAIN)}


def _pixels(problem: Problem) -> int:
    return problem.batch * problem.size**2


def spread_columns(score: str) -> dict[str, str]:
    headings = f"Mean {score}", "Standard deviation", "Each seed"
    return {"Way": "", "Steps": ","} | dict.fromkeys(headings, ".1f")


def spread(scores: list[float]) -> tuple[float, float, list[float]]:
    return statistics.mean(scores), statistics.stdev(scores), scores


def _trained(problem: Problem, variant: Variant, data: Split, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model, random = problem.build(), np.random.default_rng(seed)
    step, optimiser = Stepper(problem, variant, model), _optimiser(model)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, steps, power=0.9)
    for _ in range(steps):
        optimiser.zero_grad()
        step(*_crops(data, problem, random))
        optimiser.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def _miou(model: nn.Module, data: Split, device: str) -> float:
    metric = IoU(_CLASSES, ignore_index=_VOID)
    for images, masks in zip(data[0].split(8), data[1].split(8), strict=True):
        logits = F.interpolate(model(images.to(device)), masks.shape[1:], mode="bilinear")
        metric.update(logits, masks.to(device))
    return metric.compute()


def ways(session: Session) -> None:
    """All see the same number of pixels."""
    session.columns, recipe = spread_columns("mIoU"), CamVid("hardnet", 16, 128, session.device)
    train, val = (_read(session.data / "camvid", split) for split in ("train", "val"))
    for name, (problem, variant) in session.chosen(_arms(recipe, 135_000_000)):
        steps = round(300 * _pixels(recipe) / _pixels(problem))
        models = (_trained(problem, variant, train, steps, seed) for seed in SEEDS)
        session.add(name, steps, *spread([100 * _miou(m, val, session.device) for m in models]))
