"""Finds the labels at `data.root`, whichever tool made them."""

from memfit.data import limits
from memfit.data.other_formats import other_format
from memfit.errors import UserError, existing_path
from memfit.tasks.pose.labels import Labels
from memfit.tasks.pose.readers import coco, deeplabcut, sleap


def read_labels(key: str, given: str | None) -> Labels:
    expected = "a .slp file, a DeepLabCut project or CSV file, or COCO keypoints"
    if not given:
        raise UserError(f"{key} is not set. Add {key}=PATH, with {expected}.")
    root = existing_path(key, given)
    labels = sleap.read(root) or deeplabcut.read(root) or coco.read(root)
    if labels is None:
        raise UserError(
            f"{key}: {root} holds no labels that memfit knows.{other_format(root)} Give {expected}."
        )
    count = len(labels.skeleton.nodes)
    limits.require_within(labels.file, count, limits.NODES, "nodes", "Keep fewer.")
    return labels
