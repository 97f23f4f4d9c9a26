"""What a video's container says of its frames, which OpenCV does not tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import av.logging
import numpy as np


def is_evenly_spaced(path: Path, rate: float, count: int) -> bool:
    """Whether it has that many frames, and each one's time at that rate gives its number."""
    try:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            stamps = [(p.pts, p.dts) for p in container.demux(stream) if p.size]
            seconds = float(stream.time_base or 0)
    except (av.FFmpegError, IndexError):
        return False
    shown, decoded = np.array(stamps, float).reshape(-1, 2).T
    times = np.sort(shown if np.isfinite(shown).all() else decoded) * seconds
    numbers = (times - times[:1]) * rate
    return len(numbers) == count and bool((np.abs(numbers - np.arange(len(numbers))) < 0.5).all())


def has_lost_frames(path: Path, decoded: int) -> bool:
    """For a video that gave fewer frames than its header suggests.

    A whole one may: some containers state only a duration, and a clip that was cut without
    encoding keeps frames that are never shown.
    """
    try:
        with _complaints() as complaints, av.open(str(path)) as container:
            stream, hidden = container.streams.video[0], 0
            for packet in container.demux(stream):
                hidden += packet.is_discard
                if packet.is_corrupt or any(frame.is_corrupt for frame in packet.decode()):
                    return True
            return bool(complaints) or decoded < stream.frames - hidden
    except (av.FFmpegError, IndexError):
        return True


@contextmanager
def _complaints() -> Iterator[list[tuple[int, str, str]]]:
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture(local=False) as messages:
            yield messages
    finally:
        av.logging.set_level(level)
