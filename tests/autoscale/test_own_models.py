"""The promise, on the models that memfit ships."""

import copy

import pytest
import torch

from memfit.models import FCHarDNet70, UNet
from tests.parity import (
    assert_fully_split,
    assert_parity,
    assert_same,
    cross_entropy,
    images,
    labels,
    plain_step,
    state_of,
)

MODELS = {
    "hardnet": (lambda: FCHarDNet70(4), (64, 128)),
    "unet": (lambda: UNet(4, width=4, depth=2), (18, 22)),
}


def problem(name):
    build, size = MODELS[name]
    return build().double(), cross_entropy, images(5, 3, *size), labels(5, size, 4)


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_micro_batches_give_the_plain_step(name, micro_batch):
    auto = assert_parity(*problem(name), micro_batch=micro_batch)
    assert_fully_split(auto.plan, micro_batch)


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_plain_accumulation_fails_the_same_check(name, micro_batch):
    model, loss_fn, inputs, targets = problem(name)
    twin = copy.deepcopy(model)
    expected = state_of(plain_step(twin, loss_fn, inputs, targets), twin)

    total = 0
    for x, y in zip(inputs.split(micro_batch), targets.split(micro_batch), strict=True):
        loss = loss_fn(model(x), y) * len(x) / len(inputs)
        loss.backward()
        total += loss.detach()
    actual = state_of(total, model)

    for kind in ("loss", "weight.grad", "running_var"):
        keys = [key for key in expected if key.endswith(kind)]
        with pytest.raises(AssertionError, match=kind):
            assert_same({k: actual[k] for k in keys}, {k: expected[k] for k in keys})


@pytest.mark.parametrize("norm", ["batch", "group", "instance", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch": 2},
        {"micro_batch": 2, "checkpointing": False},
        {"checkpointing": True},
        {"budget": "min"},
        {"budget": "min", "offload": False},
        {"budget": "min", "checkpointing": False},
    ],
    ids=str,
)
def test_every_kind_of_plan_with_every_norm(norm, options):
    model = UNet(4, width=4, depth=2, norm=norm).double()
    inputs, targets = images(5, 3, 36, 44), labels(5, (36, 44), 4)
    plan = assert_parity(model, cross_entropy, inputs, targets, steps=2, **options).plan

    assert plan.notes == ()
    if "checkpointing" in options:
        assert bool(plan.recomputed) == options["checkpointing"]
    if "budget" in options:
        assert plan.peak_bytes < plan.plain_peak_bytes
    if "budget" in options and norm == "batch":
        assert bool(plan.offloaded_bytes) == options.get("offload", True)


@pytest.mark.slow
def test_a_batch_of_one_is_recomputed_in_depth():
    model = UNet(4, width=8, depth=3, norm="group").double()
    inputs, targets = images(1, 3, 96, 96), labels(1, (96, 96), 4)
    plan = assert_parity(model, cross_entropy, inputs, targets, budget="min", offload=False).plan
    assert plan.recomputed
    assert plan.peak_bytes < plan.plain_peak_bytes


def test_channels_last():
    model, loss_fn, inputs, targets = problem("unet")
    model.to(memory_format=torch.channels_last)
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    assert_fully_split(assert_parity(model, loss_fn, inputs, targets, budget="min").plan, 1)
