"""Predictions that SLEAP merges, and identities that last."""

import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import sleap_io
import torch

from memfit.tasks.pose.geometry import robust_reach
from memfit.tasks.pose.tracking import Tracker
from tests.pose.animals import NODES, animals, make_slp
from tests.pose.learnt import learnt_run
from tests.runs import check, memfit, pasted


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return f"run_dir={learnt_run(tmp_path_factory.mktemp('run'))}"


def with_suggestions(package):
    labels = sleap_io.load_slp(make_slp(8))
    labels.labeled_frames = labels.labeled_frames[2:4]
    labels.suggestions = [sleap_io.SuggestionFrame(labels.video, 6)]
    name = "project.pkg.slp" if package else "project.slp"
    labels.save(name, embed="user+suggestions" if package else False, verbose=False)
    if package:
        Path("a.mp4").unlink()
    return name


@pytest.mark.parametrize("package", [False, True])
@pytest.mark.parametrize(
    ("frames", "indices"),
    [("null", [2, 3, 6]), ("labelled", [2, 3]), ("suggested", [6]), ("2-3", [2, 3])],
)
def test_a_projects_frames_merge_into_it(run, package, frames, indices):
    name = with_suggestions(package)
    memfit(
        "predict", run, f"input={name}", f"predict.frames={frames}", "output=out.slp"
    ).succeeded()
    found, labels = sleap_io.load_slp("out.slp"), sleap_io.load_slp(name)
    assert [frame.frame_idx for frame in found] == indices
    assert found[0].image.shape[:2] == (48, 64)
    assert np.nanmax(np.abs(found[0].numpy()[0] - animals(indices[0])[1][0])) < 3
    labels.merge(found, frame="keep_both")
    assert (len(labels.videos), len(labels.skeletons)) == (1, 1)
    assert [frame.frame_idx for frame in labels if frame.predicted_instances] == indices


@pytest.mark.slow
def test_a_package_is_split_alike_under_any_name():
    labels = sleap_io.load_slp(make_slp(60))
    labels.labeled_frames = labels.labeled_frames[::4]
    labels.save("plain.slp")
    labels.save("a.pkg.slp", embed="user", verbose=False)
    shutil.copy("a.pkg.slp", "b.pkg.slp")
    splits = [
        check(name, conf="pose_single")["held_out"]
        for name in ("plain.slp", "a.pkg.slp", "b.pkg.slp")
    ]
    assert splits[0] == splits[1] == splits[2] != []


def walking(count=24):
    """Two animals that pass each other, the second unseen for three frames."""
    writer = cv2.VideoWriter("walk.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (176, 96))
    for number in range(count):
        frame = np.zeros((96, 176, 3), np.uint8)
        frame[:48, 4 * number : 4 * number + 64] = animals(0)[0]
        if number not in (10, 11, 12):
            frame[48:, 100 - 4 * number : 164 - 4 * number] = animals(1)[0]
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return "input=walk.avi"


@pytest.mark.slow
def test_tracks_reach_all_three_files(run):
    shutil.copytree(run.removeprefix("run_dir="), "run")
    checkpoint = torch.load("run/best.pt")
    checkpoint["data"]["layout"] = "sleap"  # DeepLabCut's labels would lead to its own .h5 file.
    torch.save(checkpoint, "run/best.pt")
    predict = "predict", "run_dir=run", walking(), "predict.frames=2-99"
    tracking = pasted(memfit(*predict, "output=out.h5").refused().text, "predict.tracking")
    for name in ("out.slp", "out.csv", "out.h5", "out.h5"):
        assert "Found 2 tracks" in memfit(*predict, tracking, f"output={name}").succeeded().text
    tracks = sleap_io.load_slp("out.slp").numpy()[2:]
    assert tracks.shape == (22, 2, len(NODES), 2)
    assert (np.nanstd(tracks[..., 1], axis=0) < 2).all()
    assert np.isnan(tracks).all((2, 3)).sum() == 3
    np.testing.assert_allclose(sleap_io.load_analysis_h5("out.h5").numpy()[2:], tracks, atol=1e-3)
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))[4:]
    cells = np.array([[cell or "nan" for cell in row] for row in rows], float)
    assert cells[:, 0].tolist() == list(range(2, 24))
    np.testing.assert_allclose(cells[:, 1:].reshape(22, 2, 3, 3)[..., :2], tracks, atol=1e-2)


def test_a_long_absence_ends_a_track_unless_the_animals_are_counted():
    here, far = np.zeros((1, 2, 2)), np.full((1, 2, 2), 900.0)
    for most, expected in ((None, [0, 0, 1, 2]), (1, [0, 0, 0, 0])):
        tracker = Tracker(10, 3, most)
        steps = (0, here), (4, here), (9, here), (10, far)
        assert [tracker.numbers(*step)[0] for step in steps] == expected


def test_two_real_flies_keep_their_identities_through_noise_gaps_and_doubles(shared_data):
    truth = sleap_io.load_slp(
        str(shared_data / "sleap-flies13/clip.slp"), open_videos=False
    ).numpy()
    tracker, rng, seen = (
        Tracker(robust_reach(truth[:, 0], None), 30, None),
        np.random.default_rng(0),
        set(),
    )
    for frame, flies in enumerate(truth):
        order = [fly for fly in rng.permutation(2) if frame < 10 or rng.random() > 0.1]
        found = list(flies[order] + rng.normal(0, 2, (len(order), 13, 2)))
        if order and frame % 50 == 25:
            found.append(found[0] + 15)
        numbers = tracker.numbers(frame, np.reshape(found, (-1, 13, 2)))
        seen |= set(zip(order, numbers, strict=False))
    assert len(seen) == len({number for _, number in seen}) == 2
