import numpy as np
import pytest
import torch

from memfit import IoU
from memfit.tasks.segmentation.scores import Scores


def test_an_absent_class_is_left_out_of_the_mean():
    iou = IoU(3)
    iou.update(torch.tensor([0, 1, 1, 1]), torch.tensor([0, 0, 1, 1]))
    assert iou.per_class() == [0.5, pytest.approx(2 / 3), None]
    assert iou.compute() == pytest.approx(0.5833, abs=1e-4)


def test_a_class_that_is_only_predicted_scores_zero():
    iou = IoU(3)
    iou.update(torch.tensor([0, 2]), torch.tensor([0, 0]))
    assert (iou.per_class(), iou.compute()) == ([0.5, None, 0], 0.25)


@pytest.mark.parametrize("batch", [1, 2])
def test_batching_does_not_change_the_score(batch):
    iou = IoU(3)
    predictions, truths = torch.tensor([[[0, 1, 1, 1], [0] * 4], [[0, 0, 1, 1], [0] * 4]])
    for pair in zip(predictions.split(batch), truths.split(batch), strict=True):
        iou.update(*pair)
    assert iou.compute() == pytest.approx(0.75)


def test_non_finite_logits_are_counted_as_misses():
    iou, logits = IoU(2), torch.tensor([[1, 0], [torch.nan, 0], [0, torch.inf], [torch.nan, 0]])
    iou.update(logits, torch.tensor([0, 0, 1, 255]))
    assert (iou.non_finite, iou.per_class()) == (2, [0.5, 0])


def test_with_nothing_counted_there_is_no_score():
    iou = IoU(2)
    iou.update(torch.tensor([1]), torch.tensor([255]))
    assert iou.compute() is None


def test_a_label_out_of_range_is_named():
    with pytest.raises(ValueError, match="label 7"):
        IoU(2).update(torch.tensor([1]), torch.tensor([7]))


def test_dice_and_iou_pooled_and_per_image():
    scores = Scores(["a", "b", "c"])
    scores.add(np.array([[0, 1, 1, 1]]), np.array([[0, 0, 1, 1]]))
    scores.add(np.zeros((1, 4), int), np.zeros((1, 4), int))
    metrics = scores.metrics()
    assert metrics["dice"] == pytest.approx({"a": 10 / 11, "b": 4 / 5, "c": None})
    assert metrics["image_iou"] == pytest.approx({"a": 3 / 4, "b": 2 / 3, "c": None})
    assert metrics["image_mdice"] == pytest.approx((5 / 6 + 4 / 5) / 2)
    assert (metrics["pixel_accuracy"], metrics["pixels"]) == (7 / 8, 8)
    assert scores.evaluation().table.splitlines()[3].split() == ["c", *["absent"] * 4]
