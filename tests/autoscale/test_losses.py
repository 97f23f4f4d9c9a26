"""Losses as users have them, traced where they can be and gathered where not."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memfit import Autoscaler
from memfit.tasks.segmentation.losses import BootstrappedCrossEntropy, CrossEntropy, Dice, Focal
from tests.autoscale.small import CLASSES, batch, net
from tests.parity import assert_fully_split, assert_parity, cross_entropy, images

smp = pytest.importorskip("segmentation_models_pytorch")
monai = pytest.importorskip("monai")

WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def pixel_losses(logits, masks):
    return F.cross_entropy(logits, masks, ignore_index=255, reduction="none")


def focal(logits, masks):
    losses = pixel_losses(logits, masks)
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / (masks != 255).sum()


def looked_up_weights(logits, masks):
    weights = WEIGHTS[masks.clamp(max=CLASSES - 1)]
    return (pixel_losses(logits, masks) * weights).sum() / weights.sum()


def weights_from_the_batch(logits, masks):
    counts = F.one_hot(masks.clamp(max=CLASSES), CLASSES + 1)[..., :CLASSES].sum((0, 1, 2))
    return F.cross_entropy(logits, masks, 1 / (counts.double() + 1), ignore_index=255)


def hardest_of_the_batch(logits, masks):
    return pixel_losses(logits, masks).flatten().topk(50).values.mean()


def hardest_by_mask(logits, masks):
    losses = pixel_losses(logits, masks)
    return losses[losses > losses.median().item()].mean()


def lovasz(logits, masks):
    """The Lovász extension of the Jaccard loss, over the batch and the classes present."""
    valid = masks != 255
    probabilities, truth = logits.softmax(1).movedim(1, -1)[valid], masks[valid]
    terms = []
    for label in truth.unique().tolist():
        member = (truth == label).to(logits.dtype)
        errors, order = (member - probabilities[:, label]).abs().sort(descending=True)
        member = member[order]
        jaccard = 1 - (member.sum() - member.cumsum(0)) / (member.sum() + (1 - member).cumsum(0))
        terms.append(errors @ jaccard.diff(prepend=jaccard.new_zeros(1)))
    return torch.stack(terms).mean()


class Uncertainty(nn.Module):
    """Weighs two terms by parameters of its own."""

    def __init__(self, second):
        super().__init__()
        self.second = second
        self.log_variances = nn.Parameter(torch.tensor([0.3, -0.2], dtype=torch.float64))

    def forward(self, logits, masks):
        terms = torch.stack([cross_entropy(logits, masks), self.second(logits, masks)])
        return (terms * (-self.log_variances).exp() + self.log_variances).sum()


def dice():
    return smp.losses.DiceLoss("multiclass", ignore_index=255)


def without_ignored(loss):
    return lambda logits, masks: loss(logits, masks.clamp(max=CLASSES - 1)[:, None])


SPLIT = {
    "ours": lambda: CrossEntropy(ignore_index=255),
    "ours, weighted": lambda: CrossEntropy([0.25, 1, 3], 255).double(),
    "ours, focal": lambda: Focal(0.5, [0.25, 1, 3], 255).double(),
    "ours, Dice": lambda: Dice(1, [0.25, 1, 3], 255).double(),
    "ours, bootstrapped": lambda: BootstrappedCrossEntropy(
        top_k=20, threshold=0.9, ignore_index=255
    ),
    "class weights": lambda: nn.CrossEntropyLoss(WEIGHTS, ignore_index=255),
    "summed": lambda: nn.CrossEntropyLoss(ignore_index=255, reduction="sum"),
    "label smoothing": lambda: nn.CrossEntropyLoss(ignore_index=255, label_smoothing=0.1),
    "looked-up weights": lambda: looked_up_weights,
    "weights from the batch": lambda: weights_from_the_batch,
    "focal": lambda: focal,
    "smp Dice": dice,
    "smp Tversky": lambda: smp.losses.TverskyLoss("multiclass", ignore_index=255, alpha=0.3),
    "MONAI Dice over the batch": lambda: without_ignored(
        monai.losses.DiceLoss(to_onehot_y=True, softmax=True, batch=True)
    ),
    "a sum with parameters": lambda: Uncertainty(dice()),
}
GATHERED = {
    "a mask and .item()": lambda: hardest_by_mask,
    "Lovász": lambda: lovasz,
    "Lovász with parameters": lambda: Uncertainty(lovasz),
}


@pytest.mark.parametrize("name", SPLIT)
def test_is_split_and_exact(name):
    auto = assert_parity(net(), SPLIT[name](), *batch(), steps=2, micro_batch=2)
    assert_fully_split(auto.plan, 2)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss,
        nn.L1Loss,
        nn.SmoothL1Loss,
        nn.HuberLoss,
        nn.BCELoss,
        nn.BCEWithLogitsLoss,
        nn.SoftMarginLoss,
        nn.CrossEntropyLoss,
    ],
)
def test_losses_on_dense_targets(loss, reduction):
    model, targets = nn.Sequential(net(), nn.Sigmoid()), images(5, CLASSES, 8, 12, seed=1).sigmoid()
    auto = assert_parity(model, loss(reduction=reduction), batch()[0], targets, micro_batch=2)
    assert_fully_split(auto.plan, 2)


def test_mining_across_the_batch_gathers_only_the_pixel_losses():
    plan = assert_parity(net(), hardest_of_the_batch, *batch(), micro_batch=2).plan
    (note,) = plan.notes
    assert re.fullmatch(r"these operators run on the whole batch: topk \([^()]*\)", note)


@pytest.mark.parametrize("name", GATHERED)
def test_an_untraceable_loss_leaves_the_model_split(name):
    model = net(nn.Dropout(0.2))
    plan = assert_parity(model, GATHERED[name](), *batch(), steps=2, micro_batch=2).plan
    assert (plan.micro_batch, plan.exact) == (2, True)
    assert f"the code from {__file__}:" in plan.notes[0]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = net(), nn.Conv2d(CLASSES, CLASSES, 1).double()

    def forward(self, x):
        main = self.body(x)
        return {"main": main, "extra": self.extra(main)}


class SometimesBoth(nn.Module):
    both = False

    def forward(self, output, masks):
        loss = lovasz(output["main"], masks)
        return loss + lovasz(output["extra"], masks) if self.both else loss


def test_an_untraceable_loss_may_change_which_outputs_it_uses():
    def alternate(step, model, loss_fn):
        loss_fn.both = step == 1

    assert_parity(TwoHeads(), SometimesBoth(), *batch(), steps=3, between=alternate, micro_batch=2)


class Consistency(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, logits, masks):
        return lovasz(logits, masks) + self.model(logits).square().mean()


def test_an_untraceable_loss_that_runs_the_model_again():
    model = net()
    inputs, targets = batch(side=32)
    plan = assert_parity(
        model, Consistency(model), inputs, targets, steps=2, checkpointing=True
    ).plan
    assert plan.recomputed


@pytest.mark.parametrize("inner", [cross_entropy, lovasz])
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_extras(inner, micro_batch):
    def loss_fn(logits, masks):
        loss = inner(logits, masks)
        return 2 * loss, {"term": loss, "labels": logits.argmax(1)}

    model, (inputs, targets) = net(), batch()
    auto = Autoscaler(model, loss_fn, micro_batch=micro_batch)
    loss = auto.backward(inputs, targets)
    assert loss == 2 * auto.extras["term"]
    assert not loss.requires_grad
    assert not auto.extras["term"].requires_grad
    assert torch.equal(auto.extras["labels"], model(inputs).argmax(1))
