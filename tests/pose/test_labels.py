"""Labels as their tools and spreadsheets save them, and the faults that `check` finds in them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from memfit.tasks.pose.readers import deeplabcut
from memfit.tasks.pose.skeleton import Skeleton
from tests.pose.animals import NODES, animals, make_project, make_slp
from tests.runs import check, memfit, save, task_for


def checked(root, *overrides, conf="pose_topdown"):
    return task_for(f"data.root={root}", *overrides, conf=conf).check()


def points_of(data):
    assert data.errors == []
    return np.concatenate([entry.frame.points for entry in data.entries])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("root", "frames", "instances", "points"),
    [
        ("sleap-fly-pair/centered_pair.slp", 70, 140, 3360 - 147),
        ("sleap-fly-pair/centered_pair.pkg.slp", 70, 140, 3360 - 147),
        ("sleap-fly-pair/labels.v002.rel_paths.slp", 5, 9, 18),
        ("sleap-flies13/clip.slp", 1500, 3000, 39000 - 637),
        ("sleap-single-fly", 128, 128, 1664),
        ("sleap-small/minimal_instance.pkg.slp", 1, 2, 4),
        ("sleap-small/small_robot_minimal.slp", 2, 2, 4),
        ("sleap-small/small_robot_siv_caching.slp", 3, 3, 3),
        ("dlc-openfield", 116, 116, 464),
        ("dlc-reaching/config.yaml", 55, 55, 275 - 42),
        ("coco-bees", 72, 864, 4073),
        ("formats/coco-person-keypoints", 4, 12, 181),
        ("formats/coco-instances", 3, 16, 180),
    ],
)
def test_real_sets(shared_data, root, frames, instances, points):
    report = check(shared_data / root, conf="pose_topdown")
    assert [report[key] for key in ("samples", "instances", "points")] == [
        frames,
        instances,
        points,
    ]
    assert report["errors"] == []


@pytest.mark.slow
def test_a_video_gives_the_frames_that_its_package_holds(shared_data):
    video, package = (
        checked(shared_data / "sleap-fly-pair" / f"centered_pair{kind}.slp")
        for kind in ("", ".pkg")
    )
    in_order = (
        sorted(data.entries, key=lambda entry: np.nansum(entry.frame.points))
        for data in (video, package)
    )
    for first, second in list(zip(*in_order, strict=True))[::-9]:
        difference = video.metadata.levels(first.frame.read(), "").astype(int) - second.frame.read()
        assert np.abs(difference).max() <= 2
    assert (video.metadata.channels, len(video.metadata.skeleton.edges)) == (1, 23)


def missing_ear(number, points):
    points[:, 1] = np.nan if number == 2 else points[:, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda t: t.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda t: t.replace(",", "\t"), "utf-16"),
        (lambda t: re.sub(r"(\d)\.(\d)", r"\1,\2", t.replace(",", ";")), "cp1252"),
        (lambda t: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', t), "utf-8"),
        (lambda t: t.replace(",", " , ").replace("\n", "\n\n") + ",,,\n", "utf-8"),
        (
            lambda t: "sep=,\nMy mice\n" + t.replace("bodyparts", "BodyParts").replace(",x", ",X"),
            "utf-8",
        ),
        (lambda t: t.replace("labeled-data/v/img001", "labeled-data\\v\\img001"), "utf-8"),
        (lambda t: t.replace("labeled-data/v/", "C:\\old\\labeled-data\\other\\"), "utf-8"),
        (lambda t: re.sub(r"(?m)^(\w+),", r"\1,,,", t).replace("/", ","), "utf-8"),
        (lambda t: t.replace(",,,", ",NaN,NaN,"), "utf-8"),
        (lambda t: t.replace(",,,", ",-1,-1,"), "utf-8"),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_deeplabcut_files_as_they_are_saved(change, encoding, count):
    file = make_project(4, count, change=missing_ear)
    clean = checked("project")
    file.write_bytes(change(file.read_text()).encode(encoding))
    variant = checked("project")
    np.testing.assert_array_equal(points_of(variant), points_of(clean))
    assert [each.frame.name for each in variant.entries] == [
        each.frame.name for each in clean.entries
    ]
    assert np.isnan(points_of(clean)).sum() == 2 * count


@pytest.mark.parametrize("cell", ["1234.5", "1234,5", "1.234,5", "1,234.5", "1.2345e3"])
def test_numbers_in_any_locale(cell):
    assert deeplabcut._number(cell) == 1234.5


def test_a_bare_csv_beside_its_images():
    shutil.copytree(make_project(3).parent, "bare")
    Path("bare/CollectedData_me.csv").rename("bare/my labels.csv")
    np.testing.assert_array_equal(
        points_of(checked("bare/my labels.csv")), points_of(checked("project"))
    )


def test_a_missing_image_shifts_no_labels_and_a_bad_cell_is_named():
    file = make_project(4)
    (file.parent / "img001.png").unlink()
    file.write_text(re.sub(r"(img003.png),[\d.]+", r"\1,left", file.read_text()))
    first, second = check("project", conf="pose_single")["errors"]
    assert "line 5: labeled-data/v/img001.png" in first
    assert "line 7: the x of nose is 'left'" in second


def test_a_point_at_ten_million_is_named_and_never_sizes_the_crop():
    def far(number, points):
        points[1, 2] = 1e7 if number == 5 else points[1, 2]

    make_project(count=2, change=far)
    words = "img005.png, instance 1, node ear_right", "10000000", "data.far_points=missing"
    memfit("train", "conf=pose_topdown", "data.root=project", "run_dir=run").refused(*words)
    report = check("project", "data.far_points=missing", conf="pose_topdown")
    assert (report["errors"], report["points"], report["crop"]) == ([], 12 * 6 - 1, [48, 48])


def test_one_misplaced_point_does_not_size_the_crop_and_no_crop_exceeds_the_frame():
    def misplaced(number, points):
        points[0, 0] = (63, 47) if number == 0 else points[0, 0]

    make_project(count=2, change=misplaced)
    assert checked("project", "model.max_stride=4").metadata.crop[1] < 56
    assert checked("project", "model.max_stride=4", "augment.scale_range=[1,9]").metadata.crop == (
        48,
        64,
    )


def test_in_coco_only_the_flag_marks_a_point_as_unlabelled():
    save("a.png", animals(0)[0])
    document = {
        "images": [{"id": 2**40, "file_name": "a.png"}],
        "categories": [{"id": 1, "keypoints": NODES, "skeleton": [[1, 2], [1, 3]]}],
        "annotations": [
            {"image_id": 2**40, "category_id": 1, "keypoints": [0, 0, 1, 0, 0, 0, 9, 9, 0]}
        ]
        * 2,
    }
    Path("labels.json").write_text(json.dumps(document))
    data = checked("labels.json")
    np.testing.assert_array_equal(points_of(data), [[[0, 0], [np.nan] * 2, [np.nan] * 2]])
    assert data.metadata.skeleton.edges == [(0, 1), (0, 2)]


def test_in_sleap_nan_is_unlabelled_whatever_its_flag_and_an_empty_instance_is_skipped():
    def change(number, points):
        points["xy"][0] = np.nan if number == 0 else points["xy"][0]
        points["visible"] = number != 1

    report = check(make_slp(change=change), conf="pose_topdown")
    assert (report["instances"], report["points"], report["errors"]) == (2, 5, [])
    assert "frame 1, instance 0 has no visible point, and is skipped" in report["warnings"][0]
    nothing = check(
        make_slp(change=lambda n, points: points["visible"].fill(False)), conf="pose_single"
    )
    assert "no instance with a usable point" in nothing["errors"][0]


def test_a_moved_video_is_looked_for_beside_the_project():
    assert check(make_slp(stored="C:\\old\\a.mp4"), conf="pose_single")["samples"] == 3
    Path("a.mp4").unlink()
    (error,) = check("labels.slp", conf="pose_single")["errors"]
    assert str(Path("a.mp4").absolute()) in error
    assert str(Path("old/a.mp4").absolute()) in error


def test_consecutive_frames_are_split_by_range():
    held_out = check(make_slp(30), conf="pose_single")["held_out"]
    assert held_out == [f"a.mp4, frame {number}" for number in (27, 28, 29)]


def test_a_second_file_can_be_the_validation_set():
    make_project(4)
    report = check("project", f"data.val_root={make_slp(3)}", conf="pose_single")
    assert [split["samples"] for split in report["splits"].values()] == [4, 3]


def test_several_animals_need_another_recipe():
    make_project(count=2)
    assert "conf=pose_topdown" in check("project", conf="pose_single")["errors"][0]


def test_left_and_right_are_told_by_name():
    names = ["leftear", "rightear", "legL1", "legL2", "legR2", "legR1", "Rant", "Lant", "tail"]
    assert Skeleton(names).symmetries_by_name() == [(0, 1), (2, 5), (3, 4), (7, 6)]


def test_flips_without_pairs_are_refused():
    file = make_project()
    file.write_text(file.read_text().replace("ear_left", "a").replace("ear_right", "b"))
    assert "pose.symmetries" in checked("project", "augment.vertical_flip=0.5").errors[0]
    assert not checked("project", "augment.vertical_flip=0.5", "pose.symmetries=[[a,b]]").errors
