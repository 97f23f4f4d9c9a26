"""`memfit.load` gives what `predict` writes."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import sleap_io
import tifffile
import torch
from PIL import Image

from memfit import load
from memfit.data import video
from memfit.tasks.pages.readers import read_documents
from tests.pose.animals import animals, make_video
from tests.runs import make_set, memfit, save, scene, train
from tests.stored import RUNS, SHARED
from tests.training.test_upgrade import restore
from tests.volumes import test_volumes as volumes

pytestmark = pytest.mark.slow
FORMATS = pytest.mark.parametrize("version", [1, 2])


def make_run(name, version, *keys):
    if version == 1:
        restore(name)
    else:
        RUNS[name][0]()
        memfit("train", *RUNS[name][1], *SHARED, *keys, "run_dir=run").succeeded()


def predict(source, *keys, output="out"):
    memfit("predict", "run_dir=run", f"input={source}", f"output={output}", *keys).succeeded()


def each_form():
    """Yield the run's folder, its checkpoint and its export."""
    memfit("export", "run_dir=run", "output=sent/model.safetensors").succeeded()
    assert str(Path.cwd()).encode() not in Path("sent/model.safetensors").read_bytes()
    return map(load, ["run", Path("run/last.pt"), "sent/model.safetensors"])


@FORMATS
def test_masks(version):
    make_run("segmentation", version, "data.scale=0.6")
    file = save("new.png", image := scene(9, (45, 70))[0])
    predict(file)
    written = np.asarray(Image.open("out/new.png"))
    assert len(np.unique(written)) > 1
    for model in each_form():
        for source in (file, image, Image.open(file)):
            np.testing.assert_array_equal(model(source), written)
    predict(file, "data.scale=0.3")
    smaller = load("run", budget="min", overrides={"data.scale": 0.3})(image)
    np.testing.assert_array_equal(smaller, Image.open("out/new.png"))
    assert (smaller != written).any()


@FORMATS
def test_volumes_with_their_probabilities_and_overlays(version):
    make_run("volumes", version, "data.scale=0.8")
    image = volumes.body(7)[0]
    files = [volumes.save("in/a.nii.gz", image, volumes.TURNED), volumes.save("in/b.nii", image)]
    tifffile.imwrite(
        "in/c.tif", image, imagej=True, metadata=dict(axes="ZYX", unit="mm", spacing=2)
    )
    predict("in", "predict.probabilities=true", "predict.overlays=true")
    written = [np.asarray(nibabel.load(f"out/{name}.nii.gz").dataobj) for name in "ab"]
    for model in each_form():
        np.testing.assert_equal([*map(model, files), model(image)], [*written, written[1]])
    assert (model(image, spacing=[1, 2, 1]) != written[1]).any()
    shares = nibabel.load("out/a.probabilities.nii.gz")
    np.testing.assert_array_equal(shares.affine, volumes.TURNED)
    np.testing.assert_allclose(shares.get_fdata().sum(3), 1, 1e-5)
    np.testing.assert_array_equal(shares.get_fdata().argmax(3), written[0])
    np.testing.assert_array_equal(
        tifffile.imread("out/c.probabilities.tif").argmax(1), model("in/c.tif")
    )
    assert sorted(path.name for path in Path("out/overlays").iterdir()) == [
        "a.jpg",
        "b.jpg",
        "c.jpg",
    ]


@FORMATS
def test_poses_with_their_overlays(version):
    make_run("pose", version, "data.scale=0.75")
    file = save("in/a.png", image := animals(3, 2)[0].squeeze())
    make_video("in/clip.mp4", 3, 2)
    for _ in range(2):  # The overlays of the first are no input to the second.
        predict("in", "predict.overlays=true", output="in/out.slp")
    written = [frame.numpy() for frame in sleap_io.load_slp("in/out.slp")]
    for model in each_form():
        found = [model(image), *model("in/clip.mp4")]
        np.testing.assert_equal(tuple(model(file)), tuple(found[0]))
        np.testing.assert_equal([each.points for each in found], written)
    assert found[0].scores.shape == found[0].points.shape[:2]
    frames = list(video.frames_of(Path("in/overlays/clip.mp4")))
    assert len(frames) == 3
    for picture in (frames[2], np.asarray(Image.open("in/overlays/a.jpg"))):
        assert np.ptp(picture, axis=2).max() > 100  # The frames themselves are grey.


@FORMATS
def test_layouts(version):
    make_run("pages", version, "data.scale=0.9", "train.steps=120")
    threshold = {"validation.threshold": 0.05}
    predict("data/p1.png", "validation.threshold=0.05")
    (document,) = read_documents("", "out/p1.xml", [], [])
    written = [line.points for line in document.layout.lines]
    memfit("export", "run_dir=run", "output=sent").succeeded()
    image = np.asarray(Image.open("data/p1.png"))
    for path in ("run", "sent/model.safetensors"):
        for blocks in map(load(path, overrides=threshold), ("data/p1.png", image)):
            found = [line.points for block in blocks for line, _ in block.lines]
            assert len(found) == len(written) > 0
            np.testing.assert_allclose(np.vstack(found), np.vstack(written), atol=0.51)


def test_faults_are_named_and_nothing_else_changes():
    train(make_set(), "run").succeeded()
    state, model = torch.get_rng_state(), load("run", device=torch.device("cpu"))
    assert torch.equal(state, torch.get_rng_state())
    assert (model.task, len(model.class_names)) == ("segmentation", 3)
    faults = {
        "does not exist": lambda: load("nowhere"),
        "holds no checkpoint": lambda: load("data"),
        "optim.lr cannot be set": lambda: load("run", overrides={"optim.lr": 1}),
        "is a folder": lambda: model("data"),
        r"shape \(1, 8, 8, 3\)": lambda: model(np.zeros((1, 8, 8, 3), np.uint8)),
        "has 8 channels": lambda: model(np.zeros((3, 8, 8), np.uint8)),
        "floating-point": lambda: model(np.zeros((8, 8, 3))),
    }
    for words, call in faults.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_code_in_a_run_from_elsewhere_needs_trust():
    recipe = "model._target_=memfit.models.UNet", "data.crop=32", "train.steps=1", "run_dir=run"
    memfit("train", "conf=seg_folder", f"data.root={make_set()}", *recipe).succeeded()
    assert len(list(each_form())) == 3
    shutil.rmtree(".state")
    for path in ("run", "sent/model.safetensors"):
        with pytest.raises(ValueError, match="trust"):
            load(path)
        assert load(path, trust=True)(scene(0)[0]).shape == (24, 32)
