"""Installs each tool, and runs its command with and without `memfit run`.

Three short runs give the memory and the agreement: the plain one, memfit's, and a plain one whose
first weights differ by rounding. Two runs of 20 steps give the time.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.gauge import FOR_MEMORY
from benchmarks.session import Session
from benchmarks.tools.commands import TOOLS, Job, Tool

_FEW_STEPS, _TIMED_STEPS, _MOST_TIME = 3, 20, 1.5
_OFFLINE = dict(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", WANDB_MODE="disabled", UV_OFFLINE="1")


def installed(tool: Tool, folder: Path) -> Path:
    """Give the tool an environment of its own, and return the folder of its programs."""
    programs, uv = folder / "environment" / "bin", [sys.executable, "-m", "uv", "--quiet"]
    if not programs.exists():
        subprocess.run([*uv, "venv", "-p", sys.executable, programs.parent], check=True)
    install = ["pip", "install", "--compile-bytecode", "-p", programs / "python"]
    subprocess.run([*uv, *install, *tool.requirements.split()], check=True)
    return programs


class Trial:
    def __init__(self, tool: Tool, data: Path, folder: Path) -> None:
        self._tool, self._data, self._folder = tool, data, folder
        self._programs = installed(tool, folder)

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


def _gaps(plain: dict, other: dict) -> list[float]:
    """Return the losses' largest relative gap, and the weights' as a share of their movement."""
    losses = zip(plain["step"], other["step"], strict=True)
    distances = (np.linalg.norm(plain["last"] - each) for each in (other["last"], plain["first"]))
    return [max(abs(b["loss"] / a["loss"] - 1) for a, b in losses), float(np.divide(*distances))]


def tools(session: Session) -> None:
    sizes = "Tool", "Plain step, MB", "Budget", "Step", "Validation"
    session.columns = dict.fromkeys(sizes, ",.0f") | {"Times less": ".1f", "Time": ".2f"}
    session.columns |= dict.fromkeys(("Gap in loss and weights", "Rounding's own"), ".0e")
    for name, tool in session.chosen(TOOLS):
        trial = Trial(tool, session.data, session.folder / name)
        plain = trial.run("memory", _FEW_STEPS)
        budget = (before := _peak(plain, "step", "update")) // tool.saving
        ours, rounded = trial.run("memory", _FEW_STEPS, budget), trial.run("rounded", _FEW_STEPS)
        peaks = _peak(ours, "step", "update"), _peak(ours, "prediction")
        alone, under = (trial.run("time", _TIMED_STEPS, each)["seconds"] for each in (None, budget))
        gaps = _gaps(plain, ours), _gaps(plain, rounded)
        # Rounding is chaotic, so a gap may be ten times that of the one trial with other rounding.
        agrees = all(gap <= 10 * noise + 1e-6 for gap, noise in zip(*gaps, strict=True))
        met = agrees and max(peaks) <= budget and under <= _MOST_TIME * alone
        megabytes = (size / 1e6 for size in (before, budget, *peaks))
        session.add(name, *megabytes, before / peaks[0], under / alone, *gaps, meets_target=met)
