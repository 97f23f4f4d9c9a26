"""The command that judges a device. `.ci/run` runs all of it; here are the parts that could lie."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import measure
from benchmarks.cases import Problem, Variant
from benchmarks.verdict import parity
from benchmarks.verdict.checks import FAILED, PASSED, NotApplicableError, Result, Setup
from benchmarks.verdict.report import run
from memfit.autoscale.ops.reductions import Sum

SETUP = Setup("cpu", small=True)
ROOT = Path(__file__).resolve().parents[1]


def raising(setup):
    raise ValueError("a | bad × one")


def dying(setup):
    os._exit(139)


def lacking(setup):
    raise NotApplicableError("no such kernel")


def hanging(setup):
    time.sleep(600)


def reading_the_file(setup):
    record = json.loads(Path("verdict.json").read_text())
    return Result(PASSED, "", {"so far": list(record["parts"]["one"]), "error": float("inf")})


@pytest.mark.slow
def test_a_crash_stops_nothing_and_each_result_is_written_at_once(capsys):
    checks = {check.__name__: check for check in (raising, dying, lacking)}
    parts = {"one": checks, "two": {"last": reading_the_file}}
    assert run(SETUP, parts, Path("verdict.json"), timeout=300) == 1
    record = json.loads(Path("verdict.json").read_text())
    one, last = record["parts"]["one"], record["parts"]["two"]["last"]
    assert [entry["status"] for entry in one.values()] == [FAILED, FAILED, "skipped"]
    assert "in raising" in one["raising"]["traceback"]
    assert last["figures"] == {"so far": list(checks), "error": None}
    assert (record["format"], record["passed"]) == (1, False)
    assert (
        "| one | dying | FAILED | its process died with exit code 139 |" in capsys.readouterr().out
    )


def test_a_check_that_hangs_is_given_up(capsys):
    assert run(SETUP, {"one": {"hanging": hanging}}, Path("verdict.json"), timeout=0.1) == 1
    assert "no answer in 0.1 s" in capsys.readouterr().out


@pytest.mark.slow
def test_it_needs_only_torch_and_numpy():
    absent = "hydra omegaconf albumentations cv2 PIL psutil scipy torchvision monai timm yaml"
    blocker = f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))"
    Path("sitecustomize.py").write_text(blocker)
    command = "-m benchmarks.verdict --device cpu --small --parts constants"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), str(ROOT)])}
    subprocess.run([sys.executable, *command.split()], env=environment, check=True)
    assert json.loads(Path("verdict.json").read_text())["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float64", "bf16"])
def test_parity_passes_and_notices_a_wrong_sum(precision, monkeypatch):
    assert parity.compare(parity.ROUTES["offload"], precision, SETUP).status == PASSED
    monkeypatch.setattr(Sum, "result", lambda self: (self._total * 1.3).to(self._value.dtype))
    assert "differs" in parity.compare(parity.ROUTES["offload"], precision, SETUP).summary


def test_parity_notices_a_draw_too_many(monkeypatch):
    result = Sum.result
    monkeypatch.setattr(Sum, "result", lambda self: (torch.rand(1), result(self))[1])
    summary = parity.compare(parity.ROUTES["micro-batches"], "float64", SETUP).summary
    assert "the generators end elsewhere" in summary


def test_parity_notices_a_route_that_was_not_taken():
    route = parity.Route({}, parity.ROUTES["offload"].was_taken)
    assert "another route was taken" in parity.compare(route, "float64", SETUP).summary


@pytest.mark.parametrize(("device", "groups"), [("cpu", [3]), ("cuda", [1, 1, 1])])
def test_a_gpu_is_timed_with_one_variant_on_it_at_a_time(device, groups, monkeypatch):
    monkeypatch.setattr(measure, "in_fresh_process", lambda *args: [len(args[3])])
    assert measure.times(Problem("unet", 2, 32, device), [Variant("plain")] * 3) == groups
