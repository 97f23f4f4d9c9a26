"""Runs a command as if nothing stood between it and whoever started memfit."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGBREAK"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1


def run(command: list[str], environment: dict[str, str], meanwhile: Callable[[], None]) -> int:
    """Return its exit status, which is negative if a signal has killed it."""
    received: list[int] = []
    for number in (getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:  # The command must inherit `nohup`.
            signal.signal(number, lambda number, frame: received.append(number))
    child = subprocess.Popen(command, env=environment, close_fds=False, **_dying_with_us())
    with _Witness() as witness:
        while child.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
            while received:
                number = received.pop(0)
                if not witness.has_had(number):
                    child.send_signal(number)
            meanwhile()
    return child.returncode


def exit_as(status: int) -> int:
    """A shell's loop stops at Ctrl-C only if the program has died of the signal."""
    if status >= 0:
        return status
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status


def _dying_with_us() -> dict[str, Any]:
    """SIGKILL cannot be passed on, but Linux can send it when the parent dies."""
    if sys.platform != "linux":
        return {}
    return {"preexec_fn": partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)}


class _Witness:
    """An idle process in our group, which dies of any signal that goes to the whole group.

    The command has had such a signal already, and many tools take a second Ctrl-C for an order to
    quit without saving. On Windows, a console's signals always go to all its processes.
    """

    def __enter__(self) -> "_Witness":
        streams: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self._process = os.name == "posix" and subprocess.Popen(
            ["/bin/sh", "-c", "read _"], **streams
        )
        return self

    def __exit__(self, *error: object) -> None:
        if self._process:
            self._process.communicate()

    def has_had(self, number: int) -> bool:
        if not self._process:
            return True
        try:
            status = self._process.wait(_POLL_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.__exit__()
        self.__enter__()
        return status == -number
