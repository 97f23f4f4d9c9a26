"""The calls, FLOPs and offloaded bytes of the plans for a CUDA card. It needs no card."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any
from unittest import mock

from torch._subclasses import FakeTensorMode

from benchmarks.cases import MODELS, Problem, Stepper, Variant
from benchmarks.measure import Work
from benchmarks.replay import planned, replay
from memfit import BudgetError
from memfit.autoscale.device.hardware import GPU
from memfit.autoscale.estimate import CudaEstimator
from memfit.autoscale.runtime.staged import StagedRoute


def plain_work(problem: Problem) -> Work:
    model, batch = problem.build(), problem.data()
    with FakeTensorMode(allow_non_fake_inputs=True), Work() as work:
        Stepper(problem, Variant("plain"), model)(*batch)
    return work


@cache
def calls_outside(problem: Problem) -> int:
    """What a staged step calls beside its program. It depends on neither sizes nor the plan."""
    tiny, work, run = replace(problem, batch=4, size=64), Work(), StagedRoute.run

    def uncounted(route: StagedRoute, tape: Any) -> Iterator[Any]:
        calls, results = work.calls, list(run(route, tape))
        work.calls = calls
        return iter(results)

    model = tiny.build()
    step = Stepper(tiny, Variant("memfit", {"micro_batch": 2}), model)
    step(*(batch := tiny.data()))
    model.zero_grad()
    with mock.patch.object(StagedRoute, "run", uncounted), work:
        step(*batch)
    return work.calls


def row(problem: Problem, plain: Work, peak: int, less: float, offload: bool) -> list[str]:
    budget = int((peak - GPU.context_bytes) / less) + GPU.context_bytes
    auto = CudaEstimator(problem.build(), problem.loss, budget=budget, offload=offload)
    try:
        step = planned(auto, *problem.data())
    except BudgetError as error:
        most = (peak - GPU.context_bytes) / (error.minimum_bytes - GPU.context_bytes)
        return [f"at most {most:.1f} times less", "", "", ""]
    replay(step, work := Work())
    plan, outside = step.choice.plan, calls_outside(problem)
    return [
        f"{(work.calls + outside) / plain.calls:.2f}",
        f"{work.flops / plain.flops:.2f}",
        f"{plan.offloaded_bytes / 1e6:,.0f}",
        f"{plan.relative_time:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["hardnet", "unet-resnet34", "deeplabv3plus-resnet50"]
    parser.add_argument("--models", choices=MODELS, nargs="+", default=models)
    parser.add_argument("--less", type=float, nargs="*", default=[4])
    parser.add_argument("--less-with-offload", type=float, nargs="*", default=[4])
    args = parser.parse_args()
    print("| Model | Memory | Offload | Calls | FLOPs | Offloaded, MB | Estimated time |")
    print("|---" * 7 + "|")
    for model in args.models:
        problem = Problem(model, 16, 512, "cpu")
        roomy = CudaEstimator(problem.build(), problem.loss, budget="1TB")
        peak, plain = roomy.prepare(*problem.data()).plain_peak_bytes, plain_work(problem)
        for offload, factors in ((False, args.less), (True, args.less_with_offload)):
            for less in factors:
                cells = row(problem, plain, peak, less, offload)
                allowed = "yes" if offload else "no"
                print(f"| {model} | 1/{less:g} | {allowed} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
