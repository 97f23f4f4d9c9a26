"""Videos in which each frame shows its own number."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import sleap_io

from tests.pose.animals import NODES

CODECS = {
    ".mp4": "libx264",
    ".m4v": "mpeg4",
    ".mkv": "libx264",
    ".avi": "mpeg4",
    ".mpg": "mpeg2video",
    ".mpeg": "mpeg2video",
    ".webm": "libvpx",
    ".wmv": "wmv2",
}


def numbered(path, times, first=0):
    path, rng = Path(path), np.random.default_rng(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(CODECS[path.suffix], 25, width=160, height=96)
        stream.codec_context.gop_size = 12
        if stream.codec_context.name == "mpeg2video":
            stream.codec_context.max_b_frames = 2
        for number, time in enumerate(times, first):
            pixels = rng.integers(256, size=(96, 160, 3), dtype=np.uint8)
            pixels[:48] = (255 * (number >> np.arange(10) & 1)).repeat(16)[:, None]
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def number_of(frame):
    return int(((frame[16, 8::16, 0] > 127) << np.arange(10)).sum())


def project(path, labelled):
    """`labelled` has each video, or its name, with the frames to label."""
    skeleton, frames = sleap_io.Skeleton(list(NODES)), []
    for video, indices in labelled:
        if not isinstance(video, sleap_io.Video):
            video = sleap_io.Video(str(video), open_backend=False)
        for index in indices:
            instance = sleap_io.Instance.from_numpy(np.full((3, 2), 10.0), skeleton)
            frames.append(sleap_io.LabeledFrame(video, index, [instance]))
    sleap_io.Labels(frames).save(str(path))
    return path
