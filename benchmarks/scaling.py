"""Peak memory and planning time as the batch grows ten times, and as the image's area does."""

import argparse

from benchmarks import measure
from benchmarks.cases import MODELS, Problem, Variant
from benchmarks.devices import default_device

MIB = 2**20
_BATCHES_AND_SIZES = (4, 256), (40, 256), (4, 810)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="hardnet")
    parser.add_argument("--device", default=default_device())
    args = parser.parse_args()
    print("| Batch | Plain, MiB | Smallest plan | Planning, s | With offload | Planning, s |")
    print("|---|---|---|---|---|---|")
    for batch, size in _BATCHES_AND_SIZES:
        problem = Problem(args.model, batch, size, args.device)
        cells = [f"{measure.memory(problem, Variant('plain')).peak / MIB:,.0f}"]
        for offload in (False, True):
            least = measure.memory(problem, Variant("memfit", dict(budget="min", offload=offload)))
            cells += [f"{least.peak / MIB:,.0f}", f"{least.planning:.1f}"]
        print(f"| {batch} × {size} × {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
