"""How long a first and a second run of one recipe take to reach their first step."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_LAST_LINE = "Validation:"
"""Of those that a run prints before its first step."""


def seconds_to_start(overrides: list[str], cache: str) -> float:
    environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "memfit", "train", *overrides, f"run_dir={folder}/run"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as run:
            started = any(line.startswith(_LAST_LINE) for line in run.stdout)
            seconds = time.perf_counter() - start
            run.kill()
    if not started:
        sys.exit("The run ended before its first step.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--budgets", nargs="+", default=["auto", "400MB", "200MB"])
    args = parser.parse_args()
    print("| Budget | First run, s | Second, s |\n|---|---|---|")
    for budget in args.budgets:
        recipe = ["conf=seg_camvid", f"data.root={args.data / 'camvid'}", f"memory.budget={budget}"]
        with tempfile.TemporaryDirectory() as cache:
            first, second = (seconds_to_start(recipe, cache) for _ in range(2))
        print(f"| {budget} | {first:.1f} | {second:.1f} |", flush=True)


if __name__ == "__main__":
    main()
