"""Times a first and a second run of one recipe, from the command to the first step."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.session import Session

_LAST_LINE = "Validation:"
"""A run prints this just before its first step."""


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


def budgets(session: Session) -> None:
    session.columns = {"Budget": "", "First run, s": ".1f", "Second, s": ".1f"}
    for budget in ("auto", "400MB", "200MB"):
        keys = [
            "conf=seg_camvid",
            f"data.root={session.data / 'camvid'}",
            f"memory.budget={budget}",
        ]
        with tempfile.TemporaryDirectory() as cache:
            session.add(f"`{budget}`", *(seconds_to_start(keys, cache) for _ in range(2)))
