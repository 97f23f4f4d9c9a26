"""Images and masks as people save them, and the faults that `check` finds in them."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from memfit.data.images import read_image
from memfit.tasks.segmentation import survey
from tests.parity import assert_same
from tests.runs import check, class_pixels, make_set, read_json, save, scene, train, weights

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [128, 128, 128]], np.uint8)


def rewritten(kind, write, **options):
    """A set whose images or masks are saved by `write(stem, pixels, number)`."""
    root = make_set(**options)
    for path in sorted(root.glob(f"{kind}/*/*")):
        pixels = np.array(Image.open(path))
        path.unlink()
        write(str(path.with_suffix("")), pixels, int(path.stem))
    return root


def with_masks(change, suffix=".png", **options):
    return rewritten("masks", lambda stem, m, n: save(stem + suffix, change(m)), **options)


def paletted(indices, colours=COLOURS):
    picture = Image.fromarray(indices)
    picture.putpalette(np.resize(colours, (256, 3)).tobytes())
    return picture


def opaque(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])


@pytest.mark.parametrize(
    ("change", "suffix"),
    [
        (paletted, ".png"),
        (paletted, ".tif"),
        (paletted, ".bmp"),
        (lambda m: np.dstack([m] * 3), ".png"),
        (lambda m: opaque(np.dstack([m] * 3)), ".png"),
        (opaque, ".png"),
        (lambda m: m.astype(np.uint16), ".png"),
        (lambda m: m.astype(np.int32), ".tif"),
        (lambda m: m.astype(np.float32), ".tif"),
    ],
)
def test_masks_of_indices(change, suffix):
    assert check(with_masks(change, suffix))["class_pixels"] == class_pixels()


def test_a_palettes_last_index_is_ignored():
    root = make_set(train=1, val=0, size=(1, 4))
    save(root / "masks/train/0.png", paletted(np.array([[0, 1, 2, 255]], np.uint8)))
    assert check(root)["class_pixels"] == [1, 1, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m * 255,
        lambda m: m > 0,
        lambda m: m * np.uint16(65535),
        lambda m: np.dstack([m * 255] * 3),
        lambda m: np.dstack([m * 0] * 3 + [m * 255]),
        lambda m: np.dstack([m * 0 + 255] * 3 + [m * 255]),
    ],
)
@pytest.mark.parametrize("overrides", [(), ("data.num_classes=2",)])
def test_black_and_white_masks_keep_their_foreground(change, overrides):
    report = check(with_masks(change, classes=2), *overrides)
    assert report["class_pixels"] == class_pixels(classes=2)
    assert "read as classes 0 and 1" in report["warnings"][0]


def test_white_is_never_ignored_in_silence():
    root = with_masks(lambda m: m * 255, classes=2)
    assert "data.binary_threshold" in check(root, "data.num_classes=3")["errors"][0]
    save(root / "masks/train/0.png", scene(0, classes=2)[1])
    assert "data.binary_threshold" in check(root)["errors"][0]
    assert check(root, "data.binary_threshold=1")["class_pixels"] == class_pixels(classes=2)


def test_colours_need_a_table_and_the_error_writes_it():
    root = with_masks(lambda m: COLOURS[m])
    (error,) = check(root)["errors"]
    assert "(128, 0, 0)" in error
    assert check(root, error.split("'")[-2])["class_pixels"] == class_pixels()
    assert "(128, 128, 128)" in check(root, "data.colours=[[0,0,0],[128,0,0]]")["errors"][0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labelmap.txt", "# label:color_rgb\nsky:0,0,0::\nclass 1:128,0,0::\n\nc:128,128,128::"),
        ("class_dict.csv", "\ufeffname;r;g;b\r\nsky;0;0;0\r\nclass 1;128;0;0\r\nc;128;128;128\r\n"),
        ("Label_Colors.txt", "0 0 0\tsky\n128 0 0\tclass 1\n128 128 128\tc\n"),
    ],
)
def test_colour_tables_also_serve_a_mask_that_an_optimiser_gave_a_palette(name, text):
    root = with_masks(lambda m: COLOURS[m])
    save(root / "masks/train/0.png", paletted(2 - scene(0)[1], COLOURS[::-1]))
    (root / name).write_bytes(text.encode())
    report = check(root)
    assert (report["class_names"], report["class_pixels"]) == (
        ["sky", "class 1", "c"],
        class_pixels(),
    )


def test_grey_levels_are_not_taken_for_indices():
    root = with_masks(lambda m: np.array([0, 128, 255], np.uint8)[m])
    (error,) = check(root)["errors"]
    assert check(root, error.split("'")[1])["class_pixels"] == class_pixels()


def test_more_classes_than_a_byte_holds():
    root = with_masks(lambda m: m * np.uint16(150))
    assert check(root, "data.num_classes=301")["class_pixels"][::150] == class_pixels()


def test_a_jpeg_mask_in_black_and_white_is_restored_and_any_other_refused():
    root, square = (
        make_set(train=1, val=0, size=(32, 32), mask="masks/{s}/{n}.jpg"),
        np.zeros((32, 32), np.uint8),
    )
    assert "lossy" in check(root)["errors"][0]
    square[5:15, 5:15] = 255
    save(root / "masks/train/0.jpg", square, quality=75)
    report = check(root)
    assert report["class_pixels"] == [924, 100]
    assert any("lossy" in warning for warning in report["warnings"])
    square[20:30, 20:30] = 128
    save(root / "masks/train/0.jpg", square, quality=75)
    assert "lossy" in check(root)["errors"][0]


def test_instance_ids_of_a_few_objects():
    def numbered(stem, mask, number):
        ids = np.zeros_like(mask)
        for instance in range(1, 2 + number % 6):
            ids[2:9, 4 * instance : 4 * instance + 3] = instance
        save(f"{stem}.png", ids)

    root = rewritten("masks", numbered)
    assert "data.binary_threshold=1" in check(root)["errors"][0]
    assert check(root, "data.num_classes=7")["errors"] == []


def test_every_problem_is_reported_at_once_and_nothing_trains():
    root = make_set(train=48, size=(48, 64), classes=10)
    last = scene(49, (48, 64), 10)[1]
    last[3, 3] = 10
    save(root / "masks/val/49.png", last)
    save(root / "masks/val/48.png", scene(48)[1])
    (root / "masks/train/1.png").unlink()
    (root / "images/train/2.png").write_bytes((root / "images/train/2.png").read_bytes()[:200])
    (root / "images/train/3.png").write_text("<html>")
    errors = check(root, "data.num_classes=10")["errors"]
    expected = [
        ("1.png has no mask", "data.skip_unlabelled"),
        ("2.png cannot be read",),
        ("3.png cannot be read", "not an image"),
        ("48.png is 64x48", "48.png is 32x24"),
        ("49.png holds the value 10", "0 to 9"),
    ]
    for error, words in zip(errors, expected, strict=True):
        assert all(word in error for word in words), error
    train(root, "run", "data.num_classes=10").refused("5 problems", "49.png")
    assert not Path("run").exists()


def test_duplicates_and_missing_classes_are_warnings():
    root = make_set()
    save(root / "images/val/7.png", scene(0)[0], compress_level=0)
    report = check(root, "data.class_names=[a,b,c,rare]")
    assert report["errors"] == []
    assert "7.png is a duplicate" in report["warnings"][0]
    assert "both train and val" in report["warnings"][0]
    assert "no pixel of: rare" in report["warnings"][1]
    legend = 4 * 24 + 8
    assert Image.open("checked/contact_sheet.png").size == (3 * 72, 4 * 40 + legend)


def test_a_huge_image_is_refused_from_its_header():
    root, header = make_set(), b"IHDR" + struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    (root / "images/train/0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk)
    assert "100000x100000, past the limit of 536,870,912" in check(root)["errors"][0]


def test_only_changed_files_are_read_again(monkeypatch):
    root, read, inspect = make_set(), [], survey._inspect
    monkeypatch.setattr(survey, "_inspect", lambda s, m: read.append(s) or inspect(s, m))
    assert check(root) == check(root)
    assert len(read) == 8
    save(root / "masks/val/7.png", scene(7)[1] + 1)
    assert (len(check(root)["class_pixels"]), len(read)) == (4, 9)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation(suffix):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:8, :8], exif[274] = 255, 6
    expected = np.zeros((64, 32), bool)
    expected[:8, 24:] = True
    assert np.array_equal(
        read_image(save(f"a.{suffix}", stored, exif=exif))[..., 0] > 127, expected
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientations_are_those_of_other_formats(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    tiff, png = (read_image(save(name, scene(0)[0], exif=exif)) for name in ("a.tif", "a.png"))
    assert np.array_equal(tiff, png)


BANDS = np.random.default_rng(0).integers(60000, size=(24, 32, 5), dtype=np.uint16)


@pytest.mark.parametrize(
    ("write", "channels"),
    [
        (lambda p: tifffile.imwrite(p, BANDS), 5),
        (lambda p: tifffile.imwrite(p, BANDS.transpose(2, 0, 1), byteorder=">"), 5),
        (lambda p: tifffile.imwrite(p, BANDS, photometric="minisblack", planarconfig="contig"), 5),
        (lambda p: tifffile.imwrite(p, BANDS[..., :4], photometric="rgb", compression="lzw"), 4),
        (lambda p: p.write_bytes(imagecodecs.png_encode(BANDS[..., :3].copy())), 3),
        (lambda p: p.write_bytes(imagecodecs.png_encode(BANDS[..., 0].copy())), 1),
    ],
)
def test_deep_images_keep_every_bit_and_band(write, channels):
    write(Path("image"))
    assert np.array_equal(read_image(Path("image")), BANDS[..., :channels])


@pytest.mark.slow
def test_alpha_and_accented_folders_change_nothing():
    train(make_set("plain"), "a").succeeded()
    root = rewritten(
        "images", lambda stem, x, n: save(f"{stem}.png", opaque(x)), root="données/细胞/æøå"
    )
    train(root, "données/细胞/b").succeeded()
    assert_same(weights("données/细胞/b"), weights("a"), tolerance=0)


@pytest.mark.slow
def test_many_bands_train_inside_a_recorded_window():
    def deep(stem, image, number):
        tifffile.imwrite(
            f"{stem}.tif", np.dstack([image, image[..., :2]]).astype(np.int16) * 4 - 900
        )

    root = rewritten("images", deep)
    train(root, "run").succeeded()
    assert np.allclose(read_json("run/data.json")["window"], [[-900, -216]] * 5, atol=8)
    assert weights("run")["encoder.0.0.weight"].shape[1] == 5
    save(root / "images/val/8.png", scene(8)[0])
    save(root / "masks/val/8.png", scene(8)[1])
    assert "8.png has 3 channels, where 5" in check(root)["errors"][0]
    assert check(root, "data.channels=[0,1,2]")["errors"] == []


def test_grey_and_colour_images_mix():
    root = rewritten("images", lambda stem, x, n: save(f"{stem}.png", x[..., 0] if n % 2 else x))
    train(root, "run").succeeded()
