"""Writes a page's blocks as PAGE XML or ALTO."""

import re
from datetime import UTC, datetime
from typing import Any

import numpy as np
from lxml.builder import ElementMaker

from memfit.data.geometry import Size
from memfit.files import CREATOR
from memfit.tasks.pages.arrangement import Block
from memfit.tasks.pages.layout import Shape

_PAGE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"
_ALTO = "http://www.loc.gov/standards/alto/ns-v4#"
_XSI = "http://www.w3.org/2001/XMLSchema-instance"
_SCHEMAS = {
    _PAGE: f"{_PAGE}/pagecontent.xsd",
    _ALTO: "http://www.loc.gov/standards/alto/v4/alto-4-2.xsd",
}


def _schema(namespace: str) -> dict[str, str]:
    """eScriptorium refuses a file that does not name it."""
    return {f"{{{_XSI}}}schemaLocation": f"{namespace} {_SCHEMAS[namespace]}"}


def _safe(text: str) -> str:
    """Replace the characters that XML cannot hold, even escaped."""
    return re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def _type(shape: Shape) -> str:
    return _safe(shape.type.partition(":")[2])


def _points(points: np.ndarray, within: str) -> str:
    return " ".join(f"{x}{within}{y}" for x, y in np.rint(points).astype(int).tolist())


def page_xml(blocks: list[Block], image: str, size: Size) -> Any:
    make = ElementMaker(namespace=_PAGE, nsmap={None: _PAGE, "xsi": _XSI})
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"

    def custom(shape: Shape, index: int) -> str:
        name = re.sub(r"[{};\\]", lambda mark: f"\\u{ord(mark[0]):04x}", _type(shape))
        return f"readingOrder {{index:{index};}} structure {{type:{name};}}"

    page = make.Page(imageFilename=_safe(image), imageWidth=str(size[1]), imageHeight=str(size[0]))
    if blocks:
        order = (make.RegionRefIndexed(index=str(i), regionRef=f"r{i}") for i in range(len(blocks)))
        page.append(make.ReadingOrder(make.OrderedGroup(*order, id="order")))
    for i, block in enumerate(blocks):
        outline = make.Coords(points=_points(block.region.points, ","))
        page.append(region := make.TextRegion(outline, id=f"r{i}", custom=custom(block.region, i)))
        for j, (line, polygon) in enumerate(block.lines):
            shapes = (
                make.Coords(points=_points(polygon, ",")),
                make.Baseline(points=_points(line.points, ",")),
            )
            region.append(make.TextLine(*shapes, id=f"r{i}l{j}", custom=custom(line, j)))
    return make.PcGts(
        _schema(_PAGE),
        make.Metadata(make.Creator(CREATOR), make.Created(now), make.LastChange(now)),
        page,
    )


def alto(blocks: list[Block], image: str, size: Size) -> Any:
    make = ElementMaker(namespace=_ALTO, nsmap={None: _ALTO, "xsi": _XSI})
    tags: dict[str, Any] = {}

    def placed(name: str, identifier: str, shape: Shape, outline: np.ndarray) -> Any:
        tag = tags.setdefault(shape.type, make.OtherTag(ID=f"type{len(tags)}", LABEL=_type(shape)))
        low, high = np.rint(outline).min(0), np.rint(outline).max(0)
        box = zip(("HPOS", "VPOS", "WIDTH", "HEIGHT"), (*low, *(high - low)), strict=True)
        polygon = make.Shape(make.Polygon(POINTS=_points(outline, " ")))
        return make(
            name, polygon, {key: f"{n:.0f}" for key, n in box}, ID=identifier, TAGREFS=tag.get("ID")
        )

    sides = {"WIDTH": str(size[1]), "HEIGHT": str(size[0])}
    space = make.PrintSpace(HPOS="0", VPOS="0", **sides)
    for i, block in enumerate(blocks):
        space.append(region := placed("TextBlock", f"r{i}", block.region, block.region.points))
        for j, (line, polygon) in enumerate(block.lines):
            region.append(element := placed("TextLine", f"r{i}l{j}", line, polygon))
            element.set("BASELINE", _points(line.points, " "))
            element.append(make.String(CONTENT=""))
    description = make.Description(
        make.MeasurementUnit("pixel"),
        make.sourceImageInformation(make.fileName(_safe(image))),
        make.Processing(make.processingSoftware(make.softwareName(CREATOR)), ID="segmentation"),
    )
    page = make.Page(space, ID="page", PHYSICAL_IMG_NR="1", **sides)
    return make.alto(_schema(_ALTO), description, make.Tags(*tags.values()), make.Layout(page))


WRITERS = {"page": page_xml, "alto": alto}
