"""Each tool's requirements, and its command for so many steps and one validation."""

import json
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np

_HERE = Path(__file__).resolve().parent
NNUNET_TRAIN = "nnUNetv2_train 4 3d_fullres 0 -device cpu -tr Brief"


@dataclass
class Job:
    data: Path
    folder: Path
    """The command runs in this empty folder."""
    steps: int
    environment: dict[str, str]


def _kraken(job: Job) -> list[object]:
    pages = sorted((job.data / "alto-medieval-italian").glob("*/*.xml"))
    (job.folder / "val.txt").write_text(str(pages[-1]))
    ketos = "ketos -s 0 -d cpu --workers 0 --threads 2 segtrain -f alto -q fixed -N 1 -e val.txt"
    return [*ketos.split(), *pages[:-1][::-1][: job.steps]]


def _sleap(job: Job) -> list[object]:
    labels = [str(job.data / "sleap-fly-pair" / "centered_pair.pkg.slp")]
    heads = {"confmaps": dict(sigma=2.5, output_stride=2), "pafs": dict(sigma=15, output_stride=4)}
    unet = dict(filters=32, filters_rate=1.5, max_stride=32, output_stride=2)
    lengths = dict(max_epochs=1, train_steps_per_epoch=job.steps, min_train_steps_per_epoch=1)
    loaders = {f"{part}_data_loader": {"batch_size": 8} for part in ("train", "val")}
    config = {
        "data_config": {"train_labels_path": labels},
        "model_config": {"backbone_config": {"unet": unet}, "head_configs": {"bottomup": heads}},
        "trainer_config": dict(save_ckpt=True, run_name="run") | lengths | loaders,
    }
    (job.folder / "flies.yaml").write_text(json.dumps(config))
    return ["sleap-nn", "train", "flies.yaml"]


def _yolo(task: str, job: Job) -> list[object]:
    """A bee's outline is the hull of its five points."""
    source = job.data / "coco-bees"
    coco = json.loads((source / "train_bee_annotations2018.json").read_text())
    names = [f"train/{index}" for index in range(16 * job.steps)] + [f"val/{n}" for n in range(32)]
    for name, image in zip(names, cycle(coco["images"])):
        rows = []
        for bee in (each for each in coco["annotations"] if each["image_id"] == image["id"]):
            points = np.reshape(bee["keypoints"], (5, 3)) / (image["width"], image["height"], 1)
            places = points[:, :2] = points[:, :2].clip(0, 1)
            box = *(places.max(0) + places.min(0)) / 2, *np.ptp(places, axis=0)
            hull = cv2.convexHull(places.astype(np.float32))
            rows.append([*box, *points.flat] if task == "pose" else [*hull.flat])
        picture, labels = job.folder / f"images/{name}.jpg", job.folder / f"labels/{name}.txt"
        for file in (picture, labels):
            file.parent.mkdir(parents=True, exist_ok=True)
        picture.symlink_to(source / "train" / image["file_name"])
        labels.write_text("".join(f"0 {' '.join(map(str, row))}\n" for row in rows))
    layout = dict(path=str(job.folder), train="images/train", val="images/val", names=["bee"])
    (job.folder / "bees.yaml").write_text(json.dumps(layout | {"kpt_shape": [5, 3]}))
    (job.folder / "Ultralytics").mkdir()
    (job.folder / "Ultralytics" / "Arial.ttf").touch()  # It would download this.
    job.environment |= dict(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(job.folder))
    options = "data=bees.yaml batch=16 imgsz=640 epochs=1 device=cpu plots=False pretrained=False"
    return [
        "yolo",
        "train",
        f"model=yolo11n-{task}.yaml",
        *options.split(),
        f"project={job.folder}",
    ]


def prepare_nnunet(job: Job, cases: int) -> Path:
    """Lay out and preprocess so many hippocampus volumes, and return the folder of the result."""
    raw = job.folder / "raw" / "Dataset004_Hippocampus"
    for kind, ending in (("imagesTr", "_0000.nii.gz"), ("labelsTr", ".nii.gz")):
        (raw / kind).mkdir(parents=True)
        for file in sorted((job.data / "hippocampus" / kind).iterdir())[:cases]:
            shutil.copy(file, raw / kind / file.name.replace(".nii.gz", ending))
    labels = {"background": 0, "anterior": 1, "posterior": 2}
    metadata = dict(channel_names={"0": "MRI"}, labels=labels, file_ending=".nii.gz")
    (raw / "dataset.json").write_text(json.dumps(metadata | {"numTraining": cases}))
    for name in ("raw", "preprocessed", "results"):
        job.environment[f"nnUNet_{name}"] = str(job.folder / name)
    job.environment |= dict(nnUNet_extTrainer=str(_HERE / "trainers"), nnUNet_def_n_proc="1")
    plan = "nnUNetv2_plan_and_preprocess -d 4 -c 3d_fullres -np 1 -npfp 1"
    subprocess.run(plan.split(), env=job.environment, check=True, capture_output=True)
    job.environment |= dict(STEPS=str(job.steps), nnUNet_n_proc_DA="0")  # Workers have no seed.
    return job.folder / "preprocessed" / raw.name


def _nnunet(job: Job) -> list[object]:
    file = prepare_nnunet(job, 5) / "nnUNetPlans.json"
    plans = json.loads(file.read_text())
    plans["configurations"]["3d_fullres"] |= {"patch_size": [80, 96, 80], "batch_size": 2}
    file.write_text(json.dumps(plans))
    return NNUNET_TRAIN.split()


def _script(name: str, data: str, job: Job) -> list[object]:
    return ["python", _HERE / "scripts" / name, job.data / data, job.steps]


@dataclass(frozen=True)
class Tool:
    requirements: str
    """The first names the tool itself."""
    command: Callable[[Job], list[object]]
    saving: int
    """A step must take so many times less memory."""


TOOLS = {
    "kraken": Tool("kraken==7.1.1", _kraken, 4),
    "sleap-nn": Tool("sleap-nn[torch]==0.3.5", _sleap, 4),
    "yolo-seg": Tool("ultralytics==8.4.190", partial(_yolo, "seg"), 5),
    "yolo-pose": Tool("ultralytics==8.4.190", partial(_yolo, "pose"), 5),
    "nnunet": Tool("nnunetv2==2.8.1 torch==2.14.1", _nnunet, 5),
    "cellpose": Tool("cellpose==4.2.1.1", partial(_script, "cells.py", "formats/tiff-16bit"), 3),
    "transformers": Tool(
        "transformers==5.27.1 accelerate pillow torch",
        partial(_script, "segformer.py", "camvid"),
        8,
    ),
}
