"""Does a command's work as a short torch program would, with the same network, batch and crop.

It checks nothing, augments by a crop alone, and writes no report. Run it in the case's folder.
"""

import json
import random
import sys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import torch
from torch.nn import functional as F

COMMAND, CASE = sys.argv[1], json.loads(Path("case.json").read_text())
TASK, CROP = CASE["task"], CASE["crop"]
if TASK == "volumes":
    import nibabel


def image_of(path: Path) -> torch.Tensor:
    if TASK == "volumes":
        return torch.from_numpy(nibabel.load(path).get_fdata(dtype=np.float32))[None] / 200
    return torch.from_numpy(cv2.imread(path)).permute(2, 0, 1) / 255


def sample(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    image, split = image_of(path), path.parents[1]
    labels = np.zeros(image.shape[1:], np.uint8)
    if TASK == "volumes":
        labels = np.asarray(nibabel.load(split / "labels" / path.name).dataobj)
    elif TASK == "segmentation":
        labels = cv2.imread(split / "labels" / f"{path.stem}.png", cv2.IMREAD_GRAYSCALE)
    elif TASK == "pose":
        animals = json.loads((split / "keypoints.json").read_text())["annotations"]
        for node, (x, y, _) in enumerate(
            np.reshape(animals[int(path.stem[-1])]["keypoints"], (3, 3))
        ):
            cv2.circle(labels, (x, y), 6, node, -1)
    else:
        for line in ElementTree.parse(split / "labels" / f"{path.stem}.xml").iterfind(
            ".//{*}Baseline"
        ):
            points = np.int32([point.split(",") for point in line.get("points").split()])
            cv2.polylines(labels, [points], False, 1, 8)
    return image, torch.from_numpy(labels).long()


def cropped(path: Path) -> list[torch.Tensor]:
    image, labels = sample(path)
    starts = (
        random.randint(0, whole - side) for whole, side in zip(labels.shape, CROP, strict=True)
    )
    window = [slice(start, start + side) for start, side in zip(starts, CROP, strict=True)]
    return [each[..., *window] for each in (image, labels)]


def files(split: str) -> list[Path]:
    return sorted(Path("data", split, "images").iterdir())


@torch.no_grad()
def logits_of(image: torch.Tensor) -> torch.Tensor:
    if TASK == "volumes":
        from monai.inferers import sliding_window_inference

        return sliding_window_inference(image[None], CROP, 1, network.eval(), 0.5, "gaussian")[0]
    return network.eval()(image[None])[0]


def evaluate() -> None:
    pairs = (9 * labels + logits_of(image).argmax(0) for image, labels in map(sample, files("val")))
    print(sum(pair.flatten().bincount(minlength=81) for pair in pairs))


def train() -> None:
    optimizer = torch.optim.AdamW(network.train().parameters())
    for _ in range(CASE["steps"]):
        batch = map(cropped, random.sample(files("train"), CASE["batch"]))
        images, labels = map(torch.stack, zip(*batch, strict=True))
        logits = network(images)
        optimizer.zero_grad()
        F.cross_entropy(logits[:, 0] if logits.ndim > images.ndim else logits, labels).backward()
        optimizer.step()
    evaluate()
    torch.save([network.state_dict(), optimizer.state_dict()], "plain.pt")


def predict(path: Path, writes: bool) -> None:
    logits = logits_of(image_of(path))
    if TASK == "pose":
        found = logits.flatten(1).argmax(1).tolist()
    elif TASK == "pages":
        maps = (logits > 0).byte().numpy()
        found = [cv2.findContours(each, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0] for each in maps]
    else:
        found = logits.argmax(0).byte().numpy()
    if writes and TASK == "volumes":
        nibabel.save(nibabel.Nifti1Image(found, np.eye(4)), path.name)
    elif writes and TASK == "segmentation":
        cv2.imwrite(f"{path.stem}.png", found)
    elif writes:
        Path(f"{path.stem}.txt").write_text(repr(found))


if COMMAND == "check":
    print([sample(path)[1].flatten().bincount() for path in files("train") + files("val")])
    sys.exit()
network = torch.load("network.pt", weights_only=False)
if COMMAND == "wrap":
    import memfit

    memfit.wrap(network)
if COMMAND in ("train", "wrap"):
    train()
elif COMMAND == "eval":
    evaluate()
else:
    for path in files("val"):
        predict(path, writes=COMMAND == "predict")
