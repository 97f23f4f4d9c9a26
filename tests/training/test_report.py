"""`report.html` shows a run in a real browser, and `scores.csv` has each sample's own scores."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from memfit.tasks.pose.scores import Scores as PoseScores
from tests.runs import check, make_set, memfit, read_json, scene, train
from tests.stored import RUNS, SHARED

HOSTILE = "<img src=x onerror=alert(1)>", "$\\frac{a$", "=1+1 樹"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the path")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def opened(browser, path):
    """It is a copy on its own, which must ask for nothing else and show all its pictures."""
    Path("alone").mkdir(exist_ok=True)
    url, asked = Path(shutil.copy(path, "alone")).absolute().as_uri(), []
    page = browser.new_page()
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    assert [each for each in asked if not each.startswith("data:")] == [url]
    for picture in page.locator("img").all():
        assert picture.evaluate("image => image.naturalWidth") > 0
        assert picture.is_visible()
    return page


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_reports_of_train_and_eval_show_in_a_browser(name, browser):
    make, recipe = RUNS[name]
    make()
    memfit("train", *recipe, *SHARED, "train.steps=4", "run_dir=run").succeeded()
    memfit("eval", "run_dir=run", "eval.split=train", "output=scored").succeeded()
    for folder in ("run", "scored"):
        page = opened(browser, f"{folder}/report.html")
        headings = set(page.locator("h2").all_inner_texts())
        assert headings >= {"Curves", "Scores", "Confusion matrix", "Worst samples"}
        assert "measured peak" in page.inner_text("body")
        assert page.locator(".legend li").count() >= 3
    rows = rows_of("scored/scores.csv")
    assert len({row["sample"] for row in rows}) == read_json("scored/eval.json")["samples"]
    assert page.locator("figure").count() == min(8, len(rows))


def test_each_sample_has_its_own_scores_and_the_extremes_are_shown(browser):
    train(make_set(val=11), "run", "train.steps=20", "optim.lr=0.02").succeeded()
    memfit("predict", "run_dir=run", "input=data/images/val", "output=masks").succeeded()
    rows = rows_of("run/scores.csv")
    for row in rows:
        number = int(Path(row["sample"]).stem)
        truth, found = scene(number)[1], np.asarray(Image.open(f"masks/{number}.png"))
        ious = [
            ((truth == c) & (found == c)).sum() / ((truth == c) | (found == c)).sum()
            for c in range(3)
        ]
        assert float(row["miou"]) == pytest.approx(np.mean(ious))
        assert float(row["iou.class 1"]) == pytest.approx(ious[1])
    names = [row["sample"] for row in sorted(rows, key=lambda row: float(row["miou"]))]
    captions = opened(browser, "run/report.html").locator("figcaption").all_inner_texts()
    assert [text.partition(":")[0] for text in captions] == names[:4] + names[:-5:-1]


def test_names_stay_text(browser):
    make_set(image="images/{s}/=<b>{n}.png", mask="masks/{s}/=<b>{n}.png")
    names = "data.class_names=[" + ",".join(f"'{name}'" for name in HOSTILE) + "]"
    train("data", "run", names).succeeded()
    page = opened(browser, "run/report.html")
    assert page.locator(".legend li").all_inner_texts()[:3] == list(HOSTILE)
    assert "=<b>6" in page.inner_text("body")
    assert not page.locator("b, [onerror], script").count()
    assert not any(row["sample"].startswith("=") for row in rows_of("run/scores.csv"))
    assert not check("data", names)["errors"]


def test_the_curves_go_on_after_a_resume():
    train(make_set(), "run", "train.val_every=1").succeeded()
    memfit("train", "run_dir=run", "resume=true", "train.steps=3").succeeded()
    progress = torch.load("run/last.pt")["progress"]
    assert [step for step, _ in progress["scores"]] == [1, 2, 3]
    assert progress["losses"][2:] == [read_json("run/summary.json")["loss"]]


@pytest.mark.parametrize("name", ["scores.csv", "report.html"])
def test_somebodys_own_file_is_kept(name):
    Path("mine").mkdir()
    Path("mine", name).write_text("sample,grade")
    train(make_set(), "mine").refused(name, "run_dir")
    train("data", "run").succeeded()
    memfit("eval", "run_dir=run", "output=mine").refused(name, "output")
    memfit("eval", "run_dir=run", "output=mine/other.json").succeeded()
    assert Path("mine", name).read_text() == "sample,grade"
    assert Path(f"mine/other.{name}").exists()


def test_swapped_nodes_show_in_the_confusion_matrix():
    truth, scores = np.array([[[0.0, 0], [10, 0], [0, 30], [np.nan] * 2]]), PoseScores([*"abcd"], 1)
    scores.add(0, truth[:, [1, 0, 3, 2]], np.ones(1), truth)
    expected = [[0, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1], [0] * 5]
    assert scores.evaluation().confusion.counts.tolist() == expected


def test_the_contact_sheet_has_a_legend():
    train(make_set(), "run").succeeded()
    colours = read_json("run/data.json")["colours"]
    check("data")
    strip = np.asarray(Image.open("checked/contact_sheet.png"))[-80:]
    assert all((strip == colour).all(2).sum() > 50 for colour in colours)
