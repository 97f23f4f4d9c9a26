"""A label meets the frame that it was made on, and a prediction has that frame's number."""

import csv
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import sleap_io

from memfit.data import video
from memfit.tasks.pose.readers import read_labels
from tests.pose.animals import TINY, animals, make_project
from tests.pose.videos import CODECS, number_of, numbered, project
from tests.runs import check, memfit, save


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    file = make_project(root=folder / "project")
    file.write_text(file.read_text().replace("nose", "=1+1"))
    place = f"data.root={file}", f"run_dir={folder / 'run'}"
    memfit("train", "conf=pose_single", *place, *TINY, "train.steps=1").succeeded()
    return place[1]


def rows(path="out.csv"):
    return list(csv.reader(Path(path).read_text().splitlines()))


def run_ffmpeg(text):
    _, *arguments = shlex.split(re.search(r"ffmpeg -.*", text)[0])
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "quiet", *arguments], check=True)
    return Path(arguments[-1])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv", ".mpg"])
@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_video_gives_all_its_frames_or_both_counts(run, suffix, damage):
    path = numbered(f"in/clip{suffix}", range(60))
    content = bytearray(path.read_bytes())
    middle, part = len(content) // 2, len(content) // 20
    content[middle : middle + part] = bytes(part) if damage == "zeroed" else content[middle:][:part]
    path.write_bytes(content[: 16 * part] if damage == "cut" else content)
    decoded, stated = len(list(video.frames_of(path))), video.frame_count(path)
    numbered("in/whole.mp4", range(3))
    result = memfit("predict", run, "input=in", "output=out.csv")
    own = [row for row in rows() if row[0].startswith("clip")]
    assert len(rows()) - len(own) == 3 + 3
    if decoded == 60:
        assert len(own) == 60
    else:
        assert not own
        result.refused(path.name, f"{stated} frames", f"and {decoded} could")
        assert video.seeks_exactly(run_ffmpeg(result.text))


def test_a_clip_that_was_cut_without_encoding_is_whole(run):
    numbered("long.mp4", range(60))
    clip = run_ffmpeg("ffmpeg -ss 0.6 -i long.mp4 -c copy clip.mp4")
    assert video.frame_count(clip) > 45
    memfit("predict", run, f"input={clip}", "output=out.csv").succeeded()
    assert len(rows()) == 3 + 45


@pytest.mark.parametrize(
    ("name", "times", "is_exact"),
    [
        ("a.mp4", range(200), True),
        ("a.avi", range(200), True),
        ("a.mp4", [*range(100), *range(130, 230)], False),
        ("a.mkv", [*range(100), *range(130, 230)], False),
        ("a.mpg", range(200), False),
    ],
)
def test_a_labelled_frame_is_the_one_that_predict_gives_that_number(name, times, is_exact):
    indices = [0, 1, 57, 101, 160, 199]
    labels = read_labels("data.root", project("a.slp", [(numbered(name, times), indices)]))
    frames = [labels.frames[at] for at in (3, 0, 5, 2, 4, 1)]
    assert [number_of(frame.read()) for frame in frames] == [frame.index for frame in frames]
    assert (labels.warnings == []) == is_exact
    if not is_exact:
        even = run_ffmpeg(labels.warnings[0])
        assert video.seeks_exactly(even)
        assert list(map(number_of, video.frames_of(even))) == list(range(200))


@pytest.mark.parametrize("suffix", CODECS)
def test_every_kind_of_video_reaches_the_sleap_file(run, suffix):
    path = numbered(f"clip{suffix}", range(5))
    memfit("predict", run, f"input={path}", "output=out.slp").succeeded()
    written = sleap_io.load_slp("out.slp")
    assert (len(written), written.video.filename) == (5, str(path.absolute()))


def test_names_stay_text_in_the_csv(run):
    save("in/=2+2.png", animals(0)[0])
    memfit("predict", run, "input=in", "output=in/out.csv").succeeded()
    assert (rows("in/out.csv")[1][1], rows("in/out.csv")[3][0]) == ("'=1+1", "'=2+2.png")
    labels = read_labels("data.root", "in/out.csv")
    assert (labels.skeleton.nodes[0], labels.frames[0].name) == ("=1+1", "=2+2.png")


def test_a_moved_project_keeps_each_days_video():
    days = [numbered(Path(f"old/day{n}/cam.mp4").absolute(), range(3), 100 * n) for n in (1, 2)]
    project("old/day1/labels.slp", [(day, [1]) for day in days])
    Path("old").rename("new")
    frames = read_labels("data.root", "new/day1/labels.slp").frames
    assert [number_of(frame.read()) for frame in frames] == [101, 201]
    shutil.rmtree("new/day2")
    (error,) = check("new/day1/labels.slp", conf="pose_single")["errors"]
    assert "old/day2/cam.mp4, which has moved" in error
    numbered(error.rpartition("Put it at ")[2], range(3), 200)
    frames = read_labels("data.root", "new/day1/labels.slp").frames
    assert [number_of(frame.read()) for frame in frames] == [101, 201]


@pytest.mark.parametrize("box", [(40, 20, 120, 84), (-10, 50, 70, 114)])
def test_a_virtual_crop_is_the_frame(box):
    whole = numbered(Path("a.mp4").absolute(), range(3))
    cropped = sleap_io.Video(str(whole)).crop(box)
    (frame,) = read_labels("data.root", project("a.slp", [(cropped, [2])])).frames
    assert frame.read().shape == (64, 80, 3)
    assert np.abs(frame.read().astype(int) - cropped[2]).mean() < 2
