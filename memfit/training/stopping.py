"""Watches for outside reasons to end a run: signals, and a host short of memory."""

import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import psutil

from memfit.autoscale.device.host import host_memory
from memfit.autoscale.plan import format_bytes
from memfit.data.loading import Loader

FINISHED = "finished"
STOPPED_EARLY = "stopped early"
INTERRUPTED = "interrupted"
DIVERGED = "diverged"
OUT_OF_HOST_MEMORY = "out of host memory"
FAILED = "failed"
GOOD_ENDINGS = (FINISHED, STOPPED_EARLY)

_RESERVE_BYTES = 200 * 10**6
_RESERVE_SHARE = 0.02


@dataclass(frozen=True)
class Ending:
    kind: str
    reason: str


class Interruptions:
    """While it is entered, a first Ctrl-C or SIGTERM only asks the run to stop."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._ending: Ending | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._on_signal)

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._ending and number == signal.SIGINT and not _under_torchrun():
            raise KeyboardInterrupt
        cause = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
        self._ending = Ending(INTERRUPTED, f"it was sent {cause}")

    def ending(self) -> Ending | None:
        """Where the host runs short, loader workers go first, and then the run."""
        available, total = host_memory()
        if not self._ending and available < max(_RESERVE_BYTES, _RESERVE_SHARE * total):
            cause = (
                f"the host has {format_bytes(max(0, available))} of memory left, and this run's "
                f"processes hold {format_bytes(_held_by_our_processes())}"
            )
            if self._loader.workers:
                self._loader.shed_workers(cause)
            else:
                remedy = "close other programs or lower memory.budget"
                self._ending = Ending(OUT_OF_HOST_MEMORY, f"{cause}; {remedy}")
        return self._ending


def _under_torchrun() -> bool:
    """It passes on the Ctrl-C that the terminal may have sent us already."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _held_by_our_processes() -> int:
    own = psutil.Process()
    total = own.memory_info().rss
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss  # The rest is shared with us.
    return int(total)
