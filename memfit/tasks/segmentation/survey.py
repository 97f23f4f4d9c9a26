"""Decodes every sample once, and notes what is in it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data.geometry import Size
from memfit.data.maps import has_rasterio, misplacement
from memfit.data.preprocessing import intensity_range
from memfit.data.raster import Scaling
from memfit.data.surveying import Survey, pixel_digest
from memfit.errors import UserError
from memfit.tasks.segmentation.corpus import FilePair, Sample
from memfit.tasks.segmentation.masks import NO_DATA, MaskFormat

_SURVEY = Survey("masks", version=3)
_MOST_VALUES = 4096


@dataclass(slots=True)
class Findings:
    size: Size = (0, 0)
    channels: int = 0
    dtype: str = ""
    digest: str = ""
    """This is a hash of the image's pixels."""
    intensities: list[list[float]] | None = None
    """This is each channel's range, for an image of more than 8 bits."""
    finite: bool = True
    values: dict[int, int] = field(default_factory=dict)
    """This says how many pixels of the mask hold each value."""
    blobs: bool = False
    """This says whether nearly every value but 0 covers one small, compact patch."""
    no_data: int = 0
    lossy: bool = False
    scaling: Scaling = field(default_factory=list)
    error: str | None = None


def survey(samples: Sequence[Sample], masks: MaskFormat) -> list[Findings]:
    def stamp(sample: Sample) -> str | None:
        return (own := sample.stamp()) and f"{own} {masks} {has_rasterio()}"

    return list(map(_restored, _SURVEY.over(samples, stamp, lambda s: asdict(_inspect(s, masks)))))


def _restored(known: dict[str, Any]) -> Findings:
    values = {int(value): count for value, count in known["values"].items()}
    return replace(Findings(**known), size=tuple(known["size"]), values=values)


def _inspect(sample: Sample, masks: MaskFormat) -> Findings:
    try:
        image, (mask, lossy, scaling) = sample.load(masks)
    except UserError as error:
        return Findings(error=str(error))
    height, width, channels = image.shape
    found = Findings((height, width), channels, image.dtype.name, pixel_digest(image))
    found.lossy, found.scaling = lossy, scaling
    if image.dtype != np.uint8:
        void = mask == NO_DATA if mask.shape == found.size else None
        found.intensities, found.finite = intensity_range(image, void), not np.isinf(image).any()
    found.values, found.blobs = _count_values(mask)
    found.no_data = found.values.pop(NO_DATA, 0)
    if mask.shape != found.size:
        turned = ", upright as its EXIF tag shows it" if mask.shape[::-1] == found.size else ""
        found.error = (
            f"{sample.image_name} is {width}x{height}, but its mask {sample.mask_name} is "
            f"{mask.shape[1]}x{mask.shape[0]}. Export the mask at the image's size{turned}."
        )
    elif len(found.values) > _MOST_VALUES and not found.blobs:
        found.error = (
            f"{sample.mask_name} holds {len(found.values):,} different values, as a photograph "
            "does. Replace it with the labels."
        )
        found.values = {}
    elif isinstance(sample, FilePair):
        found.error = misplacement(Path(sample.image_name), Path(sample.mask_name))
    return found


def _count_values(mask: np.ndarray) -> tuple[dict[int, int], bool]:
    """Count by runs of equal pixels, of which a mask has few."""
    flat, width = mask.ravel(), mask.shape[1]
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, which = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(which, np.diff(starts, append=flat.size))

    # A single patch starts about one run in each row between its top and its bottom.
    rows, tops, bottoms = starts // width, np.full(len(values), flat.size), np.zeros_like(counts)
    np.minimum.at(tops, which, rows)
    np.maximum.at(bottoms, which, rows.astype(float))
    runs_a_row = np.bincount(which) / (bottoms - tops + 1)
    patches = ((runs_a_row > 0.95) & (runs_a_row < 1.5) & (counts < flat.size / 8))[1:]
    blobs = values[0] == 0 and counts[0] > flat.size / 5 and patches.sum() > 0.8 * len(patches)
    return dict(zip(values.tolist(), counts.astype(np.int64).tolist(), strict=True)), bool(blobs)
