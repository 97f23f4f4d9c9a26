"""Labels as LabelMe, CVAT and YOLO's tools export them, each beside its twin in masks."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.runs import check, class_pixels, make_set, memfit, save, scene, train

NAMES = ["background", "bâtiment", "road"]
SAVINGS = {
    "clean": lambda text: text.encode(),
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", " \n\n").encode("utf-16"),
    "Western": lambda text: text.replace("\n", "\r").encode("cp1252"),
}


def squares(number):
    """The class, left and top of each of a scene's cells of four pixels."""
    cells = scene(number)[1][::4, ::4]
    return [(int(cells[y, x]), 4 * int(x), 4 * int(y)) for y, x in np.argwhere(cells)]


def corners(left, top, side):
    return [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]


def split_of(number):
    return "train" if number < 6 else "val"


def labelme_file(name, shapes, **more):
    content = dict(shapes=shapes, imagePath=name, imageData=None, imageHeight=24, imageWidth=32)
    return json.dumps(content | more, indent=2, ensure_ascii=False)


def labelme():
    files = {}
    for number in range(8):
        save(f"data/{split_of(number)}/{number}.png", scene(number)[0])
        shapes = [
            dict(label=NAMES[label], points=corners(x, y, 3), shape_type="polygon")
            for label, x, y in squares(number)
        ]
        files[f"{split_of(number)}/{number}.json"] = labelme_file(f"{number}.png", shapes)
    return files


def cvat_file(images):
    labels = "".join(f"<label><name>{n}</name><color>#fa3253</color></label>\n" for n in NAMES[1:])
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        f"<meta><project><labels>{labels}</labels></project></meta>\n{images}</annotations>\n"
    )


def cvat():
    images = ""
    for number in range(8):
        subset = "Train" if number < 6 else "Validation"
        save(f"data/images/{subset}/{number % 6}.png", scene(number)[0])
        images += f'<image name="{number % 6}.png" subset="{subset}" width="32" height="24">\n'
        for label, left, top in squares(number):
            points = ";".join(f"{x:.2f},{y:.2f}" for x, y in corners(left, top, 4))
            images += f'<polygon label="{NAMES[label]}" points="{points}" z_order="0"/>\n'
        images += "</image>\n"
    return {"annotations.xml": cvat_file(images)}


def yolo():
    files = {"data.yaml": f"train: images/train\nnames:\n  0: {NAMES[1]}\n  1: {NAMES[2]}\n"}
    for number in range(8):
        save(f"data/images/{split_of(number)}/{number}.png", scene(number)[0])
        files[f"labels/{split_of(number)}/{number}.txt"] = "".join(
            f"{label - 1} {' '.join(f'{x / 32:.6f} {y / 24:.6f}' for x, y in corners(*place, 3))}\n"
            for label, *place in squares(number)
        )
    return files


def write(files, saving="clean"):
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(SAVINGS[saving](text))
    return "data"


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("tool", [labelme, cvat, yolo])
def test_it_gives_the_same_counts_as_its_twin_in_masks(tool, saving):
    report = check(write(tool(), saving))
    assert (report["errors"], report["layout"]) == ([], tool.__name__)
    assert (report["class_names"], report["class_pixels"]) == (NAMES, class_pixels())
    assert report["splits"]["val"]["samples"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("tool", [labelme, cvat, yolo])
def test_it_trains_as_its_twin_does(tool):
    train(write(tool()), "run").succeeded()
    train(make_set("twin"), "twin_run").succeeded()
    assert Path("run/last.pt").exists()
    losses = (
        json.loads(Path(run, "summary.json").read_text())["loss"] for run in ("run", "twin_run")
    )
    assert next(losses) == next(losses)


def as_base64(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("shape", "pixels"),
    [
        (dict(shape_type="rectangle", points=[[9, 7], [2, 3]]), 40),
        (dict(shape_type="circle", points=[[12, 12], [17, 12]]), 97),
        (dict(shape_type="line", points=[[2, 12], [21, 12]]), 200),
        (dict(points=corners(-4, -4, 7)), 16),
        (
            dict(shape_type="mask", points=[[3, 4], [8, 9]], mask=as_base64(np.eye(6, dtype="u1"))),
            6,
        ),
    ],
)
def test_labelmes_shapes_on_an_image_inside_the_file(shape, pixels):
    void = dict(label="__ignore__", shape_type="rectangle", points=[[30, 22], [31, 23]])
    shapes, image = [shape | {"label": "a"}, void], as_base64(scene(0)[0])
    report = check(write({"a.json": labelme_file("C:\\gone\\a.png", shapes, imageData=image)}))
    assert (report["errors"], report["class_pixels"]) == ([], [24 * 32 - 4 - pixels, pixels])


def test_labelme_pairs_that_were_renamed_stay_together():
    write(labelme())
    for suffix in ("png", "json"):
        for old, new in (("0", "x"), ("1", "0")):
            Path(f"data/train/{old}.{suffix}").rename(f"data/train/{new}.{suffix}")
    assert check("data")["class_pixels"] == class_pixels()


@pytest.mark.parametrize(
    ("shapes", "pixels"),
    [
        ('<box label="road" xtl="2" ytl="3" xbr="10" ybr="8"/>', [0, 40]),
        ('<box label="road" xtl="0" ytl="10" xbr="32" ybr="12" rotation="90"/>', [0, 48]),
        ('<ellipse label="road" cx="16" cy="12" rx="10" ry="5"/>', [0, pytest.approx(157, abs=4)]),
        ('<mask label="road" rle="1, 3, 2" left="30" top="4" width="3" height="2"/>', [0, 2]),
        (
            '<box label="road" xtl="0" ytl="0" xbr="4" ybr="4" z_order="1"/>'
            '<box label="bâtiment" xtl="0" ytl="0" xbr="5" ybr="5" z_order="0"/>'
            '<polyline label="road" points="0,0;20,20"/>',
            [9, 16],
        ),
    ],
)
def test_cvats_shapes(shapes, pixels):
    save("data/images/a.png", scene(0)[0])
    image = f'<image name="a.png" width="32" height="24">{shapes}</image>'
    report = check(write({"annotations.xml": cvat_file(image)}))
    assert (report["errors"], report["class_pixels"][1:]) == ([], pixels)


def test_a_yolo_image_without_labels_is_background_and_a_box_is_refused():
    files = yolo()
    del files["labels/train/0.txt"], files["data.yaml"]
    report = check(write(files))
    assert (report["samples"], len(report["class_names"])) == (8, 3)
    assert "count as background" in report["warnings"][0]
    write({"labels/train/1.txt": "0 0.5 0.5 0.2 0.2"})
    assert "1.txt, line 1 is a YOLO box" in check("data")["errors"][0]


@pytest.mark.parametrize("conf", ["seg_folder", "pose_single", "seg_pages"])
@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("labelsTr/a.nii.gz", "", "NIfTI"),
        ("a.dcm", "", "DICOM"),
        ("a.geojson", "{}", "GeoJSON"),
        ("via.json", '{"a": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("Annotations/a.xml", "<annotation><object><bndbox/></object></annotation>", "VOC boxes"),
    ],
)
def test_a_format_that_is_not_read_is_named(conf, name, text, words):
    save("data/images/a.png", scene(0)[0])
    memfit("check", f"conf={conf}", f"data.root={write({name: text})}").refused(words)


@pytest.mark.parametrize(
    ("folders", "lists"),
    [
        (["SegmentationClassAug"], ["train_aug"]),
        (["SegmentationClassRaw"], ["train"]),
        (["SegmentationClass"], ["train_aug"]),
        (["SegmentationClass"], []),
        (["SegmentationClassAug", "SegmentationClass"], ["aug", "train"]),
    ],
)
def test_augmented_pascal_voc(folders, lists):
    root = make_set(image="JPEGImages/{n}.jpg", mask=folders[0] + "/{n}.png")
    if len(folders) > 1:  # The official masks are fewer, and where there is one it counts.
        for number in (0, 6, 7):
            save(root / folders[1] / f"{number}.png", scene(number)[1])
            save(root / folders[0] / f"{number}.png", scene(99)[1])
    numbers = {"val": range(6, 8)} | dict(zip(lists, (range(7), [0]), strict=False))
    write({f"ImageSets/Segmentation/{k}.txt": "\n".join(map(str, n)) for k, n in numbers.items()})
    report = check(root)
    assert (report["errors"], report["class_pixels"]) == ([], class_pixels())
    assert [split["samples"] for split in report["splits"].values()] == [6, 2]


@pytest.mark.parametrize("missing", ["day2/0.png", "day2"])
def test_a_listed_image_is_not_replaced_by_its_namesake(missing):
    for place in ("", "day2/"):
        save(f"data/{place}0.png", scene(0)[0])
        save(f"data/{place}0_mask.png", scene(0)[1])
    write({"train.txt": "0.png 0_mask.png\nday2/0.png day2/0_mask.png"})
    Path("data", missing).rename("elsewhere")
    assert "day2/0.png" in check("data")["errors"][0]


def test_one_splits_image_is_not_replaced_by_anothers():
    write(cvat())
    Path("data/images/Validation/1.png").unlink()
    assert "val/1.png" in check("data")["errors"][0]


@pytest.mark.parametrize("tool", [labelme, cvat])
def test_a_name_with_its_accent_apart_is_the_same_class(tool):
    files = tool()
    last = list(files)[-1]
    files[last] = files[last].replace("â", "a\u0302", 1)
    assert check(write(files))["class_pixels"] == class_pixels()
