"""PAGE and ALTO files as they come, their targets, and the way back from those."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from memfit.data import limits
from memfit.tasks.pages.arrangement import arranged
from memfit.tasks.pages.decoding import decoded
from memfit.tasks.pages.layout import Layout, Shape
from memfit.tasks.pages.scores import Scores, coverages
from memfit.tasks.pages.targets import PageLoss, cell_counts, full_maps
from tests.pages.documents import ALTO, PAGE, SPEC, make_pages
from tests.runs import check, task_for

MERGED = "pages.merge_lines=line", "pages.merge_regions=region"


def targets(root, *overrides):
    """Each page's layout and size at the network's input, and its counts."""
    task = task_for(f"data.root={root}", *overrides, conf="seg_pages")
    data = task.check()
    assert data.errors == []
    rendering = task._rendering(data.metadata)
    pages = [(rendering.layout(page), rendering.view.size(page.size)) for page in data.entries]
    return data.metadata.class_names, [(*page, rendering.counts(*page)) for page in pages]


def counts(root, *overrides):
    return np.concatenate([page[2].ravel() for page in targets(root, *overrides)[1]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("root", "pages", "lines", "regions", "errors", "a_type"),
    [
        ("alto-medieval-italian", 31, 780, 75, 0, ("DropCapitalLine", 34)),
        ("page-alto-timeus", 8, 212, 0, 0, ("default", 212)),
        ("page-ocrd", 12, 0, 72, 0, ("separator", 13)),
        ("page-kraken", 3, 44 + 97 + 30, 4 + 4 + 5, 2, ("Machine Printed text", 3)),
        ("page-alto-transkribus/page", 3, 104, 11, 3, ("page-number", 2)),
        ("page-alto-transkribus/alto", 3, 104, 11, 3, ("text", 11)),
    ],
)
def test_real_sets(shared_data, root, pages, lines, regions, errors, a_type):
    report = check(shared_data / root, "data.scale=0.1", conf="seg_pages")
    assert [report[key] for key in ("samples", "lines", "regions")] == [pages, lines, regions]
    assert (report["line_types"] | report["region_types"])[a_type[0]] == a_type[1]
    assert ["its image" in error for error in report["errors"]] == [True] * errors


@pytest.mark.slow
def test_twins_give_the_same_targets(shared_data):
    page, alto = (
        counts(shared_data / "page-alto-timeus" / kind, *MERGED) for kind in ("page", "alto")
    )
    assert np.array_equal(page, alto)


@pytest.mark.slow
@pytest.mark.parametrize("root", ["alto-medieval-italian", "page-alto-timeus"])
def test_perfect_targets_give_back_the_real_baselines_with_their_direction(shared_data, root):
    names, pages = targets(shared_data / root)
    recovered = []
    for layout, size, cells in pages:
        found = decoded(cells[:-1] / cells[-1], names, size, 8, 0.3, right_to_left=False).lines
        shares, covered = coverages(found, layout.lines, size[0])
        for line, column, share in zip(layout.lines, shares.T, covered, strict=True):
            own, true = (
                each.points[-1] - each.points[0] for each in (found[column.argmax()], line)
            )
            whole = 0.8 < own @ true / (true @ true) < 1.25
            recovered.append(column.max() > 0.9 and share > 0.9 and whole)
    assert np.mean(recovered) >= 0.95


def test_direction_comes_from_the_separators():
    lines = [[(150, 30), (20, 35)], [(20, 70), (150, 70)], [(180, 150), (180, 20)]]
    layout, names = (
        Layout([Shape("line:a", np.array(p, float)) for p in lines]),
        ["start separator", "end separator", "line:a"],
    )
    cells = cell_counts(layout, names, (200, 200), (50, 50), 8)
    found = decoded(cells[:-1] / cells[-1], names, (200, 200), 8, 0.3, False).lines
    ends = sorted(line.points[[0, -1]].tolist() for line in found)
    assert np.abs(np.subtract(ends, sorted(lines))).max() < 4


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda t: t.replace("\n", "\r\n"), "utf-8-sig"),
        (lambda t: t, "utf-16"),
        (lambda t: "\n " + t, "cp1252"),
        (lambda t: re.sub(r"(\d+),(\d+)", r"\1 \2", t), "utf-8"),
        (lambda t: re.sub(r"(\d+),(\d+)", r"\1.0, \2.0", t), "utf-8"),
        (lambda t: re.sub(r"<(/?)(\w)", r"<\1pc:\2", t).replace("xmlns=", "xmlns:pc="), "utf-8"),
        (
            lambda t: re.sub(r' xmlns=".*?"', "", t).replace("<Text", "<!-- a note --><Text"),
            "utf-8",
        ),
        (lambda t: re.sub(r"p(\d).png", r"C:\\scans\\P\1.TIF", t), "utf-8"),
        (lambda t: re.sub(r"p\d.png", "renamed.jpg", t), "utf-8"),
    ],
)
@pytest.mark.parametrize("template", [PAGE, ALTO], ids=["PAGE", "ALTO"])
def test_files_as_they_are_saved(template, change, encoding):
    expected = counts(make_pages(2, root="clean"), SPEC)
    for file in make_pages(2, template).glob("*.xml"):
        file.write_bytes(change(file.read_text(encoding="utf-8")).encode(encoding))
    assert np.array_equal(counts("pages", SPEC), expected)
    assert targets("pages", SPEC)[0][2:] == ["line:default", "region:marginé"]


def edit(file, change):
    Path(file).write_text(change(Path(file).read_text(encoding="utf-8")), encoding="utf-8")


def test_a_negative_point_keeps_its_sign_and_a_one_point_region_is_reported():
    def with_outline(points):
        make_pages(1)
        dot = '<ImageRegion id="dot"><Coords points="20,20"/></ImageRegion>'
        extra = f'<Coords points="{points}"/>{dot}'
        edit("pages/p0.xml", lambda text: re.sub("<Coords .*?/>", extra, text))
        return counts("pages", SPEC)

    assert np.array_equal(
        with_outline("-5,4 12,4 12,12 -5,12"), with_outline("0,4 12,4 12,12 0,12")
    )
    assert "region dot" in check("pages", SPEC, conf="seg_pages")["warnings"][0]


def test_other_units_a_smaller_image_a_sibling_folder_and_a_list():
    expected = counts(make_pages(1, ALTO), SPEC)
    edit(
        "pages/p0.xml",
        lambda t: re.sub(r'(?<=[", ])(\d+)(?=[", ])', r"\g<1>0", t.partition("\n")[2]),
    )
    Path("scans").mkdir()
    Image.open("pages/p0.png").resize((256, 384)).save("scans/p0.jpg")
    Path("pages/p0.png").unlink()
    Path("list.txt").write_text("\r\npages\\p0.xml \r\n")
    assert np.abs(counts("list.txt", SPEC) - expected).mean() < 0.1


def test_faults_are_named(monkeypatch):
    make_pages(5)
    Path("secret.txt").write_text("p0.png")
    entity = '<!DOCTYPE a [<!ENTITY x SYSTEM "../secret.txt">]>'
    entity += "<alto><fileName>&x;</fileName><Page/></alto>"
    Path("pages/entity.xml").write_text(entity)
    Path("pages/mets.xml").write_text("<mets/>")
    edit("pages/p1.xml", lambda text: text[:200])
    edit("pages/p2.xml", lambda text: text + " " * 2000)
    edit("pages/p3.xml", lambda text: text.replace('imageHeight="192"', 'imageHeight="96"'))
    monkeypatch.setattr(limits, "PAGE_BYTES", 2000)
    expected = (
        "p1.xml is not well-formed",
        "bytes, past the limit",
        "entity.xml: its image, entity,",
        "not the shape",
    )
    for error, words in zip(
        check("pages", SPEC, conf="seg_pages")["errors"], expected, strict=True
    ):
        assert words in error


def test_types_can_be_chosen_and_merged():
    make_pages(2)
    assert targets("pages", SPEC, "pages.line_types=[]")[0][2:] == ["region:marginé"]
    assert targets("pages", SPEC, "pages.region_types=[]", "pages.merge_lines={default:x}")[0][
        2:
    ] == ["line:x"]


def test_the_loss_is_that_of_logits_upsampled_to_the_page():
    names, ((layout, _, _),) = targets(make_pages(1), SPEC)
    size, logits = (95, 63), torch.randn(1, 4, 24, 16).double()
    full = torch.tensor(np.array(list(full_maps(layout, names, size, 8))))[None].double()
    expected = F.binary_cross_entropy_with_logits(F.interpolate(logits, size), full)
    cells = torch.from_numpy(cell_counts(layout, names, size, (24, 16), 8))[None].double()
    assert abs(PageLoss()(logits, cells) - expected) < 1e-12


def line(left, right, y):
    return Shape("line:a", np.array([[left, y], [right, y]], float))


def test_scores_are_defined_for_nothing_and_a_split_line_costs_precision():
    scores = Scores(["a"])
    scores.add_maps(*np.zeros((2, 1, 4, 4), bool))
    assert scores.metrics() == dict(
        miou=0, weighted_iou=0, precision=0, recall=0, f_measure=0, iou={"a": None}
    )
    truth = [line(0, 400, y) for y in (100, 140)]
    scores.add_lines([line(0, 200, 103), line(200, 400, 97), line(0, 400, 120)], truth, 1000)
    assert (scores.metrics()["precision"], scores.metrics()["recall"]) == (1 / 3, 1 / 2)


@pytest.mark.parametrize(
    ("right_to_left", "order"), [(False, [0, 1, 2, 3, 4]), (True, [0, 3, 4, 1, 2])]
)
def test_reading_order_goes_down_each_column_under_a_title(right_to_left, order):
    lines = [line(100, 900, 50), *(line(x, x + 300, y) for x in (100, 600) for y in (200, 300))]
    blocks = arranged(Layout(lines[::-1]), (1000, 1000), "base", right_to_left)
    assert [lines.index(own) for block in blocks for own, _ in block.lines] == order
