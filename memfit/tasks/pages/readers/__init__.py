"""Finds the PAGE and ALTO files at `data.root`, and their images."""

import os
from pathlib import Path

from memfit.data import limits
from memfit.data.file_index import as_written
from memfit.data.other_formats import other_format
from memfit.data.text import folded, read_text, read_xml
from memfit.errors import UserError, existing_path
from memfit.tasks.pages.readers import alto, page_xml
from memfit.tasks.pages.readers.documents import Document, local_name
from memfit.tasks.pages.readers.images import PageImages

_READERS = {"pcgts": page_xml.read, "alto": alto.read}


def read_documents(
    key: str, given: str | None, errors: list[str], warnings: list[str]
) -> list[Document]:
    """Read a folder tree, one XML file, or a text file that lists some."""
    if not given:
        raise UserError(f"{key} is not set. Add {key}=FOLDER, with PAGE or ALTO files and images.")
    root = existing_path(key, given)
    folder = root if root.is_dir() else root.parent
    documents, images = list[Document](), PageImages()
    for file in _files(root):
        try:
            tree = read_xml(file, limits.PAGE_BYTES)
            if (read := _READERS.get(local_name(tree))) is None:
                continue
            document = read(file, tree)
            document.name = Path(os.path.relpath(file, folder)).as_posix()
            document.format = local_name(tree)
            document.image = images.find(document)
        except UserError as error:
            errors.append(str(error))
        else:
            documents.append(document)
    if not documents and not errors:
        remedy = other_format(root) or " Check the path."
        raise UserError(f"{key}: {root} holds no PAGE or ALTO file.{remedy}")
    documents = _one_for_each_image(documents, errors, warnings)
    for document in documents:
        warnings += document.warnings
        if document.image is None:
            errors.append(
                f"{document.file}: its image, {document.image_name or document.file.stem}, is not "
                "beside it, above it or in a folder next to its own. Put it there."
            )
    return documents


def _one_for_each_image(
    documents: list[Document], errors: list[str], warnings: list[str]
) -> list[Document]:
    """Twins are one page in both formats. Two in one format cannot both be the image's."""
    kept: dict[object, Document] = {}
    for document in documents:
        file = document.file
        twin = kept.setdefault(document.image or (file.parent.parent, file.stem), document)
        if twin is document:
            continue
        stems = {folded(as_written(each.image_name).stem) for each in (twin, document)} - {""}
        apart = document.format == twin.format and file.parent != twin.file.parent
        if document.image and (len(stems) > 1 or (apart and not _same_lines(twin, document))):
            errors.append(
                f"{twin.file} and {file} differ, and both lead to {document.image}. Put each "
                "one's image beside it, or remove one."
            )
        else:
            warnings.append(f"{file} labels the same image as {twin.file}, and is left out.")
    return list(kept.values())


def _same_lines(first: Document, second: Document) -> bool:
    lines = ([line.points.tolist() for line in each.layout.lines] for each in (first, second))
    return next(lines) == next(lines)


def _files(root: Path) -> list[Path]:
    if root.is_dir():
        found = (path for path in root.rglob("*") if path.suffix.lower() == ".xml")
        return sorted(
            p
            for p in found
            if not any(n.startswith((".", "__MACOSX")) for n in p.relative_to(root).parts)
        )
    if root.suffix.lower() == ".xml":
        return [root]
    lines = (line.strip().strip("\"'").replace("\\", "/") for line in read_text(root).split("\n"))
    return [root.parent / line for line in lines if line and not line.startswith("#")]
