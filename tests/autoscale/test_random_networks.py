"""Random small networks, batches and budgets."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from memfit import Autoscaler
from memfit.autoscale.device.hardware import CPU
from tests.autoscale.small import Apply, batch
from tests.autoscale.test_operators import ACROSS_SAMPLES, LAYERS
from tests.metering import Metering
from tests.parity import assert_parity, cross_entropy, seed_everything

PLAIN_LAYERS = {
    "convolution": lambda: [nn.Conv2d(6, 6, 3, padding=1)],
    "unit": lambda: [nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)],
}
CHOICES = (
    LAYERS
    | PLAIN_LAYERS
    | {name: lambda n=name: [Apply(ACROSS_SAMPLES[n])] for name in ("flip", "select", "index")}
)


class Wired(nn.Module):
    """Each block reads the one before, joined with an earlier one."""

    def __init__(self, blocks):
        super().__init__()
        self.wiring = [(skip, join) for _, skip, join in blocks]
        self.stem, self.head = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 3, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Tanh(), nn.Conv2d(6, 6, 1), *CHOICES[name]()) for name, _, _ in blocks
        )

    def forward(self, x):
        outputs = [self.stem(x)]
        for block, (skip, join) in zip(self.blocks, self.wiring, strict=True):
            a, b = outputs[-1], outputs[skip % len(outputs)]
            outputs.append(block(a + b if join == "sum" else torch.cat([a[:, :4], b[:, 4:]], 1)))
        return self.head(outputs[-1].tanh())


def blocks(names):
    return st.lists(
        st.tuples(names, st.integers(0, 5), st.sampled_from(["sum", "cat"])), min_size=1, max_size=6
    )


def budget_between(model, inputs, targets, share, **options):
    plan = Autoscaler(model, cross_entropy, budget="min", **options).prepare(inputs, targets)
    return plan.peak_bytes + int(share * max(0, plan.plain_peak_bytes - plan.peak_bytes))


@pytest.mark.slow
@settings(max_examples=24)
@given(
    blocks(st.sampled_from(list(PLAIN_LAYERS)) | st.sampled_from(list(CHOICES))),
    st.integers(2, 9),
    st.floats(0, 0.9),
    st.booleans(),
    st.booleans(),
)
def test_any_plan_gives_the_plain_step(blocks, size, share, offload, channels_last):
    seed_everything(0)
    model, (inputs, targets) = Wired(blocks).double(), batch(size)
    if channels_last and not any(
        "view" in name or "attention" in name or "merged" in name for name, _, _ in blocks
    ):
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    budget = budget_between(model, inputs, targets, share, offload=offload)
    plan = assert_parity(
        model, cross_entropy, inputs, targets, steps=2, budget=budget, offload=offload
    ).plan
    is_staged = plan.relative_time is not None
    assert is_staged == (budget < plan.plain_peak_bytes)
    # An older torch cannot say what shapes weight norm gives.
    if torch.__version__ >= "2.11" or all(name != "weight norm" for name, _, _ in blocks):
        assert all(note.startswith("these operators run on the whole batch") for note in plan.notes)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    blocks(st.sampled_from(list(PLAIN_LAYERS))), st.integers(2, 9), st.floats(0, 0.9), st.booleans()
)
def test_a_step_holds_no_more_tensors_than_planned(blocks, size, share, offload):
    model, (inputs, targets) = Wired(blocks).double(), batch(size, side=48)
    budget = budget_between(model, inputs, targets, share, offload=offload)
    auto = Autoscaler(model, cross_entropy, budget=budget, offload=offload)
    plan = auto.prepare(inputs, targets)
    with Metering(torch.device("cpu"), CPU) as meter:
        auto.backward(inputs, targets)
    assert meter.peak <= 1.02 * (plan.peak_bytes - CPU.context_bytes)
