"""Holds labelled frames as a reader finds them, before anything is decoded."""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from memfit.data.images import read_image
from memfit.data.outlines import Polygons, Runs
from memfit.data.raster import resizable
from memfit.data.video import opened, read_frame
from memfit.errors import UserError
from memfit.tasks.pose.skeleton import Skeleton


class Source(Protocol):
    @property
    def path(self) -> Path: ...

    def read(self, index: int) -> np.ndarray:
        """Return an array of height, width and channels."""


@dataclass(frozen=True)
class ImageFile:
    path: Path

    def read(self, index: int) -> np.ndarray:
        return read_image(self.path)


@dataclass(frozen=True)
class VideoFile:
    path: Path
    seeks: bool

    def read(self, index: int) -> np.ndarray:
        return read_frame(self.path, index, self.seeks)


@dataclass(frozen=True)
class Cropped:
    """Reads one of SLEAP's virtual crops, in whose coordinates the points are."""

    whole: Source
    box: tuple[int, int, int, int]
    fill: Any

    @property
    def path(self) -> Path:
        return self.whole.path

    def read(self, index: int) -> np.ndarray:
        from sleap_io.transform.frame import crop_frame  # It is slow to load.

        return np.ascontiguousarray(crop_frame(self.whole.read(index), self.box, self.fill))


@dataclass(frozen=True, eq=False)
class StoredFrames:
    """Reads the frames in a SLEAP package, or in another container that sleap-io opens."""

    path: Path
    closed_video: Any

    def read(self, index: int) -> np.ndarray:
        try:
            return resizable(opened(self, self._open)[index])
        except (OSError, LookupError, ValueError) as error:
            raise UserError(
                f"{self.path} has no frame {index} ({error}). Export the package again, with its "
                "labelled frames."
            ) from None

    def _open(self) -> Any:
        video = copy.deepcopy(self.closed_video)
        video.open()
        return video


@dataclass(frozen=True)
class Unlabelled:
    """A crowd, or an animal without points, is neither a target nor background."""

    box: tuple[float, float, float, float]
    """It is given as left, top, width and height."""
    area: float
    is_crowd: bool
    outline: Polygons | Runs


@dataclass(eq=False)
class Frame:
    source: Source
    sequence: str
    """This names the video or the folder that it is from, and stays when the set is moved."""
    index: int
    """This is its place there, or -1."""
    name: str
    points: np.ndarray
    """They are x and y by instance and node. A missing point is NaN."""
    split: str = "train"
    stated_size: tuple[int, int] | None = None
    unlabelled: list[Unlabelled] = field(default_factory=list)
    areas: np.ndarray | None = None
    """Each instance has one, if the format gives it. A missing area is NaN."""
    is_grey: bool = False
    """Its video is declared to be grey, whatever its pixels are."""
    points_outside: int = 0
    """So many points were labelled just outside it, and count as missing."""

    @classmethod
    def of_video(cls, source: Source, sequence: str, index: int, points: np.ndarray) -> "Frame":
        return cls(source, sequence, index, f"{sequence}, frame {index}", points)

    @classmethod
    def of_image(cls, path: Path, root: Path, points: np.ndarray) -> "Frame":
        name = path.relative_to(root) if path.is_relative_to(root) else Path(*path.parts[-2:])
        parts = re.fullmatch(r"(?s)(.*?)(\d{0,15})", name.with_suffix("").as_posix())
        assert parts is not None
        before, number = parts.groups()
        return cls(ImageFile(path), before, int(number or -1), name.as_posix(), points)

    def read(self) -> np.ndarray:
        return self.source.read(self.index)

    def unlabelled_pixels(self, height: int, width: int) -> np.ndarray:
        pixels = np.zeros((height, width), np.uint8)
        for each in self.unlabelled:
            pixels[each.outline(height, width)] = 1
        return pixels


@dataclass
class Labels:
    layout: str
    file: Path
    skeleton: Skeleton
    frames: list[Frame] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def reorder(self, nodes: list[str]) -> None:
        """Put the points in the order of another skeleton's nodes, by name."""
        own = self.skeleton.nodes
        if sorted(own) != sorted(nodes):
            raise UserError(
                f"{self.file} has the nodes {', '.join(own)}, where {', '.join(nodes)} are "
                "expected. Use labels with the same skeleton."
            )
        for frame in self.frames:
            frame.points = frame.points[:, [own.index(node) for node in nodes]]
