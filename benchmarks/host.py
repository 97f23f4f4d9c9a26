"""Host memory across a long run, and across the jobs of a sweep. Both should stay flat."""

import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import psutil

from benchmarks import measure
from memfit.cli import launch
from memfit.cli.main import main as command
from memfit.training.reporting import Reporter

_LARGEST_GROWTH = 0.02
_RECIPE = [
    "train",
    "device=cpu",
    "data.crop=32",
    "data.workers=1",
    "model.width=8",
    "model.depth=2",
]
_CASES = {
    "2,000 steps, at each of 20 validations": (
        ["train.steps=2000", "train.val_every=100", "train.batch_size=8"],
        (Reporter, "evaluation"),
    ),
    "A sweep, after each of 10 jobs": (
        ["-m", "seed=range(10)", "train.steps=20", "model.width=32"],
        (launch, "release_memory"),
    ),
}


def _held() -> int:
    """By this process and its loader workers, with the pages that they share counted once."""
    own = psutil.Process()
    return sum(process.memory_full_info().pss for process in [own, *own.children(recursive=True)])


def _readings(case: str) -> list[int]:
    (overrides, (owner, name)), readings = _CASES[case], []
    original = getattr(owner, name)

    def watched(*args: object) -> None:
        original(*args)
        readings.append(_held())

    with (
        tempfile.TemporaryDirectory() as folder,
        open(os.devnull, "w") as null,
        redirect_stdout(null),
        redirect_stderr(null),
        mock.patch.object(owner, name, watched),
    ):
        assert command([*_RECIPE, *overrides, f"run_dir={folder}"]) == 0
    return readings


def main() -> int:
    print("| Case | First, MiB | Highest later | Last | Growth |\n|---|---|---|---|---|")
    misses = 0
    for case in _CASES:
        first, *later = (size / 2**20 for size in measure.in_fresh_process({}, _readings, case))
        growth = max(later) / first - 1
        misses += growth >= _LARGEST_GROWTH
        print(f"| {case} | {first:.0f} | {max(later):.0f} | {later[-1]:.0f} | {growth:+.1%} |")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
