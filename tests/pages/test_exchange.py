"""What kraken and eScriptorium need of our files and recipes, and what we need of theirs."""

import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from lxml import etree
from torch.nn import functional as F

from memfit.models.transfer import Pretrained, transfer
from memfit.tasks.pages.arrangement import arranged
from memfit.tasks.pages.layout import Layout, Shape
from memfit.tasks.pages.readers import page_xml, read_documents
from memfit.tasks.pages.targets import PageLoss
from memfit.tasks.pages.writers import WRITERS
from tests.pages.documents import SPEC, make_pages
from tests.runs import check, config, memfit, pasted, read_json


def written(kind, name="default"):
    line = Shape(f"line:{name}", np.array([[10.0, 50], [90, 50]]))
    return WRITERS[kind](arranged(Layout([line]), (100, 100), "base", False), "a.png", (100, 100))


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        ("page", "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15/pagecontent.xsd"),
        ("alto", "http://www.loc.gov/standards/alto/v4/alto-4-2.xsd"),
    ],
)
def test_the_schema_is_named(kind, schema):
    root, xsi = written(kind), {"xsi": "http://www.w3.org/2001/XMLSchema-instance"}
    assert root.xpath("/*/@xsi:schemaLocation", namespaces=xsi) == [f"{root.nsmap[None]} {schema}"]


@pytest.mark.parametrize("name", ["MainZone:column", "Heading Line", "a;b{c}\\u0041"])
def test_class_names_are_escaped_only_where_they_must_be(name):
    root = written("page", name)
    assert page_xml.read(Path("a.xml"), root).layout.lines[0].type == name
    seen_by_others = re.search("type:([^;]*);", root.find(".//{*}TextLine").get("custom"))[1]
    assert (seen_by_others == name) == (";" not in name)


def test_kraken_7s_loss_is_that_of_the_upsampled_maps():
    recipe = config(conf="seg_pages_kraken7")
    assert (recipe.optim.name, config(conf="seg_pages").pages.dice_weight) == ("adamw", 0)
    logits, truth = torch.randn(2, 3, 5, 4).double(), (torch.rand(2, 3, 20, 16) < 0.2).double()
    counts = F.avg_pool2d(torch.cat([truth, torch.ones(2, 1, 20, 16)], 1), 4, divisor_override=1)
    whole = F.interpolate(logits, (20, 16))
    overlap, sizes = (whole.sigmoid() * truth).sum((2, 3)), (whole.sigmoid() + truth).sum((2, 3))
    expected = F.binary_cross_entropy_with_logits(whole, truth)
    expected += 0.5 * (1 - ((2 * overlap + 1) / (sizes + 1)).mean())
    torch.testing.assert_close(PageLoss(recipe.pages.dice_weight)(logits, counts), expected)
    memfit("verify", "conf=seg_pages_kraken7", SPEC).succeeded()


@pytest.mark.slow
def test_export_says_how_kraken_gets_the_padding():
    place = f"data.root={make_pages()}", "run_dir=run"
    memfit("train", "conf=seg_pages", SPEC, *place, "train.steps=1", "pages.padding=[20,20]")
    assert "--input-pad 20" in memfit("export", "run_dir=run").succeeded().text


def test_each_folder_is_listed_once_however_many_pages_it_has(monkeypatch):
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *args: listings.append(args) or glob(*args))
    for file in make_pages(30).glob("*.xml"):
        file.write_text(file.read_text().replace(".png", ".tif"))
    documents = read_documents("data.root", "pages", [], [])
    assert [document.image.stem for document in documents] == [d.file.stem for d in documents]
    assert (len(documents), len(listings)) == (30, 2)


def test_an_image_that_two_folders_have_is_not_guessed():
    root = make_pages(2, root="set/day1")
    shutil.copytree(root, "set/day2", ignore=shutil.ignore_patterns("*.xml"))
    Path("set/xml").mkdir()
    for file in list(root.glob("*.xml")):
        file.rename(f"set/xml/{file.name}")
    assert "may be any of" in check("set", SPEC, conf="seg_pages")["errors"][0]


def test_a_page_whose_image_is_missing_does_not_take_its_namesakes():
    root = make_pages(4)
    (root / "book2").mkdir()
    (root / "book2/p0.xml").write_text((root / "p3.xml").read_text().replace("p3.png", "p0.png"))
    assert "book2/p0.xml" in check(root, SPEC, conf="seg_pages")["errors"][0]


def column(left, right, angle):
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = np.array([[left, 100.0], [right, 100], [right, 1900], [left, 1900]]) @ turn + 100
    rows = range(150, 1900, 60)
    lines = [np.array([[left, y], [right, y]]) @ turn + 100 for y in rows]
    return Shape("region:text", corners), [Shape("line:default", points) for points in lines]


@pytest.mark.parametrize("has_regions", [True, False])
@pytest.mark.parametrize(("gutter", "degrees"), [(40, 2), (40, -2), (-5, 0), (-5, -3)])
def test_the_left_column_is_read_first(gutter, degrees, has_regions):
    left, right = (
        column(*ends, np.radians(degrees)) for ends in ((100, 700), (700 + gutter, 1300))
    )
    layout = Layout([*right[1], *left[1]], [right[0], left[0]] * has_regions)
    blocks = arranged(layout, (2100, 1500), "base", False)
    assert [line for block in blocks for line, _ in block.lines] == [*left[1], *right[1]]


def test_a_polygon_takes_in_its_own_tall_letters_and_not_its_neighbours():
    page = np.full((1000, 400), 220, np.uint8)
    lines = [Shape("line:default", np.array([[20.0, y], [380, y]])) for y in (100, 140, 180)]
    page[104:140, 100:104] = page[140:158, 200:204] = page[100:116, 300:304] = 30
    blocks = arranged(Layout(lines), page.shape, "base", False, page)
    polygon = blocks[1].lines[0][1].astype("f4")
    places = (102, 105), (202, 156), (302, 113)
    assert [cv2.pointPolygonTest(polygon, p, False) >= 0 for p in places] == [True, True, False]


def kraken_model(*overrides):
    place = f"data.root={make_pages()}", "run_dir=run"
    memfit("train", "conf=seg_pages", SPEC, *place, "train.steps=3", *overrides).succeeded()
    memfit("export", "run_dir=run", "output=model.mlmodel").succeeded()
    return "weights=model.mlmodel"


@pytest.mark.slow
def test_a_model_of_krakens_is_scored_and_used_without_a_run():
    model = kraken_model()
    memfit("eval", model, "input=pages/p0.xml", "output=alone.json").succeeded()
    memfit("eval", "run_dir=run", "input=pages/p0.xml", "output=run.json").succeeded()
    assert read_json("alone.json")["metrics"] == read_json("run.json")["metrics"]
    memfit("eval", model, "input=pages", "output=all.json").succeeded()
    assert read_json("all.json")["samples"] == 4
    for _ in range(2):
        memfit("predict", model, "input=pages", "output=out").succeeded()
    name = etree.parse("out/p0.xml").find("{*}Page").get("imageFilename")
    assert (name, Path("out", name).samefile("pages/p0.png")) == ("p0.png", True)
    memfit("predict", "weights=run/last.pt", "input=pages").succeeded()


@pytest.mark.slow
def test_fine_tuning_offers_the_merges_that_keep_the_learnt_maps():
    model = kraken_model("pages.merge_lines=plain", "pages.merge_regions=text")
    command = "train", "conf=seg_pages", model, "data.root=pages", "train.steps=1", "run_dir=next"
    text = memfit(*command).refused("pages.resize").text
    merges = (pasted(text, f"pages.merge_{kind}") for kind in ("lines", "regions"))
    assert "4 classes matched by name; new: none" in memfit(*command, *merges).succeeded().text


def test_weights_that_would_give_denormal_products_are_loaded_as_0():
    own, given = (torch.nn.Conv2d(1, 3, 1) for _ in range(2))
    given.weight.data = torch.tensor([1e-40, -1e-30, 1e-9]).view(3, 1, 1, 1)
    transfer(own, Pretrained("w", given.state_dict()), [], [], False)
    assert own.weight.flatten().tolist() == [0, 0, pytest.approx(1e-9)]
