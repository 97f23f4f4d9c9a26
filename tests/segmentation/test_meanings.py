"""What a file's tags, a legend or an ignored value say of the values is what training gets."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from memfit.data.images import read_image
from memfit.errors import UserError
from memfit.models.transfer import Pretrained, transfer
from memfit.models.unet import UNet
from memfit.tasks.segmentation.masks import NO_DATA, MaskFormat
from memfit.tasks.segmentation.readers.legends import read_legend
from memfit.tasks.segmentation.scores import Scores
from tests.runs import (
    check,
    class_pixels,
    make_set,
    memfit,
    read_json,
    save,
    scene,
    task_for,
    train,
)


def write_tiff(path, pixels, no_data=None, metadata=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tags = [(42113, "s", 0, str(no_data))] if no_data is not None else []
    tags += [(42112, "s", 0, metadata)] if metadata else []
    tifffile.imwrite(path, pixels, extratags=tags, **options)
    return Path(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "hole", "declared"),
    [
        ("f4", -9999, -9999),
        ("f4", np.nan, None),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("i2", -32768, -32768),
        ("u2", 65535, 65535),
    ],
)
def test_pixels_without_data_count_nowhere(dtype, hole, declared):
    counts = np.zeros(3, int)
    for number in range(8):
        mask = scene(number)[1]
        image = (mask * 47).astype(dtype)
        image[:2] = hole
        write_tiff(f"data/images/{number}.tif", image, declared)
        save(f"data/masks/{number}.png", mask)
        counts += np.bincount(mask[2:].ravel(), minlength=3)
    report = check("data")
    assert (report["window"], report["class_pixels"]) == ([[0, 94]], counts.tolist())
    train("data", "run").succeeded()
    assert read_json("run/summary.json")["metrics"]["pixels"] == 22 * 32
    memfit("predict", "run_dir=run", "input=data/images/0.tif", "output=out.png").succeeded()
    labels = np.asarray(Image.open("out.png"))
    assert (labels[:2] == 255).all()
    assert (labels[2:] < 3).all()


def test_one_dark_band_is_a_colour_and_all_three_are_no_data():
    image, mask = np.full((24, 32, 3), (9, 0, 9), np.uint8), scene(0)[1]
    image[0] = 0
    write_tiff("data/images/0.tif", image, 0)
    save("data/masks/0.png", mask)
    assert sum(check("data")["class_pixels"]) == 23 * 32


@pytest.mark.parametrize(("declared", "expected"), [(0, [0, 1, -1]), (-1, [0, 1, NO_DATA])])
def test_a_masks_no_data_is_ignored_unless_it_is_the_background(declared, expected):
    path = write_tiff("mask.tif", np.array([[0, 1, -1]] * 2, np.int16), declared)
    assert MaskFormat().read(path).values[0].tolist() == expected


@pytest.mark.parametrize(
    ("stored", "options", "shades", "labels"),
    [
        (np.array([0, 1], bool), dict(photometric="miniswhite"), [255, 0], [0, 255]),
        (np.array([0, 1], bool), dict(photometric="minisblack"), [0, 255], [0, 255]),
        (np.array([0, 2], "u1"), dict(photometric="miniswhite"), [255, 253], [0, 2]),
        (np.array([0, 2], "u2"), dict(photometric="miniswhite"), [65535, 65533], [0, 2]),
        (np.array([0, 15], "u1"), dict(bitspersample=4), [0, 255], [0, 15]),
        (np.array([0, 3], "u1"), dict(bitspersample=2, photometric="miniswhite"), [255, 0], [0, 3]),
        (
            np.array([0, 5], "u2"),
            dict(bitspersample=12, photometric="miniswhite"),
            [4095, 4090],
            [0, 5],
        ),
        (np.array([-3, 2], "i1"), {}, [-3, 2], [-3, 2]),
        (np.array([0, 2], ">u2"), dict(byteorder=">"), [0, 2], [0, 2]),
        (
            np.array([0, 300], "u2"),
            dict(colormap=np.tile(65535 - np.arange(65536, dtype="u2"), (3, 1))),
            [255, 254],
            [0, 300],
        ),
        (
            np.array([0, 2], "u1"),
            dict(colormap=np.tile(np.arange(256, dtype="u2")[::-1] * 257, (3, 1))),
            [255, 253],
            [0, 2],
        ),
    ],
)
def test_an_image_is_read_as_shades_and_a_mask_as_stored(stored, options, shades, labels):
    path = write_tiff("a.tif", np.tile(stored, (4, 4)), **options)
    assert read_image(path)[0, :2, 0].tolist() == shades
    assert MaskFormat().read(path).values[0, :2].tolist() == labels


def test_a_group_4_scan_in_which_0_is_white():
    page = np.full((40, 40), 255, np.uint8)
    page[:8] = 0
    save("a.tif", Image.fromarray(page).convert("1"), compression="group4", tiffinfo={262: 0})
    assert tifffile.TiffFile("a.tif").pages[0].photometric == 0
    assert np.array_equal(read_image(Path("a.tif"))[..., 0], page)


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "LAB"])
def test_other_colour_spaces_become_rgb(mode):
    save("a.tif", Image.new("RGB", (8, 8), (200, 40, 90)).convert(mode))
    assert read_image(Path("a.tif"))[0, 0] == pytest.approx(np.array([200, 40, 90]), abs=4)


def test_a_thumbnail_in_front_is_passed_over_and_a_document_refused():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(np.zeros((5, 7, 3), "u1"), subfiletype=1, metadata=None)
        file.write(np.ones((40, 40), "u1"), metadata=None)
    assert read_image(Path("a.tif")).shape == (40, 40, 1)
    with pytest.raises(UserError, match="each plane"):
        read_image(write_tiff("b.tif", np.zeros((3, 40, 40), bool), photometric="miniswhite"))


@pytest.mark.slow
def test_images_whose_values_have_different_scales_are_refused():
    for number, scale in enumerate((0.1, 0.1, 0.5)):
        item = f'<GDALMetadata><Item sample="0" role="scale">{scale}</Item></GDALMetadata>'
        write_tiff(f"data/images/{number}.tif", scene(number)[1].astype("u2"), metadata=item)
        save(f"data/masks/{number}.png", scene(number)[1])
        assert bool(check("data")["errors"]) == (scale == 0.5)


@pytest.mark.parametrize("wrapper", ["_orig_mod", "module", "_checkpoint_wrapped_module"])
def test_weights_with_a_wrapped_block_load_whole(wrapper):
    given, own = (UNet(3, 3, 4, 2, "batch") for _ in range(2))
    first = next(iter(given.state_dict())).partition(".")[0]
    tensors = {
        f"model.{key.replace(f'{first}.', f'{first}.{wrapper}.', 1)}": tensor
        for key, tensor in given.state_dict().items()
    }
    assert transfer(own, Pretrained("w", tensors), [], ["a", "b", "c"], False)[0].endswith(
        "by name"
    )
    torch.testing.assert_close(own.state_dict(), given.state_dict(), rtol=0, atol=0)


COLOURED = [
    "name,r,g,b\nsky,0,0,9\nroad 1,128,64,0\n",
    "name,b,g,r\nsky,9,0,0\nroad 1,0,64,128\n",
    '"name","r","g","b"\n"sky","0","0","9"\n"road 1","128","64","0"\n',
    '"sky","0","0","9"\n"road 1","128","64","0"\n',
    "name, r, g, b\nsky , 0, 0, 9\nroad 1, 128, 64, 0\n",
    "sep=;\nMy classes;;;\nRed;Green;Blue;Class name\n0;0;9;sky\n;;;\n128;64;0;road 1\n",
    "id,name,r,g,b,class_11\n2,road 1,128,64,0,1\n1,sky,0,0,9,0\n",
    ",name,r,g,b\n0,sky,0.0,0.0,9.0\n1,road 1,128.0,64.0,0.0\n",
    "label\tcolor\nsky\t#000009\nroad 1\t#804000\n",
    'class,rgb\nsky,"(0, 0, 9)"\nroad 1,"(128, 64, 0)"\n',
    "b g r name\n9 0 0 sky\n0 64 128 road 1\n",
    "0 0 9\tsky\n128 64 0\troad 1\n",
    "# label:color_rgb:parts:actions\nsky:0,0,9::\nroad 1:128,64,0::\n",
]
PLAIN = [
    "sky\nroad 1\n",
    "Class name\nsky\nroad 1\n",
    '"name"\n"sky"\n"road 1"\n',
    "id,name\n1,road 1\n0,sky\n255,void\n",
    "0: sky\n1: road 1\n",
    "sky,\nroad 1,\n",
]


@pytest.mark.parametrize("text", COLOURED + PLAIN)
def test_a_legend_however_it_is_laid_out(text):
    Path("legend.csv").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    legend = read_legend(Path("legend.csv"))
    assert legend.names == ["sky", "road 1"]
    assert legend.colours == ([(0, 0, 9), (128, 64, 0)] if text in COLOURED else None)


@pytest.mark.parametrize(
    ("ignored", "overrides", "legend", "names"),
    [
        (0, [], None, ["class 1", "class 2", "class 3"]),
        (2, [], None, ["class 0", "class 1", "class 3"]),
        (3, [], None, ["class 0", "class 1", "class 2"]),
        (0, ["data.num_classes=3"], None, ["class 1", "class 2", "class 3"]),
        (0, ["data.class_names=[a,b,c]"], None, ["a", "b", "c"]),
        (0, [], "void a b c", ["a", "b", "c"]),
        (0, [], "a b c", ["a", "b", "c"]),
        (3, [], "a b c void", ["a", "b", "c"]),
        (3, [], "a b c", ["a", "b", "c"]),
    ],
)
def test_an_ignored_value_is_no_class(ignored, overrides, legend, names):
    root = make_set(classes=4)
    if legend:
        (root / "classes.txt").write_text(legend.replace(" ", "\n"))
    report, pixels = (
        check(root, f"data.ignore_index={ignored}", *overrides),
        class_pixels(classes=4),
    )
    del pixels[ignored]
    assert (report["errors"], report["class_names"], report["class_pixels"]) == ([], names, pixels)


@pytest.mark.slow
def test_predictions_are_numbered_as_the_masks_are():
    train(make_set(classes=4), "run", "data.ignore_index=0").succeeded()
    memfit("predict", "run_dir=run", "input=data/images/val/7.png", "output=out.png").succeeded()
    assert set(np.unique(Image.open("out.png"))) <= {1, 2, 3}


def test_an_ignored_class_that_a_recipe_counts_stays_out_of_the_mean():
    overrides = "data.ignore_index=0", "data.num_classes=4", f"data.root={make_set(classes=4)}"
    classes = task_for(*overrides).check().metadata.classes
    scores = Scores(classes.names, classes.impossible)
    scores.add(np.array([[0, 1, 2, 3]]), np.array([[1, 1, 2, 3]]))
    assert scores.metrics()["miou"] == pytest.approx((0.5 + 1 + 1) / 3)


def test_antialiasing_smooths_what_scale_jitter_shrinks():
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    save("data/images/0.png", noise)
    save("data/masks/0.png", scene(0, (200, 200))[1])
    overrides = (
        "data.root=data",
        "data.crop=96",
        "augment.scale_range=[0.55,0.55]",
        "augment.steps=[]",
    )
    for choice, deviation in (("false", 49), ("true", 33)):
        task = task_for(*overrides, f"augment.antialias={choice}")
        image, _ = task.samples(task.check()).augmented(0, 0)
        assert image.std() == pytest.approx(deviation, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["geo/map.tif", "geo/map.TIFF", "geo/map.png"])
def test_a_named_output_is_that_file(name):
    train(make_set(), "run").succeeded()
    predict = "predict", "run_dir=run", "input=data/images/val/7.png"
    for output in (name, name, "masks.v2"):
        memfit(*predict, f"output={output}").succeeded()
    assert Image.open(name).format == ("PNG" if name.endswith("png") else "TIFF")
    assert np.array_equal(Image.open(name), Image.open("masks.v2/7.png"))
