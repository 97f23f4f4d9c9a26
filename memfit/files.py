"""Writes files so that each appears under its name only once it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from memfit.errors import UserError

Record = dict[str, Any]
"""A record holds only JSON's types."""

FORMAT = 2
"""This is the version of a run's files. `upgrade.py` brings earlier ones up to it."""
OUTPUT_FORMAT = 1
"""This is the version of exports and predictions."""
CREATOR = f"memfit, format {OUTPUT_FORMAT}"
"""It stands in files of other programs' formats, where they have a place for it."""


class WriteError(UserError):
    """What the file held before is untouched."""


@contextmanager
def replacing(path: Path, key: str) -> Iterator[IO[bytes]]:
    """`key` is the setting that chose the place."""
    with replacing_path(path, key) as partial, partial.open("wb") as file:
        yield file


@contextmanager
def replacing_path(path: Path, key: str) -> Iterator[Path]:
    """Yield a path to write to, which then replaces the file in one move."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in the latter.
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", error)
        raise WriteError(
            f"{path} cannot be written ({cause}). Free some space or change {key}."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()
