"""A volume's header and its set's description mean what their formats say."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile

from memfit.tasks.segmentation.scores import Scores
from memfit.tasks.volumes.files import read_volume
from tests.runs import memfit, read_json, task_for
from tests.volumes.test_volumes import body, checked, make_volumes, save, train


def describe(**content):
    Path("data/dataset.json").write_text(json.dumps(content))


def pixels():
    return np.bincount(np.ravel([body(number)[1] for number in range(5)])).tolist()


def with_forms(sform, qform):
    image = nibabel.Nifti1Image(body(0)[0], None)
    image.set_qform(np.diag([*qform, 1]), 1)
    image.header.set_sform(np.diag([*sform, 1]), 1)
    Path("a.nii").write_bytes(image.header.binaryblock.ljust(352, b"\0") + body(0)[0].tobytes("F"))
    return Path("a.nii")


def test_a_form_that_was_left_at_1_does_not_give_the_spacing():
    assert read_volume(with_forms([1, 1, 1], [1.5, 1.5, 6])).spacing.steps == [1.5, 1.5, 6]
    with pytest.raises(ValueError, match=r"2 x 2 x 2 by its sform.*1.5 x 1.5 x 6 by its qform"):
        read_volume(with_forms([2, 2, 2], [1.5, 1.5, 6]))


def test_scaled_labels_are_rounded():
    make_volumes()
    for number in range(5):
        save(f"data/labelsTr/c{number}.nii.gz", np.float32([0, 0.988, 2.024])[body(number)[1]])
    assert checked()["class_pixels"] == pixels()
    assert checked("data", "data.binary_threshold=1")["class_pixels"][1] == sum(pixels()[1:])


def test_a_file_for_each_structure():
    for number in range(5):
        image, labels = body(number)
        save(f"data/s{number}/ct.nii.gz", image)
        for label, name in enumerate(("liver", "spleen"), 1):
            save(f"data/s{number}/segmentations/{name}.nii.gz", np.uint8(labels == label))
    report = checked()
    assert report["class_names"] == ["background", "liver", "spleen"]
    assert report["class_pixels"] == pixels()
    Path("data/s3/segmentations/liver.nii.gz").unlink()
    assert "no file for liver" in checked()["errors"][0]


def test_amos_has_its_validation_folders():
    make_volumes()
    for kind, voxels in zip(("images", "labels"), body(9), strict=True):
        save(f"data/{kind}Va/c9.nii.gz", voxels)
    assert [split["samples"] for split in checked()["splits"].values()] == [5, 1]


def test_regions_are_named_and_scored_beside_an_ignored_value():
    make_volumes()
    save("data/labelsTr/c0.nii.gz", np.where(body(0)[1] == 0, 3, body(0)[1]).astype(np.uint8))
    describe(labels=dict(background=0, whole=[1, 2], core=2, ignore=3), regions_class_order=[1, 2])
    classes = task_for("data.root=data", conf="seg_volumes").check().metadata.classes
    assert classes.names == ["background", "whole", "core"]
    scores = Scores(classes.names, regions=classes.regions)
    scores.add(np.array([[0, 1, 1, 2]]), np.array([[0, 1, 2, 2]]))
    assert scores.metrics()["iou"] == {"background": 1, "whole": 1, "core": 0.5}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("noNorm", lambda x: x),
        ("rgb_to_0_1", lambda x: x / 255),
        ("rescale_to_0_1", lambda x: (x - x.min()) / np.ptp(x)),
    ],
)
def test_a_channels_name_chooses_its_normalisation(name, expected):
    make_volumes()
    describe(channel_names={"0": name})
    metadata = task_for("data.root=data", conf="seg_volumes").check().metadata
    prepared = metadata.prepared(read_volume(Path("data/imagesTr/c0.nii.gz")))
    assert np.allclose(prepared[0], expected(body(0)[0]), atol=1e-5)


def test_each_axis_of_a_stack_has_its_own_unit():
    sizes = dict(PhysicalSizeZ=0.5, PhysicalSizeY=200, PhysicalSizeX=200)
    units = dict(PhysicalSizeYUnit="nm", PhysicalSizeXUnit="nm", axes="ZYX")
    tifffile.imwrite("a.ome.tif", body(0)[0], metadata=sizes | units)
    notes = dict(axes="ZYX", spacing=0.5, unit="nm", zunit="\\u00B5m")
    tifffile.imwrite("b.tif", body(0)[0], imagej=True, resolution=(0.005, 0.005), metadata=notes)
    for name in ("a.ome.tif", "b.tif"):
        assert read_volume(Path(name)).spacing.steps == pytest.approx([0.5, 0.2, 0.2])


@pytest.mark.slow
def test_an_uncalibrated_stack_among_others_is_named_and_predictions_keep_the_unit():
    make_volumes(["images/{}.tif"], "labels/{}.tif")
    tifffile.imwrite("data/images/2.tif", body(2)[0])
    error = train().refused("2.tif states no spacing").text.strip()
    place, _, text = error.rpartition(" in ")[2].partition(": ")
    Path(place).write_text(text)
    train().succeeded()
    memfit("predict", "run_dir=run", "input=data/images/0.tif", "output=a.tif").succeeded()
    assert tifffile.TiffFile("a.tif").imagej_metadata["unit"] == "micron"
    assert read_json("run/data.json")["spacing"] == [2, 1, 1]


def test_a_spacing_or_a_shape_that_cannot_be_true_is_refused_from_the_header():
    make_volumes()
    for kind, voxels in zip(("images", "labels"), body(2), strict=True):
        save(f"data/{kind}Tr/c2.nii.gz", voxels, np.diag([100, 100, 100, 1]))
    assert "c2.nii.gz has voxels of 100" in checked()["errors"][0]
    header = nibabel.Nifti1Header()
    header.set_data_shape((1000, 1000, 1000))
    Path("a.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(ValueError, match="too short"):
        read_volume(Path("a.nii"))


def test_a_mirrored_patch_swaps_its_sided_classes():
    make_volumes()
    keys = "data.class_names=[none,left,right]", "augment.flip=1", "augment.intensity=0"
    still = "augment.rotation=0", "augment.scale_range=[1,1]"
    task = task_for("data.root=data", *keys, *still, conf="seg_volumes")
    image, labels = task.samples(task.check()).augmented(0, 0)
    assert image[0][labels == 1].mean() > image[0][labels == 2].mean()
