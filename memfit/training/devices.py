"""The `device` key."""

import os
import shutil
import subprocess
from contextlib import suppress

import torch

from memfit.autoscale.plan import format_bytes
from memfit.errors import UserError


def parse_device(name: str) -> torch.device:
    """Without an index, each of torchrun's processes gets a card of its own."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index.isdigit() or not colon)):
        raise UserError(f"device={name} is not valid. It must be auto, cpu, cuda or cuda:N.")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    return torch.device("cpu") if name == "cpu" else torch.device("cuda", number)


def choose_device(name: str) -> torch.device:
    device = parse_device(name)
    if name != "cpu" and not torch.cuda.is_available() and (card := _nvidia_card()):
        cause = (
            f"its CUDA {torch.version.cuda} does not work with the driver. Update the driver, or"
            if torch.version.cuda
            else "it is a build for the CPU alone. To use the card,"
        )
        raise UserError(
            f"This machine has an NVIDIA card ({card}), but torch {torch.__version__} cannot use "
            f"it: {cause} run\n  pip install --force-reinstall torch --index-url "
            "https://download.pytorch.org/whl/cu126\n(pytorch.org lists the builds for newer "
            "cards). To go on without the card, set device=cpu."
        )
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            raise UserError(
                f"device={name} needs card number {device.index}, but torch sees "
                f"{torch.cuda.device_count()}. Check the driver, or set device=cpu."
            )
        torch.cuda.set_device(device)
    return device


def _nvidia_card() -> str | None:
    program = shutil.which("nvidia-smi")
    if program is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        result = subprocess.run(
            [program, "-L"], capture_output=True, text=True, timeout=20, check=True
        )
        first = result.stdout.strip().partition("\n")[0]
        return first.partition(" (UUID")[0].rpartition(": ")[2] or None
    return None


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({torch.get_num_threads()} threads)"
    card = torch.cuda.get_device_properties(device)
    return f"{device} ({card.name}, {format_bytes(card.total_memory)})"


def default_workers(device: torch.device) -> int:
    """On a CPU the step already uses every core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else max(0, min(8, share - 1))
