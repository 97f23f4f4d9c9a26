"""Runs that earlier releases have made, and the sets that they were trained on.

The four in format-1/ that are named after a task are from commit 4f05cc1, with the keys below. Each
has its `eval.json`, and in `resumed.json` the summary of two further steps by that commit.
"""

from tests.pages.documents import SPEC, make_pages
from tests.pose.animals import make_project
from tests.runs import make_set
from tests.volumes.test_volumes import make_volumes

RUNS = {
    "segmentation": (make_set, ["conf=seg_folder", "model.width=2", "model.depth=2"]),
    "volumes": (make_volumes, ["conf=seg_volumes", "model.width=2", "data.crop=16"]),
    "pose": (
        lambda: make_project(count=2, root="data"),
        ["conf=pose_topdown", "model.width=2", "model.max_stride=4", "validation.threshold=0"],
    ),
    "pages": (lambda: make_pages(root="data"), ["conf=seg_pages", SPEC]),
}
SHARED = ["data.root=data", "device=cpu", "train.steps=30", "train.val_every=30", "optim.lr=0.01"]
