import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings

from tests.parity import seed_everything

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")

# The tests run in a process for each core, and threads that fight over cores are very slow.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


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
    monkeypatch.delenv("CITYSCAPES_DATASET", raising=False)


@pytest.fixture
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the sample data is not at {folder}")
    return folder
