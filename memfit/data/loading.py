"""Loads batches with as many workers as the host has room for, and goes on when one fails."""

import shutil
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from memfit.autoscale.device.host import host_memory, processes_here
from memfit.autoscale.device.torch_private import tree_leaves
from memfit.autoscale.plan import format_bytes
from memfit.errors import UserError

_WORKER_BYTES = 400 * 10**6
"""A spawned worker shares no memory with us, and takes this much before it loads anything."""
_PINNING_FAULTS = ("pin memory", "error: out of memory")
_WORKER_FAULTS = (
    "exited unexpectedly",
    "killed by signal",
    "shared memory",
    "unable to write to file",
    "memoryerror",
    "insufficient memory",
    "can't allocate memory",
    "cannot allocate memory",
)


@dataclass
class Items(Dataset[Any]):
    """Loads items by their numbers."""

    load: Callable[[int], Any]

    def __getitem__(self, number: int) -> Any:
        return self.load(number)


@dataclass(frozen=True)
class Batches:
    dataset: Dataset[Any]
    keys: Callable[[int], list[Any]]

    def __call__(self, step: int) -> Any:
        return default_collate([self.dataset[key] for key in self.keys(step)])


class Loader:
    """What an item holds depends on its number alone, so a loader can be replaced at any point."""

    def __init__(self, workers: int, pin: bool, notify: Callable[[str], None]) -> None:
        self.workers, self._pin, self._notify = workers, pin, notify

    def shed_workers(self, cause: str) -> None:
        self.workers //= 2
        self._notify(f"Going on with {self.workers} loader workers, because {cause}.")

    def feed(self, load: Callable[[int], Any], numbers: range) -> Generator[Any, None, None]:
        if not numbers:
            return
        item = load(numbers[0])  # Here, to learn its size before any worker starts.
        size, done = sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(item)), 1
        yield item
        del item
        while done < len(numbers):
            prefetch, workers = self._fit(size), self.workers
            items = self._batches(Items(load), numbers[done:], prefetch)
            while done < len(numbers) and workers == self.workers:
                try:
                    fetched = [next(items)]
                except UserError as error:  # A worker puts its traceback in front of the message.
                    raise UserError(str(error).rpartition("UserError: ")[2].strip()) from None
                except Exception as error:
                    if not self._cure(error):
                        raise
                    break
                done += 1
                yield fetched.pop()
            del items

    def _fit(self, size: int) -> int:
        """Lower the workers to what there is room for, and return how far each may run ahead."""
        neighbours = processes_here()
        shared, free = _shared_memory() / neighbours, host_memory()[0] / 2 / neighbours

        def most(prefetch: int) -> int:  # We hold two batches, and a worker also its samples.
            by_shared = (shared / max(size, 1) - 2) / prefetch
            return max(0, int(min(by_shared, free / (_WORKER_BYTES + (prefetch + 1) * size))))

        if most(1) < self.workers:
            self._notify(
                f"Using {most(1)} loader workers, not {self.workers}: a batch takes "
                f"{format_bytes(size)}, and they can have {format_bytes(min(shared, free))} of "
                "shared memory. For more, free host memory or enlarge /dev/shm (in Docker, with "
                "--shm-size=8g)."
            )
            self.workers = most(1)
        return 2 if most(2) >= self.workers else 1

    def _batches(self, items: Items, numbers: range, prefetch: int) -> Iterator[Any]:
        loader = DataLoader(
            items,
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=min(self.workers, len(numbers)),
            prefetch_factor=prefetch if self.workers else None,
            pin_memory=self._pin,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # So that it leaves the global one alone.
        )
        with _deaths_reported():
            iterator = iter(loader)
        for _ in numbers:
            with _deaths_reported():
                fetched = [next(iterator)]
            yield fetched.pop()

    def _cure(self, error: Exception) -> bool:
        text, cut_off = str(error).lower(), isinstance(error, OSError | EOFError)
        if self._pin and any(words in text for words in _PINNING_FAULTS):
            self._pin = False
            self._notify("Going on without pinned memory, which the system refused.")
        elif self.workers and (cut_off or any(words in text for words in _WORKER_FAULTS)):
            self.shed_workers("one died or ran out of host or shared memory")
        else:
            return False
        return True


_torchs_handler: list[Any] = []


@contextmanager
def _deaths_reported() -> Iterator[None]:
    """Torch reports a dead worker by raising from a signal handler, which it installs for good.

    That ends a wait for a batch that will never come, but it could also tear an update in two.
    """
    if not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL
    try:
        for handler in _torchs_handler:
            signal.signal(signal.SIGCHLD, handler)
        yield
    finally:
        during = signal.signal(signal.SIGCHLD, before)
        _torchs_handler[:] = [during] if callable(during) and during is not before else []


def _shared_memory() -> float:
    with suppress(OSError):
        return shutil.disk_usage("/dev/shm").free
    return host_memory()[0]


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(index: int) -> None:
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The run saves first, and then stops us.
