"""What the device is, and the measured constants of the cost model."""

import os
import platform
import time
from dataclasses import asdict
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.cases import Problem
from benchmarks.gauge import Gauge
from benchmarks.verdict.checks import MEASURED, Check, NotApplicableError, Result, Setup
from benchmarks.verdict.networks import Mixed, mixed_batch
from memfit import Autoscaler
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.calibration import calibrate
from memfit.autoscale.device.hardware import CPU, EXPANDABLE_SEGMENTS, GPU, Hardware
from memfit.autoscale.device.memory import memory_of
from memfit.autoscale.ir.graph import node_of_call
from memfit.autoscale.ops import cost
from memfit.autoscale.plan import format_bytes
from memfit.autoscale.state.batch import tensors_in

_LONGEST_CALIBRATION = 1.0


def description() -> dict[str, Check]:
    return {"versions": _versions}


def checks(setup: Setup) -> dict[str, Check]:
    return {"rates": _rates, "workspace": _workspace, "context": _context}


def _versions(setup: Setup) -> Result:
    system = f"{platform.system()} {platform.release()}"
    facts = {"torch": str(torch.__version__), "Python": platform.python_version(), "system": system}
    if not (accelerator := setup.accelerator):
        facts["threads"] = torch.get_num_threads()
    else:
        facts |= {
            "GPU": getattr(accelerator.memory.properties(), "name", setup.device),
            "memory": format_bytes(accelerator.total),
            "free": format_bytes(accelerator.available),
        }
    if setup.device.startswith("cuda"):
        facts |= {
            "compute capability": "{}.{}".format(*torch.cuda.get_device_capability()),
            "cuDNN": torch.backends.cudnn.version(),
            "expandable segments": accelerator.allocator == EXPANDABLE_SEGMENTS,
        }
        facts |= {name: value for name, value in os.environ.items() if "_ALLOC_CONF" in name}
    return Result(MEASURED, ", ".join(f"{key} {value}" for key, value in facts.items()), facts)


def _rates(setup: Setup) -> Result:
    """Measure twice, as the first call also loads the libraries."""
    if not setup.is_gpu:
        raise NotApplicableError("a CPU's plans use fixed rates")
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        found = calibrate(memory_of(torch.device(setup.device)), torch.float32, GPU)
        seconds.append(time.perf_counter() - start)
    summary = (
        f"launch {found.call_seconds * 1e6:.1f} us, or {found.heavy_call_seconds * 1e6:.0f} us for "
        f"a convolution; {found.flops_per_second / 1e12:.3g} TFLOP/s; bandwidth "
        f"{found.bytes_per_second / 1e9:.0f} GB/s; bus {found.offload_bytes_per_second / 1e9:.1f} "
        f"GB/s, or {found.pageable_bytes_per_second / 1e9:.1f} to pageable memory; "
        f"channels-last in {len(found.channels_last_ranks)} of 2-D and 3-D; "
        f"measured in {seconds[1]:.2f} s, and {seconds[0]:.2f} s the first time"
    )
    slow = not setup.small and seconds[1] > _LONGEST_CALIBRATION
    figures = asdict(found) | {"seconds": seconds}
    return Result.judged(summary, figures, ["measuring takes over a second"] if slow else [])


class Workspaces(private.TorchDispatchMode):
    """Finds, for each operator, the call that most exceeds the cost model's workspace."""

    def __init__(self, gauge: Gauge, hardware: Hardware) -> None:
        super().__init__()
        self.worst: dict[str, dict[str, int]] = {}
        self._gauge, self._hardware = gauge, hardware

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._gauge.reset_peak()
        result = op(*args, **(kwargs or {}))
        measured = self._gauge.live_peak() - self._gauge.live()
        if results := tensors_in(result):
            node = node_of_call(op, args, kwargs or {}, results)
            call = {"measured": measured, "predicted": sum(cost.workspace(node, self._hardware))}
            if any(call.values()):
                self.worst[node.name] = max(self.worst.get(node.name, call), call, key=_excess)
        return result


def _excess(call: dict[str, int]) -> int:
    return call["measured"] - call["predicted"]


def _workspace(setup: Setup) -> Result:
    """Measure without a tight cap, under which cuDNN would make do with less."""
    name, size = ("unet", 64) if setup.small else ("hardnet", 512)
    problem = Problem(name, 4, size, setup.device, bootstrapped=True)
    steps = [
        (Mixed().to(setup.device), F.cross_entropy, mixed_batch(torch.float32)),
        (problem.build(), problem.loss, problem.data()),
    ]
    gauge = setup.gauge()
    gauge.start()
    watch = Workspaces(gauge, setup.accelerator.hardware(torch.float32) if setup.is_gpu else CPU)
    for model, loss_fn, batch in steps:
        for precision in (None, "fp16") if setup.is_gpu else (None,):
            auto = Autoscaler(model, loss_fn, micro_batch=2, precision=precision)
            auto.backward(*batch)
            with watch:
                auto.backward(*batch)
    ranked = dict(sorted(watch.worst.items(), key=lambda item: -_excess(item[1])))
    worst = (
        f"{name} {format_bytes(call['measured'])} for {format_bytes(call['predicted'])}"
        for name, call in list(ranked.items())[:4]
    )
    summary = f"the least well covered, measured for predicted: {', '.join(worst)}"
    return Result(MEASURED, summary, ranked)


def _context(setup: Setup) -> Result:
    """Measure after the steps above have loaded their kernels."""
    if not (accelerator := setup.accelerator):
        raise NotApplicableError("only a GPU has one")
    free, total = accelerator.memory.free_and_total()
    outside, counted = total - free - accelerator.memory.reserved(), accelerator.context
    summary = (
        f"{format_bytes(outside)} in use outside torch's allocator, other programs included; a "
        f"budget counts {format_bytes(counted)}"
    )
    return Result(MEASURED, summary, {"bytes": outside, "counted_bytes": counted})
