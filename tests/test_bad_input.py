"""Whatever a file holds, the answer is a result or a `UserError`. Past a limit it is the latter."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from memfit.data import limits
from memfit.errors import UserError
from tests.pages.documents import ALTO, SPEC, make_pages
from tests.pose.animals import make_project
from tests.pose.test_conventions import coco_with_crowds
from tests.runs import REPOSITORY, config, make_set, memfit, save, task_for
from tests.segmentation.test_tools import cvat, labelme, write, yolo

_ODD = [
    *"\"',;:|=\t\n\\/#<>&[]{}()$~*.- ",
    *("", "\0", "é", "²", "-1", "0", "1e999", "nan", "null", "true", "9" * 30, "[]", "{}", "${a}"),
    *("!!int ", "&a ", "*a", "..", "a" * 300),
]
EDITS = st.lists(
    st.tuples(st.integers(0, 10**6), st.sampled_from(_ODD), st.booleans()), min_size=1, max_size=3
)
QUICK = settings(max_examples=60, suppress_health_check=list(HealthCheck))


def mutated(text, edits):
    tokens = re.findall(r"(?s)[\w.]+|.", text)
    for place, new, keeps in edits:
        at = place * 7919 % len(tokens)
        tokens[at] = new + tokens[at] * keeps
    return "".join(tokens)


def beside_masks(name, text):
    (make_set(train=2, val=1) / name).write_text(text)
    return f"data/{name}", "data", "seg_folder"


def of_tool(tool, name):
    write(tool())
    return f"data/{name}", "data", "seg_folder"


def deeplabcut_settings():
    make_project(2)
    text = "scorer: me\nvideo_sets: {v.avi: {}}\n"
    text += "bodyparts: [nose, ear_left]\nskeleton: [[nose, ear_left]]"
    Path("project/config.yaml").write_text(text)
    return "project/config.yaml", "project", "pose_single"


FILES = {
    "legend": lambda: beside_masks(
        "class_dict.csv", "id,name,r,g,b\n0,a,0,0,0\n1,b,1,1,1\n2,c,2,2,2"
    ),
    "bare legend": lambda: beside_masks("labelmap.txt", "a:0,0,0::\nb:1,1,1::\nc:2,2,2::"),
    "list": lambda: beside_masks("train.csv", "image,mask\nimages/train/0.png,masks/train/0.png"),
    "names": lambda: beside_masks("train.txt", "0\n1\n"),
    "LabelMe": lambda: of_tool(labelme, "val/7.json"),
    "CVAT": lambda: of_tool(cvat, "annotations.xml"),
    "YOLO": lambda: of_tool(yolo, "labels/val/7.txt"),
    "YOLO's names": lambda: of_tool(yolo, "data.yaml"),
    "COCO's keypoints": lambda: (coco_with_crowds(1), "data", "pose_bottomup"),
    "DeepLabCut": lambda: (make_project(2), "project", "pose_single"),
    "DeepLabCut's settings": deeplabcut_settings,
    "PAGE": lambda: (make_pages(2) / "p0.xml", "pages", "seg_pages"),
    "ALTO": lambda: (make_pages(2, ALTO) / "p0.xml", "pages", "seg_pages"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_mutated_file(kind):
    file, root, conf = FILES[kind]()
    task = task_for(f"data.root={root}", *[SPEC] * (conf == "seg_pages"), conf=conf)
    text = Path(file).read_text(encoding="utf-8")
    assert task.check().errors == []

    @QUICK
    @given(EDITS)
    def attempt(edits):
        Path(file).write_text(mutated(text, edits), encoding="utf-8")
        with suppress(UserError):
            json.dumps(task.check().report())

    attempt()


@pytest.mark.slow
@QUICK
@given(
    st.sampled_from(
        [
            "data.crop=[16,32]",
            "data.colours=[[0,0,0],[1,2,3]]",
            "augment.steps=[{name:Rotate,limit:15}]",
            "memory.budget=4GB",
            "data.group_by=patient(1)",
            "model=unet",
            "~optim.lr=0.001",
        ]
    ),
    EDITS,
)
def test_a_mutated_override(override, edits):
    with suppress(UserError):
        config(mutated(override, edits)).stored()


@pytest.mark.slow
@QUICK
@given(EDITS)
def test_a_mutated_recipe(edits):
    text = "defaults: [seg_folder, _self_]\nmodel:\n  name: unet\ndata: {crop: [16, 32]}\nseed: 1\n"
    Path("mine.yaml").write_text(mutated(text, edits), encoding="utf-8")
    with suppress(UserError):
        config(conf="mine.yaml").stored()


def refused(conf, root, *words):
    memfit("check", f"conf={conf}", f"data.root={root}").refused(*words)


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 5000])
def test_deep_nesting(depth):
    nested = "[" * depth + "]" * depth
    refused("seg_folder", write({"a.json": nested}), "a.json", "32 levels")
    refused(write({"a.yaml": f"about: {nested}"}) + "/a.yaml", "data", "a.yaml", "32 levels")
    memfit("check", f"data.crop={nested}").refused("data.crop", "32 levels")


def test_aliases_that_multiply():
    lines = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '0'] * 9)}]" for n in range(12)]
    refused(write({"a.yaml": "\n".join(lines)}) + "/a.yaml", "data", "a.yaml", "100,000")


@pytest.mark.slow
def test_too_many_classes():
    (make_set() / "classes.txt").write_text("".join(f"c{n}\n" for n in range(5000)))
    refused("seg_folder", "data", "classes.txt", "limit of 2,000")
    with pytest.raises(UserError, match="limit of 2,000"):
        config(f"data.class_names=[{','.join(f'c{n}' for n in range(2001))}]")


def test_a_strip_of_a_page_and_an_endless_baseline():
    root = make_pages(2)
    save(root / "p0.png", np.zeros((20, 6000), np.uint8))
    points = " ".join(f"{n % 100},{n % 7}" for n in range(100_000))
    text = (root / "p1.xml").read_text(encoding="utf-8")
    (root / "p1.xml").write_text(
        text.replace('Baseline points="', f'Baseline points="{points} ', 1)
    )
    refused("seg_pages", root, "p0.png is 6000x20", "10 times", "p1.xml", "limit of 10,000")


def test_the_manual_states_each_limit():
    text = (REPOSITORY / "docs" / "limits.md").read_text(encoding="utf-8")
    for name in filter(str.isupper, dir(limits)):
        value = getattr(limits, name)
        assert (f"{value // 10**6:,} MB" if name.endswith("BYTES") else f"{value:,}") in text
