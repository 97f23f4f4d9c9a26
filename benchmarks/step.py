"""Memory against time for each model: memfit at each budget, beside the other ways to save."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import measure
from benchmarks.cases import MODELS, Problem, Variant
from benchmarks.devices import default_device
from memfit import Autoscaler, BudgetError
from memfit.autoscale.runtime.staged import StagedRoute

MIB = 2**20
PEERS = {
    "Plain, channels-last": Variant("channels-last"),
    "Accumulation, 2 at a time": Variant("accumulation", {"micro_batch": 2}),
    "Checkpointing, outer blocks": Variant("checkpointing", {"outer_only": True}),
    "Checkpointing, every block": Variant("checkpointing"),
    "Checkpointing with offload": Variant("checkpointing", {"offload": True}),
}
TARGETS = {
    "hardnet": ([4, 7, 12], [20]),
    "unet-resnet34": ([4, 6], [16]),
    "deeplabv3plus-resnet50": ([4, 8], []),
}
"""The budgets, without and with offload, in times less than the plain step's measured peak."""


@dataclass(frozen=True)
class Row:
    name: str
    method: str
    offload: bool
    peak: int
    time: measure.Time
    gradient_error: float


def _measured(problem: Problem, args: argparse.Namespace) -> list[Row]:
    variants = {"Plain": Variant("plain")}
    peaks = {"Plain": measure.memory(problem, variants["Plain"]).peak}
    wanted = {name: peer for name, peer in PEERS.items() if peer.method in args.peers}
    for share in args.compile:
        wanted[f"torch.compile, budget {share:g}"] = Variant("compile", {"share": share})
    usual = TARGETS.get(problem.model, ([4], []))
    for offload, factors in ((False, args.less), (True, args.less_with_offload)):
        for factor in usual[offload] if factors is None else factors:
            budget = int(peaks["Plain"] / factor) + measure.context_bytes(problem)
            name = f"memfit, 1/{factor:g}{' with offload' if offload else ''}"
            wanted[name] = Variant("memfit", {"budget": budget, "offload": offload})
    for name, variant in wanted.items():
        try:
            peaks[name], variants[name] = measure.memory(problem, variant).peak, variant
        except (BudgetError, RuntimeError) as error:  # No plan, or no compiler.
            print(f"{name} did not run: {str(error).splitlines()[0]}")
    times = measure.times(problem, list(variants.values()))
    rows = []
    for (name, variant), taken in zip(variants.items(), times, strict=True):
        offload, error = (
            variant.options.get("offload", False),
            measure.gradient_error(problem, variant),
        )
        rows.append(Row(name, variant.method, offload, peaks[name], taken, error))
    return rows


def _print_table(rows: list[Row]) -> None:
    plain = rows[0]
    print("| Step | Peak, MiB | Times less | Time | FLOPs | Calls | Set-up, s | Gradient error |")
    print("|---|---|---|---|---|---|---|---|")
    for row in rows:
        calls = "" if row.method == "compile" else f"{row.time.calls:,}"
        print(
            f"| {row.name} | {row.peak / MIB:,.0f} | {plain.peak / row.peak:.2f} "
            f"| {row.time.step / plain.time.step:.2f} | {row.time.flops / plain.time.flops:.2f} "
            f"| {calls} | {row.time.planning:.1f} | {row.gradient_error:.2g} |"
        )


def _host_time(problem: Problem) -> float:
    """In seconds, for all of a staged step but its program. It does not depend on the sizes."""
    tiny, running, run = replace(problem, batch=4, size=64), [], StagedRoute.run

    def timed(route: StagedRoute, tape: Any) -> Iterator[Any]:
        start = time.perf_counter()
        results = list(run(route, tape))
        running.append(time.perf_counter() - start)
        return iter(results)

    model, batch, seconds = tiny.build(), tiny.data(), []
    auto = Autoscaler(model, tiny.loss, micro_batch=2)
    with mock.patch.object(StagedRoute, "run", timed):
        for _ in range(20):
            model.zero_grad()
            start = time.perf_counter()
            auto.backward(*batch)
            seconds.append(time.perf_counter() - start - running.pop())
    return statistics.median(seconds)


def _cost_when_it_fits(problem: Problem) -> float:
    """In seconds. It does not grow with the batch, and only a tiny one shows it above the noise."""
    tiny = replace(problem, batch=2, size=64)
    plain, memfit = measure.times(tiny, [Variant("plain"), Variant("memfit")], rounds=30)
    return memfit.step - plain.step


def _store(problem: Problem, rows: list[Row], file: Path) -> None:
    """Adds to the rows of earlier runs. Each time is a ratio to its own run's plain step."""
    results = {"problem": asdict(problem), "rows": {}}
    if file.exists() and (earlier := json.loads(file.read_text()))["problem"] == results["problem"]:
        results = earlier
    for row in rows:
        results["rows"][row.name] = asdict(row) | {"time": row.time.step / rows[0].time.step}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(results))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=["hardnet"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    shares = "budgets, as the number of times they are below the plain step's measured peak"
    parser.add_argument("--less", type=float, nargs="*", help=shares)
    parser.add_argument("--less-with-offload", type=float, nargs="*", help=shares)
    methods = sorted({peer.method for peer in PEERS.values()})
    parser.add_argument("--peers", choices=methods, nargs="*", default=methods)
    budgets = "values of activation_memory_budget; each takes minutes to compile"
    parser.add_argument("--compile", type=float, nargs="*", default=[0.5, 0.2], help=budgets)
    parser.add_argument("--plot", type=Path, metavar="FOLDER", help="add to the plot in it")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    for model in args.models:
        problem = Problem(model, args.batch, args.size, args.device, args.precision)
        threads = torch.get_num_threads()
        print(f"\n{problem} on {args.device}, torch {torch.__version__}, {threads} threads\n")
        rows = _measured(problem, args)
        _print_table(rows)
        plain, cost = rows[0].time.step, _cost_when_it_fits(problem)
        print(f"\nThe plain step takes {plain:.2f} s.", end=" ")
        print(f"If it fits, memfit adds {1000 * cost:.1f} ms, or {cost / plain:.2%}.", flush=True)
        print(f"A staged step spends {1000 * _host_time(problem):.0f} ms outside its program.")
        if args.plot:
            from benchmarks.plot import draw  # Only this needs matplotlib.

            _store(problem, rows, args.plot / f"{model}.json")
            draw(args.plot)


if __name__ == "__main__":
    main()
