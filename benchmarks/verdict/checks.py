"""What a check is, and a process to run checks in that may die without taking the rest along."""

import logging
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.devices import device_named
from benchmarks.gauge import FOR_MEMORY, Gauge, gauge_for
from memfit.autoscale.device.accelerator import Accelerator, accelerator_of
from memfit.autoscale.device.memory import copies_in_background, has_float64
from memfit.autoscale.state.precision import autocast_dtype

PASSED, FAILED, SKIPPED, MEASURED = "passed", "FAILED", "skipped", "measured"
_WEIGHT_BYTES = (1 << 20) + 1


@dataclass(frozen=True)
class Setup:
    device: str
    small: bool
    earlier: dict[str, dict[str, Any]] = field(default_factory=dict)
    """These are the figures of the part's checks so far."""

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def accelerator(self) -> Accelerator | None:
        return accelerator_of(torch.device(self.device))

    @property
    def precisions(self) -> tuple[str | None, ...]:
        """Memory and speed are checked in these. Every GPU in use computes in fp16."""
        return (None, "fp16") if self.is_gpu else (None,)

    def require(self, precision: str | None) -> None:
        device = torch.device(self.device)
        if precision == "float64" and not has_float64(device):
            raise NotApplicableError("the GPU has no float64")
        if precision == "bf16" and self.is_gpu and autocast_dtype("auto", device) != torch.bfloat16:
            raise NotApplicableError("the GPU has no bf16 of its own")

    def loaded(self, batch: Iterable[Tensor]) -> list[Tensor]:
        """Return it as a loader gives it: on the host, and pinned for a GPU."""
        pins = copies_in_background(torch.device(self.device))
        return [tensor.pin_memory() if pins else tensor for tensor in batch]

    def gauge(self) -> Gauge:
        if self.device.startswith("mps"):
            raise NotApplicableError("torch keeps no peak for Apple's GPUs")
        if not (self.is_gpu or os.access("/proc/self/clear_refs", os.W_OK)):
            raise NotApplicableError("a CPU's memory is measured through Linux's /proc")
        return gauge_for(self.device)


@dataclass(frozen=True)
class Result:
    status: str
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    traceback: str | None = None

    @classmethod
    def judged(cls, summary: str, figures: dict[str, Any], faults: list[str]) -> "Result":
        return cls(FAILED if faults else PASSED, "; ".join([*faults, summary]), figures)


Check = Callable[[Setup], Result]


def titled(name: str, precision: str | None) -> str:
    return f"{name}, {precision or 'float32'}"


class NotApplicableError(Exception):
    """The device lacks what the check needs."""


class Worker:
    """Runs one check after another. After a crash the next gets a fresh process.

    An error on a GPU can spoil all later calls, and a traceback keeps tensors alive.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: Any = None

    def run(self, check: Check, setup: Setup) -> Result:
        if self._process is None:
            self._start(setup)
        try:
            self._connection.send((check, setup))
            if self._connection.poll(self._timeout):
                result = self._connection.recv()
            else:
                result = Result(FAILED, f"no answer in {self._timeout:g} s; see --timeout")
        except (EOFError, OSError):
            self._process.join()
            result = Result(FAILED, f"its process died with exit code {self._process.exitcode}")
        if result.status == FAILED and not result.figures:
            self.close()
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self, setup: Setup) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._connection, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs,), daemon=True)
        with mock.patch.dict(os.environ, {} if setup.is_gpu else FOR_MEMORY):
            self._process.start()
        theirs.close()


def _serve(connection: Connection) -> None:
    weight = None
    while True:
        check, setup = connection.recv()
        try:
            if setup.is_gpu and weight is None:
                torch.accelerator.set_device_index(device := device_named(setup.device))
                # A user's model is on the GPU before memfit is, in a partly free segment.
                weight = torch.empty(_WEIGHT_BYTES, dtype=torch.uint8, device=device)
            result = check(setup)
        except NotApplicableError as error:
            result = Result(SKIPPED, str(error))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            result = Result(FAILED, f"{type(error).__name__}: {cause}", {}, traceback.format_exc())
        connection.send(result)


@contextmanager
def memfits_warnings() -> Iterator[list[str]]:
    """Return memfit's warnings, such as that a step was repeated or skipped."""
    messages: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    logging.getLogger("memfit").addFilter(note)
    try:
        yield messages
    finally:
        logging.getLogger("memfit").removeFilter(note)
