"""Where offloaded values wait: host memory for a GPU, a scratch file for a CPU."""

import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.device.host import host_memory, pinnable_bytes, processes_here
from memfit.autoscale.device.memory import copies_in_background, host_bytes, memory_of
from memfit.autoscale.device.scratch import require_scratch, scratch_errors
from memfit.autoscale.device.streams import side_stream, working_on
from memfit.autoscale.errors import OffloadError
from memfit.autoscale.plan import format_bytes

_MORE_MEMORY = "close other programs or lower data.workers"
_SLAB_BYTES = 1 << 26
"""Torch rounds a pinned block up to a power of two, and reuses it only for that size."""

_pinned: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()
"""These are the slabs of all the stores in this process."""

Spans = list[tuple[int, int]]
"""Offsets and sizes in a region, which together make up one contiguous tensor."""
Blank = Callable[[], Tensor]


class Store(ABC):
    """Regions of bytes. A region is given up when the last reference to it goes."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        """Where the values come from."""

    @abstractmethod
    def require(self, size: int) -> None:
        """Raises an `OffloadError` unless so many bytes are free."""

    @abstractmethod
    def reserve(self, size: int) -> Any: ...

    @abstractmethod
    def write(self, region: Any, offset: int, tensor: Tensor) -> None:
        """Copy a contiguous tensor in. It may stay alive until the next write, read or flush."""

    @abstractmethod
    def read(self, region: Any, offset: int, tensor: Tensor) -> None:
        """Fill a contiguous tensor."""

    @abstractmethod
    def read_ahead(self, region: Any, spans: Spans, blank: Blank) -> Callable[[], Tensor]:
        """Begin what can be done early of filling `blank()`, and return the way to finish it."""

    def read_all(self, region: Any, spans: Spans, blank: Blank) -> Tensor:
        tensor = blank()
        for offset, part in _filling(spans, tensor):
            self.read(region, offset, part)
        return tensor

    @abstractmethod
    def flush(self) -> None:
        """Let go of the tensor that was written last."""


def store_for(device: torch.device) -> Store:
    return FileStore(device) if device.type == "cpu" else HostStore(device)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def _filling(spans: Spans, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    parts = _bytes_of(tensor).split([size for _, size in spans])
    return zip((offset for offset, _ in spans), parts, strict=True)


@dataclass(eq=False)
class _Extent:
    start: int
    stop: int


class FileStore(Store):
    """Keeps values in one nameless file in the temporary folder, which dies with the process."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._file: Any = None
        self._regions: weakref.WeakSet[_Extent] = weakref.WeakSet()

    def require(self, size: int) -> None:
        require_scratch(size)

    def reserve(self, size: int) -> _Extent:
        """Reserve the first gap that is wide enough."""
        start = 0
        for other in sorted(self._regions, key=lambda each: each.start):
            if other.start - start >= size:
                break
            start = max(start, other.stop)
        region = _Extent(start, start + size)
        self._regions.add(region)
        return region

    def write(self, region: _Extent, offset: int, tensor: Tensor) -> None:
        with self._at(region.start + offset) as file:
            file.write(_bytes_of(tensor).numpy())
            file.flush()

    def read(self, region: _Extent, offset: int, tensor: Tensor) -> None:
        with self._at(region.start + offset) as file:
            if file.readinto(_bytes_of(tensor).numpy()) != tensor.nbytes:
                raise OSError("it is shorter than what was written")

    def read_ahead(self, region: _Extent, spans: Spans, blank: Blank) -> Callable[[], Tensor]:
        """The system brings it into its page cache meanwhile."""
        for offset, size in spans if hasattr(os, "posix_fadvise") else ():
            with scratch_errors():
                place = self._file.fileno(), region.start + offset, size
                os.posix_fadvise(*place, os.POSIX_FADV_WILLNEED)
        return partial(self.read_all, region, spans, blank)

    def flush(self) -> None:
        """A write is over when it returns."""

    @contextmanager
    def _at(self, position: int) -> Iterator[Any]:
        with scratch_errors():
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="memfit-")  # noqa: SIM115
                weakref.finalize(self, _close, self._file)
            self._file.seek(position)
            yield self._file


def _close(file: Any) -> None:
    with suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()


@dataclass(eq=False)
class _Slab:
    """Host memory that regions are cut from. It is free again when the last of them goes."""

    memory: Tensor
    used: int = 0

    def cut(self, most: int) -> Tensor:
        part = self.memory[self.used : self.used + most]
        self.used += len(part)
        return part


_Region = list[tuple[_Slab, Tensor]]


def _parts(region: _Region, offset: int, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts of the region from `offset` on, and of the bytes in `data`."""
    start = -offset
    for _, host in region:
        first, last = max(start, 0), min(start + len(host), len(data))
        if first < last:
            yield host[first - start : last - start], data[first:last]
        start += len(host)


class _PageableSlabs(list[Tensor]):
    """Holds free slabs. They outlast a step, since fresh pages would have to be faulted in."""


_pageable: "weakref.WeakValueDictionary[torch.device, _PageableSlabs]" = (
    weakref.WeakValueDictionary()
)
"""A device's stores share them, and they go when the last of those stores does."""


class HostStore(Store):
    """Pinned memory as far as the host can spare it, and then pageable memory.

    Writes and reads ahead run on a stream of their own, beside the work, if the device has one.
    The host waits only for copies to and from pageable memory.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._in_background = copies_in_background(device) and memory_of(device) is not None
        self._pinnable = pinnable_bytes() if self._in_background else 0
        self._slabs: weakref.WeakValueDictionary[int, _Slab] = weakref.WeakValueDictionary()
        self._spare: list[Tensor] = []
        self._pageable = _pageable.setdefault(device, _PageableSlabs())
        self._in_flight: Tensor | None = None
        self._is_busy = False

    @cached_property
    def _stream(self) -> torch.Stream | None:
        return side_stream(self.device) if self._in_background else None

    @property
    def _work(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device)

    def require(self, size: int) -> None:
        free = host_memory()[0] // processes_here() + len(self._pageable) * _SLAB_BYTES
        if size > free:
            raise OffloadError(
                f"the plan would keep {format_bytes(size)} in host memory, where "
                f"{format_bytes(free)} are free; {_MORE_MEMORY}"
            )

    def reserve(self, size: int) -> _Region:
        region = []
        while size:
            slab = self._slab_with_room()
            region.append((slab, slab.cut(size)))
            size -= len(region[-1][1])
        return region

    def _slab_with_room(self) -> _Slab:
        for slab in self._slabs.values():
            if slab.used < len(slab.memory):
                return slab
        pinned = self._spare.pop() if self._spare else self._pin()
        memory = self._unpinned() if pinned is None else pinned
        slab = self._slabs[id(memory)] = _Slab(memory)
        weakref.finalize(slab, self._take_back, memory)
        return slab

    def _pin(self) -> Tensor | None:
        if (len(_pinned) + 1) * _SLAB_BYTES > self._pinnable:
            return None
        try:
            memory = host_bytes(_SLAB_BYTES, pinned=True)
        except RuntimeError:  # WSL refuses early, and would refuse again.
            self._pinnable = 0
            return None
        _pinned[id(memory)] = memory
        return memory

    def _unpinned(self) -> Tensor:
        with suppress(IndexError):
            return self._pageable.pop()
        if host_memory()[0] < _SLAB_BYTES:
            raise OffloadError(f"host memory is full; {_MORE_MEMORY}")
        return host_bytes(_SLAB_BYTES)

    def _take_back(self, memory: Tensor) -> None:
        """Torch would pin more while a copy from this slab is pending, so a step reuses its own.

        That is safe, as a write waits for all earlier work. Between steps, pinned slabs go back to
        torch, which keeps them for the next.
        """
        self._slabs.pop(id(memory), None)
        (self._spare if id(memory) in _pinned else self._pageable).append(memory)
        if not list(self._slabs.values()):
            self._spare = []

    def write(self, region: _Region, offset: int, tensor: Tensor) -> None:
        if self._stream is None:
            for host, data in _parts(region, offset, _bytes_of(tensor)):
                host.copy_(data)
            return
        self.flush()
        self._stream.wait_stream(self._work)  # The work may still be making that tensor.
        self._in_flight, self._is_busy = _bytes_of(tensor), True
        with working_on(self._stream):
            for host, data in _parts(region, offset, self._in_flight):
                host.copy_(data, non_blocking=host.is_pinned())

    def read(self, region: _Region, offset: int, tensor: Tensor) -> None:
        self.flush()
        for host, data in _parts(region, offset, _bytes_of(tensor)):
            data.copy_(host, non_blocking=self._stream is not None and host.is_pinned())

    def read_ahead(self, region: _Region, spans: Spans, blank: Blank) -> Callable[[], Tensor]:
        if self._stream is None:
            return partial(self.read_all, region, spans, blank)
        tensor = blank()
        self._stream.wait_stream(self._work)  # Earlier work may still be using that memory.
        self._is_busy = True
        with working_on(self._stream):
            for offset, part in _filling(spans, tensor):
                for host, data in _parts(region, offset, part):
                    data.copy_(host, non_blocking=host.is_pinned())
        arrived = self._stream.record_event()

        def finish() -> Tensor:
            self._work.wait_event(arrived)
            return tensor

        return finish

    def flush(self) -> None:
        # Once the work is ordered after the copy, the allocator may reuse the memory at once.
        # With `record_stream` it could not until the host, which runs ahead, saw the copy done.
        if self._stream is not None and self._is_busy:
            self._work.wait_stream(self._stream)
            self._in_flight, self._is_busy = None, False
