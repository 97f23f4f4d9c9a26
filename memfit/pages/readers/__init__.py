"""Finds the PAGE and ALTO files at `data.root`, and their images."""

import os
from pathlib import Path

from memfit.data.images import is_image_file
from memfit.data.text import folded, read_text
from memfit.errors import UserError
from memfit.pages.readers import alto, page_xml
from memfit.pages.readers.documents import Document, local_name, parsed

_READERS = {"pcgts": page_xml.read, "alto": alto.read}


def read_documents(
    key: str, given: str | None, errors: list[str], warnings: list[str]
) -> list[Document]:
    """From a folder tree, one XML file, or a text file that lists some."""
    if not given:
        raise UserError(f"{key} is not set. Add {key}=FOLDER, with PAGE or ALTO files and images.")
    root = Path(os.path.abspath(os.path.expanduser(given)))
    if not root.exists():
        raise UserError(f"{key}: {root} does not exist. Check the path.")
    folder = root if root.is_dir() else root.parent
    documents: dict[object, Document] = {}
    for file in _files(root):
        try:
            tree = parsed(file)
            if (read := _READERS.get(local_name(tree))) is None:
                continue
            document = read(file, tree)
        except UserError as error:
            errors.append(str(error))
            continue
        document.name = Path(os.path.relpath(file, folder)).as_posix()
        document.image = _image(document)
        twin = documents.setdefault(document.image or (file.parent.parent, file.stem), document)
        if twin is not document:
            warnings.append(f"{file} labels the same image as {twin.file}, and is left out.")
            continue
        warnings += document.warnings
        if document.image is None:
            errors.append(
                f"{file}: its image, {document.image_name or file.stem}, is not beside it, above "
                "it or in a folder next to its own. Put it there."
            )
    if not documents and not errors:
        raise UserError(f"{key}: {root} holds no PAGE or ALTO file. Check the path.")
    return list(documents.values())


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


def _image(document: Document) -> Path | None:
    """By its stated name if it can be, and else by that name's stem or the XML file's."""
    own, stated = document.file.parent, Path(document.image_name.replace("\\", "/"))
    for folder in (own, own.parent) if stated.name else ():
        if os.path.isfile(folder / stated):
            return Path(os.path.abspath(folder / stated))
    # A sibling with XML files of its own is another book, which may use the same names.
    siblings = (
        p for p in sorted(own.parent.iterdir()) if os.path.isdir(p) and not any(p.glob("*.xml"))
    )
    stems = [
        folded(stem) for stem in (stated.stem, document.file.stem, document.file.name.split(".")[0])
    ]
    for folder in (own, own.parent, *siblings):
        images = [path for path in sorted(folder.glob("*")) if is_image_file(path)]
        named = [path for path in images if folded(path.name) == folded(stated.name)]
        if found := named + [
            path for stem in stems for path in images if folded(path.stem) == stem
        ]:
            return found[0]
    return None
