"""The measured peak against the budget and against the prediction, over models and budgets."""

import argparse
import sys

from benchmarks import measure
from benchmarks.cases import MODELS, Problem, Variant
from benchmarks.devices import default_device
from memfit import BudgetError

MIB = 2**20
_SHARES_OF_THE_PLAIN_PEAK = (1 / 2, 1 / 3, 1 / 5, 1 / 8)
_LARGEST_ERROR = 0.1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=384)
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    args = parser.parse_args()

    print("| Model | Budget, MiB | Predicted | Measured | Error | Offloaded | Planning, s |")
    print("|---|---|---|---|---|---|---|")
    misses = 0
    for model in args.models:
        problem = Problem(model, args.batch, args.size, args.device, args.precision)
        context = measure.context_bytes(problem)
        plain = measure.predicted_plain_peak(problem) - context
        for share in _SHARES_OF_THE_PLAIN_PEAK:
            budget = int(plain * share) + context
            try:
                memory = measure.memory(problem, Variant("memfit", {"budget": budget}))
            except BudgetError as refusal:
                misses, least = misses + 1, refusal.minimum_bytes / MIB
                print(f"| {model} | {budget / MIB:,.0f} | {least:,.0f} | REFUSED | | | |")
                continue
            peak, plan = memory.peak + context, memory.plan
            error = plan.peak_bytes / peak - 1
            missed = peak > budget or abs(error) > _LARGEST_ERROR
            misses += missed
            print(
                f"| {model} | {budget / MIB:,.0f} | {plan.peak_bytes / MIB:,.0f} "
                f"| {peak / MIB:,.0f} | {error:+.1%}{' MISSED' * missed} "
                f"| {plan.offloaded_bytes / MIB:,.0f} | {memory.planning:.1f} |",
                flush=True,
            )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
