"""Reads a volume in one orientation, and writes labels back on its own grid."""

import gzip
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from memfit.data import limits
from memfit.errors import UserError
from memfit.files import CREATOR, replacing
from memfit.importing import import_extra
from memfit.tasks.volumes.spacing import Spacing, agreed_steps, stack_spacing

NIFTI, TIFF = (".nii.gz", ".nii"), (".tif", ".tiff")
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
_BEST_COMPRESSION = 1100
"""Deflate makes no file smaller by more than this factor."""
_SLACK = 0.1
"""Grids may differ by this share of a voxel, as programs round an affine differently."""


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith((*NIFTI, *TIFF))


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: np.ndarray
    """Channels come first. NIfTI's axes run to the right, forwards and upwards. A stack's are
    planes, rows and columns."""
    spacing: Spacing
    affine: np.ndarray | None = None
    """It places `voxels` in space, if the file has one."""
    original: Any = None

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.voxels.shape[1:])

    def require_same_grid(self, other: "Volume") -> None:
        cause = None
        if other.size != self.size:
            cause = (
                f"{'x'.join(map(str, other.size))} voxels against {'x'.join(map(str, self.size))}"
            )
        elif self.affine is not None and other.affine is not None:
            corners = np.column_stack([np.indices((2, 2, 2)).reshape(3, -1).T * self.size, [1] * 8])
            apart = np.linalg.norm(corners @ (self.affine - other.affine).T, axis=1).max()
            if apart > _SLACK * np.linalg.norm(self.affine[:3, :3], axis=0).min():
                cause = f"its corners lie up to {apart:.3g} away"
        if cause:
            raise UserError(
                f"{other.path} is not on the grid of {self.path}: {cause}. Resample it to that "
                "file's grid."
            )


def read_volume(path: Path) -> Volume:
    try:
        return _nifti(path) if path.name.lower().endswith(NIFTI) else _stack(path)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The decoders raise almost any type on a damaged file.
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path} cannot be read ({cause}). Replace or remove the file.") from None


def _require_few_voxels(path: Path, shape: tuple[int, ...]) -> None:
    limits.require_within(path, math.prod(shape), limits.VOXELS, "voxels", "Cut it into blocks.")


def _nifti(path: Path) -> Volume:
    nibabel = import_extra("nibabel", "volumes", f"Reading {path}")
    image = nibabel.load(path, mmap=False)
    _require_few_voxels(path, image.shape)
    most = path.stat().st_size * (_BEST_COMPRESSION if path.suffix.lower() == ".gz" else 1)
    if math.prod(image.shape) * image.get_data_dtype().itemsize > most:
        raise ValueError(f"its header declares {image.shape} voxels, which it is too short to hold")
    sides = (*image.shape, 1, 1)[:3]
    voxels = np.asanyarray(image.dataobj).reshape(*sides, -1)
    if voxels.dtype.kind not in "iuf":
        raise UserError(f"{path} holds colours or complex numbers. Save each part as a modality.")
    turn = nibabel.io_orientation(image.affine)
    affine = image.affine @ nibabel.orientations.inv_ornt_aff(turn, sides)
    unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    stated = nibabel.affines.voxel_sizes(image.affine)
    true = agreed_steps(path, stated, image.header["pixdim"][1:4]) if image.ndim > 2 else stated
    steps, written = ((own[np.argsort(turn[:, 0])] * unit).tolist() for own in (true, stated))
    spacing = Spacing(steps, "mm", written)
    upright = np.moveaxis(nibabel.apply_orientation(voxels, turn), -1, 0)
    return Volume(path, upright, spacing, affine, (image.header, image.affine, turn))


def _stack(path: Path) -> Volume:
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        _require_few_voxels(path, series.shape)
        voxels, axes = series.asarray(), series.axes
        spacing = stack_spacing(path, file)
    if voxels.ndim == 3 and axes.endswith("YX"):  # Whatever its planes are called.
        voxels = voxels[None]
    elif voxels.ndim == 4:
        voxels = np.moveaxis(voxels, max(axes.find("C"), axes.find("S"), 0), 0)
    else:
        raise UserError(
            f"{path} has the shape {voxels.shape} ({axes}), and is not a volume. Single images are "
            "for conf=seg_folder."
        )
    return Volume(path, voxels.astype(np.uint8) if voxels.dtype == bool else voxels, spacing)


def as_stored(voxels: np.ndarray, like: Volume) -> np.ndarray:
    """Turn voxels on the grid of `like.voxels` into the order that its file has."""
    if like.original is None:
        return voxels
    nibabel = import_extra("nibabel", "volumes", "NIfTI")
    back = nibabel.orientations.ornt_transform([[0, 1], [1, 1], [2, 1]], like.original[2])
    return np.asarray(nibabel.apply_orientation(voxels, back))


def write_voxels(voxels: np.ndarray, like: Volume, target: Path) -> None:
    """They are labels on the grid of `like.voxels`, or probabilities with the classes last."""
    are_labels = voxels.ndim == 3
    if like.original is None:
        planes, down, across = like.spacing.steps
        content, stack = io.BytesIO(), voxels if are_labels else np.moveaxis(voxels, 3, 1)
        notes = {"axes": "ZYX" if are_labels else "ZCYX", "spacing": planes}
        size = dict(resolution=(1 / across, 1 / down), metadata=notes | {"unit": like.spacing.unit})
        tifffile.imwrite(content, stack, imagej=True, software=CREATOR, **size)  # type: ignore[arg-type]
        data = content.getvalue()
    else:
        nibabel, (header, affine, _) = import_extra("nibabel", "volumes", "NIfTI"), like.original
        kind = (
            nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        )
        image = kind(as_stored(voxels, like), affine, header, dtype=voxels.dtype)
        image.header.extensions.clear()
        image.header.set_intent("label" if are_labels else "none")
        image.header["descrip"], image.header["cal_min"], image.header["cal_max"] = CREATOR, 0, 0
        data = image.to_bytes()
    with replacing(target, "output") as file:
        file.write(gzip.compress(data, 3) if target.suffix.lower() == ".gz" else data)
