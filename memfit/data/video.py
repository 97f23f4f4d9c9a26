"""Frames of video files. A frame's number is its place among those that decode in turn."""

import os
import shlex
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from memfit.data.cache import Cache, stamp_of
from memfit.data.surveying import pixel_digest
from memfit.errors import UserError

SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".m4v", ".webm", ".mj2", ".wmv"}
)

_MOST_OPEN = 8
_LONGEST_SKIP = 48
_PROBED_FRAMES, _PROBE_STEP = 100, 7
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
        raise UserError(f"{path} cannot be opened as a video. Restore it from a copy.")
    return capture


def frame_count(path: Path) -> int:
    """As the header gives it, which may be a little off."""
    return max(0, int(_capture(path).get(cv2.CAP_PROP_FRAME_COUNT)))


def encoding_advice(path: Path) -> str:
    """A copy that keeps the frames' numbers, at a constant rate, in which seeking is exact."""
    old, new = (shlex.quote(str(each)) for each in (path, path.with_name(f"{path.stem}.even.mp4")))
    return f"ffmpeg -r 30 -i {old} -an -c:v libx264 -pix_fmt yuv420p -crf 18 {new}"


def shortfall(path: Path, decoded: int) -> str | None:
    """Refuses a video that has lost frames. Returns a warning for one that may be whole."""
    stated = frame_count(path)
    if decoded >= stated:
        return None
    from memfit.data.containers import has_lost_frames  # PyAV is slow to load.

    counts = f"{path} should have {stated:,} frames, and {decoded:,} could be read"
    if has_lost_frames(path, decoded):
        raise UserError(
            f"{counts}. It is cut off or damaged, so their numbers cannot be trusted. Restore it "
            f"from a copy, or keep what is left with: {encoding_advice(path)}"
        )
    return f"{counts}. No damage was found, so the header's count is taken to be an estimate."


def seeks_exactly(path: Path) -> bool:
    """Whether seeking gives the frames that `frames_of` does. Refuses a damaged video."""
    stamp = stamp_of(path) or ""
    with closing(Cache("videos", version=1)) as cache:
        if (exact := cache.get(stamp)) is None:
            from memfit.data.containers import is_evenly_spaced

            rate = _capture(path).get(cv2.CAP_PROP_FPS)
            exact = is_evenly_spaced(path, rate, frame_count(path)) and _probe(path)
            if not exact:
                shortfall(path, sum(iter(_capture(path).grab, False)))
            cache.put(stamp, exact)
    return bool(exact)


def _probe(path: Path) -> bool:
    """Some formats start a few frames off wherever one seeks, which shows near the start."""
    firsts = zip(range(_PROBED_FRAMES), frames_of(path), strict=False)
    digests = {index: pixel_digest(frame) for index, frame in firsts if index % _PROBE_STEP == 0}
    capture = _capture(path)
    for index in reversed(digests):
        capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        if not capture.grab() or pixel_digest(_retrieved(capture)) != digests[index]:
            return False
    return True


class _Reader:
    def __init__(self, path: Path, seeks: bool) -> None:
        self._path, self._seeks = path, seeks
        self._capture, self._next = _capture(path), 0

    def read(self, index: int) -> np.ndarray:
        if self._seeks and not 0 <= index - self._next <= _LONGEST_SKIP:
            self._capture.set(cv2.CAP_PROP_POS_FRAMES, index)
            self._next = int(self._capture.get(cv2.CAP_PROP_POS_FRAMES))
        if index < self._next:
            self._capture, self._next = _capture(self._path), 0
        found = all(self._capture.grab() for _ in range(self._next, index + 1))
        self._next = index + 1
        if not found:
            self._capture, self._next = _capture(self._path), 0
            raise UserError(
                f"{self._path} has no frame {index}. Restore the video that was labelled."
            )
        return _retrieved(self._capture)


def read_frame(path: Path, index: int, seeks: bool) -> np.ndarray:
    """In RGB. `seeks` is what `seeks_exactly` gave."""
    key = path, seeks, path.stat().st_mtime_ns if path.exists() else 0
    reader: _Reader = opened(key, lambda: _Reader(path, seeks))
    return reader.read(index)


def frames_of(path: Path) -> Iterator[np.ndarray]:
    capture = _capture(path)
    while capture.grab():
        yield _retrieved(capture)


def _retrieved(capture: cv2.VideoCapture) -> np.ndarray:
    return cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
