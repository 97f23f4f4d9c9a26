"""Imports point one way, and the library loads little."""

import ast
import subprocess
import sys

import pytest

from tests.runs import REPOSITORY

LAYERS = [
    {"cli"},
    {"training"},
    {"pages", "pose", "segmentation"},
    {"task"},
    {"models"},
    {"data"},
    {"autoscale", "errors", "files", "importing"},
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


def test_the_library_loads_neither_hydra_nor_opencv_nor_tensorboard():
    code = "import sys, memfit; print({'hydra', 'cv2', 'tensorboard', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
