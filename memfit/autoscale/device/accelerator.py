"""A GPU of any kind: what a budget means on it, and how fast it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from memfit.autoscale.device import cuda
from memfit.autoscale.device.calibration import FULL_ROOM, calibrate
from memfit.autoscale.device.hardware import EXACT, FIXED_SEGMENTS, GPU, MB, Allocator, Hardware
from memfit.autoscale.device.memory import DeviceMemory, memory_of
from memfit.autoscale.errors import is_out_of_memory

_MOST_CONTEXT_BYTES = 1000 * MB
"""A driver does not say whose memory is in use. What exceeds this is taken for other programs'."""
_MARGIN_BYTES = 200 * MB
"""A driver loads kernels at their first use, so the context grows after it has been measured."""


class Accelerator:
    """Bytes here are as a budget counts them: what torch reserves, and the context.

    The context is the memory that the driver and its libraries take outside torch's allocator.
    """

    def __init__(self, memory: DeviceMemory) -> None:
        self.device, self.memory = memory.device, memory
        self.allocator = _allocator_of(memory)
        self._measured: dict[torch.dtype, tuple[int, Hardware]] = {}
        """For each dtype, this has the room that the measurement had, and its result."""
        self.total = memory.free_and_total()[1]

    @property
    def context(self) -> int:
        return self._free_and_context()[1]

    @property
    def available(self) -> int:
        """Return the most bytes that this process could have now, with those that it has."""
        free, context = self._free_and_context()
        return free + self.memory.reserved() + context

    @property
    def largest_budget(self) -> int:
        return self.available - min(self.context, _MARGIN_BYTES)

    def hardware(self, dtype: torch.dtype, budget: int | None = None) -> Hardware:
        """Measure the rates inside the budget, and again if a later budget has much more room."""
        nominal = replace(GPU, allocator=self.allocator)
        room = min(budget or self.total, self.available) - self.context - self.memory.allocated()
        room = min(room, FULL_ROOM)
        earlier_room, hardware = self._measured.get(dtype, (0, nominal))
        if room > 2 * earlier_room:
            try:
                hardware = calibrate(self.memory, dtype, nominal, room)
                self._measured[dtype] = room, hardware
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self.memory.empty_cache()
        return replace(hardware, context_bytes=self.context)

    @contextmanager
    def capped(self, reserved: int) -> Iterator[None]:
        """Make the allocator fail past so many bytes, if torch can cap it.

        On Windows, CUDA would otherwise spill to host memory and crawl.
        """
        module = torch.get_device_module(self.device)
        if not hasattr(module, "get_per_process_memory_fraction"):
            yield
            return
        before = module.get_per_process_memory_fraction(self.device)
        allowed = max(reserved - self.allocator.page_bytes, 1)
        module.set_per_process_memory_fraction(min(before, allowed / self.total), self.device)
        try:
            yield
        finally:
            module.set_per_process_memory_fraction(before, self.device)

    def _free_and_context(self) -> tuple[int, int]:
        free, self.total = self.memory.free_and_total()
        outside = max(0, self.total - free - self.memory.reserved())
        # It is rounded up by at most 3%, so that a plan or a refusal mostly holds for the next run.
        grain = 1 << max(0, outside.bit_length() - 6)
        return free, min(outside + -outside % grain, _MOST_CONTEXT_BYTES)


_accelerators: dict[torch.device, Accelerator] = {}


def accelerator_of(device: torch.device) -> Accelerator | None:
    """Return None for the CPU, and for a device that does not report its memory."""
    if device not in _accelerators and (memory := memory_of(device)):
        _accelerators[device] = Accelerator(memory)
    return _accelerators.get(device)


def empty_caches() -> None:
    """Give back what torch keeps for reuse, on the GPUs that have been planned for."""
    for accelerator in _accelerators.values():
        accelerator.memory.empty_cache()


def _allocator_of(memory: DeviceMemory) -> Allocator:
    """An allocator that reserves no more than it is asked for leaves no gaps either."""
    if memory.device.type == "cuda":
        return cuda.configured_allocator(memory.device)
    _probe = torch.empty(1, dtype=torch.uint8, device=memory.device)
    return EXACT if memory.reserved() == memory.allocated() else FIXED_SEGMENTS
