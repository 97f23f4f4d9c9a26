"""Reads and writes GeoTIFFs by windows, through rasterio."""

import importlib.util
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile

from memfit.data.decoding import read_raster
from memfit.data.raster import Raster
from memfit.data.tiffs import meaning_of
from memfit.errors import UserError
from memfit.files import CREATOR, replacing_path
from memfit.importing import import_extra

Part = tuple[slice, slice]

_GEOREFERENCES = (33550, 33922, 34264, 50844)
"""These are the tags for a pixel's size, tie points, a matrix, and rational polynomials."""
_GREY_RGB_OR_PALETTE = (0, 1, 2, 3)
_SLACK = 0.1
"""Two grids may differ by this share of a pixel."""
_GDAL = dict(GDAL_CACHEMAX=128, GDAL_PAM_ENABLED="NO")


def has_rasterio() -> bool:
    return importlib.util.find_spec("rasterio") is not None


def is_map(path: Path) -> bool:
    """Say whether it is georeferenced, by its own tags or by a file beside it."""
    suffix, tags = path.suffix.lower(), _tags_if_plain(path)
    if tags is None and suffix not in (".png", ".jpg", ".jpeg"):
        return False
    world_files = map(path.with_suffix, (f"{suffix}w", f".{suffix[1]}{suffix[-1]}w", ".wld"))
    if any(tag in _GEOREFERENCES for tag in tags or ()) or any(map(Path.exists, world_files)):
        return True
    notes = path.with_name(f"{path.name}.aux.xml")
    return notes.is_file() and bool(re.search(rb"<(GeoTransform|GCPList)", notes.read_bytes()))


def misplacement(image: Path, mask: Path) -> str | None:
    """Return an error if both are maps, and the mask does not lie over its image."""
    if not (has_rasterio() and is_map(mask) and is_map(image)):
        return None
    with Map(image) as first, Map(mask) as second:
        (own, crs), (other, other_crs) = first.grid, second.grid
        corners = np.transpose([*product(*((0, side) for side in first.size[::-1]), [1])])
    moved = np.reshape(~own, (3, 3)) @ np.reshape(other, (3, 3)) @ corners
    apart = np.linalg.norm(moved - corners, axis=0).max()
    if crs and other_crs and crs != other_crs and apart > _SLACK:
        cause = "it has another coordinate system"
    elif apart > _SLACK and not (own.is_identity or other.is_identity):
        cause = f"its corners lie up to {apart:.3g} pixels away"
    else:
        return None
    return (
        f"{mask} is not on the grid of {image}: {cause}. Resample it to that grid, with gdalwarp."
    )


def reads_by_windows(path: Path) -> bool:
    return _tags_if_plain(path) is not None


def _tags_if_plain(path: Path) -> set[int] | None:
    """A plain TIFF is one for which GDAL gives the values that the whole file's decoder does."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    try:
        with tifffile.TiffFile(path) as file:
            page = file.series[0].keyframe
            is_plain = len(file.series[0].pages) == 1 and page.tags.valueof("Orientation", 1) == 1
            is_jpeg = page.compression == tifffile.COMPRESSION.JPEG
            is_plain &= page.photometric in _GREY_RGB_OR_PALETTE or is_jpeg
            is_plain &= page.bitspersample > 1
            return set(page.tags.keys()) if is_plain else None
    except Exception:  # The decoder will say what is wrong with it.
        return None


class Map:
    def __init__(self, path: Path) -> None:
        self.path, self._rasterio = path, import_extra("rasterio", "geo", f"Reading {path}")

    def __enter__(self) -> Self:
        with self._faults_refused(), warnings.catch_warnings(action="ignore"):
            self._file = self._rasterio.open(self.path)
        self.size: tuple[int, int] = self._file.shape
        self.grid = self._file.transform, self._file.crs
        self._is_empty = cache(self._has_no_data)
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def read(self, part: Part, channels: int | None = None) -> Raster:
        """A band more than `channels` is alpha, if the file has one of the usual counts."""
        raster, flags = self._stored(part), {flag.name for flag in self._file.mask_flag_enums[0]}
        count = raster.pixels.shape[2]
        raster = replace(raster, has_alpha=count in (2, 4) and count != channels)
        if "per_dataset" in flags and (raster.has_alpha or "alpha" not in flags):
            with self._faults_refused():
                raster = replace(
                    raster, masked=self._file.read_masks(1, window=self._window(part)) == 0
                )
        if raster.pixels.dtype.kind == "u":
            return raster
        blank: Any = raster.missing().all(axis=(0, 1))  # Only such a band may be empty everywhere.
        empty = [own and not blank.all() and self._is_empty(b) for b, own in enumerate(blank)]
        return replace(raster, empty_bands=np.array(empty))

    def _stored(self, part: Part) -> Raster:
        with self._faults_refused():
            pixels = np.moveaxis(self._file.read(window=self._window(part)), 0, -1)
        return replace(self._meaning, pixels=np.ascontiguousarray(pixels))

    def _has_no_data(self, band: int) -> bool:
        strips = ((slice(top, top + 256), slice(None)) for top in range(0, self.size[0], 256))
        return all(self._stored(strip).missing()[..., band].all() for strip in strips)

    @cached_property
    def _meaning(self) -> Raster:
        if self._file.driver != "GTiff":
            return replace(read_raster(self.path), pixels=np.empty((0, 0, 0)))
        with tifffile.TiffFile(self.path) as file:
            return meaning_of(file.series[0].keyframe)

    @contextmanager
    def twin(self, path: Path, bands: int, dtype: Any, no_data: float) -> Iterator[Any]:
        """Open a new file that lies exactly over this one."""
        source, (height, width) = self._file, self.size
        points, points_crs = source.gcps
        place = dict(crs=source.crs, transform=source.transform, rpcs=source.rpcs)
        if points:
            place = dict(crs=points_crs, gcps=points)
        layout = dict(tiled=True, compress="deflate", bigtiff="if_safer", driver="GTiff")
        shape = dict(height=height, width=width, count=bands, dtype=dtype, nodata=no_data)
        with (
            replacing_path(path, "output") as partial,
            self._rasterio.Env(**_GDAL),
            warnings.catch_warnings(
                action="ignore", category=self._rasterio.errors.NotGeoreferencedWarning
            ),
            self._rasterio.open(partial, "w", **place, **layout, **shape) as file,
        ):
            file.update_tags(TIFFTAG_SOFTWARE=CREATOR, Software="memfit")
            if convention := source.tags().get("AREA_OR_POINT"):
                file.update_tags(AREA_OR_POINT=convention)
            yield file

    def _window(self, part: Part) -> Any:
        return self._rasterio.windows.Window.from_slices(*part, *self.size)

    @contextmanager
    def _faults_refused(self) -> Iterator[None]:
        try:
            with self._rasterio.Env(GDAL_CACHEMAX=_GDAL["GDAL_CACHEMAX"]):
                yield
        except self._rasterio.errors.RasterioError as error:
            raise UserError(
                f"{self.path} cannot be read ({error.__cause__ or error}). Replace or remove it."
            ) from None


def copy_as_png(source: Path, target: Path) -> None:
    """Copy a map a row at a time."""
    rasterio = import_extra("rasterio", "geo", "Writing maps")
    with replacing_path(target, "output") as partial, rasterio.Env(**_GDAL):
        copy = import_extra("rasterio.shutil", "geo", "Writing maps").copy
        copy(source, partial, driver="PNG", write_metadata_as_text=True, zlevel=3)
