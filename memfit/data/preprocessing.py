"""Turns a file's pixels into the numbers that a network takes."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from memfit.errors import UserError
from memfit.files import Record

_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Preprocessing:
    """Lists run over the chosen channels, in the file's order."""

    channels: int
    chosen: list[int] | None = None
    """This says which of a file's channels to use."""
    window: list[list[float]] | None = None
    """These are the intensities of a deep image that become 0 and 1."""
    given_mean: list[float] | None = None
    given_std: list[float] | None = None
    bgr: bool = False
    """The network takes the channels in reverse."""

    def __post_init__(self) -> None:
        for key, given in (("mean", self.given_mean), ("std", self.given_std)):
            if given and len(given) != self.channels:
                raise UserError(
                    f"data.{key} has {len(given)} numbers, but the images have {self.channels} "
                    "channels. Give one for each. Grey images count as three."
                )

    def following(self, normalisation: Record | None) -> "Preprocessing":
        """Take a run's own `mean`, `std` and `bgr`. Other than three channels get their average."""
        own = normalisation or {}
        mean, std = (
            values if len(values) in (0, self.channels) else [fmean(values)] * self.channels
            for values in (own.get("mean", []), own.get("std", []))
        )
        mean, std = mean or self.given_mean, std or self.given_std
        return replace(self, given_mean=mean, given_std=std, bgr=self.bgr or own.get("bgr", False))

    @classmethod
    def unnormalised(cls, count: int, window: list[list[float]] | None = None) -> "Preprocessing":
        return cls(count, window=window, given_mean=[0.0] * count, given_std=[1.0] * count)

    @property
    def mean(self) -> list[float]:
        return self.given_mean or (_IMAGENET_MEAN if self.channels == 3 else [0.45] * self.channels)

    @property
    def std(self) -> list[float]:
        return self.given_std or (_IMAGENET_STD if self.channels == 3 else [0.225] * self.channels)

    def fault(self, name: object, channels: int, dtype: str) -> str | None:
        """Return why an image cannot go through, if it cannot."""
        if self.chosen and max(self.chosen) >= channels:
            return f"{name} has {channels} channels, too few for data.channels={self.chosen}."
        if not self.chosen and channels != self.channels and (channels, self.channels) != (1, 3):
            shared = ",".join(map(str, range(min(channels, self.channels))))
            return (
                f"{name} has {channels} channels, where {self.channels} are expected. Convert it, "
                f"or train on those that both have, with 'data.channels=[{shared}]'"
            )
        if dtype == "float32" and self.window is None:
            return f"{name} holds floating-point or signed pixels. Save it in 8 or 16 bits."
        return None

    def levels(self, image: np.ndarray) -> np.ndarray:
        """Return the chosen channels, in 8 bits or else in float32 from 0 to 1."""
        if self.chosen:
            image = np.ascontiguousarray(image[..., self.chosen])
        if image.shape[2] == 1:
            image = image.repeat(self.channels, axis=2)
        if image.dtype == np.uint8:
            return image
        low, high = np.array(self.window or [[0, 65535]], np.float32).T
        scaled: np.ndarray = np.nan_to_num((image - low) / (high - low), copy=False)
        return scaled.clip(0, 1, out=scaled)

    def tensor(self, levels: np.ndarray) -> Tensor:
        """Return the levels normalised, with the channels first."""
        order, full = slice(None, None, -1 if self.bgr else 1), 255 if levels.dtype == "u1" else 1
        planes = np.array(levels.transpose(2, 0, 1)[order], np.float32, order="C")
        planes -= full * np.array(self.mean[order], np.float32).reshape(-1, 1, 1)
        planes *= 1 / (full * np.array(self.std[order], np.float32).reshape(-1, 1, 1))
        return torch.from_numpy(planes)


def as_rgb(levels: np.ndarray) -> np.ndarray:
    """Return the first three channels in 8 bits, for a picture."""
    shown = levels[..., np.arange(3) % levels.shape[2]]
    return np.ascontiguousarray(shown if shown.dtype == np.uint8 else shown * 255, np.uint8)


def intensity_range(image: np.ndarray, void: np.ndarray | None = None) -> list[list[float]] | None:
    """Return each channel's range, without the extreme thousandths of the pixels with data."""
    step = max(1, round((image.shape[0] * image.shape[1] / 2**18) ** 0.5))
    sparse = image[::step, ::step]
    if void is not None:
        sparse = sparse[~void[::step, ::step]]
    finite = [plane[np.isfinite(plane)] for plane in sparse.reshape(-1, image.shape[2]).T]
    if not any(plane.size for plane in finite):
        return None
    return [np.percentile(p, (0.1, 99.9)).tolist() if p.size else [0.0, 0.0] for p in finite]


def common_window(ranges: list[list[list[float]]]) -> list[list[float]]:
    """Return one window for all images, which a few odd ones cannot stretch."""
    lows, highs = np.moveaxis(np.array(np.broadcast_arrays(*ranges)), -1, 0)
    low = np.percentile(lows, 5, axis=0, method="lower")
    high = np.percentile(highs, 95, axis=0, method="higher")
    return [[a, b if b > a else a + 1] for a, b in zip(low.tolist(), high.tolist(), strict=True)]
