"""Made-up animals: a spot of its own colour for each body part, on a grey body."""

from pathlib import Path

import cv2
import numpy as np
import sleap_io

from tests.runs import save

NODES = ["nose", "ear_left", "ear_right"]
SHAPE = np.array([[7.0, 0.0], [-5.0, -5.0], [-5.0, 5.0]])
TINY = ("model.width=8", "model.max_stride=8", "device=cpu")


def animals(number, count=1, size=(48, 64)):
    rng = np.random.default_rng(number)
    image, instances = np.zeros((*size, 3), np.uint8), []
    for index in range(count):
        angle = rng.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        slack = size[1] / count / 2 - 12
        centre = (
            (index + 0.5) * size[1] / count + rng.uniform(-slack, slack),
            rng.uniform(12, size[0] - 12),
        )
        instances.append(SHAPE @ turn + centre)
        corners = np.rint(16 * instances[-1]).astype(np.int32)
        cv2.fillConvexPoly(image, corners, (60, 60, 60), cv2.LINE_AA, 4)
        for corner, colour in zip(corners.tolist(), np.eye(3) * 255, strict=True):
            cv2.circle(image, corner, 48, colour.tolist(), -1, cv2.LINE_AA, 4)
    return image, np.array(instances)


def make_project(frames=12, count=1, root="project", change=None):
    """A DeepLabCut project. Returns its CSV file."""
    folder = Path(root).absolute() / "labeled-data" / "v"
    rows = [
        ["scorer", *["me"] * 6 * count],
        *[["individuals", *(f"mouse{i}" for i in range(count) for _ in range(6))]] * (count > 1),
        ["bodyparts", *[node for node in NODES for _ in "xy"] * count],
        ["coords", *"xy" * 3 * count],
    ]
    for number in range(frames):
        image, points = animals(number, count)
        if change:
            change(number, points)
        save(folder / f"img{number:03}.png", image)
        cells = ("" if np.isnan(value) else f"{value:.3f}" for value in points.ravel())
        rows.append([f"labeled-data/v/img{number:03}.png", *cells])
    (folder / "CollectedData_me.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    return folder / "CollectedData_me.csv"


def make_video(path, frames, count=1):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 48))
    for number in range(frames):
        writer.write(np.ascontiguousarray(animals(number, count)[0][..., ::-1]))
    writer.release()


def make_slp(frames=3, stored="a.mp4", change=None):
    make_video("a.mp4", frames)
    skeleton, video = sleap_io.Skeleton(list(NODES)), sleap_io.Video(stored, open_backend=False)
    labelled = []
    for number in range(frames):
        instance = sleap_io.Instance.from_numpy(animals(number)[1][0], skeleton)
        if change:
            change(number, instance.points)
        labelled.append(sleap_io.LabeledFrame(video, number, [instance]))
    sleap_io.Labels(labelled).save("labels.slp")
    return "labels.slp"
