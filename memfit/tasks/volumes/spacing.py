"""Reads the lengths of a volume's voxels, and their unit."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from memfit.data.text import folded, read_json
from memfit.errors import UserError, malformed_refused

UNCALIBRATED, UNNAMED = "pixel", "unit"
_MICRONS = {
    "pm|picomet.*": 1e-6,
    "å|a|angstroms?": 1e-4,
    "nm|nanomet.*": 1e-3,
    r"[uμ]m|\\u00b5m|micro.*": 1.0,
    "mm|millimet.*": 1e3,
    "cm|centimet.*": 1e4,
    "in|inch(es)?": 25400.0,
    "m|met(er|re)s?": 1e6,
}


@dataclass(frozen=True)
class Spacing:
    steps: list[float]
    unit: str
    """It is "mm", "micron", `UNNAMED` for bare lengths, or `UNCALIBRATED` if there are none."""
    written: list[float]
    """These are the file's own numbers."""

    def measured_in(self, unit: str | None, name: object) -> list[float]:
        """Return the steps in a run's unit. A run without one takes the numbers as they are."""
        if unit is None:
            return self.written
        if (self.unit == UNCALIBRATED) != (unit == UNCALIBRATED) and self.unit != UNNAMED:
            if unit == UNCALIBRATED:
                return [1.0] * 3
            raise UserError(
                f"{name} states no spacing, and the other volumes do. {_remedy(Path(str(name)))}"
            )
        sizes = _microns(self.unit), _microns(unit)
        factor = sizes[0] / sizes[1] if sizes[0] and sizes[1] else 1
        return [step * factor for step in self.steps]


def agreed_steps(path: Path, of_affine: np.ndarray, pixdim: np.ndarray) -> np.ndarray:
    """NIfTI states them twice. Some programs leave one of the two at its default of 1."""
    if np.allclose(of_affine, pixdim, 0.01) or np.isin(pixdim, (0, 1)).all():
        return of_affine
    if np.allclose(of_affine, 1):
        return pixdim.astype(float)
    sform, qform = (" x ".join(f"{step:.4g}" for step in own) for own in (of_affine, pixdim))
    raise UserError(
        f"{path} has voxels of {sform} by its sform, and of {qform} by its qform and pixdim. Keep "
        "the right one, with fslorient -copyqform2sform or -copysform2qform."
    )


def stack_spacing(path: Path, file: Any) -> Spacing:
    """Read it from nnU-Net's JSON file, or OME's or ImageJ's notes. Otherwise voxels are cubes."""
    steps: Any = None
    units, notes = [UNNAMED] * 3, _notes(path)
    if notes.is_file():
        with malformed_refused(notes, "nnU-Net"):
            steps = read_json(notes)["spacing"]
    elif file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        steps = [pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "ZYX"]
    elif file.is_imagej and "unit" in (own := file.imagej_metadata):
        across, down = file.pages.first.resolution
        steps = own.get("spacing", 1), 1 / down, 1 / across
        units = [own.get(f"{axis}unit", own["unit"]) for axis in ("z", "y", "")]
    if not any(steps or ()) or (list(steps) == [1] * 3 and set(units) <= {UNCALIBRATED}):
        return Spacing([1.0] * 3, UNCALIBRATED, [1.0] * 3)
    if len(steps) != 3 or not all(step and 0 < float(step) < math.inf for step in steps):
        raise UserError(f"{path} has the spacing {tuple(steps)}. {_remedy(path)}")
    written, sizes = list(map(float, steps)), list(map(_microns, units))
    if all(sizes):
        return Spacing(np.multiply(written, sizes).tolist(), "micron", written)
    if len(set(units)) > 1:
        raise UserError(f"{path} has the units {', '.join(units)}. {_remedy(path)}")
    return Spacing(written, UNNAMED, written)


def _microns(unit: str) -> float:
    """Return 0 for a unit that is not a known length."""
    return next((size for names, size in _MICRONS.items() if re.fullmatch(names, folded(unit))), 0)


def _notes(path: Path) -> Path:
    return path.with_name(f"{path.stem.removesuffix('_0000')}.json")


def _remedy(path: Path) -> str:
    return (
        f'Give three lengths above 0, in microns, in {_notes(path)}: {{"spacing": [2, 0.5, 0.5]}}'
    )
