"""Frames of video files."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from memfit.errors import UserError

SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".m4v", ".webm", ".mj2", ".wmv"}
)

_MOST_OPEN = 8
_LONGEST_SKIP = 48
_open: dict[int, OrderedDict[Hashable, Any]] = {}


def opened(key: Hashable, open_it: Callable[[], Any]) -> Any:
    """A reader of this process's own. One that a forked worker inherits would hang if touched."""
    readers = _open.setdefault(os.getpid(), OrderedDict())
    readers[key] = readers.pop(key) if key in readers else open_it()
    if len(readers) > _MOST_OPEN:
        readers.popitem(last=False)
    return readers[key]


def _capture(path: Path) -> cv2.VideoCapture:
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    if not capture.isOpened():
        raise UserError(f"{path} cannot be opened as a video. Encode it again, as H.264 in MP4.")
    return capture


def frame_count(path: Path) -> int:
    """As the header gives it, which may be a little off."""
    return max(0, int(_capture(path).get(cv2.CAP_PROP_FRAME_COUNT)))


def read_frame(path: Path, index: int) -> np.ndarray:
    """In RGB."""
    capture: cv2.VideoCapture = opened(
        (path, path.stat().st_mtime_ns if path.exists() else 0), lambda: _capture(path)
    )
    gap = index - int(capture.get(cv2.CAP_PROP_POS_FRAMES))
    if not 0 <= gap <= _LONGEST_SKIP:
        capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        gap = 0
    found = all(capture.grab() for _ in range(gap + 1))
    if not found or int(capture.get(cv2.CAP_PROP_POS_FRAMES)) != index + 1:
        raise UserError(f"{path} has no frame {index}. Restore the video that was labelled.")
    return cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)


def frames_of(path: Path) -> Iterator[np.ndarray]:
    capture = _capture(path)
    while capture.grab():
        yield cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
