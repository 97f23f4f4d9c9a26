"""The examples do what they say."""

import copy
import difflib
import runpy
from pathlib import Path

import pytest
import torch

from tests.parity import assert_same

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_two_loops_end_with_the_same_weights(capsys):
    plain, scaled = (
        example(name)["train"](steps=3, size=32, dtype=torch.float64).state_dict()
        for name in ("plain_loop", "autoscaled_loop")
    )
    assert_same(scaled, plain)
    assert "gradient accumulation" in capsys.readouterr().out


def test_the_two_loops_differ_in_a_few_lines():
    plain, scaled = (
        (EXAMPLES / f"{name}_loop.py").read_text().splitlines()[1:]
        for name in ("plain", "autoscaled")
    )
    added = [line for line in difflib.ndiff(plain, scaled) if line.startswith("+")]
    assert all("auto" in line.lower() for line in added)
    assert len(added) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_lightning_module_equals_a_plain_loop():
    pytest.importorskip("lightning")
    code = example("lightning_module")
    module, loader = code["Segmenter"]().double(), code["batches"](3, 16, torch.float64)
    model, average = copy.deepcopy((module.model, module.average))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for images, masks in loader:
        optimizer.zero_grad()
        loss, extras = code["loss_with_extras"](model(images), masks)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(model)

    logged = code["fit"](module, loader)
    assert module.auto.plan.micro_batch < 8
    assert_same(module.model.state_dict(), model.state_dict())
    assert_same(module.average.state_dict(), average.state_dict())
    assert logged["accuracy"] == pytest.approx(extras["accuracy"].item())


@pytest.mark.slow
def test_the_monai_loop_learns():
    pytest.importorskip("monai")
    assert example("monai_3d")["train"](steps=30, side=16) > 0.7
