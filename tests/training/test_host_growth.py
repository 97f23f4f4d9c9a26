"""Host memory stays flat across a long run, and across the jobs of a sweep."""

import sys
from unittest import mock

import pytest

from benchmarks.measure import in_fresh_process
from memfit.autoscale.device.host import read_counter
from memfit.cli import launch
from memfit.training.reporting import Reporter
from tests.runs import TINY, memfit

CASES = {
    "run": (["train.steps=600", "train.val_every=100"], Reporter, "evaluation"),
    "sweep": (["-m", "seed=range(6)", "train.steps=3", "model.width=32"], launch, "release_memory"),
}


def readings(case):
    """Return the process's own resident bytes, after each validation or job."""
    overrides, owner, name = CASES[case]
    original, sizes = getattr(owner, name), []

    def measured(*args):
        original(*args)
        sizes.append(read_counter("/proc/self/status", "RssAnon"))

    with mock.patch.object(owner, name, measured):
        memfit("train", *TINY, *overrides, "run_dir=run").succeeded()
    return sizes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("case", CASES)
def test_host_memory_does_not_grow(case):
    _, first, *later = in_fresh_process({}, readings, case)
    assert len(later) == 4
    assert max(later) < 1.02 * first
