"""Shows progress, as a bar on a terminal and as a line now and then in a file."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Lines(tqdm):  # type: ignore[type-arg]
    _shown_at = 0.0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        now = time.monotonic()
        self._shown_at = self._shown_at or now
        if msg is None and now - self._shown_at >= _SECONDS_BETWEEN_LINES:
            self._shown_at = now
            with suppress(OSError):
                print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """A line stays."""

    def close(self) -> None:
        self.leave = False
        super().close()


def progress_bar(
    items: Iterable[Any] | None, title: str, total: int | None = None, **options: Any
) -> Any:
    """The options are tqdm's. Unless they say otherwise, a quick job shows nothing."""
    options = dict(leave=False, delay=2, dynamic_ncols=True) | options
    kind: Any = tqdm
    if not sys.stderr.isatty():
        kind, options = _Lines, options | dict(ncols=0, dynamic_ncols=False, delay=0)
    return kind(items, title, total, **options)
