"""A CUDA card: its memory, torch's allocator on it, and its speed."""

import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.calibration import calibrate
from memfit.autoscale.device.hardware import FIXED_SEGMENTS, GPU, Hardware
from memfit.autoscale.errors import is_out_of_memory

log = logging.getLogger("memfit")

PAGE_BYTES = 20 * 2**20
"""An expandable segment grows by these, and only after the allocator has checked its cap."""
_ALLOCATOR_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


class Card:
    """Bytes here are as a budget counts them: what torch reserves, and the context."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_expandable_segments = _expand_segments(device)
        self._measured: dict[torch.dtype, Hardware] = {}

    @property
    def total(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[1])

    @property
    def available(self) -> int:
        """The most that this process could have now, with what it has."""
        free, total = torch.cuda.mem_get_info(self.device)
        return int(min(free + torch.cuda.memory_reserved(self.device) + GPU.context_bytes, total))

    def hardware(self, dtype: torch.dtype) -> Hardware:
        """Measured at the first call for each dtype. A card too full for that is asked again."""
        nominal = GPU if self.has_expandable_segments else replace(GPU, allocator=FIXED_SEGMENTS)
        if dtype not in self._measured:
            try:
                self._measured[dtype] = calibrate(self.device, dtype, nominal)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            torch.cuda.empty_cache()
        return self._measured.get(dtype, nominal)

    @contextmanager
    def capped(self, limit: int) -> Iterator[None]:
        """Make CUDA fail past the limit. On Windows it would spill to host memory and crawl."""
        before = torch.cuda.get_per_process_memory_fraction(self.device)
        page = PAGE_BYTES if self.has_expandable_segments else 0
        allowed = max(limit - GPU.context_bytes - page, 0)
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(before, allowed / total), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, self.device)


@cache
def card_of(device: torch.device) -> Card:
    return Card(device)


def _expand_segments(device: torch.device) -> bool:
    """Have torch's allocator use expandable segments, where that is safe. Says whether it does.

    It cannot release any part of a fixed segment that is partly in use, so with those the reserved
    bytes can be far above the live ones.
    """
    given = next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), "").replace(" ", "")
    if platform.system() != "Linux":  # Torch has them nowhere else.
        return False
    if "expandable_segments" in given or "backend" in given:
        return "expandable_segments:True" in given
    if "microsoft" in platform.release().lower() or torch.version.hip:  # WSL's drivers fail.
        return False
    # The other settings are given again, as torch would reset them.
    private.configure_allocator(f"{given},expandable_segments:True".lstrip(","))
    try:
        torch.empty(1 << 21, dtype=torch.uint8, device=device)
    except RuntimeError as error:  # A virtual GPU may lack the driver's calls.
        log.debug("Going on without expandable segments: %s", error)
        private.configure_allocator(f"{given},expandable_segments:False".lstrip(","))
        return False
    return True
