"""Where offloaded values wait: host memory for a GPU, a scratch file for a CPU."""

import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from memfit.autoscale.errors import OffloadError
from memfit.autoscale.host import host_memory


class Store(ABC):
    """Regions of bytes. A region is given up when the last reference to it goes."""

    @abstractmethod
    def reserve(self, size: int) -> Any: ...

    @abstractmethod
    def write(self, region: Any, offset: int, tensor: Tensor) -> None:
        """Copy a contiguous tensor in."""

    @abstractmethod
    def read(self, region: Any, offset: int, tensor: Tensor) -> None:
        """Fill a contiguous tensor."""


def store_for(device: torch.device) -> Store:
    return FileStore() if device.type == "cpu" else HostStore(device)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


class _Extent:
    def __init__(self, start: int) -> None:
        self.start = start


class FileStore(Store):
    """One file in the temporary folder. It has no name there, so it dies with the process."""

    def __init__(self) -> None:
        self._file: Any = None
        self._end = 0
        self._regions: weakref.WeakSet[_Extent] = weakref.WeakSet()

    def reserve(self, size: int) -> _Extent:
        if not self._regions:
            self._end = 0
        region = _Extent(self._end)
        self._end += size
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

    @contextmanager
    def _at(self, position: int) -> Iterator[Any]:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="memfit-")  # noqa: SIM115
                weakref.finalize(self, _close, self._file)
            self._file.seek(position)
            yield self._file
        except OSError as error:
            raise OffloadError(
                f"the scratch file in {tempfile.gettempdir()} failed ({error.strerror or error}); "
                "free some space there, or point TMPDIR at another disk"
            ) from None


def _close(file: Any) -> None:
    with suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()


class HostStore(Store):
    """Pinned memory up to a quarter of the host's, then pageable memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pinnable = host_memory()[1] // 4

    def reserve(self, size: int) -> Tensor:
        if size <= self._pinnable:
            try:
                region = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            except RuntimeError:  # WSL refuses early, and would refuse again.
                self._pinnable = 0
            else:
                self._pinnable -= size
                weakref.finalize(region, self._unpin, size)
                return region
        if size > host_memory()[0]:
            raise OffloadError("host memory is full; close other programs or lower data.workers")
        return torch.empty(size, dtype=torch.uint8)

    def _unpin(self, size: int) -> None:
        self._pinnable += size

    def write(self, region: Tensor, offset: int, tensor: Tensor) -> None:
        target = region[offset : offset + tensor.nbytes]
        if self._stream is None:
            target.copy_(_bytes_of(tensor))
            return
        # Waiting for the last write bounds the device memory that pending copies keep alive.
        current = torch.cuda.current_stream(tensor.device)
        current.wait_stream(self._stream)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            target.copy_(_bytes_of(tensor), non_blocking=True)
        tensor.record_stream(self._stream)

    def read(self, region: Tensor, offset: int, tensor: Tensor) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(tensor.device).wait_stream(self._stream)
        _bytes_of(tensor).copy_(region[offset : offset + tensor.nbytes], non_blocking=True)
