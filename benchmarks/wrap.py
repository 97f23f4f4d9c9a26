"""A wrapped model in a plain loop, with the loss included. It fails if it misses its target."""

import argparse
import sys

from benchmarks import measure
from benchmarks.cases import MODELS, Problem, Variant
from benchmarks.devices import default_device

_LESS, _MOST_TIME, _MOST_TIME_IF_IT_FITS = 10, 1.5, 1.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="hardnet")
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--rounds", type=int, default=3, help="how many steps of each are timed")
    args = parser.parse_args()
    problem = Problem(args.model, 16, 512, args.device)
    plain, context = measure.memory(problem, Variant("plain")).peak, measure.context_bytes(problem)
    variants = {
        "It fits": Variant("wrap"),
        "A tenth": Variant("wrap", {"budget": plain // _LESS + context}),
        "An eighth, keeping the logits": Variant("wrap", {"budget": plain // 8 + context}, True),
    }
    peaks = [measure.memory(problem, variant).peak for variant in variants.values()]
    before, *after = measure.times(problem, [Variant("plain"), *variants.values()], args.rounds)
    times = [time.step / before.step for time in after]
    print("| Budget | Peak, MiB | Times less | Time |\n|---|---|---|---|")
    for name, peak, time in zip(variants, peaks, times, strict=True):
        print(f"| {name} | {peak / 2**20:,.0f} | {plain / peak:.2f} | {time:.2f} |")
    met = plain / peaks[1] >= _LESS and times[1] <= _MOST_TIME
    sys.exit(0 if met and times[0] < _MOST_TIME_IF_IT_FITS else "A target was missed.")


if __name__ == "__main__":
    main()
