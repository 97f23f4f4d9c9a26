"""Reads the `device` key."""

import os
import re
import shutil
import subprocess
from contextlib import suppress

import torch

from memfit.autoscale.device.host import processes_here
from memfit.autoscale.device.memory import current_accelerator, has_float64, memory_of
from memfit.autoscale.plan import format_bytes
from memfit.errors import UserError

_CPU = torch.device("cpu")


def parse_device(name: str) -> torch.device:
    """Without an index, each of torchrun's processes gets a GPU of its own."""
    try:
        device = (current_accelerator() or _CPU) if name == "auto" else torch.device(name)
    except RuntimeError:
        raise UserError(
            f"device={name} is not valid. It must be auto, cpu, or a device that torch knows, such "
            "as cuda, cuda:1, mps or xpu."
        ) from None
    if device.type == "cpu":
        return _CPU
    has_index = name != "auto" and device.index is not None
    return device if has_index else torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))


def count_of(kind: str) -> int:
    """Return how many GPUs of that kind torch can use."""
    present = current_accelerator()
    return torch.accelerator.device_count() if present and present.type == kind else 0


def choose_device(name: str, dtype: torch.dtype = torch.float32) -> torch.device:
    """Return the device to compute on in `dtype`, and make it torch's current one."""
    device = parse_device(name)
    if name != "cpu" and device.type in ("cpu", "cuda") and not count_of("cuda"):
        _refuse_an_idle_nvidia_gpu()
    if device.type == "cpu":
        return device
    if device.index >= (count := count_of(device.type)):
        raise UserError(
            f"device={name} needs GPU number {device.index} of that kind, but torch sees {count}. "
            "Check the driver, or set device=cpu."
        )
    if dtype == torch.float64 and not has_float64(device):
        if name == "auto":
            return _CPU
        raise UserError(f"device={name} has no float64, which this job needs. Set device=cpu.")
    if device.type == "cuda":
        _require_kernels(device)
    torch.accelerator.set_device_index(device.index)
    return device


def _refuse_an_idle_nvidia_gpu() -> None:
    if name := _nvidia_gpu():
        cause = (
            f"its CUDA {torch.version.cuda} does not work with the driver. Update the driver, or"
            if torch.version.cuda
            else "it is a build for the CPU alone. To use the GPU,"
        )
        raise UserError(
            f"This machine has an NVIDIA GPU ({name}), but torch {torch.__version__} cannot use "
            f"it: {cause} {_reinstall('cu126')}"
        )


def _require_kernels(device: torch.device) -> None:
    """Torch calls a GPU available even if it has no kernel that runs there."""
    capability = torch.cuda.get_device_capability(device)
    listed = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, (int(major), int(minor))) for kind, major, minor in listed]
    # Machine code runs on later GPUs of its own generation, and PTX on any later GPU.
    if not built or any(
        v <= capability and (v[0] == capability[0] or kind == "compute") for kind, v in built
    ):
        return
    oldest, newest = min(v for _, v in built), max(v for _, v in built)
    raise UserError(
        f"device={device} is a {torch.cuda.get_device_name(device)}, of compute capability "
        f"{capability[0]}.{capability[1]}, but torch {torch.__version__} has kernels only for "
        f"{oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}. To use the GPU, "
        + _reinstall("cu130" if capability > newest else "cu126")
    )


def _reinstall(build: str) -> str:
    return (
        "run\n  pip install --force-reinstall torch --index-url "
        f"https://download.pytorch.org/whl/{build}\n(pytorch.org lists the builds for other "
        "GPUs). To go on without the GPU, set device=cpu."
    )


def _nvidia_gpu() -> str | None:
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
    memory = memory_of(device)
    if memory is None:
        return str(device)
    details = getattr(memory.properties(), "name", None), format_bytes(memory.free_and_total()[1])
    return f"{device} ({', '.join(filter(None, details))})"


def loader_workers(given: int | None, device: torch.device) -> int:
    """By default a CPU has none, since its step already uses every core."""
    if given is not None:
        return given
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // processes_here()
    return 0 if device.type == "cpu" else max(0, min(8, share - 1))
