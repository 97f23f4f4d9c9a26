"""Writes the layouts of unlabelled pages."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lxml import etree

from memfit.files import replacing
from memfit.task.pictures import write_overlay
from memfit.task.validation import Drawing
from memfit.tasks.pages.arrangement import Block, arranged
from memfit.tasks.pages.metadata import as_picture, read_page
from memfit.tasks.pages.pictures import drawn
from memfit.tasks.pages.segmenter import Segmenter
from memfit.tasks.pages.settings import PagePredictSettings
from memfit.tasks.pages.writers import WRITERS

_OVERLAY_HEIGHT = 1400


@dataclass
class PageLabeller:
    segmenter: Segmenter
    settings: PagePredictSettings

    def __call__(self, page: Any) -> list[Block]:
        return self._labelled(read_page(page))[0]

    def write(self, file: Path, target: Path) -> Iterator[str]:
        blocks, draw, is_finite = self._labelled(image := read_page(file))
        if not is_finite:
            yield f"{file}: some of its maps were not finite."
        tree = WRITERS[self.settings.format](blocks, _name_beside(target, file), image.shape[:2])
        text = etree.tostring(tree, encoding="UTF-8", xml_declaration=True, pretty_print=True)
        with replacing(target, "output") as out:
            out.write(text)
        if self.settings.overlays:
            write_overlay(draw(), file, target.parent, target.stem)

    def _labelled(self, image: np.ndarray) -> tuple[list[Block], Drawing, bool]:
        """Return the layout, how to draw it, and whether the maps were finite."""
        segmenter, view = self.segmenter, self.segmenter.rendering.view
        size, pixels = image.shape[:2], view.pixels(image)
        segmenter.prepare(size)
        maps = segmenter.maps(pixels)
        found = segmenter.layout(maps, pixels.shape[:2])
        layout = found.moved(partial(view.outward, original=size))
        grey, position = np.asarray(as_picture(image).convert("L")), view.metadata.line_position
        blocks = arranged(layout, size, position, self.settings.right_to_left, grey)
        return blocks, partial(drawn, pixels, found, _OVERLAY_HEIGHT), not np.isnan(maps).any()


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
