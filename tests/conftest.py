import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings

from memfit.autoscale.device import accelerator
from memfit.autoscale.runtime import stores
from tests import parity, simulated
from tests.parity import seed_everything

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")

# The tests run in a process for each core, and threads that fight over cores are very slow.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

if not simulated.obstacle():
    simulated.load()
elif os.environ.get("REQUIRE_SIMULATED_GPU"):
    raise pytest.UsageError(f"REQUIRE_SIMULATED_GPU is set, but {simulated.obstacle()}")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each run and each recovery collects garbage, and would walk every library loaded so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    seed_everything(0)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / ".cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / ".state"))
    monkeypatch.delenv("CITYSCAPES_DATASET", raising=False)


@pytest.fixture
def calibrated_sim(monkeypatch):
    """The simulated GPU, new to memfit. A race between its streams fails the test."""
    if obstacle := simulated.obstacle():
        pytest.skip(obstacle)
    monkeypatch.setattr(accelerator, "_accelerators", {})
    monkeypatch.setattr(stores, "_pageable", weakref.WeakValueDictionary())
    gc.collect()
    with simulated.plugged_in() as device:
        yield device
        assert simulated.counter("races") == 0


@pytest.fixture
def sim(calibrated_sim, monkeypatch):
    monkeypatch.setattr(accelerator, "calibrate", simulated.fixed_rates())
    return calibrated_sim


@pytest.fixture
def gpu(request, monkeypatch):
    """A real GPU if there is one, and else the simulated one. `tests.parity` builds on it."""
    is_real = torch.accelerator.is_available() and not hasattr(torch, "sim")
    kind = torch.accelerator.current_accelerator() if is_real else request.getfixturevalue("sim")
    monkeypatch.setattr(parity, "DEVICE", torch.device(kind.type, 0))
    return parity.DEVICE


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def device(request):
    """Runs a test on the CPU and on a GPU."""
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the sample data is not at {folder}")
    return folder
