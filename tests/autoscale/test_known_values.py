"""Steps small enough to work out on paper, each of which plain accumulation gets wrong."""

import pytest
import torch
from torch import nn

from memfit import Autoscaler
from tests.autoscale.small import Apply, batch, net
from tests.parity import assert_fully_split, assert_parity, cross_entropy


def zeroed(layer):
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer.double()


def test_ignored_pixels_weigh_nothing():
    model = zeroed(nn.Conv2d(1, 2, 1))
    masks = torch.tensor([[0, 0, 0, 0], [1, 255, 255, 255]]).view(2, 2, 2)
    Autoscaler(model, cross_entropy, micro_batch=1).backward(
        torch.zeros(2, 1, 2, 2).double(), masks
    )
    assert model.bias.grad.tolist() == pytest.approx([-0.3, 0.3])


def test_dice_is_over_the_batch():
    def dice(logits, masks):
        probabilities = logits.sigmoid()
        return 1 - 2 * (probabilities * masks).sum() / (probabilities.sum() + masks.sum())

    masks = torch.tensor([1.0, 0.0]).double().view(2, 1, 1, 1).expand(2, 1, 2, 2)
    auto = assert_parity(zeroed(nn.Conv2d(1, 1, 1)), dice, masks, masks, micro_batch=1)
    assert Autoscaler(zeroed(nn.Conv2d(1, 1, 1)), dice, micro_batch=1).backward(masks, masks) == 0.5
    assert_fully_split(auto.plan, 1)


def test_a_short_last_batch_has_its_own_mean():
    model = nn.Linear(1, 1, bias=False)
    auto = Autoscaler(model, lambda output, _: output.mean(), micro_batch=4)
    for inputs in torch.ones(10, 1).split(8):
        model.zero_grad()
        auto.backward(inputs, None)
        assert model.weight.grad == 1


@pytest.mark.parametrize(
    "options", [{"micro_batch": 2}, {"micro_batch": 2, "checkpointing": True}], ids=str
)
def test_batch_norm_sees_the_batch_and_counts_it_once(options):
    model = nn.BatchNorm2d(1)
    auto = Autoscaler(model, lambda output, _: (output.pow(3).sum(), {"output": output}), **options)
    auto.backward(torch.tensor([1.0, 3, 5, 7]).view(4, 1, 1, 1), None)
    assert auto.extras["output"].flatten().tolist() == pytest.approx(
        [-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4
    )
    assert [float(buffer) for buffer in model.buffers()] == pytest.approx(
        [0.4, 1.5667, 1], abs=1e-4
    )


def test_recomputed_dropout_draws_once():
    model = net(nn.Dropout(0.5))
    assert assert_parity(model, cross_entropy, *batch(side=32), checkpointing=True).plan.recomputed


@pytest.mark.slow
def test_batch_norm_after_global_pooling_with_room_for_two_samples():
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6))
    model, (inputs, targets) = (
        net(Apply(lambda x, m: x + m.pooled(x), pooled=pooled)),
        batch(side=64),
    )
    budget = Autoscaler(model, cross_entropy).prepare(inputs[:2], targets[:2]).peak_bytes
    assert assert_parity(model, cross_entropy, inputs, targets, budget=budget).plan.micro_batch < 5


def test_a_micro_batch_in_which_every_pixel_is_ignored():
    inputs, targets = batch()
    targets[2:4] = 255
    assert_fully_split(assert_parity(net(), cross_entropy, inputs, targets, micro_batch=2).plan, 2)
