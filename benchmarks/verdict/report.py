"""Runs the checks, and reports each as soon as it is known."""

import json
import math
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.verdict.checks import FAILED, Check, Setup, Worker
from memfit.autoscale.device.torch_private import tree_map_only

FORMAT = 1


def run(setup: Setup, parts: dict[str, dict[str, Check]], output: Path, timeout: float) -> int:
    """Return the exit status."""
    began, statuses = time.monotonic(), Counter[str]()
    record: dict[str, Any] = {"format": FORMAT, "device": setup.device, "small": setup.small}
    record |= {"passed": None, "seconds": 0, "parts": {}}
    _write(record, output)
    print("| Part | Check | Result | Figures |\n|---|---|---|---|", flush=True)
    with closing(Worker(timeout)) as worker:
        for part, checks in parts.items():
            done = record["parts"][part] = {}
            for name, check in checks.items():
                start = time.monotonic()
                earlier = {key: entry["figures"] for key, entry in done.items()}
                result = worker.run(check, replace(setup, earlier=earlier))
                statuses[result.status] += 1
                done[name] = asdict(result) | {"seconds": round(time.monotonic() - start, 1)}
                record["seconds"] = round(time.monotonic() - began, 1)
                _write(record, output)
                summary = _in_ascii(result.summary).replace("|", "/")
                print(f"| {part} | {name} | {result.status} | {summary} |", flush=True)
    record["passed"] = not statuses[FAILED]
    _write(record, output)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    print(f"\n{counts}, in {record['seconds']:.0f} s. All figures and tracebacks are in {output}.")
    return int(not record["passed"])


def _in_ascii(text: str) -> str:
    """Return a text that any console can print."""
    return text.replace("×", "x").encode("ascii", "backslashreplace").decode()


def _write(record: dict[str, Any], output: Path) -> None:
    """Write the file whole or not at all, as the run may be stopped at any moment."""
    strict = tree_map_only(float, lambda number: number if math.isfinite(number) else None, record)
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_name(f"{output.name}.part")
    partial.write_text(json.dumps(strict, indent=1), encoding="utf-8")
    partial.replace(output)
