"""Remembers what was found in files, for as long as they stay as they are."""

import hashlib
import json
import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any


def stamp_of(*paths: Path) -> str | None:
    """It changes whenever one of the files does."""
    try:
        states = [(str(path), path.stat()) for path in paths]
    except OSError:
        return None
    return repr([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states])


class Cache:
    """It only saves time, so one that cannot be read or written is passed over."""

    def __init__(self, name: str, version: int) -> None:
        self._new: list[tuple[bytes, str]] = []
        self._database: sqlite3.Connection | None = None
        with suppress(OSError, RuntimeError, sqlite3.Error):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memfit"
            folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(folder / f"{name}-format-{version}.sqlite", timeout=1)
            self._database.execute("CREATE TABLE IF NOT EXISTS found (key PRIMARY KEY, json)")

    def get(self, key: str) -> Any:
        with suppress(sqlite3.Error, ValueError):
            query = "SELECT json FROM found WHERE key = ?"
            row = self._database and self._database.execute(query, (_digest(key),)).fetchone()
            return json.loads(row[0]) if row else None

    def put(self, key: str, content: Any) -> None:
        self._new.append((_digest(key), json.dumps(content)))
        if len(self._new) >= 100:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._database:
            self._database.close()

    def _flush(self) -> None:
        if self._database and self._new:
            with suppress(sqlite3.Error), self._database:
                self._database.executemany("REPLACE INTO found VALUES (?, ?)", self._new)
        self._new = []


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()[:16]
