"""A wrapped model in a plain loop, with the loss included. It fails if it misses its target."""

import argparse
import sys

from benchmarks import measure
from benchmarks.cases import MODELS, Problem, Variant
from benchmarks.devices import default_device

_LESS, _MOST_TIME = 3, 1.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="hardnet")
    parser.add_argument("--device", default=default_device())
    args = parser.parse_args()
    problem = Problem(args.model, 16, 512, args.device)
    plain = measure.memory(problem, Variant("plain")).peak
    budgets = {"1/3": plain // _LESS + measure.context_bytes(problem), "min": "min"}
    variants = [Variant("wrap", {"budget": budget}) for budget in budgets.values()]
    peaks = [measure.memory(problem, variant).peak for variant in variants]
    before, *after = measure.times(problem, [Variant("plain"), *variants])
    print("| Budget | Peak, MiB | Times less | Time |\n|---|---|---|---|")
    for name, peak, time in zip(budgets, peaks, after, strict=True):
        print(
            f"| {name} | {peak / 2**20:,.0f} | {plain / peak:.2f} | {time.step / before.step:.2f} |"
        )
    met = plain / peaks[0] >= _LESS and after[0].step <= _MOST_TIME * before.step
    sys.exit(0 if met else "The target was missed.")


if __name__ == "__main__":
    main()
