"""Writes the layouts of unlabelled pages."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from lxml import etree
from PIL import Image

from memfit.files import replacing
from memfit.tasks.pages.arrangement import arranged
from memfit.tasks.pages.metadata import as_picture, read_page
from memfit.tasks.pages.pictures import drawn
from memfit.tasks.pages.segmenter import Segmenter
from memfit.tasks.pages.settings import PagePredictSettings
from memfit.tasks.pages.writers import WRITERS

_OVERLAY_HEIGHT = 1400


def write_layout(
    segmenter: Segmenter, settings: PagePredictSettings, file: Path, target: Path
) -> Iterator[str]:
    image, view = read_page(file), segmenter.rendering.view
    size, pixels = image.shape[:2], view.pixels(image)
    segmenter.prepare(size)
    maps = segmenter.maps(pixels)
    if np.isnan(maps).any():
        yield f"{file}: some of its maps were not finite."
    found = segmenter.layout(maps, pixels.shape[:2])
    layout = found.moved(partial(view.outward, original=size))
    grey = np.asarray(as_picture(image).convert("L"))
    blocks = arranged(layout, size, view.metadata.line_position, settings.right_to_left, grey)
    tree = WRITERS[settings.format](blocks, _name_beside(target, file), size)
    with replacing(target, "output") as out:
        out.write(etree.tostring(tree, encoding="UTF-8", xml_declaration=True, pretty_print=True))
    if settings.overlays:
        with replacing(target.parent / "overlays" / f"{target.stem}.jpg", "output") as out:
            Image.fromarray(drawn(pixels, found, _OVERLAY_HEIGHT)).save(out, "JPEG", quality=90)


def _name_beside(target: Path, image: Path) -> str:
    """eScriptorium matches the bare name, and kraken opens it from the XML file's folder.

    A link there serves both. Where there can be none, the name is the image's whole path.
    """
    link = target.with_name(image.name)
    with suppress(OSError, ValueError):
        link.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(link):
            link.symlink_to(os.path.relpath(image.resolve(), link.parent.resolve()))
        if link.samefile(image):
            return image.name
    return image.as_posix()
