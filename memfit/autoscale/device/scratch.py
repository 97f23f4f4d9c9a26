"""The temporary folder, which is to a CPU what host memory is to a GPU."""

import ctypes
import mmap
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from memfit.autoscale.errors import OffloadError
from memfit.autoscale.plan import format_bytes

_MORE_SPACE = "free some space there, or point TMPDIR at another disk"


@contextmanager
def scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OffloadError(
            f"the scratch file in {tempfile.gettempdir()} failed ({error.strerror or error}); "
            f"{_MORE_SPACE}"
        ) from None


def require_scratch(size: int) -> None:
    folder = tempfile.gettempdir()
    with scratch_errors():
        free = shutil.disk_usage(folder).free
    if size > free:
        raise OffloadError(
            f"the plan would keep {format_bytes(size)} in {folder}, where {format_bytes(free)} "
            f"are free; {_MORE_SPACE}"
        )


def mapped_copy(tensor: Tensor) -> Tensor:
    """Return a copy in a nameless file of its own, which takes memory only while it is used."""
    strides = torch.empty_like(tensor, device="meta").stride()
    outwards = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    flat = tensor.permute(outwards).resolve_conj().reshape(-1).contiguous()
    with scratch_errors(), tempfile.NamedTemporaryFile(prefix="memfit-") as file:
        file.write(flat.view(torch.uint8).numpy().data)
        file.flush()
        memory = torch.from_file(file.name, True, len(flat), dtype=flat.dtype, device="cpu")
    return memory.as_strided(tensor.shape, strides).detach()


def release_pages(tensor: Tensor) -> None:
    """Give a mapped tensor's memory back to the system. Its values stay in the file."""
    storage = tensor.untyped_storage()
    if storage.filename and hasattr(mmap, "MADV_DONTNEED"):
        place = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        _system().madvise(*place, mmap.MADV_DONTNEED)


@cache
def _system() -> ctypes.CDLL:
    return ctypes.CDLL(None)
