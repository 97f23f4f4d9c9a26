"""However a set is laid out or its lists are saved, the same samples are found."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from tests.runs import check, class_pixels, make_set, memfit, read_json, save, scene, train


def assert_whole(report, val=2):
    assert (report["errors"], report["samples"]) == ([], 8)
    assert report["class_pixels"] == class_pixels()
    assert report["splits"]["val"]["samples"] == val


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{s}/{n}.png", "masks/{s}/{n}.png"),
        ("{s}/images/{n}.JPG", "{s}/labels/{n}.PNG"),
        ("{s}/{n}.jpg", "{s}annot/{n}.png"),
        ("img_dir/{s}/{n}.jpg", "ann_dir/{s}/{n}.png"),
        ("{s}_images/a{n}.jpg", "{s}_masks/A{n}_mask.gif"),
        ("My Set/Images/{s}/p{n}/0.tif", "My Set/Ground Truth/{s}/p{n}/0.tif"),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png"),
        ("{s}/img/{n}.jpg", "{s}/gt/{n}.jpg.png"),
        ("{s}/{n}.jpg", "{s}/{n}.png"),
        ("{s}/{n}_sat.jpg", "{s}/{n}_mask.png"),
        ("{s}/image_{n}.png", "{s}/mask_{n}.png"),
        ("{s}/case{n}/image.png", "{s}/case{n}/label.png"),
    ],
)
def test_folders(image, mask):
    root = make_set(image=image, mask=mask)
    for litter in ("__MACOSX/images/x.png", "images/._0.png", "Thumbs.db", ".git/a.png"):
        (root / litter).parent.mkdir(parents=True, exist_ok=True)
        (root / litter).write_bytes(b"litter")
    assert_whole(check(root))


def test_long_spellings_of_the_splits():
    root = make_set(mask="annotations/{s}/{n}.png")
    for folder in list(root.glob("*/*")):
        folder.rename(folder.with_name({"train": "training", "val": "validation"}[folder.name]))
    assert_whole(check(root))
    assert_whole(check(root / "images"))


def test_pascal_voc():
    root = make_set(image="JPEGImages/{n}.jpg", mask="SegmentationClass/{n}.png")
    shutil.copytree(root / "SegmentationClass", root / "SegmentationObject")
    save(root / "JPEGImages/detection_only.jpg", scene(9)[0])
    lists = root / "ImageSets" / "Segmentation"
    lists.mkdir(parents=True)
    for name, numbers in (("train", range(5)), ("val", range(5, 8)), ("trainval", range(8))):
        (lists / f"{name}.txt").write_text("".join(f"{n}\r\n" for n in numbers))
    assert_whole(check(root), val=3)


LINES = {
    "spaces": "{i} {m}\n",
    "tabs and trailing space": " {i}\t{m} \n",
    "CSV": "{i},{m}\r\n",
    "quoted, with semicolons": '"{i}";"{m}";\r',
    "blank lines and comments": "\n# a note\n{i}  {m}\n\n",
    "another machine": "C:\\old\\{i} /home/me/{m}\n",
    "a column more": "{n}, {i}, {m}\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line", LINES)
def test_lists(line, encoding):
    root = make_set(image="a b/é {n}.png", mask="c/{n}.png")
    for name, numbers in (("TRAIN.txt", range(6)), ("val_list.csv", (6, 7))):
        rows = (LINES[line].format(i=f"A B\\é {n}.PNG", m=f"c/{n}.png", n=n) for n in numbers)
        (root / name).write_bytes("".join(rows).encode(encoding))
    assert_whole(check(root))


def test_one_csv_with_a_header_and_a_column_for_the_split():
    root = make_set(image="x/{n}.png", mask="y/{n}.png")
    rows = [f"y/{n}.png,x/{n}.png,{'Train' if n < 5 else 'valid'}" for n in range(8)]
    (root / "all.csv").write_text("\n".join(["My set", "mask_path,image_path,split", *rows]))
    assert_whole(check(root / "all.csv"), val=3)


def test_a_list_that_names_a_missing_file_gives_the_line():
    root = make_set()
    (root / "train.txt").write_text(
        "images/train/0.png masks/train/0.png\nimages/9.png masks/9.png"
    )
    assert "train.txt, line 2: images/9.png is not found" in check(root)["errors"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_training_list_is_not_passed_over_and_masks_may_come_first(encoding):
    root = make_set()
    (root / "train.txt").write_bytes("".encode(encoding))
    (root / "val.txt").write_text("masks/val/6.png images/val/6.png")
    (error,) = check(root)["errors"]
    assert "train.txt names no image" in error


def coco(root, name, numbers, change=None):
    images, annotations = [], []
    for number in numbers:
        images.append({"id": number, "file_name": f"{number}.png", "height": 24, "width": 32})
        for label, category in ((1, 7), (2, 30)):
            runs = coco_mask.encode(np.asfortranarray(scene(number)[1] == label).astype(np.uint8))
            runs["counts"] = runs["counts"].decode()
            entry = {"image_id": number, "category_id": category, "segmentation": runs}
            annotations.append({"id": len(annotations), **entry})
    categories = [{"id": 30, "name": "b"}, {"id": 7, "name": "a"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    if change:
        change(document)
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(json.dumps(document, indent=1), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("name", ["annotations/instances_{}2017.json", "{}/_annotations.coco.json"])
def test_coco_run_lengths(name):
    root = make_set(image="{s}/{n}.png", mask="../unused/{n}.png")
    coco(root, name.format("train"), range(6))
    coco(root, name.format("val"), (6, 7))
    assert_whole(report := check(root))
    assert report["class_names"] == ["background", "a", "b"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["images"][0].update(width=64), "says 64x24"),
        (lambda d: d["images"][0].update(file_name="gone.png"), "gone.png"),
        (lambda d: d["images"][0].pop("file_name"), "lacks 'file_name'"),
        (lambda d: d["annotations"][1].update(category_id=8), "no category 8"),
        (lambda d: d["annotations"][1]["segmentation"].update(counts=[5]), "annotation 1"),
        (lambda d: d["annotations"][1].update(segmentation=[[0, 0, 1e9, 0, 5, 5]]), "far outside"),
    ],
)
def test_faults_in_coco_files(change, words):
    root = make_set(image="{n}.png", mask="../unused/{n}.png")
    coco(root, "labels.json", range(8), change)
    (error,) = check(root / "labels.json")["errors"]
    assert "labels.json" in error
    assert words in error


def test_the_users_own_dataset():
    memfit(
        "check", "conf=seg_folder", "data._target_=tests.own_code.Scenes", "run_dir=."
    ).succeeded()
    assert_whole(report := read_json("check.json"))
    assert report["class_names"] == ["dark", "grey", "bright"]
    memfit(
        "check", "conf=seg_folder", "data._target_=tests.own_code.Scenes", "data.args.n=3"
    ).refused("data.args", "'n'")


@pytest.mark.slow
def test_a_seeded_split_is_recorded_and_follows_the_set():
    root = make_set(train=20, val=0)
    train(root, "run").succeeded()
    chosen = read_json("run/data.json")["held_out"]
    assert len(chosen) == 3
    assert check(root.rename(root.with_name("moved")), "seed=5")["held_out"] == chosen
    assert check("moved", "data.split_seed=1")["held_out"] != chosen


def test_a_pattern_keeps_a_patient_on_one_side():
    root = Path("data")
    for number in range(24):
        for folder, pixels in zip(("images", "masks"), scene(number), strict=True):
            save(root / folder / f"patient{number // 4}_{number}.png", pixels)
    chosen = check(root, r"data.group_by=(patient\d+)_")["held_out"]
    assert len(chosen) == 4
    assert len({name.split("_")[0] for name in chosen}) == 1
    assert "finds nothing in images/" in check(root, "data.group_by=video")["errors"][0]


def test_an_unknown_layout_is_explained():
    assert (
        "folders named images and masks"
        in check(make_set(image="a/{n}.png", mask="b/{n}.png"))["errors"][0]
    )
    assert "does not exist" in check("nowhere")["errors"][0]
