"""Remembers what was found in files, for as long as they stay as they are."""

import json
import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

_FAULTS = (OSError, RuntimeError, ValueError, sqlite3.Error)


def stamp_of(*paths: Path) -> str | None:
    """Return a text that changes whenever one of the files does."""
    try:
        beside = (file for path in paths for file in _sidecars(path) if os.path.exists(file))
        states = [(path, os.stat(path)) for path in map(str, (*paths, *beside))]
    except OSError:
        return None
    return repr([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states])


def _sidecars(path: Path) -> list[str]:
    """Return the files that may give an image or a stack its place, its mask or its spacing."""
    stem, suffix = os.path.splitext(path)
    ends = f"{suffix}w", f"{suffix[:2]}{suffix[-1:]}w", ".wld", f"{suffix}.aux.xml", f"{suffix}.msk"
    return [*(stem + end for end in ends), f"{stem.removesuffix('_0000')}.json"]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memfit"


class Cache:
    """Keeps JSON in one table. It only saves time, so one that fails is passed over."""

    def __init__(self, name: str, version: int) -> None:
        self._database: sqlite3.Connection | None = None
        with suppress(*_FAULTS):
            cache_folder().mkdir(parents=True, exist_ok=True)
            file = cache_folder() / f"{name}-format-{version}.sqlite"
            self._database = sqlite3.connect(file, timeout=1, isolation_level=None)
        self._execute("PRAGMA synchronous = OFF")
        self._execute("CREATE TABLE IF NOT EXISTS cache (key TEXT PRIMARY KEY, content TEXT)")

    def get(self, key: str) -> Any:
        with suppress(*_FAULTS, TypeError):
            return json.loads(self._execute("SELECT content FROM cache WHERE key = ?", key)[0])

    def put(self, key: str, content: Any) -> None:
        self._execute("REPLACE INTO cache VALUES (?, ?)", key, json.dumps(content))

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _execute(self, statement: str, *values: str) -> Any:
        with suppress(*_FAULTS):
            return self._database and self._database.execute(statement, values).fetchone()
