"""Memory and time of a step, each in a fresh process. docs/benchmarks.md gives the method."""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch

from benchmarks.cases import Problem, Stepper, Variant
from benchmarks.devices import device_named
from benchmarks.gauge import FOR_MEMORY, bytes_of, gauge_for
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.accelerator import accelerator_of
from memfit.autoscale.device.memory import synchronize
from memfit.autoscale.ir.graph import node_of_call
from memfit.autoscale.ops.cost import flops
from memfit.autoscale.plan import Plan
from memfit.autoscale.state.batch import tensors_in

# glibc reuses freed memory, as a GPU's allocator does. Else page faults slow the plain step most.
FOR_TIME = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
# Triton's compile workers can die without a GPU, and a second compile then fails on their pool.
FOR_TIME["TORCH_WARM_POOL"] = "0"


@dataclass(frozen=True)
class Memory:
    peak: int
    plan: Plan | None
    planning: float


@dataclass(frozen=True)
class Time:
    step: float
    flops: int
    calls: int


class Work(private.TorchDispatchMode):
    """Counts the operators that launch work, and the arithmetic of the heavy ones."""

    flops = calls = 0

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True  # Else compiled code would run uncompiled.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        touches_data = tensors_in(result) or private.written_arguments(op)
        is_a_view = op.is_view or op is torch.ops.aten._unsafe_view.default
        if touches_data and not is_a_view and "empty" not in str(op):
            self.flops += flops(node_of_call(op, args, kwargs or {}, tensors_in(result)))
            self.calls += 1
        return result


def memory(problem: Problem, variant: Variant, steps: int = 2) -> Memory:
    return in_fresh_process(FOR_MEMORY, _memory, problem, variant, steps)


def times(problem: Problem, variants: list[Variant], rounds: int = 3) -> list[Time]:
    """A CPU interleaves the variants. A GPU takes each alone, as the others would use its cap."""
    groups = [variants] if problem.device == "cpu" else [[variant] for variant in variants]
    return [
        time
        for group in groups
        for time in in_fresh_process(FOR_TIME, _times, problem, group, rounds)
    ]


def predicted_plain_peak(problem: Problem) -> int:
    return _off_the_gpu(_predicted_plain_peak, problem)


def _off_the_gpu(function: Callable[[Problem], int], problem: Problem) -> int:
    """This process takes no GPU memory, which the measuring ones would count as their context."""
    return function(problem) if problem.device == "cpu" else in_fresh_process({}, function, problem)


def _predicted_plain_peak(problem: Problem) -> int:
    step = Stepper(problem, Variant("memfit", {"budget": "1TB"}), problem.build())
    return step.auto.prepare(*problem.data()).plain_peak_bytes


def context_bytes(problem: Problem) -> int:
    """Return what a budget covers and a GPU's reserved bytes leave out."""
    return _off_the_gpu(context_here, problem)


def context_here(problem: Problem) -> int:
    accelerator = accelerator_of(device_named(problem.device))
    return accelerator.hardware(torch.float32).context_bytes if accelerator else 0


def gradient_error(problem: Problem, variant: Variant) -> float:
    """Return the relative error. The exact ways are compared in float64, on small images."""
    problem, dtype = replace(problem, precision=None), torch.float64
    if variant.method == "accumulation":  # Small maps would exaggerate its error.
        dtype = torch.float32
    else:
        problem = replace(problem, size=64)
    images, masks = problem.data()
    if "budget" in variant.options:
        variant = Variant(variant.method, variant.options | {"budget": "min"})
    if variant.method == "compile":  # The same choice of what to recompute, without C++.
        variant = Variant(variant.method, variant.options | {"backend": "aot_eager"})
    gradients = []
    for each in (Variant("plain"), variant):
        model = problem.build().to(dtype)
        Stepper(problem, each, model)(images.to(dtype), masks)
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
    return float((gradients[1] - gradients[0]).norm() / gradients[0].norm())


def in_fresh_process(environment: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def warm_up(problem: Problem, variant: Variant) -> None:
    tiny = replace(problem, batch=2, size=64)
    if variant.method in ("memfit", "wrap"):
        variant = replace(variant, options={"micro_batch": 1})
    elif variant.method == "compile":
        variant = Variant("plain")
    Stepper(tiny, variant, tiny.build())(*tiny.data())
    gc.collect()


def _memory(problem: Problem, variant: Variant, steps: int) -> Memory:
    warm_up(problem, variant)
    model, batch = problem.build(), problem.data()
    step = Stepper(problem, variant, model)
    if variant.method == "compile":  # The compiler's own memory is not held against it.
        step.prepare(*batch)
    gauge = gauge_for(problem.device)
    gauge.start(held=bytes_of(model))
    start = time.perf_counter()
    if step.auto:
        step.auto.prepare(*batch)
    planning = time.perf_counter() - start
    for _ in range(steps):
        step(*batch)
    return Memory(gauge.peak(), step.auto and step.auto.plan, planning)


def _times(problem: Problem, variants: list[Variant], rounds: int) -> list[Time]:
    def timed(call: Callable[..., Any]) -> float:
        start = time.perf_counter()
        call(*batch)
        synchronize(torch.device(problem.device))
        return time.perf_counter() - start

    warm_up(problem, Variant("memfit"))
    batch = problem.data()
    models = [problem.build() for _ in variants]
    seconds: list[list[float]] = [[] for _ in variants]
    steps, counts = [], []
    for variant, model in zip(variants, models, strict=True):
        steps.append(Stepper(problem, variant, model))
        steps[-1].prepare(*batch)
        with Work() as work:  # This is also the warm-up.
            steps[-1](*batch)
        model.zero_grad()
        counts.append((work.flops, work.calls))
    for _ in range(rounds):
        for step, model, record in zip(steps, models, seconds, strict=True):
            record.append(timed(step))
            model.zero_grad()
    return [Time(min(each), *count) for each, count in zip(seconds, counts, strict=True)]
