"""Finds the labels at `data.root`, whichever tool made them."""

import os
from pathlib import Path

from memfit.errors import UserError
from memfit.pose.labels import Labels
from memfit.pose.readers import coco, deeplabcut, sleap


def read_labels(key: str, given: str | None) -> Labels:
    expected = "a .slp file, a DeepLabCut project or CSV file, or COCO keypoints"
    if not given:
        raise UserError(f"{key} is not set. Add {key}=PATH, with {expected}.")
    root = Path(os.path.abspath(os.path.expanduser(given)))
    if not root.exists():
        raise UserError(f"{key}: {root} does not exist. Check the path.")
    for read in (sleap.read, deeplabcut.read, coco.read):
        if labels := read(root):
            return labels
    raise UserError(f"{key}: {root} holds no labels that memfit knows. Give {expected}.")
