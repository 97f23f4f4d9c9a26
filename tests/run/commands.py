"""Starts `memfit run` as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.forks import REPOSITORY

LAUNCHER = [sys.executable, "-m", "memfit", "run"]


def run(*command, options=(), environment=None, **more):
    """Return the finished process, with the report as its attribute."""
    words = [*LAUNCHER, "--report", "report.json", *options, "--", *command]
    environment = os.environ | (environment or {})
    done = subprocess.run(words, env=environment, capture_output=True, text=True, **more)
    report = Path(more.get("cwd", "."), "report.json")
    done.report = json.loads(report.read_text()) if report.exists() else None
    return done


def python(code, **more):
    return run(sys.executable, "-c", code, **more)


def with_and_without(arguments, budget, folder=Path()):
    """Run a Python in two folders, and return the report. The files that it writes stay there."""
    environment = {"PYTHONPATH": str(REPOSITORY), "GLOO_SOCKET_IFNAME": "lo"}
    command, plain, ours = [sys.executable, *arguments], folder / "plain", folder / "ours"
    plain.mkdir(), ours.mkdir()
    subprocess.run(command, cwd=plain, env=os.environ | environment, check=True)
    done = run(*command, options=["--budget", budget], environment=environment, cwd=ours)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.report
