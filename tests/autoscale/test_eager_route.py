"""Models that cannot be traced run as they are, with recompute and offload."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from memfit import Autoscaler
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_parity, cross_entropy


def counting(x, m):
    m.calls += 1
    return x + m.calls * x.tanh()


def rebinding(x, m):
    m.state = m.state * 0.9 + x.detach().mean()
    return x * m.state


def reseeding(x, m):
    with torch.random.fork_rng():
        return F.dropout(x)


def hooking(x, m):
    x.register_hook(lambda gradient: gradient * 2)
    return x


def swallowing(x, m):
    try:
        return x * float(x.detach().std())
    except Exception:
        return x


def recurrent(x, m):
    rows = x.permute(0, 2, 3, 1).flatten(0, 1)
    return m.gru(rows)[0].unflatten(0, (len(x), -1)).permute(0, 3, 1, 2)


def hooked():
    layer = nn.Conv2d(6, 6, 1)
    layer.register_forward_hook(lambda module, args, output: output.tanh())
    return layer


UNTRACEABLE = {
    "a branch": (lambda: Apply(lambda x, m: x if x.sum() > 0 else -x), "depends on tensor values"),
    "a mask": (lambda: Apply(lambda x, m: x - x[x > 0].mean()), "depends on tensor values"),
    "a swallowed error": (lambda: Apply(swallowing), "depends on tensor values"),
    "a weight's value": (
        lambda: Apply(lambda x, m: x + m.weight.tolist()[0][0][0] * x.tanh()),
        "outside torch",
    ),
    "Python's random": (
        lambda: Apply(lambda x, m: x + random.random() * x.tanh()),
        "random numbers",
    ),
    "NumPy's random": (
        lambda: Apply(lambda x, m: x + np.random.rand() * x.tanh()),  # noqa: NPY002
        "random numbers",
    ),
    "its own generator": (
        lambda: Apply(lambda x, m: x + m.rng.random() * x.tanh(), rng=np.random.default_rng(0)),
        "changes Apply.rng",
    ),
    "a counter": (lambda: Apply(counting, calls=0), "changes Apply.calls"),
    "a rebound buffer": (lambda: Apply(rebinding), "changes Apply._buffers"),
    "a forked generator": (lambda: Apply(reseeding), "rewinds"),
    "checkpointed dropout": (
        lambda: Apply(lambda x, m: checkpoint(F.dropout, x, use_reentrant=False)),
        "rewinds",
    ),
    "a tensor hook": (lambda: Apply(hooking), "hooks into"),
    "a module hook": (hooked, "has hooks"),
    "the older spectral norm": (lambda: nn.utils.spectral_norm(nn.Conv2d(6, 6, 1)), "has hooks"),
    "a GRU": (
        lambda: Apply(recurrent, gru=nn.GRU(6, 3, batch_first=True, bidirectional=True)),
        "recurrent",
    ),
}


def in_blocks(layer):
    def block(*layers):
        return nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6), nn.Dropout(0.1), *layers)

    return net(block(layer), block(), block())


@pytest.mark.parametrize("name", UNTRACEABLE)
@pytest.mark.parametrize(
    "options", [{}, {"checkpointing": True, "budget": "min"}], ids=["plain", "savings"]
)
def test_is_exact_and_says_why(name, options):
    build, reason = UNTRACEABLE[name]
    plan = assert_parity(in_blocks(build()), cross_entropy, *batch(), steps=3, **options).plan
    assert (plan.micro_batch, plan.exact) == (5, True)
    assert reason in plan.notes[0]
    assert bool(plan.recomputed) == bool(plan.offloaded_bytes) == bool(options)


def test_a_tighter_budget_adds_recompute_and_then_offload():
    def plan(**options):
        return Autoscaler(in_blocks(hooked()), cross_entropy, **options).prepare(*batch(side=64))

    plain = plan()
    recomputing = plan(budget=plain.peak_bytes - 1)
    offloading = plan(budget=recomputing.peak_bytes - 1)
    assert (plain.recomputed, plain.offloaded_bytes) == (0, 0)
    assert (bool(recomputing.recomputed), recomputing.offloaded_bytes) == (True, 0)
    assert offloading.offloaded_bytes


def test_blocks_that_overwrite_their_input_are_not_recomputed():
    overwriting = nn.Sequential(nn.LeakyReLU(0.1, inplace=True), nn.Conv2d(6, 6, 1))
    model = net(overwriting, nn.Sequential(hooked(), nn.Tanh()))
    assert assert_parity(model, cross_entropy, *batch(), checkpointing=True).plan.recomputed == 1


def test_a_reentrant_checkpoint_in_the_model():
    layer = Apply(lambda x, m: checkpoint(m.inner, x, use_reentrant=True), inner=nn.Conv2d(6, 6, 1))
    assert assert_parity(net(layer), cross_entropy, *batch(), steps=2, budget="min").plan.exact


def test_a_micro_batch_cannot_be_forced():
    auto = Autoscaler(net(hooked()), cross_entropy, micro_batch=2)
    with pytest.raises(
        ValueError, match=r"micro_batch=2 .* a Conv2d in it has hooks.* exact=False"
    ):
        auto.backward(*batch())


def test_inexact_splitting_is_on_request_and_labelled():
    model, (inputs, _) = nn.Sequential(nn.Conv2d(3, 6, 1), hooked()).double(), batch()
    targets = torch.zeros(5, 6, 8, 12, dtype=torch.float64)
    # Without BatchNorm, and with a plain mean, accumulation by samples happens to be right.
    plan = assert_parity(model, nn.MSELoss(), inputs, targets, micro_batch=2, exact=False).plan
    assert (plan.micro_batch, plan.exact) == (2, False)
    assert "NOT EXACT" in str(plan)
