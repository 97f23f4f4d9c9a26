"""What is CUDA's alone, and ROCm's behind the same name: allocator settings and 16-bit units."""

import logging
import os
import platform
import re

import torch

from memfit.autoscale.device import torch_private as private
from memfit.autoscale.device.hardware import EXPANDABLE_SEGMENTS, FIXED_SEGMENTS, Allocator
from memfit.autoscale.device.streams import working_on

log = logging.getLogger("memfit")

_ALLOCATOR_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_AMD_WITH_BF16 = re.compile(r"gfx(908|90a|9[45].|1[1-9]..)\b")
"""The Instinct series from the MI100 on, and the Radeon series from the RX 7000 on."""


def configured_allocator(device: torch.device) -> Allocator:
    """Have torch's allocator use expandable segments where that is safe, and say what it uses.

    It cannot release any part of a fixed segment that is partly in use, so with those the reserved
    bytes can be far above the live ones.
    """
    given = next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), "").replace(" ", "")
    if platform.system() != "Linux":  # Torch has them nowhere else.
        return FIXED_SEGMENTS
    if "expandable_segments" in given or "backend" in given:
        return EXPANDABLE_SEGMENTS if "expandable_segments:True" in given else FIXED_SEGMENTS
    if "microsoft" in platform.release().lower() or torch.version.hip:  # WSL's drivers fail.
        return FIXED_SEGMENTS
    # The other settings are given again, as torch would reset them.
    private.configure_allocator(f"{given},expandable_segments:True".lstrip(","))
    try:
        # A new stream has no cached block, so the allocator must really call the driver.
        with working_on(torch.Stream(device)):
            torch.empty(1 << 21, dtype=torch.uint8, device=device)
    except RuntimeError as error:  # A virtual GPU may lack the driver's calls.
        log.debug("Going on without expandable segments: %s", error)
        private.configure_allocator(f"{given},expandable_segments:False".lstrip(","))
        return FIXED_SEGMENTS
    return EXPANDABLE_SEGMENTS


def fastest_16_bits(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that the GPU computes without emulation, and bf16 if it has both."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return torch.bfloat16 if _AMD_WITH_BF16.match(properties.gcnArchName) else torch.float16
    if properties.major >= 8:
        return torch.bfloat16
    return torch.float16 if properties.major == 7 else None
