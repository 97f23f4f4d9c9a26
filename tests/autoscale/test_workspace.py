"""The memory that the rules allow inside a call, against what the system counts."""

import sys

import pytest
import torch

from benchmarks.gauge import HostGauge
from benchmarks.verdict.constants import Workspaces
from memfit.autoscale.device.hardware import CPU, MB
from memfit.autoscale.ir.graph import aten


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's high-water mark")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("of_weight", "samples"), [(True, 2), (False, 1)])
def test_the_gradient_of_a_1_by_1_convolution_stays_within_its_workspace(
    threads, layout, of_weight, samples, request
):
    """A sample is past the size from which glibc returns what is freed."""
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    grad, x = (
        torch.ones(samples, c, 128, 128).contiguous(memory_format=layout) for c in (16, 1024)
    )
    settings = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, of_weight, False]
    op, args = aten.convolution_backward.default, (grad, x, torch.ones(16, 1024, 1, 1), *settings)
    op(*args)
    gauge = HostGauge()
    gauge.start()
    with Workspaces(gauge, CPU) as watch:
        op(*args)
    call = watch.worst["convolution_backward"]
    measured, allowed = call["measured"], call["predicted"]
    assert measured <= allowed + 8 * MB
    if layout == torch.channels_last:
        assert allowed <= x[0].nbytes * (threads == 1) + MB
