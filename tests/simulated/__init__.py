"""A second torch device, "sim", on which the code for GPUs runs without one.

It has memory of its own with a hard cap, exact counters, pinned memory, streams, a generator,
CUDA's autocast and autograd's device thread. Its kernels are the CPU's and take no workspace, and
its allocator leaves no gaps. `machine.h` says how a missing wait shows.

    load()
    with plugged_in(capacity=10**8) as device:
        torch.ones(1000, device=device)
        assert counter("peak") == 4000
"""

import hashlib
import importlib
import os
import shutil
import subprocess
import tempfile
import types
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

_HERE, _TORCH = Path(__file__).parent, Path(torch.__file__).parent
_COMPILER = os.environ.get("CXX", "c++")
_SETTINGS = "capacity", "cap", "outside", "pinnable", "forbids_waits", "keeps_layout"
_TALLIES = "transferred", "waits", "races", "pins"


def obstacle():
    """Why there can be no simulated device here, or None."""
    if not hasattr(torch, "sim") and torch.accelerator.is_available():
        return "torch takes one kind of accelerator at a time, and there is a real one"
    return None if shutil.which(_COMPILER) else "the simulated GPU needs a C++ compiler"


def counter(name):
    """One of those in `machine.h`. Nothing that torch offers resets them."""
    return torch.ops.sim.get(name)


def set_counters(**values):
    for name, value in values.items():
        torch.ops.sim.set(name, value)


def reset_peak():
    set_counters(peak=counter("live"))


@cache
def load():
    """Call this before the first backward pass, at which autograd starts its devices' threads.

    Torch calls the device unavailable until it is plugged in, so other code keeps to the CPU.
    """
    torch.utils.rename_privateuse1_backend("sim")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("sim", _module())
    torch.ops.load_library(_built())
    importlib.import_module("tests.simulated.gpu_kernels")


def fixed_rates(channels_last_ranks=()):
    """A calibration with an entry-level GPU's rates, so that plans do not depend on the clock."""
    found = dict(convolution_workspace=0.0, channels_last_ranks=channels_last_ranks)
    return lambda memory, dtype, nominal, room: replace(nominal, **found)


def plug_in(**settings):
    load()
    torch.sim.is_plugged_in = True
    set_counters(**dict.fromkeys(_TALLIES, 0), **settings)
    reset_peak()
    return torch.device("sim", 0)


@contextmanager
def plugged_in(**settings):
    before, was_in = {name: counter(name) for name in _SETTINGS}, torch.sim.is_plugged_in
    try:
        yield plug_in(**settings)
    finally:
        set_counters(**before)
        torch.accelerator.synchronize()
        torch.sim.is_plugged_in = was_in


def _built():
    """The library is compiled once for each torch and each version of the source."""
    sources = b"".join((_HERE / name).read_bytes() for name in ("machine.h", "kernels.cpp"))
    digest = hashlib.sha256(sources + f"{_TORCH} {torch.__version__}".encode()).hexdigest()
    library = _HERE / "__pycache__" / f"sim-{digest[:12]}.so"
    with FileLock(library.with_suffix(".lock")), tempfile.TemporaryDirectory() as folder:
        if not library.exists():
            made = Path(folder, library.name)
            command = [_COMPILER, "-std=c++20", "-shared", "-fPIC", _HERE / "kernels.cpp"]
            command += [
                f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
                f"-DHAS_MEMORY_INTERFACE={int(hasattr(torch.accelerator, 'get_memory_info'))}",
            ]
            places = f"-I{_TORCH}/include", f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib"
            subprocess.run([*command, *places, "-ltorch_cpu", "-lc10", "-o", made], check=True)
            shutil.move(made, library)
    return library


def _module():
    """`torch.sim`, with the names that `torch.cuda` has for the same things."""
    module = types.ModuleType("sim")

    def set_fraction(fraction, device=None):
        set_counters(cap=round(fraction * counter("capacity")) if fraction < 1 else 2**63 - 1)

    def generator():
        return torch.ops.sim.generator()

    def memory_stats(device=None):
        figures = {"current": "live", "peak": "torchs_peak", "allocated": "ever"}
        return {
            f"{kind}_bytes.all.{key}": counter(name)
            for kind in ("allocated", "reserved")
            for key, name in figures.items()
        }

    if not hasattr(torch.accelerator, "get_memory_info"):
        vars(module).update(
            mem_get_info=lambda device: (
                max(0, counter("capacity") - counter("outside") - counter("live")),
                counter("capacity"),
            ),
            memory_stats=memory_stats,
            reset_peak_memory_stats=lambda device: set_counters(torchs_peak=counter("live")),
            empty_cache=lambda: None,
        )
    vars(module).update(
        is_plugged_in=False,
        is_available=lambda: module.is_plugged_in,
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: int(module.is_plugged_in),
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        synchronize=torch.accelerator.synchronize,
        manual_seed_all=lambda seed: generator().manual_seed(seed),
        get_rng_state=lambda device=None: generator().get_state(),
        set_rng_state=lambda state, device=None: generator().set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_per_process_memory_fraction=lambda device=None: min(
            1.0, counter("cap") / counter("capacity")
        ),
        set_per_process_memory_fraction=set_fraction,
        set_sync_debug_mode=lambda mode: set_counters(forbids_waits=int(mode == "error")),
    )
    return module
