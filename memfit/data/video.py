"""Reads frames of video files. A frame's number is its place among those that decode in turn."""

import os
import shlex
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data.cache import Cache, stamp_of
from memfit.data.surveying import pixel_digest
from memfit.errors import UserError
from memfit.files import replacing_path

SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".mkv", ".mpg", ".mpeg", ".m4v", ".webm", ".mj2", ".wmv"}
)

_MOST_OPEN = 8
_LONGEST_SKIP = 48
_PROBED_FRAMES, _PROBE_STEP = 100, 7
_open: dict[int, OrderedDict[Hashable, Any]] = {}


def opened(key: Hashable, open_it: Callable[[], Any]) -> Any:
    """Return this process's own reader. One that a forked worker inherits would hang if touched."""
    readers = _open.setdefault(os.getpid(), OrderedDict())
    readers[key] = readers.pop(key) if key in readers else open_it()
    if len(readers) > _MOST_OPEN:
        readers.popitem(last=False)
    return readers[key]


class _Video:
    """Decodes a file's first video stream, and passes over the packets that are damaged."""

    def __init__(self, path: Path) -> None:
        import av  # It is slow to load, and labelled images do not need it.

        self._errors, self.is_damaged, self.hidden = av.FFmpegError, False, 0
        try:
            self._file = av.open(str(path), metadata_errors="ignore")
            self.stream: Any = self._file.streams.video[0]
        except (av.FFmpegError, IndexError):
            raise UserError(
                f"{path} cannot be opened as a video. Restore it from a copy."
            ) from None
        self.stream.thread_count = 1
        self.rate = float(self.stream.guessed_rate or self.stream.average_rate or 1)
        self.ticks = 1 / (self.rate * float(self.stream.time_base or 1))
        """A frame lasts so many of the stream's units of time."""
        seconds = (self._file.duration or 0) / av.time_base
        self.count: int = self.stream.frames or round(seconds * self.rate)
        """This is what the header says, which may be a little off."""

    def packets(self) -> Iterator[Any]:
        try:
            yield from self._file.demux(self.stream)
        except self._errors:
            self.is_damaged = True

    def frames(self, start: int | None = None) -> Iterator[Any]:
        """Yield them from the beginning, or from the last key frame up to that time."""
        with suppress(self._errors):
            if start is not None:
                self._file.seek(start, stream=self.stream)
        for packet in self.packets():
            self.hidden += packet.is_discard
            try:
                frames = packet.decode()
            except self._errors:
                frames, self.is_damaged = [], True
            self.is_damaged |= packet.is_corrupt or any(frame.is_corrupt for frame in frames)
            yield from frames

    def is_evenly_spaced(self) -> bool:
        """Say whether it has the header's frames, and each one's time gives its number."""
        stamps = [(packet.pts, packet.dts) for packet in self.packets() if packet.size]
        shown, decoded = np.array(stamps, float).reshape(-1, 2).T
        times = np.sort(shown if np.isfinite(shown).all() else decoded)
        offsets = (times - times[:1]) / self.ticks - np.arange(len(times))
        return len(times) == self.count and bool((np.abs(offsets) < 0.5).all())


def _pixels(frame: Any) -> np.ndarray:
    """Return them in RGB, and upright. A forked worker would wait for its parent's threads."""
    pixels = frame.to_ndarray(format="rgb24", interpolation="BICUBIC", threads=1)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


def frame_count(path: Path) -> int:
    return _Video(path).count


def frames_of(path: Path) -> Iterator[np.ndarray]:
    return map(_pixels, _Video(path).frames())


@contextmanager
def writing(path: Path, like: Path) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds a frame to an MP4 file, which plays as fast as the other."""
    import av

    with replacing_path(path, "output") as partial, av.open(str(partial), "w", "mp4") as file:
        stream: Any = file.add_stream("h264", Fraction(_Video(like).rate).limit_denominator(1001))

        def add(pixels: np.ndarray) -> None:
            if not stream.codec_context.is_open:  # The codec needs even sides.
                stream.height, stream.width = (side + side % 2 for side in pixels.shape[:2])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

        yield add
        file.mux(stream.encode())


def encoding_advice(path: Path) -> str:
    """Return a command for a copy that keeps the frames' numbers, and in which seeking is exact."""
    old, new = (shlex.quote(str(each)) for each in (path, path.with_name(f"{path.stem}.even.mp4")))
    return f"ffmpeg -r 30 -i {old} -an -c:v libx264 -pix_fmt yuv420p -crf 18 {new}"


def shortfall(path: Path, decoded: int) -> str | None:
    """Refuse a video that has lost frames, and return a warning for one that may be whole.

    Some containers state only a duration, and a clip that was cut without encoding keeps frames
    that are never shown.
    """
    if decoded >= (stated := frame_count(path)):
        return None
    with _complaints() as complaints:
        deque((video := _Video(path)).frames(), 0)
    counts = f"{path} should have {stated:,} frames, and {decoded:,} could be read"
    if complaints or video.is_damaged or decoded < video.stream.frames - video.hidden:
        raise UserError(
            f"{counts}. It is cut off or damaged, so their numbers cannot be trusted. Restore it "
            f"from a copy, or keep what is left with: {encoding_advice(path)}"
        )
    return f"{counts}. No damage was found, so the header's count is taken to be an estimate."


@contextmanager
def _complaints() -> Iterator[list[Any]]:
    """Gather FFmpeg's errors, some of which it only logs."""
    from av import logging

    level = logging.get_level()
    logging.set_level(logging.ERROR)
    logging.set_skip_repeated(False)
    try:
        with logging.Capture(local=False) as messages:
            yield messages
    finally:
        logging.set_level(level)


def seeks_exactly(path: Path) -> bool:
    """Say whether seeking gives the frames that `frames_of` does. It refuses a damaged video."""
    stamp = stamp_of(path) or ""
    with closing(Cache("videos", version=2)) as cache:
        if (exact := cache.get(stamp)) is None:
            exact = _Video(path).is_evenly_spaced() and _probe(path)
            if not exact:
                shortfall(path, sum(1 for _ in _Video(path).frames()))
            cache.put(stamp, exact)
    return bool(exact)


def _probe(path: Path) -> bool:
    """Some formats start a few frames off wherever one seeks, which shows near the start."""
    firsts = enumerate(islice(_Video(path).frames(), _PROBED_FRAMES))
    digests = {n: pixel_digest(_pixels(frame)) for n, frame in firsts if n % _PROBE_STEP == 0}
    reader = _Reader(path, seeks=True)
    sought = ((reader.sought(index), digests[index]) for index in reversed(digests))
    return all(frame and pixel_digest(_pixels(frame)) == digest for frame, digest in sought)


class _Reader:
    def __init__(self, path: Path, seeks: bool) -> None:
        self._path, self._seeks, self._video = path, seeks, _Video(path)
        self._frames, self._next = self._video.frames(), 0
        self._start = getattr(next(_Video(path).frames(), None), "pts", None) or 0

    def sought(self, index: int) -> Any:
        """Return the frame whose time gives it this number, or None if seeking misses it."""
        ticks = self._video.ticks
        self._frames = self._video.frames(self._start + int((index + 0.49) * ticks))
        for frame in self._frames:
            if frame.pts is None or (number := round((frame.pts - self._start) / ticks)) > index:
                break
            if number == index:
                return frame
        return None

    def read(self, index: int) -> np.ndarray:
        frame, skipped = None, index - self._next
        if self._seeks and not 0 <= skipped <= _LONGEST_SKIP:
            frame, skipped = self.sought(index), -1
        if not frame and skipped < 0:
            self._frames, skipped = _Video(self._path).frames(), index
        frame, self._next = frame or next(islice(self._frames, skipped, None), None), index + 1
        if not frame:
            raise UserError(
                f"{self._path} has no frame {index}. Restore the video that was labelled."
            )
        return _pixels(frame)


def read_frame(path: Path, index: int, seeks: bool) -> np.ndarray:
    """`seeks` is what `seeks_exactly` gave."""
    key = path, seeks, path.stat().st_mtime_ns if path.exists() else 0
    reader: _Reader = opened(key, lambda: _Reader(path, seeks))
    return reader.read(index)
