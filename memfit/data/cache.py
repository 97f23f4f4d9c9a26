"""Remembers what was found in files, for as long as they stay as they are."""

import os
import sqlite3
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import diskcache

_FAULTS = (OSError, RuntimeError, ValueError, sqlite3.Error, zlib.error, diskcache.Timeout)


def stamp_of(*paths: Path) -> str | None:
    """It changes whenever one of the files does."""
    try:
        states = [(str(path), path.stat()) for path in paths]
    except OSError:
        return None
    return repr([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states])


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "memfit"


class Cache:
    """It only saves time, so one that cannot be read or written is passed over."""

    def __init__(self, name: str, version: int) -> None:
        self._store: diskcache.Cache | None = None
        with suppress(*_FAULTS):
            self._store = diskcache.Cache(
                cache_folder() / f"{name}-format-{version}",
                timeout=1,
                disk=diskcache.JSONDisk,
                sqlite_journal_mode="truncate",  # The default does not work on network drives.
                sqlite_synchronous=0,
            )

    def get(self, key: str) -> Any:
        with suppress(*_FAULTS):
            return None if self._store is None else self._store.get(key)

    def put(self, key: str, content: Any) -> None:
        if self._store is not None:
            with suppress(*_FAULTS):
                self._store.set(key, content)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
