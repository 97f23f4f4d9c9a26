"""Attention by heads and query rows, and a detector's heads by their proposals."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler
from tests import simulated
from tests.autoscale.small import batch, net
from tests.parity import assert_parity, assert_same, cross_entropy, images, seed_everything

MASKS = "none", "causal", "padding", "boolean", "shared", "learnt", "relative"


class Attention(nn.Module):
    def __init__(self, form, mask, heads, side, keys=None, groups=1, dropout=0.0, width=2):
        super().__init__()
        self.form, self.mask, self.heads, self.side = form, mask, heads, side
        self.keys, self.groups, self.dropout = keys or side * side, groups, dropout
        self.query = nn.Linear(4, heads * groups * width)
        self.key_and_value = nn.Linear(4, 2 * heads * width)
        self.out = nn.Linear(heads * groups * width, 4)
        self.table = nn.Parameter(torch.randn(heads * groups, 1, self.keys))
        self.rows, self.columns = (nn.Parameter(torch.randn(side, side, width)) for _ in range(2))

    def bias(self, x, query):
        queries, keys = (
            torch.arange(x.shape[1], device=x.device)[:, None],
            torch.arange(self.keys, device=x.device),
        )
        if self.mask == "padding":
            return ((x[:, : self.keys, 0] > -1) | (keys == 0))[:, None, None]
        if self.mask == "boolean":
            return ((x[:, :, None, 0] > x[:, None, : self.keys, 1]) | (keys == 0))[:, None]
        if self.mask == "shared":
            return -(queries - keys).abs().to(x.dtype) / 8
        if self.mask == "learnt":
            return self.table * x[:, None, :, :1]
        if self.mask == "relative":  # As in SAM.
            grid = query.flatten(0, 1).unflatten(1, (self.side, self.side))
            down = torch.einsum("bhwc,hkc->bhwk", grid, self.rows)[..., None]
            across = torch.einsum("bhwc,wkc->bhwk", grid, self.columns)[..., None, :]
            return (down + across).reshape(*query.shape[:3], -1)[..., : self.keys]
        return keys <= queries if self.mask == "causal" and self.form != "fused" else None

    def forward(self, x):
        query = self.query(x).unflatten(2, (self.heads * self.groups, -1)).transpose(1, 2)
        pairs = self.key_and_value(x[:, : self.keys]).unflatten(2, (2, self.heads, -1))
        (key, value), bias = pairs.permute(2, 0, 3, 1, 4), self.bias(x, query)
        if self.form == "fused":
            options = dict(is_causal=self.mask == "causal", enable_gqa=self.groups > 1)
            mixed = F.scaled_dot_product_attention(query, key, value, bias, **options)
        else:
            key, value = (
                t[:, :, None].expand(-1, -1, self.groups, -1, -1).flatten(1, 2)
                for t in (key, value)
            )
            scores = (
                query @ key.mT
                if self.form == "matmul"
                else torch.einsum("bhqc,bhkc->bhqk", query, key)
            )
            if bias is not None:
                scores = (
                    scores.masked_fill(~bias, -math.inf)
                    if bias.dtype == torch.bool
                    else scores + bias
                )
            mixed = F.dropout(scores.softmax(-1), self.dropout) @ value
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def layers(*args, **kwargs):
    seed_everything(0)
    return nn.Sequential(*(Attention(*args, **kwargs) for _ in range(2))).double()


def squares(output, targets):
    return output.square().mean()


def tiles_in(auto, inputs):
    return auto.explain(inputs).count("compute tiled")


@pytest.mark.slow
@settings(max_examples=20)
@given(
    form=st.sampled_from(["fused", "matmul", "einsum"]),
    mask=st.sampled_from(MASKS),
    batch=st.integers(1, 3),
    heads=st.integers(1, 3),
    side=st.integers(9, 13),
    fewer_keys=st.integers(0, 20),
    groups=st.integers(1, 2),
    dropout=st.sampled_from([0, 0.25]),
)
def test_any_shape_and_mask_is_exact(form, mask, batch, heads, side, fewer_keys, groups, dropout):
    model = layers(form, mask, heads, side, side * side - fewer_keys, groups, dropout)
    assert_parity(model, squares, images(batch, side * side, 4), None, budget="min", bands=1)


@pytest.mark.parametrize(
    ("form", "mask", "heads"),
    [
        ("fused", "relative", 4),
        ("fused", "boolean", 1),
        ("matmul", "learnt", 1),
        ("einsum", "relative", 2),
    ],
)
def test_the_scores_never_exist_whole(device, form, mask, heads):
    inputs = images(2, 24 * 24, 4)
    auto = assert_parity(layers(form, mask, heads, 24), squares, inputs, None, budget="min")
    scores = heads * 24**4 * 8
    assert auto.plan.peak_bytes - 2e6 * (device.type == "cpu") < 0.75 * scores


def test_a_budget_below_one_samples_scores_holds(sim):
    model, inputs = layers("matmul", "relative", 4, 32).to(sim), images(2, 32 * 32, 4).to(sim)
    auto = Autoscaler(model, squares, budget=4 * 32**4 * 8 // 2)
    auto.prepare(inputs)
    simulated.reset_peak()
    auto.backward(inputs)
    assert simulated.counter("peak") == pytest.approx(auto.plan.peak_bytes, rel=0.2)
    assert simulated.counter("peak") <= auto.plan.budget_bytes
    assert tiles_in(auto, inputs) >= 4


def test_scores_that_the_loop_keeps_are_right():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.kept = (super().forward(x) @ x.mT).tanh().softmax(-1).sqrt()
            return self.kept @ x

    model, inputs = Keeping(2, 2).double(), images(2, 200, 2)
    assert_parity(model, squares, inputs, None, budget="min")
    twin = copy.deepcopy(model)
    Autoscaler(model, squares, budget="min").backward(inputs)
    twin(inputs)
    assert_same({0: model.kept}, {0: twin.kept})


def test_a_prediction_is_cut_too(device):
    model, inputs = layers("matmul", "relative", 2, 24).to(device), images(1, 24 * 24, 4)
    auto = Autoscaler(model, budget="min")
    torch.testing.assert_close(auto.predict(inputs), model(inputs), atol=1e-9, rtol=0)
    assert auto.predict_plan.peak_bytes - 2e6 * (device.type == "cpu") < 24**4 * 8


class WithAGrid(nn.Module):
    """As in SAM, a small constant meets a weight before the images do."""

    def __init__(self):
        super().__init__()
        self.places, self.layers = nn.Linear(2, 3), net()

    def forward(self, x):
        places = self.places(torch.ones(4, 4, 2, dtype=x.dtype, device=x.device))
        return self.layers(x) + places.mean()


@pytest.mark.parametrize("size", [1, 3])
def test_a_constant_is_not_taken_for_the_batch(size, device):
    plan = assert_parity(WithAGrid().double(), cross_entropy, *batch(size, 8), budget="min").plan
    assert plan.batch_size == size
