"""Judges a device: is the step exact there, does it keep its budget, and how fast is it?"""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.verdict import budgets, constants, parity, speed
from benchmarks.verdict.checks import Setup
from benchmarks.verdict.report import run

PARTS = {
    "constants": constants.checks,
    "parity": parity.checks,
    "budgets": budgets.checks,
    "speed": speed.checks,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.verdict", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--small", action="store_true", help="the same checks, at toy sizes")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("verdict.json"), metavar="FILE")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for any one check")
    args = parser.parse_args()

    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    device = "cuda:0" if args.device == "cuda" else args.device
    if device not in ("cpu", *cards):
        parser.error(
            f"--device {args.device} is not here: torch {torch.__version__} sees "
            f"{', '.join(cards) or 'no CUDA card'}. Without one, give --device cpu --small."
        )
    if args.output.is_dir():
        parser.error(f"--output {args.output} is a folder. Give a file, such as verdict.json.")
    setup = Setup(device, args.small)
    parts = {"device": constants.description()}
    parts |= {name: PARTS[name](setup) for name in args.parts}
    return run(setup, parts, args.output, args.timeout)


if __name__ == "__main__":
    sys.exit(main())
