"""A map's values, masks, grid and tiles mean what GDAL says that they do."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from memfit.data.decoding import read_raster
from memfit.data.geometry import resize_image
from memfit.tasks.segmentation.tiling import resized
from tests.runs import check, make_set, memfit, read_json, save, scene, train
from tests.segmentation.test_maps import PLACE, read, run, write  # noqa: F401

pytestmark = pytest.mark.slow


def predicted(run, *overrides, source="a.tif", output="out"):  # noqa: F811
    result = memfit("predict", run, f"input={source}", f"output={output}", *overrides).succeeded()
    return read(Path(output, "a.tif"))[0][0], result.text


def assert_tiles_equal_the_whole(run, *overrides):  # noqa: F811
    write("a.tif", scene(0, (601, 533))[0])
    shares, texts = [], []
    for tile in (256, 1024):
        own = f"predict.tile={tile}", "predict.probabilities=true"
        texts.append(predicted(run, *own, *overrides, output=str(tile))[1])
        shares.append(read(f"{tile}/a.probabilities.tif")[0])
    assert np.abs(shares[0] - shares[1]).max() < 1e-4
    assert shares[0].std() > 1e-3
    return "9 tiles" in texts[0]


@pytest.mark.parametrize(
    "overrides",
    [
        "data.scale=0.3",
        "data.scale=0.25 validation.flip=true",
        "validation.scales=[0.5,1.2]",
        "validation.window=100 data.scale=0.7",
    ],
)
def test_tiles_equal_the_whole_map_under_any_view(run, overrides):  # noqa: F811
    assert assert_tiles_equal_the_whole(run, *overrides.split())


@pytest.mark.parametrize(
    ("model", "is_tiled"),
    [("model=hardnet", False), ("model.norm=group", False), ("model.depth=5", True)],
)
def test_the_network_decides_the_halo_or_that_the_map_stays_whole(model, is_tiled):
    narrow = [] if model == "model=hardnet" else ["model.width=2"]
    keys = f"data.root={make_set()}", "train.steps=1", "train.batch_size=2", "device=cpu"
    memfit("train", "conf=seg_folder", model, *narrow, *keys, "run_dir=run").succeeded()
    assert assert_tiles_equal_the_whole("run_dir=run") == is_tiled


@pytest.mark.parametrize("new", [(30, 41), (25, 34), (150, 200)])
def test_a_maps_resize_is_an_images(new):
    image = np.random.default_rng(0).random((100, 137, 3), np.float32)
    whole = slice(0, new[0]), slice(0, new[1])
    ours = resized(image.__getitem__, (100, 137), new, new[0] < 100, whole)
    assert np.abs(ours - resize_image(image, new)).max() < 1e-4


def write_scaled(path, pixels, offset):
    with rasterio.open(write(path, pixels), "r+") as file:
        file.scales, file.offsets = [1e-4] * 3, [offset] * 3


def test_another_scale_and_offset_give_the_same_labels_and_scores():
    for root, offset in (("data", 0), ("newer", -0.1)):
        for number in range(8):
            image, mask = scene(number)
            split = "train" if number < 6 else "val"
            stored = image.astype(np.uint16) * 5 + round(-offset * 10_000)
            write_scaled(f"{root}/images/{split}/{number}.tif", stored, offset)
            save(f"{root}/masks/{split}/{number}.png", mask)
    train("data", "run", "train.steps=40", "optim.lr=0.02").succeeded()
    labels = []
    for root in ("data", "newer"):
        memfit("predict", "run_dir=run", f"input={root}/images/val", f"output={root}-out")
        memfit("eval", "run_dir=run", f"input={root}", f"output={root}.json").succeeded()
        labels.append(read(f"{root}-out/7.tif")[0])
    assert len(np.unique(labels[0])) == 3
    assert np.array_equal(*labels)
    assert read_json("data.json")["metrics"] == read_json("newer.json")["metrics"]


@pytest.mark.parametrize("kind", ["alpha", "inner mask", "outer mask"])
def test_masked_pixels_have_no_label_in_training_or_prediction(run, kind):  # noqa: F811
    image, labels = scene(0)
    shown = np.full(labels.shape, 255, np.uint8)
    shown[:, :16] = 0
    if kind == "alpha":
        write("a.tif", np.dstack([image, shown]), photometric="RGB", alpha="yes")
    else:
        inside = rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "inner mask")
        with inside, rasterio.open(write("a.tif", image), "r+") as file:
            file.write_mask(shown)
    raster = read_raster(Path("a.tif"))
    assert raster.shades().shape[2] == 3
    assert np.array_equal(raster.void(), shown == 0)
    assert np.array_equal(predicted(run)[0] == 255, shown == 0)


def test_no_data_does_not_depend_on_the_tiles():
    root = make_set(image="images/{s}/{n}.tif")
    for path in root.glob("images/*/*.tif"):
        write(path, np.float32(Image.open(path)))
    train(root, "run").succeeded()
    image = np.float32(scene(0, (300, 520))[0])
    image[:256, :300, 1] = np.nan
    write("a.tif", image)
    assert (predicted("run_dir=run", "predict.tile=256")[0] == 255).sum() == 256 * 300


def test_a_mask_that_lies_elsewhere_is_named():
    for number in range(3):
        image, mask = scene(number)
        write(f"data/images/{number}.tif", image)
        shift = rasterio.Affine.translation(16 * (number == 2), 0)
        write(f"data/masks/{number}.tif", mask, transform=PLACE["transform"] @ shift)
    (error,) = check("data")["errors"]
    assert "masks/2.tif" in error
    assert "16 pixels" in error


@pytest.mark.parametrize(
    ("source", "beside", "text"),
    [
        ("a.png", "a.pgw", "2\n0\n0\n-2\n101\n199\n"),
        ("a.jpg", "a.jgw", "2\n0\n0\n-2\n101\n199\n"),
        (
            "a.tif",
            "a.tif.aux.xml",
            "<PAMDataset><GeoTransform>100, 2, 0, 200, 0, -2</GeoTransform></PAMDataset>",
        ),
    ],
)
def test_a_file_beside_an_image_places_its_prediction(run, source, beside, text):  # noqa: F811
    save(source, scene(0)[0])
    Path(beside).write_text(text)
    labels, _ = predicted(run, source=source)
    assert len(np.unique(labels)) == 3
    assert read("out/a.tif")[1]["transform"] == rasterio.Affine(2, 0, 100, 0, -2, 200)


def test_an_absurd_scale_is_refused_before_it_is_allocated():
    train(make_set(), "run", "data.scale=5000").refused("data.scale", "limit")
