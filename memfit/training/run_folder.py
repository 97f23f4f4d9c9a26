"""Keeps the files of a run."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from memfit.config.upgrade import upgrade, upgrade_config
from memfit.data.text import read_yaml
from memfit.errors import UserError
from memfit.files import FORMAT, replacing

_CHECKPOINTS = ("last.pt", "best.pt")
_STORED_KEYS = {"format", "task", "device", "model", "data", "memory"}


class RunFolder:
    def __init__(self, path: Path, writes: bool = True) -> None:
        """Of several processes, only the first `writes`."""
        self.path, self.writes = path, writes

    def require_unused(self) -> None:
        if self.checkpoint() or (self.path / "summary.json").exists():
            raise UserError(
                f"run_dir: {self.path} already holds a training run. Add resume=true to go on with "
                "it, or choose another folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system lifts the lock when the process ends, however that is."""
        if not self.writes:
            yield
            return
        was_there, path = self.path.exists(), self.path / ".lock"
        lock = FileLock(path, blocking=False)
        # The folder may be one that cannot be written to, or the system one without locks.
        with suppress(OSError, NotImplementedError):
            try:
                lock.acquire()
            except Timeout:
                raise UserError(
                    f"run_dir: {self.path} is in use by another run. Wait for that to end, or "
                    "choose another folder."
                ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
            lock.release()
            if not was_there:
                with suppress(OSError):
                    self.path.rmdir()

    def recipe(self) -> dict[str, Any] | None:
        """Return what `config.yaml` holds, and refuse somebody else's file of that name."""
        path = self.path / "config.yaml"
        if not os.path.isfile(path):
            return None
        content = read_yaml(path)
        if not (isinstance(content, dict) and content.keys() >= _STORED_KEYS):
            raise UserError(
                f"run_dir: memfit did not write {path}, and a run there would replace it. Choose "
                "another folder, or rename the file. A recipe is given as conf=FILE."
            )
        return upgrade_config(content, path)

    @contextmanager
    def announcing(self, config: dict[str, Any]) -> Iterator[None]:
        """Store the recipe before the slow checks, so that a run killed in them can resume."""
        is_new = self.writes and not os.path.exists(self.path / "config.yaml")
        if is_new:
            self._write_config(config)
        try:
            yield
        except UserError:
            if is_new:
                (self.path / "config.yaml").unlink(missing_ok=True)
            raise

    def checkpoint(self, prefer: str = "last") -> Path | None:
        names = sorted(_CHECKPOINTS, key=lambda name: name != f"{prefer}.pt")
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    def begin(self, config: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._write_config(config)
        self.write_json("data.json", metadata)
        if self.writes:
            (self.path / "summary.json").unlink(missing_ok=True)

    def _write_config(self, config: dict[str, Any]) -> None:
        self.write_bytes("config.yaml", yaml.safe_dump(config, sort_keys=False).encode())

    def write_bytes(self, name: str, content: bytes) -> None:
        if self.writes:
            with replacing(self.path / name, "run_dir") as file:
                file.write(content)

    def write_json(self, name: str, content: dict[str, Any]) -> dict[str, Any]:
        """Return what the file holds."""
        strict: dict[str, Any] = _without_nan({"format": FORMAT} | content)
        self.write_bytes(name, (json.dumps(strict, indent=2, allow_nan=False) + "\n").encode())
        return strict

    def write_checkpoint(self, name: str, content: dict[str, Any]) -> None:
        if self.writes:
            with replacing(self.path / name, "run_dir") as file:
                torch.save({"format": FORMAT} | content, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # Torch itself does not look at the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive raises almost any type.
        cause = str(error).strip().partition("\n")[0][:120]
        raise UserError(
            f"{path} is cut off or damaged ({cause}). Restore it from a copy, or move it away so "
            "that the run's other checkpoint is used."
        ) from None
    if not isinstance(content, dict) or not {"format", "model", "config"} <= content.keys():
        raise UserError(f"{path} is not a checkpoint of memfit's. To start from it, give weights=.")
    return upgrade(content, path)


def _without_nan(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _without_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_without_nan(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
