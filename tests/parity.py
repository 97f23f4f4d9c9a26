"""The check that every way of running a step has to pass."""

import copy
import random

import numpy as np
import torch
from torch import nn

from memfit import Autoscaler

TOLERANCE = 1e-9
DEVICE = torch.device("cpu")
"""Where the models and batches made here go. The fixtures `device` and `gpu` set it."""


def placed(tree):
    def move(leaf):
        return leaf.to(DEVICE) if isinstance(leaf, torch.Tensor | nn.Module) else leaf

    return tree if DEVICE.type == "cpu" else torch.utils._pytree.tree_map(move, tree)


def labels(batch, size, classes, seed=0):
    """Class indices, with ever more pixels ignored from one sample to the next."""
    generator = torch.Generator().manual_seed(seed)
    masks = torch.randint(classes, (batch, *size), generator=generator)
    shares = torch.linspace(0, 0.9, batch).view(-1, *[1] * len(size))
    return placed(masks.masked_fill(torch.rand(masks.shape, generator=generator) < shares, 255))


def images(*shape, seed=0):
    """Samples that differ in mean and spread, so that a micro-batch's statistics are off."""
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.arange(shape[0], dtype=torch.float64).view(-1, *[1] * (len(shape) - 1))
    return placed(
        torch.randn(shape, generator=generator, dtype=torch.float64) * (1 + offsets / 4) + offsets
    )


def cross_entropy(logits, masks):
    return nn.functional.cross_entropy(logits, masks, ignore_index=255)


def plain_step(model, loss_fn, inputs, targets):
    if isinstance(inputs, tuple | dict):
        output = model(*inputs) if isinstance(inputs, tuple) else model(**inputs)
    else:
        output = model(inputs)
    loss = loss_fn(output, targets)
    loss = loss[0] if isinstance(loss, tuple) else loss
    loss.backward()
    return loss.detach()


def state_of(loss, *modules):
    state = {"loss": loss, "generator": torch.get_rng_state()}
    if DEVICE.type != "cpu":
        state["the GPU's generator"] = torch.get_device_module(DEVICE).get_rng_state()
    for index, module in enumerate(m for m in modules if isinstance(m, nn.Module)):
        state |= {f"{index}.{name}.grad": p.grad for name, p in module.named_parameters()}
        state |= {f"{index}.{name}": buffer for name, buffer in module.named_buffers()}
    return copy.deepcopy(state)


def assert_same(actual, expected, tolerance=TOLERANCE):
    """Each tensor to `tolerance`, relative to its largest entry where that exceeds 1."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name] is None) == (wanted is None), name
        if wanted is not None and wanted.numel():
            assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
            error = (actual[name].double() - wanted.double()).abs().max()
            assert error <= tolerance * max(1, wanted.double().abs().max()), f"{name}: {error:.1e}"


def descend(*modules):
    with torch.no_grad():
        for module in (m for m in modules if isinstance(m, nn.Module)):
            for weight in module.parameters():
                if weight.grad is not None:
                    weight -= 1e-3 * weight.grad
            module.zero_grad()


def assert_parity(model, loss_fn, inputs, targets, steps=1, between=None, **options):
    """Compare steps with the plain ones on a copy, and return the autoscaler.

    `between(step, model, loss_fn)` runs before each step, on both sides.
    """
    model, loss_fn, inputs, targets = placed((model, loss_fn, inputs, targets))
    twins = copy.deepcopy((model, loss_fn))
    auto = Autoscaler(model, loss_fn, **options)
    for step in range(steps):
        states = []
        for pair, run in (
            (twins, lambda: plain_step(*twins, inputs, targets)),
            ((model, loss_fn), lambda: auto.backward(inputs, targets)),
        ):
            seed_everything(step)
            if between:
                between(step, *pair)
            states.append(state_of(run(), *pair))
            descend(*pair)
        assert_same(states[1], states[0])
    return auto


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def assert_fully_split(plan, micro_batch):
    """Parity alone would also pass if everything fell back on the whole batch."""
    assert (plan.micro_batch, plan.notes, plan.exact) == (micro_batch, (), True)
