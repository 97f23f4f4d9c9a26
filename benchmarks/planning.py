"""What planning costs for a new image size, and how it grows with depth. All times are CPU time."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import SwinTransformer

from benchmarks.cases import CLASSES
from memfit import Autoscaler
from memfit.models import FCHarDNet70

_BATCH, _FIRST_SIDE, _NEW_SIDES = 16, 512, (480, 544, 448, 576, 416, 608)
_MOST_STEPS = 3
_DEPTHS, _MOST_GROWTH = (45, 180), 6
"""Four times the depth may take one and a half times as long as linear growth would."""


def _seconds(work: Callable[..., object], *args: Any) -> float:
    start = time.process_time()
    work(*args)
    return time.process_time() - start


def _batch(samples: int, side: int, per_pixel: bool) -> tuple[Tensor, Tensor]:
    labels = torch.zeros((samples, side, side) if per_pixel else (samples,), dtype=torch.int64)
    return torch.randn(samples, 3, side, side), labels


def _quarter(model: nn.Module, batch: tuple[Tensor, Tensor]) -> int:
    return Autoscaler(model, F.cross_entropy, budget="1000GB").prepare(*batch).plain_peak_bytes // 4


def _swin(width: int) -> nn.Module:
    layout = dict(depths=[2, 2, 6, 2], num_heads=[3, 6, 12, 24], window_size=[7, 7])
    model: nn.Module = SwinTransformer([4, 4], width, **layout, num_classes=CLASSES)
    return model


def _new_size(model: nn.Module, thin: nn.Module, per_pixel: bool) -> tuple[float, float]:
    """Return the mean time to record and plan a new size, and a known staged step's host time.

    `thin` makes the calls of `model`, with kernels that take next to no time on a tiny batch.
    """
    first, tiny = _batch(_BATCH, _FIRST_SIDE, per_pixel), _batch(2, 64, per_pixel)
    known = Autoscaler(thin, F.cross_entropy, micro_batch=1)
    known.backward(*tiny)
    auto = Autoscaler(model, F.cross_entropy, budget=_quarter(model, first))
    auto.prepare(*first)
    plans, steps = [], []
    for side in _NEW_SIDES:  # In turns, so that both meet the same load on the machine.
        plans.append(_seconds(auto.prepare, *_batch(_BATCH, side, per_pixel)))
        steps.append(_seconds(known.backward, *tiny))
    return statistics.mean(plans), statistics.median(steps)


class _Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = super().forward(x)
        return x + branch


def _planning(depth: int, forced: bool) -> float:
    blocks = (_Residual() for _ in range(depth))
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *blocks, nn.Conv2d(16, CLASSES, 1))
    batch = _batch(8, 128, per_pixel=True)
    options: dict[str, Any] = {"micro_batch": 1} if forced else {"budget": _quarter(model, batch)}
    make = partial(Autoscaler, model, F.cross_entropy, **options)
    return min(_seconds(make().prepare, *batch) for _ in range(2))


def _cases() -> Iterator[tuple[str, float, float, float]]:
    """Yield each case's name, its time, the time that it is compared with, and its target."""
    hardnet = FCHarDNet70(CLASSES)
    yield (
        "A new size against a step, FC-HarDNet-70",
        *_new_size(hardnet, hardnet, True),
        _MOST_STEPS,
    )
    yield "A new size against a step, Swin-T", *_new_size(_swin(96), _swin(6), False), _MOST_STEPS
    for forced, how in ((True, "micro_batch=1"), (False, "a quarter of the memory")):
        short, long = (_planning(depth, forced) for depth in _DEPTHS)
        yield f"{_DEPTHS[1]} blocks against {_DEPTHS[0]}, {how}", long, short, _MOST_GROWTH


def main() -> int:
    torch.set_num_threads(1)
    print("| Case | Seconds | Against | Ratio | Target |\n|---|---|---|---|---|")
    misses = 0
    for name, seconds, base, target in _cases():
        misses += seconds > target * base
        print(f"| {name} | {seconds:.2f} | {base:.2f} | {seconds / base:.1f} | {target} |")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
