"""Installs each tool, and runs its command with and without `memfit run`.

Three short runs give the memory and the agreement: the plain one, memfit's, and a plain one whose
first weights differ by rounding. Two runs of 20 steps give the time.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.gauge import FOR_MEMORY
from benchmarks.tools.commands import TOOLS, Job, Tool

_FEW_STEPS, _TIMED_STEPS, _MOST_TIME = 3, 20, 1.5
_OFFLINE = dict(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", WANDB_MODE="disabled", UV_OFFLINE="1")


class Trial:
    def __init__(self, tool: Tool, data: Path, folder: Path) -> None:
        self._tool, self._data, self._folder = tool, data, folder
        self._programs = folder / "environment" / "bin"
        uv = [sys.executable, "-m", "uv", "--quiet"]
        if not self._programs.exists():
            subprocess.run([*uv, "venv", "-p", sys.executable, self._programs.parent], check=True)
        install = ["pip", "install", "--compile-bytecode", "-p", self._programs / "python"]
        subprocess.run([*uv, *install, *tool.requirements.split()], check=True)

    def run(self, mode: str, steps: int, budget: int | None = None) -> dict:
        """Return the probe's records by kind, the weights, and the seconds of the whole command."""
        folder = self._folder / f"{mode}-{'memfit' if budget else 'plain'}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        path = {"PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "2"}
        job = Job(self._data, folder, steps, os.environ | _OFFLINE | path)
        command = [*map(str, self._tool.command(job))]
        if budget:  # With -E the launcher itself does not load the probe.
            command[:0] = sys.executable, "-Em", "memfit", "run", f"--budget={budget}", "--"
        probe = dict(PYTHONPATH=str(Path(__file__).resolve().with_name("probe")), PROBE_MODE=mode)
        environment = job.environment | probe | {"PROBE_FOLDER": str(folder)}
        environment |= FOR_MEMORY if mode == "memory" else {}
        start = time.perf_counter()
        with (folder / "output").open("w") as output:
            streams = dict(stdout=output, stderr=output)
            if subprocess.run(command, cwd=folder, env=environment, **streams).returncode:
                sys.exit(f"The command has failed. See {output.name}.")
        result = {"seconds": time.perf_counter() - start}
        for record in map(json.loads, (folder / "log").read_text().splitlines()):
            result.setdefault(record["kind"], []).append(record)
        weights = (folder / name for name in ("first", "last") if mode != "time")
        return result | {file.name: np.fromfile(file, np.float32) for file in weights}


def _peak(run: dict, *kinds: str) -> int:
    return max(record["peak"] for kind in kinds for record in run[kind])


def _gaps(plain: dict, other: dict) -> dict[str, float]:
    """The weights' difference is a share of how far they have moved."""
    losses = zip(plain["step"], other["step"], strict=True)
    distances = (np.linalg.norm(plain["last"] - each) for each in (other["last"], plain["first"]))
    return {
        "loss": max(abs(theirs["loss"] / ours["loss"] - 1) for ours, theirs in losses),
        "weights": float(np.divide(*distances)),
    }


def measure(tool: Tool, trial: Trial) -> dict:
    plain = trial.run("memory", _FEW_STEPS)
    budget = _peak(plain, "step", "update") // tool.saving
    ours = trial.run("memory", _FEW_STEPS, budget)
    timed = [trial.run("time", _TIMED_STEPS, each) for each in (None, budget)]
    in_steps = [sum(record["seconds"] for record in run["step"]) for run in timed]
    return {
        "tool": tool.requirements.split()[0],
        "plain_bytes": _peak(plain, "step", "update"),
        "budget_bytes": budget,
        "step_bytes": _peak(ours, "step", "update"),
        "validation_bytes": _peak(ours, "prediction"),
        "plain_seconds": timed[0]["seconds"],
        "time": timed[1]["seconds"] / timed[0]["seconds"],
        "time_in_steps": in_steps[1] / in_steps[0],
        "gaps": _gaps(plain, ours),
        "gaps_of_rounding": _gaps(plain, trial.run("rounded", _FEW_STEPS)),
    }


def holds(row: dict) -> bool:
    """Rounding is chaotic, so a gap may be ten times that of the one trial with other rounding."""
    agrees = all(
        gap <= 10 * row["gaps_of_rounding"][key] + 1e-6 for key, gap in row["gaps"].items()
    )
    fits = max(row["step_bytes"], row["validation_bytes"]) <= row["budget_bytes"]
    return agrees and fits and row["time"] <= _MOST_TIME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the environments and the runs")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=TOOLS)
    options, missed = parser.parse_args(), []
    for name in options.only:
        trial = Trial(TOOLS[name], options.data.resolve(), options.folder.resolve() / name)
        row = measure(TOOLS[name], trial)
        print(json.dumps({"name": name} | row), flush=True)
        missed += [] if holds(row) else [name]
    sys.exit(f"A target was missed: {', '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
