"""What a smaller patch does to `seg_volumes` on the hippocampus set, beside memfit in its memory.

All see the same number of voxels.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import memfit
from benchmarks.accuracy import row
from benchmarks.measure import in_fresh_process

_PATCH, _SMALLER = [32, 48, 32], [24, 32, 24]
_ARMS: dict[str, dict[str, Any]] = {
    "The recipe, with no budget": {"data.crop": _PATCH},
    "memfit": {"data.crop": _PATCH, "memory.budget": "90MB"},
    "A smaller patch": {"data.crop": _SMALLER},
}


def _trained(keys: dict[str, Any]) -> tuple[float, int]:
    """The Dice in percent, and the peak in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        summary = memfit.train("seg_volumes", keys | {"run_dir": f"{folder}/run"})
    return 100 * summary["metrics"]["foreground_dice"], summary["peak_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--steps", type=int, default=200, help="of the recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    print("| Way | Steps | Mean Dice | Standard deviation | Each seed | Peak, MB |")
    print("|---" * 6 + "|")
    for name, own in _ARMS.items():
        steps = round(args.steps * math.prod(_PATCH) / math.prod(own["data.crop"]))
        keys = own | {"data.root": args.data / "hippocampus", "train.steps": steps}
        runs = [in_fresh_process({}, _trained, keys | {"seed": seed}) for seed in args.seeds]
        scores, peaks = zip(*runs, strict=True)
        print(row(name, steps, list(scores)), f"{max(peaks) / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
