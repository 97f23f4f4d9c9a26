"""The sample sets are read with the metadata that their notes give."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.runs import check, memfit, read_json, task_for


def present(report):
    return [label for label, count in enumerate(report["class_pixels"]) if count]


@pytest.mark.slow
def test_camvid(shared_data):
    report = check(shared_data / "camvid", "data.ignore_index=11")
    train, val = report["splits"].values()
    assert (train["samples"], val["samples"], report["errors"]) == (367, 101, [])
    assert (train["class_pixels"][0], val["class_pixels"][10]) == (10_682_767, 387_010)
    assert sum(report["class_pixels"]) == 468 * 480 * 360 - 2_503_995 - 297_271
    assert check(shared_data / "camvid", "data.ignore_index=11", "data.format=folders") == (
        report | {"layout": "folders"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "samples", "classes", "labels"),
    [
        ("binary-0-255", 5, 2, [0, 1]),
        ("paddleseg-list", 10, 2, [0, 1]),
        ("rgb-colour", 5, 3, [0, 1, 2]),
        ("voc-original", 1, 13, [0, 9, 12]),
        ("voc-palette", 3, 21, [0, 5, 6, 7, 9, 15, 18]),
    ],
)
def test_mask_sets(shared_data, name, samples, classes, labels):
    report = check(shared_data / "formats" / name)
    assert (report["samples"], len(report["class_pixels"])) == (samples, classes)
    assert (present(report), report["errors"]) == (labels, [])


@pytest.mark.slow
def test_colours_keep_their_channel_order(shared_data):
    root = shared_data / "formats" / "rgb-colour"
    red = sum((np.array(Image.open(p)) == (255, 0, 0)).all(2).sum() for p in root.glob("labels/*"))
    report = check(root)
    assert report["class_pixels"][report["class_names"].index("cardboard")] == red


@pytest.mark.slow
def test_instance_ids_are_refused_with_the_setting_that_makes_them_binary(shared_data):
    root = shared_data / "formats" / "tiff-16bit"
    (error,) = check(root)["errors"]
    assert "mask2d.tif" in error
    assert "data.binary_threshold=1" in error
    report = check(root, "data.binary_threshold=1")
    assert report["class_pixels"] == [512 * 512 - 52_226, 52_226]
    assert 100 < report["window"][0][1] <= 235


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("root", "file", "classes"),
    [
        ("coco-instances", "annotations/instances_train2017.json", 81),
        ("coco-instances/annotations/person_keypoints_train2017.json", "", 2),
        ("coco-person-keypoints", "test_coco.json", 2),
    ],
)
def test_coco_is_drawn_as_pycocotools_draws_it(shared_data, root, file, classes):
    root = shared_data / "formats" / root
    coco, checked = COCO(root / file), task_for(f"data.root={root}").check()
    assert (len(checked.corpus.samples), len(checked.metadata.classes.names)) == (4, classes)
    for sample in checked.corpus.samples:
        values = sample.load(checked.masks)[1].values
        expected = np.zeros_like(values)
        for annotation in coco.imgToAnns[sample.image_id]:
            label = sorted(coco.cats).index(annotation["category_id"]) + 1
            expected[coco.annToMask(annotation) > 0] = label
        assert np.array_equal(values, expected)


@pytest.mark.slow
def test_from_a_folder_to_masks(shared_data):
    root = shared_data / "formats" / "rgb-colour"
    recipe = "conf=seg_folder", f"data.root={root}", "model=unet_small", "data.scale=0.0625"
    recipe += "train.steps=60", "train.batch_size=4", "optim.lr=0.01"
    memfit("train", *recipe, "run_dir=run").succeeded()
    assert read_json("run/summary.json")["metrics"]["miou"] > 0.6
    memfit("predict", "run_dir=run", f"input={root / 'images'}", "output=masks").succeeded()
    labels = np.array(Image.open("masks/10A_11_recto.png"))
    colours = np.array(json.loads((root / "color_labels.json").read_text())["colors"])
    assert (colours[labels] == Image.open(root / "labels/10A_11_recto.png")).all(2).mean() > 0.8
