"""Labels volumes on their own grids, and writes the results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from memfit.data.destinations import is_somebodys, output_file, require_folder
from memfit.errors import UserError, require
from memfit.task.pictures import write_overlay
from memfit.task.predicting import Predictions, one_file_each
from memfit.tasks.volumes.cases import Case, cases_to_predict
from memfit.tasks.volumes.files import NIFTI, TIFF, Volume, as_stored, stem_of, write_voxels
from memfit.tasks.volumes.pictures import three_planes
from memfit.tasks.volumes.segmenter import Segmenter
from memfit.tasks.volumes.settings import VolumePredictSettings
from memfit.tasks.volumes.spacing import UNCALIBRATED, Spacing

_PROBABILITIES = ".probabilities"
_OVERLAY_SIDE = 320


@dataclass
class VolumeLabeller:
    segmenter: Segmenter
    settings: VolumePredictSettings
    scale: float

    def __post_init__(self) -> None:
        self._metadata = self.segmenter.metadata
        self.segmenter.prepare()
        values = self._metadata.classes.stored_values
        no_class, dtype = (255, "u1") if max(values) < 255 else (65535, "u2")
        self._values = np.array([*values, no_class], dtype)

    def __call__(self, source: Any, spacing: Sequence[float] | None = None) -> np.ndarray:
        if isinstance(source, Path):
            (case,) = cases_to_predict(source, self._metadata.tags).values()
            volume = case.image()
        else:
            volume = self._of_array(np.asarray(source), spacing)
        return as_stored(self._values[self._labels(volume)], volume)

    def _of_array(self, voxels: np.ndarray, spacing: Sequence[float] | None) -> Volume:
        if voxels.ndim not in (3, 4) or voxels.dtype.kind not in "uif":
            raise UserError(
                f"The input is {voxels.dtype} of shape {voxels.shape}. Give a path, or an array "
                "of three sides, with any modalities before them."
            )
        steps = [step * self.scale for step in self._metadata.spacing]
        steps = steps if spacing is None else list(spacing)
        require(len(steps) == 3 and min(steps) > 0, "spacing", spacing, "three lengths above 0")
        own = Spacing(steps, self._metadata.unit or UNCALIBRATED, steps)
        return Volume(Path("The array"), voxels.reshape(-1, *voxels.shape[-3:]).astype("f4"), own)

    def _labels(self, volume: Volume, kept: list[np.ndarray] | None = None) -> np.ndarray:
        if len(volume.voxels) != self._metadata.channels:
            raise UserError(
                f"{volume.path} has {len(volume.voxels)} modalities, and the run "
                f"{self._metadata.channels}. Name each one's file as in training."
            )
        return self.segmenter.labels(volume, kept)

    def predictions(self, source: Path, output: Path) -> Predictions[Path]:
        cases, targets = {}, {}
        for name, case in cases_to_predict(source, self._metadata.tags).items():
            first = case.images[0]
            suffixes = NIFTI if first.name.lower().endswith(NIFTI) else TIFF
            if source.is_file():
                targets[first] = output_file(output, suffixes, f"{name}{suffixes[0]}")
            elif output == source or not (
                first.is_relative_to(output) and output.is_relative_to(source)
            ):
                require_folder(source, output)
                targets[first] = output / f"{name}{suffixes[0]}"
            cases[first] = case
        return one_file_each(
            targets, output, lambda first, target: self._write(cases[first], target)
        )

    def _write(self, case: Case, target: Path) -> Iterator[str]:
        stem, volume = stem_of(target), case.image()
        extra = target.with_name(f"{stem}{_PROBABILITIES}{target.name[len(stem) :]}")
        logits = list[np.ndarray]() if self.settings.probabilities else None
        if logits is not None and is_somebodys(extra):
            raise UserError(f"{extra} exists, and memfit did not write it. Choose another output.")
        labels = self._labels(volume, logits)
        if unknown := int((labels < 0).sum()):
            yield f"{case.image_name}: {unknown:,} voxels had non-finite logits, and have no class."
        write_voxels(self._values[labels], volume, target)
        if logits:
            write_voxels(torch.from_numpy(np.stack(logits, -1)).softmax(-1).numpy(), volume, extra)
        if self.settings.overlays:
            shown = volume.voxels[0], [labels], volume.spacing.steps, self._metadata.classes.colours
            write_overlay(three_planes(*shown, _OVERLAY_SIDE), volume.path, target.parent, stem)
