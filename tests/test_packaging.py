"""memfit as it is installed."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.runs import REPOSITORY, memfit, read_json


@pytest.mark.slow
def test_the_demo_trains_from_a_wheel():
    wheel = pytest.importorskip("hatchling.builders.wheel")
    (file,) = wheel.WheelBuilder(str(REPOSITORY)).build(
        directory=os.getcwd(), versions=["standard"]
    )
    with zipfile.ZipFile(file) as archive:
        archive.extractall("installed")
    code = (  # On Windows, psutil has another back end.
        "import psutil, sys, memfit; from memfit.cli.main import main; "
        "assert 'installed' in memfit.__file__; "
        "sys.modules.update(dict.fromkeys(['resource', 'fcntl', 'pwd', 'termios'])); "
        "sys.exit(main(['train', 'train.steps=2', 'data.crop=16', 'run_dir=run']))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path("installed").absolute())}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert read_json("run/summary.json")["steps"] == 2


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    memfit("train", "model=segformer", "data.crop=32").refused('pip install ".[smp]"')
