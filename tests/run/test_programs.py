"""Unedited programs end as they do without memfit, in float64, and were split on the way."""

import socket
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_flatten

from tests import simulated
from tests.run.commands import with_and_without
from tests.run.programs import IN_ONE_PROCESS

pytestmark = pytest.mark.slow
COMPILED = ["a_compiled_module", "a_compiled_function", "a_module_compiled_in_place"]


def same_results(*names, budget="min", start=()):
    """Return the report, once all that the programs have saved is found to be the same."""
    report = with_and_without([*start, "-m", "tests.run.programs", *names], budget)
    files = [file.name for file in Path("plain").glob("*.pt")]
    assert len(files) >= len(names)
    for file in files:
        saved = (torch.load(Path(side, file), weights_only=False) for side in ("ours", "plain"))
        (ours, our_form), (plain, form) = map(tree_flatten, saved)
        assert our_form == form, file
        for actual, expected in zip(ours, plain, strict=True):
            if isinstance(expected, torch.Tensor | float):
                torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9, msg=file)
            else:
                assert actual == expected, file
    return report


def split_steps(report, name):
    plans = (plan for plan in report["plans"] if (plan["model"], plan["kind"]) == (name, "step"))
    return sum(plan["calls"] for plan in plans if plan["micro_batch"] < plan["batch_size"])


def test_the_traps_of_other_peoples_loops():
    names = [program.__name__ for program in IN_ONE_PROCESS]
    report = same_results(*names)
    assert [name for name in names if split_steps(report, name) < 2] == []
    assert split_steps(report, "in_every_loop") > 80


def test_a_compiled_model_that_fits_stays_compiled():
    report = same_results(*COMPILED, budget="1GB")
    assert [torch.load(f"ours/{name}.runs") for name in COMPILED] == [3, 3, 3]
    assert report["steps"] == 12


def test_a_compiled_model_that_does_not_fit_runs_staged():
    report = same_results(*COMPILED)
    assert [split_steps(report, name) for name in COMPILED] == [4, 4, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize("name", ["spawning", "under_torchrun"])
def test_several_processes(name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"
    report = same_results(name, start=torchrun if name == "under_torchrun" else ())
    assert (split_steps(report, name), len(report["plans"])) == (6, 1)


def test_the_frameworks():
    for package in ("lightning", "accelerate", "monai", "ignite", "transformers"):
        pytest.importorskip(package)
    names = [f"under_{name}" for name in ("lightning", "accelerate", "monai")]
    report = same_results(*names, last := "under_the_hugging_face_trainer")
    assert [name for name in (*names, last) if split_steps(report, name) < 2] == []


def test_the_budget_holds_over_a_whole_program_on_the_simulated_gpu():
    if obstacle := simulated.obstacle():
        pytest.skip(obstacle)
    same_results("on_the_simulated_gpu", budget="12MB")
    assert 5 * torch.load("ours/peak") <= 5 * 12e6 < torch.load("plain/peak")
