"""The command line of `memfit run`. It loads neither torch nor Hydra."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memfit.autoscale.device.budget import Budget
from memfit.errors import UserError
from memfit.files import replacing
from memfit.run import child
from memfit.run.summary import Summary

_STARTUP = Path(__file__).resolve().parent / "startup"
_PIPX_SHEBANG = re.compile(rb"#!(\S*python[\d.]*) -E\s")


def main(arguments: Sequence[str]) -> int:
    try:
        options = _parsed(arguments)
    except SystemExit as stop:  # It has printed the help, or what is wrong.
        return int(stop.code or 0)
    with tempfile.NamedTemporaryFile(prefix="memfit-run-", suffix=".jsonl", delete=False) as events:
        summary = Summary(events, _say)
        command, environment = _within_reach(options.command)
        inherited = environment.get("PYTHONPATH")
        environment |= {
            "PYTHONPATH": os.pathsep.join([str(_STARTUP), *([inherited] if inherited else [])]),
            "MEMFIT_RUN_EVENTS": events.name,
            "MEMFIT_RUN_BUDGET": options.budget,
            "MEMFIT_RUN_OFFLOAD": "" if options.no_offload else "1",
        }
        try:
            status = child.run(command, environment, summary.read)
            summary.finish()
        except OSError as error:
            _say(f"{command[0]} cannot be started ({error.strerror}). Check its name and PATH.")
            return 127 if isinstance(error, FileNotFoundError) else 126
        finally:
            events.close()
            Path(events.name).unlink(missing_ok=True)
    if options.report:
        report = dict(command=options.command, budget=options.budget, exit_status=status)
        try:
            with replacing(options.report, "--report") as file:
                file.write(json.dumps(report | summary.as_dict(), indent=2).encode())
        except UserError as error:
            _say(str(error))
    return child.exit_as(status)


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "memfit run",
        "memfit run [--budget 6GB] [--no-offload] [--report FILE.json] -- COMMAND ...",
        "Run any training command, unedited, with every step and prediction inside a budget.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--budget", default="auto", help="for each process: 6GB, 7.5GiB, 80%%, auto or min")
    add("--no-offload", action="store_true", help="move nothing to the host or to a scratch file")
    add("--report", type=Path, metavar="FILE.json", help="also write the plans and savings there")
    add("command", nargs=argparse.REMAINDER, help="the command, as you would type it")
    options = parser.parse_args(arguments)
    options.command = options.command[options.command[:1] == ["--"] :]
    if not options.command:
        parser.error("give a command, as in: memfit run --budget 6GB -- python train.py")
    try:
        Budget.parse(options.budget)
    except ValueError as error:
        parser.error(f"--budget: {error}")
    if options.report and not _is_writable(options.report):
        parser.error(
            f"--report: {options.report} cannot be written. Name a file in your own folder."
        )
    return options


def _is_writable(file: Path) -> bool:
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    return folder.is_dir() and os.access(folder, os.W_OK) and not file.is_dir()


def _within_reach(command: list[str]) -> tuple[list[str], dict[str, str]]:
    """pipx starts a tool with `python -E`. Dropping Python's variables has the same effect."""
    script = shutil.which(command[0]) or command[0]
    with suppress(OSError), open(script, "rb") as file:
        if match := _PIPX_SHEBANG.match(file.readline(4096)):
            kept = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
            return [os.fsdecode(match[1]), script, *command[1:]], kept
    return [script if os.name == "nt" else command[0], *command[1:]], dict(os.environ)


def _say(text: str) -> None:
    with suppress(OSError):  # Whoever was reading has gone, which is the command's business.
        print(f"memfit: {text}", file=sys.stderr, flush=True)
