"""Holds a benchmark's options, and gathers its rows."""

import json
import os
import platform
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import manual


@dataclass
class Session:
    device: str
    precision: str | None
    only: list[str]
    data: Path
    folder: Path
    """The benchmark may write here."""
    columns: dict[str, str] = field(default_factory=dict)
    """Each heading has the format of its numbers."""
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def chosen(self, cases: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        wanted = self.only or [""]
        return (item for item in cases.items() if any(part in item[0] for part in wanted))

    def add(self, *row: Any, meets_target: bool = True) -> None:
        self.rows.append(row)
        self.missed += [] if meets_target else [row[0]]
        lines = manual.table(self.columns, self.rows).splitlines()
        print(*lines[-1 if self.rows[1:] else 0 :], sep="\n", flush=True)

    def store(self, name: str) -> None:
        """Another device or precision, or a part of the rows, gets a file of its own."""
        device = self.device.partition(":")[0]
        parts = name, device != "cpu" and device, self.precision, self.only and "part"
        result = {key: getattr(self, key) for key in ("columns", "rows", "missed")}
        text = json.dumps({"machine": _machine(self.device)} | result, indent=1)
        (manual.RESULTS / f"{'-'.join(filter(None, parts))}.json").write_text(f"{text}\n")


def _machine(device: str) -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text().partition("model name")[2]
    processor = described.partition("\n")[0].strip("\t :") or platform.machine()
    commit = subprocess.run(["git", "describe", "--always"], capture_output=True, text=True)
    return {
        "processor": f"{processor} with {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "device": torch.cuda.get_device_name(device) if "cuda" in device else device,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "commit": commit.stdout.strip(),
    }
