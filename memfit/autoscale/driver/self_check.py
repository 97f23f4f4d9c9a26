"""Tries staged execution on a device before trusting it there."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from memfit.autoscale.capture.meter import Meter
from memfit.autoscale.capture.recorder import Recorder
from memfit.autoscale.capture.shadow_run import ShadowRun
from memfit.autoscale.capture.signature import Signatures
from memfit.autoscale.capture.tape import Tape
from memfit.autoscale.capture.watch import Watch
from memfit.autoscale.device.budget import MemoryLimit
from memfit.autoscale.device.hardware import CPU, GPU
from memfit.autoscale.device.memory import has_float64
from memfit.autoscale.driver.choice import Request
from memfit.autoscale.driver.pipeline import compute_once
from memfit.autoscale.errors import is_out_of_memory
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.random_state import RandomState
from memfit.autoscale.state.step import Step

_BATCH = 3
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}


@cache
def staging_fault(device: torch.device) -> str | None:
    """Why a tiny staged step differs from the plain one on `device`, if it does."""
    state = RandomState(device)
    try:
        dtype = torch.float64 if has_float64(device) else torch.float32
        with torch.enable_grad():
            error = _largest_error(device, dtype)
    except Exception as failure:
        if is_out_of_memory(failure):
            raise
        return f"a trial of staged execution on {device} raised {failure!r}"
    finally:
        state.restore()
    if error < _TOLERANCES[dtype]:
        return None
    return f"a trial of staged execution on {device} was off by {error:.0e}"


class _Trial(nn.Module):
    """It has the kinds of layer for which devices pick operators of their own."""

    def __init__(self) -> None:
        super().__init__()
        layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.25)
        self.body = nn.Sequential(*layers, nn.MaxPool2d(2))
        self.by_itself = nn.InstanceNorm2d(4, affine=True)
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4, eps=0.1))
        self.linear, self.resize = nn.Linear(4, 3), nn.Upsample(8, mode="bilinear")

    def forward(self, images: Tensor) -> Tensor:
        maps = self.body(images)
        pixels = (self.by_itself(maps) + self.pooled(maps)).movedim(1, -1)
        logits: Tensor = self.resize(self.linear(pixels).movedim(-1, 1))
        return logits


def _largest_error(device: torch.device, dtype: torch.dtype) -> float:
    model = _Trial().to(device, dtype)
    images = torch.randn(_BATCH, 2, 8, 8, dtype=dtype)
    masks = torch.randint(3, (_BATCH, 8, 8))
    step = Step(model, nn.functional.cross_entropy, device, None, False)
    hardware = CPU if device.type == "cpu" else GPU  # It makes no choice here.

    options = Options(micro_batch=2, checkpointing=False, offload=False)
    request = Request(step, _BATCH, options, MemoryLimit(sys.maxsize, 0, hardware))

    def compute(tape: Tape, meter: Meter) -> list[Tensor]:
        with torch.no_grad():
            return compute_once(request, tape, meter, tape.wanted)

    state = RandomState(device)
    recorder = Recorder(step, Signatures(hardware), Meter(device, hardware), compute, _BATCH)
    run = ShadowRun(step, recorder, Watch(), None)
    run.start(beneath=False)
    run.take_step(images, masks, 1.0)
    run.end()
    staged = run.outcome(compute(run.tape, run.meter))
    state.restore()
    loss, _ = step.loss(step.forward(images), masks)
    loss.backward()

    gradients = dict(staged.gradients)
    pairs: list[tuple[Tensor, Any]] = [
        (staged.result[0], loss),
        *staged.writes,
        *((gradients[p], p.grad) for p in model.parameters()),
    ]
    return float(torch.stack([(a - b).detach().abs().max().to(dtype) for a, b in pairs]).max())
