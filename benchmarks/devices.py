"""The devices that a benchmark can run on, the tests' simulated GPU among them."""

import torch

from memfit.autoscale.device.memory import current_accelerator


def device_named(name: str) -> torch.device:
    """Each process calls this before its first backward pass."""
    if name.partition(":")[0] == "sim" and not hasattr(torch, "sim"):
        from tests import simulated

        if obstacle := simulated.obstacle():
            raise RuntimeError(obstacle)
        simulated.plug_in()
    device = torch.device(name)
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)


def default_device() -> str:
    return str(current_accelerator() or "cpu")
