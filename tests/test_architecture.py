"""Imports point one way, and the library loads little."""

import ast
import re
import subprocess
import sys

import pytest

from tests.runs import REPOSITORY

LAYERS = [
    {"cli", "nnunet"},
    {"run"},
    {"training"},
    {"tasks"},
    {"task"},
    {"models"},
    {"data"},
    {"config"},
    {"autoscale", "errors", "files", "importing", "progress_bars", "tables"},
]
CORE = REPOSITORY / "memfit" / "autoscale"
CORE_LAYERS = [
    {"estimate"},
    {"autoscaler", "wrap"},
    *({name} for name in ("driver", "eager", "runtime", "schedule", "partition", "passes")),
    *({name} for name in ("capture", "ops", "ir", "state", "device")),
    {"errors", "plan"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("part", sorted(set().union(*LAYERS)))
def test_a_part_imports_only_what_lies_below_it(part):
    package = REPOSITORY / "memfit"
    files = [*package.glob(f"{part}.py"), *package.glob(f"{part}/**/*.py")]
    modules = {module for file in files for module in imports(file)}
    level = next(index for index, layer in enumerate(LAYERS) if part in layer)
    allowed = {part}.union(*LAYERS[level + 1 :], {"errors"} if part != "autoscale" else ())
    assert files
    assert {m.split(".")[1] for m in modules if m.startswith("memfit.")} <= allowed
    assert part == "cli" or not {m.split(".")[0] for m in modules} & {"hydra", "omegaconf"}


@pytest.mark.parametrize("level", range(len(CORE_LAYERS)))
def test_a_layer_of_the_core_imports_only_those_below_it(level):
    for part in CORE_LAYERS[level]:
        files = [*CORE.glob(f"{part}.py"), *CORE.glob(f"{part}/*.py")]
        modules = {module for file in files for module in imports(file)}
        inner = {m.split(".")[2] for m in modules if m.startswith("memfit.autoscale.")}
        outer = {m.split(".")[0] for m in modules} - sys.stdlib_module_names
        assert files
        assert inner <= {part}.union(*CORE_LAYERS[level + 1 :])
        assert outer <= {"memfit", "numpy", "torch", "psutil"}  # The last only off Linux.


def test_every_part_has_a_layer_and_a_row_in_the_docs():
    described = (REPOSITORY / "docs" / "architecture.md").read_text(encoding="utf-8")
    for folder, layers in ((CORE.parent, LAYERS), (CORE, CORE_LAYERS)):
        parts = [path for path in folder.iterdir() if not path.name.startswith(("__", "py."))]
        assert {path.stem for path in parts} == set().union(*layers)
        assert all(f"`{path.name}/`" in described for path in parts if path.is_dir())
    assert len(list(CORE.glob("*.py"))) <= 6


def test_a_task_builds_on_no_other_but_volumes_on_segmentation():
    for folder in (CORE.parent / "tasks").glob("[a-z]*"):
        modules = {module for file in folder.rglob("*.py") for module in imports(file)}
        used = {m.split(".")[2] for m in modules if m.startswith("memfit.tasks.")} - {folder.name}
        assert used == ({"segmentation"} if folder.name == "volumes" else set())


def test_the_command_line_knows_no_task():
    files = [*(CORE.parent / "cli").rglob("*.py"), *(CORE.parent / "training").rglob("*.py")]
    assert not [m for file in files for m in imports(file) if m.startswith("memfit.tasks")]
    names = r'"(segmentation|volumes|pose|pages|centroid|instance)[".]'
    assert not [file.name for file in files if re.search(names, file.read_text(encoding="utf-8"))]


@pytest.mark.slow
def test_segmentation_loads_nothing_that_only_the_other_tasks_need():
    code = """
import sys, memfit
memfit.train(None, ["train.steps=1", "data.crop=16", "run_dir=run"])
others = [f"memfit.tasks.{name}.task" for name in ("pose", "pages", "volumes")]
print("Loaded:", *{"av", "sleap_io", "shapely", "skimage", "monai", *others} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("Loaded:\n")


def test_the_product_mocks_nothing():
    modules = {module for file in CORE.parent.rglob("*.py") for module in imports(file)}
    assert not {"unittest", "unittest.mock"} & modules


@pytest.mark.slow
def test_no_optimiser_hook_outlives_the_autoscalers():
    code = """
import gc, memfit, torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
autos = [memfit.Autoscaler(torch.nn.Linear(1, 1), torch.dist) for _ in range(2)]
print(len(hooks))
del autos
gc.collect()
print(len(hooks))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "0"]


def test_the_library_loads_neither_hydra_nor_opencv_nor_tensorboard():
    code = """
import sys, memfit
print("torch" in sys.modules)
import torch
from memfit import Autoscaler, BudgetError, IoU, estimate, plan_of, wrap
from memfit.models import UNet
x = torch.ones(2, 3, 8, 8)
Autoscaler(UNet(3, width=2, depth=1), torch.dist, micro_batch=1).backward(x, x)
print(*{"hydra", "cv2", "tensorboard", "PIL"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"]


def test_only_what_is_cudas_own_names_it():
    named = {
        path.relative_to(CORE).as_posix()
        for path in CORE.rglob("*.py")
        if re.search(r'torch\.cuda|"cuda"|is_cuda', path.read_text(encoding="utf-8"))
    }
    apart = {"device/cuda.py", "device/torch_private.py"}
    choosing_it = {"device/accelerator.py", "device/calibration.py", "state/precision.py"}
    assert {name for name in named if not name.startswith("estimate/")} == apart | choosing_it
