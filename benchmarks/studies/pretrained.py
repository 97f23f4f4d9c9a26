"""Sets pretrained backbones beside networks that start from random weights."""

import sys

import memfit
from benchmarks.session import Session

_CAMVID = "camvid", "data.ignore_index=11", "train.steps=300"
_BUILDINGS = "geotiff-buildings", "train.steps=100"
_MOUSE = "dlc-openfield", "data.scale=0.25", "pose.sigma=1.5", "data.val_share=0.43"
_MOUSE += "augment.rotation=180", "train.steps=600", "train.val_every=600"
_RESNET = "model.backbone=timm/resnet18.a1_in1k"
_CASES = {
    "CamVid, `seg_pretrained`": ("seg_pretrained", *_CAMVID),
    "Buildings, `seg_pretrained`": ("seg_pretrained", *_BUILDINGS),
    "Buildings, `seg_folder`": ("seg_folder", *_BUILDINGS),
}
_POSE_CASES = {
    "SLEAP's UNet": ("pose_single", *_MOUSE),
    "ResNet-18": ("pose_single", *_MOUSE, "model=pretrained", _RESNET),
}
_LEAST_MIOU, _MOST_MINUTES = 0.66, 20


def _trained(session: Session, recipe: str, data: str, *keys: str) -> dict:
    places = f"data.root={session.data / data}", f"run_dir={session.folder}/{len(session.rows)}"
    run = memfit.train(recipe, [*places, *keys])
    if run["ended"] != "finished":
        sys.exit(f"A run has ended early: {run['reason']}")
    return run


def masks(session: Session) -> None:
    session.columns = {"Set and recipe": "", "Steps": "", "mIoU": ".3f", "Minutes": ".0f"}
    for name, case in session.chosen(_CASES):
        run = _trained(session, *case)
        score, minutes = run["metrics"]["miou"], run["seconds"] / 60
        met = "CamVid" not in name or (score >= _LEAST_MIOU and minutes <= _MOST_MINUTES)
        session.add(name, run["steps"], score, minutes, meets_target=met)


def poses(session: Session) -> None:
    session.columns = {"Network": "", "OKS mAP": ".3f", "Mean error, px": ".1f"}
    session.columns |= {"Points found": ".0%"}
    for name, case in session.chosen(_POSE_CASES):
        run = _trained(session, *case)
        scores = map(run["metrics"].get, ("oks_map", "mean_error_px", "points_found"))
        session.add(name, *scores)
