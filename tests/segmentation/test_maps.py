"""A map comes back where it was, however it is cut up."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint

from memfit.data import maps
from memfit.tasks.segmentation import datasets
from tests.runs import make_set, memfit, scene, task_for, train

PLACE = dict(
    crs="EPSG:31982", transform=rasterio.Affine(0.35, 0.01, 500_000, 0.02, -0.35, 7_000_000)
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    train(make_set(folder / "data"), folder / "run", "train.steps=60", "optim.lr=0.02").succeeded()
    return f"run_dir={folder / 'run'}"


def write(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    shape = dict(count=len(bands), height=bands.shape[1], width=bands.shape[2], dtype=bands.dtype)
    with rasterio.open(path, "w", "GTiff", **shape, **PLACE | options) as file:
        file.write(bands)
    return path


def read(path):
    with rasterio.open(path) as file:
        return file.read(), file.profile


def test_tiles_give_the_whole_maps_labels_in_its_place(run):
    image = scene(0, (300, 530))[0].clip(1)
    image[:5] = 0
    write("in/a.tif", image, nodata=0)
    for _ in range(2):
        memfit("predict", run, "input=in", "output=whole").succeeded()
    options = "predict.tile=256", "predict.probabilities=true"
    assert (
        "6 tiles" in memfit("predict", run, "input=in", "output=tiled", *options).succeeded().text
    )
    (whole, profile), (tiled, _) = read("whole/a.tif"), read("tiled/a.tif")
    assert {key: profile[key] for key in (*PLACE, "nodata")} == PLACE | {"nodata": 255}
    assert (whole[0, :5] == 255).all()
    assert set(np.unique(whole[0, 5:])) == {0, 1, 2}
    assert (whole != tiled).mean() < 1e-4
    assert np.array_equal(Image.open("tiled/a.png"), tiled[0])
    shares, profile = read("tiled/a.probabilities.tif")
    assert profile["transform"] == PLACE["transform"]
    assert np.isnan(shares[:, :5]).all()
    assert np.array_equal(shares[:, 5:].argmax(0), tiled[0, 5:])
    assert np.allclose(shares[:, 5:].sum(0), 1)
    assert sorted(path.name for path in Path("whole").iterdir()) == ["a.png", "a.tif"]


@pytest.mark.slow
def test_a_map_is_labelled_as_the_same_image_is(run):
    image = scene(0, (40, 50))[0]
    Image.fromarray(image).save("a.png")
    points = [GroundControlPoint(y, x, 10 + x, 50 - y) for x in (0, 50) for y in (0, 40)]
    write("b.tif", np.dstack([image, np.full((40, 50), 255, "u1")]), gcps=points, transform=None)
    memfit("predict", run, "input=a.png", "output=out", "predict.probabilities=true").succeeded()
    memfit("predict", run, "input=b.tif", "output=geo/map.tif").succeeded()
    with rasterio.open("geo/map.tif") as file:
        assert np.array_equal(file.read(1), Image.open("out/a.png"))
        assert [(p.x, p.y) for p in file.gcps[0]] == [(p.x, p.y) for p in points]
    assert [path.name for path in Path("geo").iterdir()] == ["map.tif"]
    assert Path("out/a.probabilities.tif").exists()


@pytest.mark.slow
def test_the_input_is_never_written_over(run, monkeypatch):
    before = Path(write("in/a.tif", scene(0)[0])).read_bytes()
    assert (
        "no map is written"
        in memfit("predict", run, "input=in/a.tif", "output=in").succeeded().text
    )
    assert Path("in/a.tif").read_bytes() == before
    monkeypatch.setattr(maps, "has_rasterio", lambda: False)
    assert "[geo]" in memfit("predict", run, "input=in/a.tif", "output=out").succeeded().text
    assert np.array_equal(Image.open("in/a.png"), Image.open("out/a.png"))


def test_crops_that_are_read_by_windows_are_the_same(monkeypatch):
    for number in range(3):
        image, mask = scene(number, (90, 120))
        image = image.astype(np.int16)
        image[:30] = -9999
        write(f"data/images/{number}.tif", image, nodata=-9999)
        write(f"data/masks/{number}.tif", mask)
    task = task_for("data.root=data", "data.crop=32", "augment.max_class_share=0.4")
    data = task.check()
    whole = [task.samples(data).augmented(epoch, 0) for epoch in range(6)]
    monkeypatch.setattr(datasets, "_MOST_DECODED_WHOLE", 0)
    monkeypatch.setattr("memfit.tasks.segmentation.corpus.read_raster", None)
    for epoch, expected in enumerate(whole):
        np.testing.assert_equal(task.samples(data).augmented(epoch, 0), expected)


@pytest.mark.slow
def test_real_orthophotos(shared_data):
    root = shared_data / "geotiff-buildings"
    train(root, "run").succeeded()
    source = shutil.copy(min((root / "images").iterdir()), "a.tif")
    memfit("predict", "run_dir=run", f"input={source}", "output=out").succeeded()
    with rasterio.open(source) as given, rasterio.open("out/a.tif") as made:
        assert (made.crs, made.transform, made.shape) == (given.crs, given.transform, given.shape)
