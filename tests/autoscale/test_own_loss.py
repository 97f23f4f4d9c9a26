"""Models that return their loss, the batches that they take, and sizes that depend on values."""

import copy
import gc
import pickle
import re
from collections import UserDict
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler, BudgetError
from memfit.autoscale.device.hardware import CPU
from tests.autoscale.small import Apply, batch, net
from tests.autoscale.worlds import ROUTES, World, assert_same_world, count_plans
from tests.metering import Metering
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images


class Supervised(nn.Module):
    def __init__(self, wrap=lambda loss: loss):
        super().__init__()
        self.body, self.wrap = net(), wrap

    def forward(self, pixels, labels, names=None):
        assert names is None or [type(name) for name in names] == [str] * len(pixels)
        return self.wrap(cross_entropy(self.body(pixels), labels))


OUTPUTS = {
    "a scalar": (lambda loss: loss, 1, []),
    "an attribute": (lambda loss: SimpleNamespace(loss=loss, other=loss * 2), 1, []),
    "a key": (lambda loss: {"loss": loss, "other": loss * 2, "text": "a"}, 1, ["other"]),
    "a tuple": (lambda loss: (loss, loss * 2), 1, []),
    "terms": (lambda loss: {"boxes": loss, "masks": loss * 2}, 3, ["boxes", "masks"]),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_ways_of_returning_a_loss(name):
    wrap, factor, extras = OUTPUTS[name]
    model, (inputs, targets) = Supervised(wrap), batch()
    auto = Autoscaler(model, micro_batch=2)
    expected = factor * cross_entropy(model.body(inputs), targets)
    torch.testing.assert_close(auto.backward(inputs, targets), expected)
    gradient = torch.autograd.grad(expected, model.body[0].weight)[0]
    torch.testing.assert_close(model.body[0].weight.grad, gradient)
    assert list(auto.extras) == extras
    assert all(type(term) is torch.Tensor and term > 0 for term in auto.extras.values())


def test_a_model_without_a_loss_is_told_so():
    with pytest.raises(TypeError, match=r"must return its loss.*shape \(5, 3, 8, 12\).*loss_fn"):
        Autoscaler(net()).backward(batch()[0])
    with pytest.raises(TypeError, match="put the targets among them"):
        Autoscaler(Supervised()).backward({"pixels": batch()[0]}, batch()[1])


@pytest.mark.parametrize("kind", [dict, UserDict, MappingProxyType])
def test_any_mapping_with_names_in_it_is_a_batch(kind):
    model, (inputs, targets) = Supervised(), batch()
    auto = Autoscaler(model, micro_batch=2)
    for step in range(2):
        names = [f"{step}-{index}.png" for index in range(5)]
        loss = auto.backward(kind({"names": names, "pixels": inputs, "labels": targets}))
        torch.testing.assert_close(loss, model(inputs, targets))
    assert_fully_split(auto.plan, 2)


def test_targets_in_a_mapping_keep_its_class():
    class Encoding(UserDict):
        masks = property(lambda self: self["masks"])

    def loss_fn(logits, targets):
        return cross_entropy(logits, targets.masks)

    inputs, masks = batch()
    auto = assert_parity(net(), loss_fn, inputs, Encoding(masks=masks), micro_batch=2)
    assert_fully_split(auto.plan, 2)


def test_an_embedding_of_the_batch_is_split():
    model = nn.Sequential(nn.Embedding(20, 4, padding_idx=0), nn.LayerNorm(4)).double()
    tokens, targets = torch.randint(20, (5, 7)), torch.randn(5, 7, 4, dtype=torch.float64)
    assert_fully_split(assert_parity(model, nn.MSELoss(), tokens, targets, micro_batch=2).plan, 2)


class Detector(nn.Module):
    """It pads a list of images, picks places by their score, and has a second dense part."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = net().double(), nn.Linear(3, 4).double()
        self.refiner, self.calls = net().double(), 0

    def forward(self, pictures, targets):
        self.calls += 1
        x = torch.stack([F.pad(p, (0, 16 - p.shape[2], 0, 16 - p.shape[1])) for p in pictures])
        maps, boxes = self.backbone(x), 0
        for own, target in zip(maps.flatten(2).transpose(1, 2), targets, strict=True):
            chosen = own[own[:, 0] > own[:, 0].median()]
            boxes += torch.cdist(self.head(chosen), target["boxes"]).min(0).values.mean()
        return {"boxes": boxes, "masks": self.refiner(maps).square().mean()}


def scenes(step, count=8):
    pictures = [images(3, 9 + (step + i) % 7, 16 - i % 3, seed=step + i) for i in range(count)]
    boxes = [images(1 + (3 * step + i) % 9, 4, seed=i) for i in range(count)]
    return (pictures, [{"boxes": each, "name": "a"} for each in boxes]), None


@pytest.mark.parametrize("route", ROUTES)
def test_a_detector_is_staged_round_the_part_whose_sizes_vary(route):
    plan = assert_same_world(lambda: World(Detector(), None, scenes), **ROUTES[route]).plan
    assert plan.batch_size == 8
    if route == "micro-batches":
        assert (plan.micro_batch, plan.stages > 8) == (2, True)
        assert re.match(
            r"the code from .*test_own_loss.py:\d+ on .* takes [\d.]+ kB", plan.notes[0]
        )


def test_changing_box_counts_and_image_sizes_do_not_plan_at_each_step(monkeypatch):
    plans, auto = count_plans(monkeypatch), Autoscaler(Detector(), micro_batch=2)
    for step in range(10):
        if step == 5:
            plans.clear()
        auto.backward(scenes(step)[0])
    assert plans == []


@pytest.mark.parametrize("padded", [False, True])
def test_nor_do_targets_whose_shapes_change(padded, monkeypatch):
    def loss_fn(logits, boxes):
        centres = logits.mean((2, 3))
        if padded:
            return (centres[:, None] - boxes).square().mean()
        return sum((own - each).square().mean() for own, each in zip(centres, boxes, strict=True))

    def given(step):
        if step == 5:
            plans.clear()
        ragged = [images(1 + step + i, 3) for i in range(5)]
        return batch(seed=step)[0], images(5, 1 + step, 3) if padded else ragged

    plans = count_plans(monkeypatch)
    plan = assert_same_world(lambda: World(net(), loss_fn, given), 9, micro_batch=2).plan
    assert (plans, plan.micro_batch) == ([], 2)
    assert "its sizes change from step to step" in plan.notes[0]


def test_a_known_step_computes_its_forward_pass_once_across_reads(monkeypatch):
    def checking(x, m):
        assert torch.isfinite(x).all()
        return x

    model = net(Apply(checking), Apply(checking))
    auto = Autoscaler(model, lambda x, y: x[x > 0].mean(), micro_batch=3, checkpointing=False)
    auto.backward(*batch())
    with torch.profiler.profile() as profile:
        auto.backward(*batch())
    computed = [event for event in profile.events() if event.name == "aten::_convolution"]
    assert len(computed) == 3 * 2


@pytest.mark.parametrize("budget", ["1GB", "8MB"])
def test_a_first_step_keeps_to_its_plan_without_the_garbage_collector(budget):
    model = net(*(nn.Sequential(nn.BatchNorm2d(6), nn.Dropout(0.1)) for _ in range(6)))
    auto, data = Autoscaler(model, lambda x, y: x[x > 0].mean(), budget=budget), batch(side=32)
    gc.disable()
    try:
        with Metering(torch.device("cpu"), CPU) as meter:
            auto.backward(*data)
    finally:
        gc.enable()
    assert meter.peak <= auto.plan.peak_bytes


def test_a_note_gives_the_line_of_an_operator_without_a_rule():
    plan = Autoscaler(net(Apply(lambda x, m: x.flip(0))), cross_entropy, micro_batch=2).prepare(
        *batch()
    )
    assert re.search(r"flip \(.*test_own_loss.py:\d+, 46.1 kB\)", plan.notes[0])


def test_inexact_splitting_is_a_last_resort_and_labelled():
    def whole(x, m):
        return x * (x[x > 0].sum() > 0)

    def plan(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 6, 1), Apply(whole)).double()
        inputs = batch(16, side=32)[0]
        # Without BatchNorm, and with a plain mean, accumulation by samples happens to be right.
        targets = torch.zeros(16, 6, 32, 48, dtype=torch.float64)
        return assert_parity(model, nn.MSELoss(), inputs, targets, steps=2, **options).plan

    least = plan(budget="min").peak_bytes
    assert plan(budget=2 * least, checkpointing=True, exact=False).exact
    with pytest.raises(BudgetError):
        plan(budget=least - 10**6)
    assert "NOT EXACT" in str(plan(budget=least - 10**6, exact=False))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda auto: pickle.loads(pickle.dumps(auto))])
def test_an_autoscaler_can_be_copied_after_offload(twin_of):
    model = net()
    auto = Autoscaler(
        model, cross_entropy, budget="min", optimizer=torch.optim.Adam(model.parameters())
    )
    auto.backward(*batch())
    twin = twin_of(auto)
    assert twin.plan.offloaded_bytes
    torch.testing.assert_close(twin.backward(*batch(seed=1)), auto.backward(*batch(seed=1)))


@dataclass
class Holder:
    images: torch.Tensor


class Opaque:
    def __init__(self, images):
        self.images = images


BATCHES = {
    "a dataclass": (Holder, lambda held: held.images),
    "any object": (Opaque, lambda held: held.images / 2),
    "objects first": (lambda x: [torch.arange(35) % 5, x], lambda held: held[1]),
    "a list beside labels": (
        lambda x: [list(x), x[:, 0, 0, 0] > 0],
        lambda held: torch.stack(held[0]),
    ),
    "time first": (lambda x: [x.transpose(0, 2)], lambda held: held[0].transpose(0, 2)),
}


@pytest.mark.parametrize("name", BATCHES)
def test_the_samples_are_found_where_they_meet_a_weight(name):
    (pack, unpack), (inputs, masks) = BATCHES[name], batch()

    class Unpacking(nn.Module):
        def forward(self, held):
            return unpack(held)

    model = nn.Sequential(Unpacking(), net())
    plan = assert_parity(model, cross_entropy, pack(inputs), masks, micro_batch=2).plan
    assert (plan.batch_size, plan.micro_batch, plan.stages > 4) == (5, 2, True)
