"""The `device` key."""

import os
import re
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
            f"it: {cause} {_reinstall('cu126')}"
        )
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            raise UserError(
                f"device={name} needs card number {device.index}, but torch sees "
                f"{torch.cuda.device_count()}. Check the driver, or set device=cpu."
            )
        _require_kernels(device)
        torch.cuda.set_device(device)
    return device


def _require_kernels(device: torch.device) -> None:
    """Torch calls a card available even if it has no kernel that runs there."""
    card = torch.cuda.get_device_capability(device)
    listed = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in listed]
    # Machine code runs on later cards of its own generation, and PTX on any later card.
    if not built or any(v <= card and (v[0] == card[0] or kind == "compute") for kind, v in built):
        return
    oldest, newest = min(v for _, v in built), max(v for _, v in built)
    raise UserError(
        f"device={device} is a {torch.cuda.get_device_name(device)}, of compute capability "
        f"{card[0]}.{card[1]}, but torch {torch.__version__} has kernels only for {oldest[0]}."
        f"{oldest[1]} to {newest[0]}.{newest[1]}. To use the card, "
        + _reinstall("cu130" if card > newest else "cu126")
    )


def _reinstall(build: str) -> str:
    return (
        "run\n  pip install --force-reinstall torch --index-url "
        f"https://download.pytorch.org/whl/{build}\n(pytorch.org lists the builds for other "
        "cards). To go on without the card, set device=cpu."
    )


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
