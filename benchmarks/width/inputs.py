"""Generates a labelled set for each task, in a format that its users have."""

import json
from pathlib import Path

import cv2
import nibabel
import numpy as np

SAMPLES = {"train": 8, "val": 2}
_PAGE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"


def write(task: str, size: tuple[int, ...], root: Path) -> None:
    """Each split has `images` and `labels`."""
    random = np.random.default_rng(0)
    for split, count in SAMPLES.items():
        images, labels = root / split / "images", root / split / "labels"
        images.mkdir(parents=True), labels.mkdir()
        names = [f"{split}{number}" for number in range(count)]
        _WRITERS[task](random, size, names, images, labels)


def _blobs(random: np.random.Generator, size: tuple[int, ...]) -> np.ndarray:
    """Return three classes in smooth patches."""
    grids = np.ogrid[tuple(slice(side) for side in size)]
    waves = sum(np.sin(9 * grid / grid.size + 6 * random.random()) for grid in grids)
    return np.digitize(waves, [-0.5, 0.8]).astype(np.uint8)


def _photograph(random: np.random.Generator, mask: np.ndarray, path: Path) -> None:
    cv2.imwrite(path, 70 * mask[..., None] + random.integers(40, size=(*mask.shape, 3), dtype="u1"))


def _masks(random, size, names, images: Path, labels: Path) -> None:
    for name in names:
        cv2.imwrite(labels / f"{name}.png", mask := _blobs(random, size))
        _photograph(random, mask, images / f"{name}.jpg")


def _volumes(random, size, names, images: Path, labels: Path) -> None:
    for name in names:
        mask = _blobs(random, size)
        scan = random.normal(200.0 * mask, 40).astype(np.int16)
        for array, folder in ((scan, images), (mask, labels)):
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), folder / f"{name}.nii.gz")


def _poses(random, size, names, images: Path, labels: Path) -> None:
    entries, annotations = [], []
    for number, name in enumerate(names):
        mask = np.zeros(size, np.uint8)
        points = (random.uniform(0.3, 0.7, (3, 2)) * size[::-1]).astype(int).tolist()
        for node, point in enumerate(points):
            cv2.circle(mask, point, 6, node + 1, -1)
        _photograph(random, mask, images / f"{name}.jpg")
        entries.append(dict(id=number, file_name=f"images/{name}.jpg"))
        keypoints = [each for point in points for each in (*point, 2)]
        annotations.append(dict(id=number, image_id=number, category_id=1, keypoints=keypoints))
    kinds = [dict(id=1, name="animal", keypoints=["head", "body", "tail"])]
    text = json.dumps(dict(images=entries, annotations=annotations, categories=kinds))
    (labels.parent / "keypoints.json").write_text(text)


def _pages(random, size, names, images: Path, labels: Path) -> None:
    (height, width), margin = size, size[1] // 10
    for name in names:
        paper, lines = np.full(size, 3, np.uint8), ""
        for y in range(2 * margin, height - margin, 50):
            end = width - margin - int(random.integers(margin))
            cv2.line(paper, (margin, y - 6), (end, y - 6), 0, 10)
            lines += f'<TextLine id="l{y}"><Baseline points="{margin},{y} {end},{y}"/></TextLine>'
        _photograph(random, paper, images / f"{name}.jpg")
        corners = f"9,9 {width - 9},9 {width - 9},{height - 9} 9,{height - 9}"
        (labels / f"{name}.xml").write_text(
            f'<PcGts xmlns="{_PAGE}">'
            f'<Page imageFilename="{name}.jpg" imageWidth="{width}" imageHeight="{height}">'
            f'<TextRegion id="r"><Coords points="{corners}"/>{lines}</TextRegion></Page></PcGts>'
        )


_WRITERS = dict(segmentation=_masks, volumes=_volumes, pose=_poses, pages=_pages)
