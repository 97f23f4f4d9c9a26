"""Each loss against a plainer statement of it."""

import pytest
import torch
from torch.nn import functional as F

from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.loss_building import build_loss
from memfit.tasks.segmentation.settings import LossSettings
from tests.parity import images, labels

WEIGHTS = [0.25, 1.0, 3.0, 2.0]
LOGITS = images(3, 4, 8, 8)
MASKS = labels(3, (8, 8), 3)
MASKS[MASKS == 255] = IGNORE
VALID = MASKS != IGNORE


def loss(pixels=(1, 1, 1, 1), logits=LOGITS, masks=MASKS, **settings):
    return build_loss(LossSettings(**settings), pixels).double()(logits, masks.short())


def test_weighted_cross_entropy():
    expected = F.cross_entropy(LOGITS, MASKS, torch.tensor(WEIGHTS).double())
    assert loss(class_weights=WEIGHTS) == pytest.approx(expected)


def test_balanced_weights_are_the_median_frequency_over_each():
    assert loss([10, 20, 80, 0], class_weights="balanced") == loss(class_weights=[2, 1, 0.25, 0])


def test_focal():
    true = LOGITS.softmax(1).movedim(1, -1)[VALID].gather(1, MASKS[VALID][:, None])
    assert loss(name="focal", gamma=1.5) == pytest.approx(
        (-((1 - true) ** 1.5) * true.log()).mean()
    )


def test_dice_is_over_the_batch_and_the_classes_that_it_holds():
    chances, truth = LOGITS.softmax(1).movedim(1, -1)[VALID], F.one_hot(MASKS[VALID], 4)
    scores = 2 * (chances * truth).sum(0) / (chances + truth).sum(0)
    assert loss(name="dice") == pytest.approx(1 - scores[:3].mean())


@pytest.mark.parametrize(("top_k", "threshold"), [(5, 0.3), (20, 1.5), (60, 9.0)])
def test_bootstrapped(top_k, threshold):
    def of_one_image(losses):
        ranked = losses.flatten().sort(descending=True).values
        return (ranked[ranked > threshold] if ranked[top_k] > threshold else ranked[:top_k]).mean()

    expected = sum(map(of_one_image, F.cross_entropy(LOGITS, MASKS, reduction="none"))) / 3
    assert loss(name="bootstrapped", top_k=top_k, threshold=threshold) == pytest.approx(expected)


def test_terms_add_up():
    expected = loss() + 0.5 * loss(name="dice")
    assert loss(name="cross_entropy+dice", dice_weight=0.5) == pytest.approx(expected)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("name", ["cross_entropy", "focal", "bootstrapped", "dice"])
def test_a_wholly_ignored_batch_gives_zero(name, weights):
    logits, masks = LOGITS.clone().requires_grad_(), torch.full_like(MASKS, IGNORE)
    value = loss(logits=logits, masks=masks, name=name, class_weights=weights, gamma=0.5)
    value.backward()
    assert value == 0
    assert not logits.grad.any()
