"""Judges a device: is the step exact there, does it keep its budget, and how fast is it?"""

import argparse
import importlib.util
import sys
from pathlib import Path

# Torch installs neither. Only Linux tells the host's memory without psutil.
for _name in ("numpy",) if sys.platform == "linux" else ("numpy", "psutil"):
    if not importlib.util.find_spec(_name):
        sys.exit(f"The verdict needs {_name} beside torch. Run: pip install {_name}")

import torch  # noqa: E402

from benchmarks.devices import device_named  # noqa: E402
from benchmarks.verdict import budgets, constants, parity, speed  # noqa: E402
from benchmarks.verdict.checks import Setup  # noqa: E402
from benchmarks.verdict.report import run  # noqa: E402
from memfit.autoscale.device.memory import current_accelerator  # noqa: E402

PARTS = {
    "constants": constants.checks,
    "parity": parity.checks,
    "budgets": budgets.checks,
    "speed": speed.checks,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.verdict", description=__doc__)
    parser.add_argument("--device", help="such as cuda:1, mps, cpu or sim; by default the GPU")
    parser.add_argument("--small", action="store_true", help="the same checks, at toy sizes")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("verdict.json"), metavar="FILE")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for any one check")
    args = parser.parse_args()

    try:
        device = device_named(args.device or str(current_accelerator() or "cuda"))
    except RuntimeError as error:
        parser.error(f"--device {args.device}: {error}")
    present, count = current_accelerator(), torch.accelerator.device_count()
    gpus = [f"{present.type}:{index}" for index in range(count)] if present else []
    if str(device) not in ("cpu", *gpus):
        parser.error(
            f"{device} is not here: torch {torch.__version__} sees {', '.join(gpus) or 'no GPU'}. "
            "Without one, give --device sim --small, or --device cpu --small."
        )
    if args.output.is_dir():
        parser.error(f"--output {args.output} is a folder. Give a file, such as verdict.json.")
    setup = Setup(str(device), args.small)
    parts = {"device": constants.description()}
    parts |= {name: PARTS[name](setup) for name in args.parts}
    return run(setup, parts, args.output, args.timeout)


if __name__ == "__main__":
    sys.exit(main())
