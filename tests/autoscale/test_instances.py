"""What follows a proposal filter or a model is cut along its regions and masks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler, plan_of, wrap
from tests import simulated
from tests.parity import assert_parity, images

ops = pytest.importorskip("torchvision.ops")


class Detector(nn.Module):
    """Its proposals are the pixels that score above a threshold."""

    def __init__(self, pyramid):
        super().__init__()
        self.stem, self.scores = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 1, 1)
        self.pool = (
            ops.MultiScaleRoIAlign(["0", "1"], 6, 2, canonical_scale=8, canonical_level=1)
            if pyramid
            else None
        )
        layers = [layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())]
        self.head = nn.Sequential(
            *layers, nn.ConvTranspose2d(8, 16, 2, 2), nn.Tanh(), nn.Conv2d(16, 1, 1)
        )

    def forward(self, x):
        fine = self.stem(x).tanh()
        maps, scores = {"0": fine, "1": F.avg_pool2d(fine, 2)}, self.scores(fine)[:, 0]
        found = (scores > scores.mean() + scores.std()).nonzero().to(x.dtype)
        corners, sides = found[:, 1:], 2 + found[:, 1:2] % 12
        boxes = torch.cat([corners, corners + sides], 1)
        boxes = [boxes[found[:, 0] == image] for image in range(len(x))]
        pooled = (
            self.pool(maps, boxes, [x.shape[2:]] * len(x))
            if self.pool
            else ops.roi_align(fine, boxes, 6)
        )
        return self.head(pooled).square().mean() + scores[scores > 0].sum() / 100


def own(output, targets):
    return output


@pytest.mark.parametrize("pyramid", [True, False])
def test_a_head_is_cut_along_its_proposals(pyramid):
    model, inputs = Detector(pyramid).double(), images(3, 3, 32, 32)
    plain = Autoscaler(model, own).prepare(inputs).plain_peak_bytes
    budget = "min" if pyramid else plain // 2
    auto = assert_parity(model, own, inputs, None, steps=2, budget=budget)
    assert auto.plan.peak_bytes < plain / 2
    schedule = auto.explain(inputs)
    assert ("tiled" in schedule, "pooled_proposals" in schedule) == (True, pyramid)


@pytest.mark.slow
def test_masks_are_resized_and_thresholded_in_pieces_after_a_wrapped_model(sim):
    def masks_of(model):
        with torch.no_grad():
            logits = model(inputs)
        return (F.interpolate(logits, (800, 1000), mode="bilinear") > 0).cpu()

    model, inputs = nn.Conv2d(3, 10, 3, padding=1).double().to(sim), images(1, 3, 128, 128).to(sim)
    expected, result_bytes = masks_of(model), 10 * 800 * 1000
    masks_of(wrap(model, budget=2 * result_bytes))
    simulated.reset_peak()
    assert masks_of(model).equal(expected)
    assert simulated.counter("peak") <= plan_of(model).budget_bytes == 2 * result_bytes
