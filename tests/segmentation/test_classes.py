"""Names decide the classes, and a set's own declarations decide its splits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from memfit.data.naming import mirrored_classes
from memfit.tasks.segmentation.readers.labelme import _region
from tests.runs import check, make_set, memfit, read_json, save, scene, task_for, train
from tests.segmentation.test_tools import as_base64

SHADES = {"cat": 120, "dog": 240}


def make_labelme(root, names, count=8, encoding="utf-8"):
    for number in range(count):
        image, shapes = np.full((24, 32, 3), number + 10 * len(names), np.uint8), []
        for place, name in enumerate(names):
            image[4:20, 16 * place + 2 : 16 * place + 14] = SHADES.get(name, 60)
            corners = [[16 * place + 2, 4], [16 * place + 13, 19]]
            shapes.append(dict(label=name, points=corners, shape_type="rectangle"))
        path = save(f"{root}/{number}.png", image)
        text = json.dumps(dict(shapes=shapes, imagePath=path.name), ensure_ascii=False)
        path.with_suffix(".json").write_bytes(text.encode(encoding))
    return root


@pytest.mark.slow
def test_another_set_is_scored_by_the_names_of_its_classes():
    train(make_labelme("both", SHADES), "run", "train.steps=60", "optim.lr=0.02").succeeded()
    memfit("eval", "run_dir=run", f"input={make_labelme('dogs', ['dog'])}").succeeded()
    assert read_json("run/eval.json")["metrics"]["iou"]["dog"] > 0.8
    memfit("eval", "run_dir=run", f"input={make_labelme('owls', ['owl'])}").refused("owl", "cat")


@pytest.mark.slow
def test_scoring_the_runs_own_set_keeps_its_split_and_says_what_was_scored():
    root = make_set(train=10, val=0, image="images/{n}.png", mask="masks/{n}.png")
    train(root, "run").succeeded()
    held_out = len(read_json("run/data.json")["held_out"])
    for place in (root, shutil.copytree(root, Path("copy").absolute())):
        memfit("eval", "run_dir=run", f"input={place}", "validation.flip=true").succeeded()
        result = read_json("run/eval.json")
        assert (result["samples"], result["training_samples"]) == (held_out, 0)
        assert (result["input"], result["settings"]["validation"]["flip"]) == (str(place), True)
    part = make_set("part", 4, 0, image="images/{n}.png", mask="masks/{n}.png")
    assert "was trained on" in memfit("eval", "run_dir=run", f"input={part}").succeeded().text


def test_names_in_another_script_are_read_or_refused_and_never_garbled():
    assert check(make_labelme("clean", ["叶子"], 2))["class_names"][1] == "叶子"
    assert "GBK" in check(make_labelme("chinese", ["叶子"], 2, "gbk"))["errors"][0]
    assert check(make_labelme("western", ["Größe"], 2, "cp1252"))["class_names"][1] == "Größe"


def test_labelmes_joints_are_round():
    bent = dict(shape_type="linestrip", points=[[10, 50], [50, 50], [50, 10]])
    assert _region(bent, 80, 80)[53, 53]


def test_the_corner_of_labelmes_mask_is_rounded():
    shape = dict(
        shape_type="mask", points=[[59.8, 2.2], [61, 4]], mask=as_base64(np.ones((1, 1), "u1"))
    )
    assert np.argwhere(_region(shape, 80, 80)).tolist() == [[2, 60]]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["bg", "left lung", "right lung"], [0, 2, 1]),
        (["kidney_R", "liver", "kidney_L"], [2, 1, 0]),
        (["LeftEye", "RightEye"], [1, 0]),
        (["bg", "left atrium"], [0, -1]),
        (["glass", "grass", "bright", "cleft"], None),
    ],
)
def test_sided_names(names, order):
    assert mirrored_classes(names) == order


@pytest.mark.parametrize("last", ["right", "other"])
@pytest.mark.parametrize("steps", ["[]", "[HorizontalFlip]"])
def test_a_mirrored_crop_has_its_left_class_on_the_left(last, steps):
    mask = np.repeat(np.uint8([[1, 2]]), 8, 1).repeat(16, 0)
    for number in range(3):
        save(f"data/images/{number}.png", np.dstack([mask * 100 + number] * 3))
        save(f"data/masks/{number}.png", mask)
    keys = f"data.class_names=[none,left,{last}]", f"augment.steps={steps}", "data.crop=16"
    task = task_for("data.root=data", "augment.scale_range=[1,1]", *keys)
    samples = task.samples(task.check())
    images, labels = zip(*(samples.augmented(epoch, 0) for epoch in range(40)), strict=True)
    assert all(np.array_equal(own, mask) for own in labels)
    assert len({image[0, 0, 0] for image in images}) == (2 if last == "right" else 1)


class OneHot:
    def __init__(self, planes):
        self.planes = planes

    def __len__(self):
        return 3

    def __getitem__(self, index):
        image, mask = scene(index, classes=self.planes)
        return image, torch.eye(self.planes)[mask.astype(int)].permute(2, 0, 1)


@pytest.mark.parametrize("planes", [2, 3, 5])
def test_one_hot_masks_are_classes_in_their_order(planes):
    report = check("null", f"data._target_={__name__}.OneHot", f"data.args.planes={planes}")
    labels = np.ravel([scene(index, classes=planes)[1] for index in range(3)])
    assert report["class_pixels"] == np.bincount(labels).tolist()


@pytest.mark.parametrize(("conf", "name"), [("seg_upernet", "{n}"), ("seg_folder", "ADE_{n}")])
def test_ade20ks_zero_is_not_a_class(conf, name):
    for number in range(3):
        for folder, pixels in zip(("images", "annotations"), scene(number, classes=4), strict=True):
            save(f"ade/{folder}/training/{name.format(n=number)}.png", pixels)
    assert len(task_for("data.root=ade", conf=conf).check().metadata.class_names) == 3
    other = task_for(f"data.root={make_set(classes=4)}", conf=conf).check()
    assert len(other.metadata.class_names) == 4


CUP, TABLE = "0 .25 .25 .49 .25 .49 .49 .25 .49", "1 0 0 .99 0 .99 .99 0 .99"


def make_yolo(folders, description="names: [cup, table]"):
    for folder, count in folders.items():
        for number in range(count):
            pixels = np.full((32, 32, 3), 20 * number + len(folder), np.uint8)
            save(f"data/images/{folder}/{number}.png", pixels)
            Path(f"data/labels/{folder}").mkdir(parents=True, exist_ok=True)
            Path(f"data/labels/{folder}/{number}.txt").write_text(f"{CUP}\n{TABLE}\n")
    Path("data/data.yaml").write_text(description)
    return "data"


def counts(report):
    return {name: split["samples"] for name, split in report["splits"].items()}


def test_yolos_smaller_outline_lies_on_top():
    assert check(make_yolo({"a": 2}))["class_pixels"][1] == 2 * 64


@pytest.mark.parametrize("names", [["no", "yes"], ["010", "1.10"]])
def test_yolos_names_stay_as_typed(names):
    assert check(make_yolo({"a": 2}, f"names: [{', '.join(names)}]"))["class_names"][1:] == names


@pytest.mark.parametrize("start", ["", "../", "/home/me/sets/mine/"])
def test_yolos_description_gives_the_splits(start):
    text = f"names: [a, b]\ntrain: {start}images/siteA\nval: [{start}images/B]"
    report = check(make_yolo({"siteA": 4, "B": 3, "rejects": 2}, text))
    assert counts(report) == {"train": 4, "val": 3}
    assert any("in no split" in warning for warning in report["warnings"])


@pytest.mark.parametrize("start", ["", "autosplit_"])
def test_yolos_lists_hold_paths(start):
    root = make_yolo({"clip1": 5, "clip22": 2})
    for split, (clip, count) in {"train": ("clip1", 5), "val": ("clip22", 2)}.items():
        lines = (f"./images/{clip}/{number}.png\n" for number in range(count))
        Path(root, f"{start}{split}.txt").write_text("".join(lines))
    assert counts(check(root)) == {"train": 5, "val": 2}
