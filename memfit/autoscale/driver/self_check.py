"""Tries staged execution on a device before trusting it there."""

import sys
from dataclasses import replace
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
from memfit.autoscale.device.hardware import CPU, GPU, Hardware
from memfit.autoscale.device.memory import has_float64
from memfit.autoscale.driver.choice import Request
from memfit.autoscale.driver.inside import inside
from memfit.autoscale.driver.pipeline import compute_once
from memfit.autoscale.errors import is_out_of_memory
from memfit.autoscale.schedule.options import Options
from memfit.autoscale.state.random_state import RandomState
from memfit.autoscale.state.step import Step

_BATCH = 3
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}


@cache
def staging_fault(device: torch.device, rank: int = 2, channels_last: bool = False) -> str | None:
    """Why a tiny staged step differs from the plain one on `device`, if it does."""
    state = RandomState(device)
    try:
        dtype = torch.float64 if has_float64(device) else torch.float32
        with inside(), torch.enable_grad():
            error = _largest_error(device, dtype, rank, channels_last)
    except Exception as failure:
        if is_out_of_memory(failure):
            raise
        return f"a trial of staged execution on {device} raised {failure!r}"
    finally:
        state.restore()
    if error < _TOLERANCES[dtype]:
        return None
    return f"a trial of staged execution on {device} was off by {error:.0e}"


def with_sound_layouts(hardware: Hardware, device: torch.device) -> Hardware:
    """Keep channels-last only where a tiny step in it is right. The tests cover the CPU."""
    ranks = hardware.channels_last_ranks
    sound = (r for r in ranks if device.type == "cpu" or not staging_fault(device, r, True))
    return replace(hardware, channels_last_ranks=tuple(sound))


class _Trial(nn.Module):
    """It has the kinds of layer for which devices pick operators of their own."""

    def __init__(self, rank: int) -> None:
        super().__init__()

        def layer(name: str, *args: Any, **options: Any) -> Any:
            return getattr(nn, f"{name}{rank}d")(*args, **options)

        stem = [layer("Conv", 2, 4, 3, padding=1), layer("BatchNorm", 4), nn.ReLU(True)]
        # So many convolutions make channels-last pay.
        deeper = [layer("Conv", 4, 4, 3, padding=1) for _ in range(4)]
        deeper.insert(2, layer("InstanceNorm", 4, affine=True))
        self.body = nn.Sequential(*stem, *deeper, nn.Dropout(0.25), layer("MaxPool", 2))
        self.pooled = nn.Sequential(layer("AdaptiveAvgPool", 1), layer("BatchNorm", 4, eps=0.1))
        self.linear = nn.Linear(4, 3)
        self.resize = nn.Upsample(8, mode="bilinear" if rank == 2 else "nearest")

    def forward(self, images: Tensor) -> Tensor:
        maps = self.body(images)
        pixels = (maps + self.pooled(maps)).movedim(1, -1)
        logits: Tensor = self.resize(self.linear(pixels).movedim(-1, 1))
        return logits


def _largest_error(
    device: torch.device, dtype: torch.dtype, rank: int, channels_last: bool
) -> float:
    model, size = _Trial(rank).to(device, dtype), [8] * rank
    images = torch.randn(_BATCH, 2, *size, dtype=dtype)
    masks = torch.randint(3, (_BATCH, *size))
    step = Step(model, nn.functional.cross_entropy, device, None, False)
    hardware = CPU if device.type == "cpu" else GPU
    hardware = replace(hardware, channels_last_ranks=(rank,) if channels_last else ())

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
