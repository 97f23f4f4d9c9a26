"""Volumes are found in their usual layouts, and labels come back on each one's own grid."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from memfit.tasks.volumes.files import read_volume
from memfit.tasks.volumes.prediction import VolumeLabeller
from memfit.tasks.volumes.segmenter import Segmenter
from memfit.tasks.volumes.settings import WindowSettings
from memfit.tasks.volumes.shapes import automatic_patch, levels_for, total_strides
from tests.runs import check, memfit, read_json, task_for, weights

SIZE = 20, 24, 16
TINY = "conf=seg_volumes", "model.width=4", "data.crop=16", "device=cpu"
TURNED = np.array([[0, 0, -2.0, 9], [1, 0, 0, -4], [0, -1.5, 0, 7], [0, 0, 0, 1]])


def body(number, size=SIZE):
    """Two boxes, whose brightness gives their class away."""
    rng, labels = np.random.default_rng(number), np.zeros(size, np.uint8)
    for label in (1, 2):
        labels[tuple(slice(at, at + 7) for at in rng.integers(np.subtract(size, 7)))] = label
    return (100.0 * labels + rng.normal(0, 5, size)).astype(np.float32), labels


def save(path, voxels, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".tif"):
        notes = dict(axes="ZYX", spacing=2.0, unit="um")
        tifffile.imwrite(path, voxels, imagej=True, resolution=(1, 1), metadata=notes)
    else:
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return Path(path)


def make_volumes(images=("imagesTr/c{}.nii.gz",), label="labelsTr/c{}.nii.gz", affine=None):
    for number in range(5):
        image, labels = body(number)
        for channel, name in enumerate(images):
            save(Path("data", name.format(number)), image + 1000 * channel, affine)
        save(Path("data", label.format(number)), labels, affine)
    return "data"


def checked(root="data", *overrides):
    return check(root, *overrides, conf="seg_volumes")


def train(*overrides):
    return memfit("train", *TINY, "data.root=data", "run_dir=run", "train.steps=2", *overrides)


@pytest.mark.parametrize(
    ("images", "label"),
    [
        (["imagesTr/c_{}.nii.gz"], "labelsTr/c_{}.nii.gz"),
        (["imagesTr/c_{}_0000.nii.gz", "imagesTr/c_{}_0001.nii.gz"], "labelsTr/c_{}.nii.gz"),
        (["images/{}.nii"], "masks/{}_mask.nii.gz"),
        (["p{0}/p{0}_t1.nii.gz", "p{0}/p{0}_flair.nii.gz"], "p{0}/p{0}_seg.nii.gz"),
        (["case{}/imaging.nii.gz"], "case{}/segmentation.nii.gz"),
        (["volume-{}.nii"], "segmentation-{}.nii"),
        (["images/{}.tif"], "labels/{}.tif"),
    ],
)
def test_layouts(images, label):
    make_volumes(images, label)
    Path("data/._litter.nii.gz").write_bytes(b"litter")
    report = checked()
    assert (report["errors"], report["channels"], report["sizes"]) == (
        [],
        len(images),
        {"20x24x16": 5},
    )
    assert report["class_pixels"] == np.bincount(np.ravel([body(n)[1] for n in range(5)])).tolist()
    assert Image.open("checked/contact_sheet.png").width > 3 * 160


@pytest.mark.parametrize(
    "description",
    [
        {"modality": {"0": "CT", "1": "T2"}, "labels": {"0": "air", "1": "a", "2": "b"}},
        {"channel_names": {"0": "CT", "1": "T2"}, "labels": {"air": 0, "a": 1, "b": 2}},
    ],
)
def test_the_description_names_classes_and_modalities(description):
    for number in range(5):
        image, labels = body(number)
        save(f"data/imagesTr/c{number}.nii.gz", np.stack([image, image], -1))
        save(f"data/labelsTr/c{number}.nii.gz", labels.astype(np.float32))
    save("data/imagesTs/c9.nii.gz", image)
    Path("data/dataset.json").write_text(json.dumps(description))
    report = checked()
    assert (report["errors"], report["class_names"]) == ([], ["air", "a", "b"])
    assert report["windows"][0][:2] == pytest.approx([88, 212], abs=4)
    assert report["windows"][1] is None


def test_faults_are_named():
    make_volumes()
    save("data/labelsTr/c0.nii.gz", body(0)[1][1:])
    save("data/labelsTr/c1.nii.gz", body(1)[1], np.eye(4) + np.eye(4, k=3))
    Path("data/imagesTr/c2.nii.gz").write_bytes(Path("data/imagesTr/c2.nii.gz").read_bytes()[:900])
    Path("data/labelsTr/c3.nii.gz").unlink()
    errors = "\n".join(checked()["errors"])
    for words in (
        "c0.nii.gz is not on the grid",
        "c1.nii.gz is not on the grid",
        "c2.nii.gz cannot",
        "c3.nii.gz has no label",
    ):
        assert words in errors


def test_a_label_that_is_stored_the_other_way_round_is_on_the_same_grid():
    make_volumes()
    flipped = nibabel.load("data/labelsTr/c0.nii.gz").slicer[::-1]
    before = task_for("data.root=data", conf="seg_volumes").check().entries
    expected = [entry.sample.values(entry.sample.image(), None) for entry in before]
    nibabel.save(flipped, "data/labelsTr/c0.nii.gz")
    np.testing.assert_equal([e.sample.values(e.sample.image(), None) for e in before], expected)


class Threshold:
    """Stands in for a network that has learnt everything."""

    def prepare_predict(self, inputs):
        return None

    def predict(self, inputs):
        return -(inputs - torch.tensor([0.0, 100, 200]).view(3, 1, 1, 1)).abs()


def knowing_all(spacing):
    task = task_for("data.crop=16", "data.num_classes=3", conf="seg_volumes")
    metadata = replace(task.assumed_metadata()[0], spacing=spacing, windows=[[-999, 999, 0, 1]])
    segmenter = Segmenter(Threshold(), torch.float32, metadata, WindowSettings(flip=True))
    return VolumeLabeller(segmenter, task.config.predict, 1)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.tif"])
@pytest.mark.parametrize("factor", [1, 1 / 3])
def test_labels_return_to_the_inputs_own_grid(name, factor):
    image, labels = body(0)
    source = save(Path("in", name), image, TURNED)
    spacing = [factor * step for step in read_volume(source).spacing.steps]
    for _ in range(2):
        list(knowing_all(spacing).predictions(source, Path("out")).run())
    if name.endswith(".tif"):
        assert read_volume(Path("out/a.tif")).spacing.steps == [2, 1, 1]
        found = tifffile.imread("out/a.tif")
    else:
        assert np.array_equal(nibabel.load("out/a.nii.gz").affine, TURNED)
        found = np.asarray(nibabel.load("out/a.nii.gz").dataobj)
    assert np.array_equal(found, labels)


@pytest.mark.slow
def test_it_learns_and_every_command_works():
    make_volumes(["imagesTr/c{}_0000.nii.gz", "imagesTr/c{}_0001.nii.gz"], affine=TURNED)
    train("train.steps=150", "optim.lr=0.02", "augment.flip=0.5", "augment.intensity=0").succeeded()
    metrics = read_json("run/summary.json")["metrics"]
    assert metrics["foreground_dice"] > 0.8
    memfit("eval", "run_dir=run").succeeded()
    assert read_json("run/eval.json")["metrics"] == metrics
    memfit("predict", "run_dir=run", "input=data/imagesTr/c0_0000.nii.gz", "output=out").succeeded()
    assert (np.asarray(nibabel.load("out/c0.nii.gz").dataobj) == body(0)[1]).mean() > 0.95
    memfit("predict", "run_dir=run", "input=data/imagesTr", "output=data/labelsTr").refused(
        "did not write"
    )
    assert "onnxruntime agrees" in memfit("export", "run_dir=run").succeeded().text
    train("run_dir=next", "weights=run").succeeded()


def test_the_plan_changes_nothing_and_a_resumed_run_goes_on():
    make_volumes()
    overrides = "train.precision=fp64", "optim.schedule=constant", "optim.name=sgd"
    train(*overrides, "train.steps=3", "run_dir=plain").succeeded()
    train(*overrides, "memory.bands=2").succeeded()
    shutil.rmtree(".cache/memfit/prepared")
    train(*overrides, "train.steps=3", "resume=true", "memory.micro_batch=1").succeeded()
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=0, atol=1e-10)
    memfit("verify", *TINY).succeeded()


def test_patches_show_foreground_and_stay_in_line_with_their_labels():
    for number in range(2):
        image, labels = body(number, (60, 60, 40))
        save(f"data/images/{number}.nii", image)
        save(f"data/labels/{number}.nii", labels)
    overrides = "data.root=data", "data.crop=16", "data.window=[0,200]", "augment.intensity=0"
    more = "augment.foreground_share=1", "augment.rotation=90", "augment.flip=0.5"
    task = task_for(*overrides, *more, conf="seg_volumes")
    data = task.check()
    patches, (_, _, mean, deviation) = task.samples(data), data.metadata.windows[0]
    Path("data/images").rename("gone")  # Patches come from the cache alone.
    for epoch in range(20):
        image, labels = patches.augmented(epoch, 0)
        shown, known = (image[0] * deviation + mean) / 100, labels >= 0
        assert (labels > 0).any()
        assert (np.rint(shown) == labels)[known].mean() > 0.9


@pytest.mark.parametrize(
    ("size", "spacing", "strides"),
    [
        ((36, 50, 35), (1, 1, 1), (8, 8, 8)),  # nnU-Net's own, for the Decathlon's hippocampus.
        ((320, 320, 20), (0.6, 0.6, 3.6), (32, 32, 4)),
        ((512, 512, 480), (0.8, 0.8, 1), (32, 32, 16)),
    ],
)
def test_the_patch_and_the_levels_suit_the_data(size, spacing, strides):
    patch = automatic_patch([size], spacing)
    kernels, own = levels_for(patch, spacing)
    assert np.prod(patch) <= 128**3
    assert total_strides(own) == strides
    assert kernels[0] == ([3, 3, 1] if spacing[2] > 2 else [3, 3, 3])


@pytest.mark.slow
def test_real_anisotropic_volumes_come_back_on_their_own_grids(shared_data):
    root = shared_data / "formats" / "nifti-anisotropic"
    train(f"data.root={root}", "data.spacing=[2,2,6]", "data.crop=[48,48,8]").succeeded()
    memfit("predict", "run_dir=run", f"input={root / 'imagesTr'}", "output=out").succeeded()
    for file in (root / "imagesTr").iterdir():
        given, made = nibabel.load(file), nibabel.load(f"out/{file.name}")
        assert (made.shape, made.get_data_dtype()) == (given.shape, np.uint8)
        assert np.array_equal(made.affine, given.affine)
