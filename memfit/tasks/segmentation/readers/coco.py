"""Reads COCO's instance annotations, as polygons and run lengths. A crowd counts as its class."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from memfit.data.coco_files import CocoFiles, split_of, stated_size
from memfit.data.outlines import outline_of
from memfit.errors import malformed_refused
from memfit.tasks.segmentation.corpus import Corpus
from memfit.tasks.segmentation.readers.shapes import Annotated, Shape, legend_of


def read(root: Path) -> Corpus | None:
    files = CocoFiles(root, preferred="instances")
    if not files.documents:
        return None
    corpus = Corpus("coco", files.folder)
    categories: dict[int, str] = {}
    for file, document in files.documents.items():
        with malformed_refused(file, "COCO"):
            for category in document["categories"]:
                name = str(category.get("name", category["id"])).strip()
                if categories.setdefault(int(category["id"]), name) != name:
                    corpus.errors.append(
                        f"{file} calls category {category['id']} {name}, and another file "
                        f"{categories[int(category['id'])]}. Export all splits together."
                    )
    corpus.legend = legend_of(file, (categories[number] for number in sorted(categories)))
    labels = {number: label for label, number in enumerate(sorted(categories), 1)}
    for file, document in files.documents.items():
        with malformed_refused(file, "COCO"):
            _read_document(file, document, labels, files, corpus)
    return corpus


def _read_document(
    file: Path, document: dict[str, Any], labels: dict[int, int], files: CocoFiles, corpus: Corpus
) -> None:
    shapes, undrawable = defaultdict(list), 0
    for annotation in document["annotations"]:
        number, category = annotation.get("id"), int(annotation["category_id"])
        if category not in labels:
            corpus.errors.append(f"{file}: annotation {number} has no category {category}. Add it.")
        elif outline := outline_of(annotation.get("segmentation")):
            shape = Shape(f"annotation {number}", labels[category], outline)
            shapes[str(annotation["image_id"])].append(shape)
        else:
            undrawable += 1
    if undrawable:
        (corpus.warnings if shapes else corpus.errors).append(
            f"{file}: {undrawable} annotations have no polygon or run lengths, and are left out. "
            "Export the set with its segmentations."
        )
    for entry in document["images"]:
        own = shapes.pop(str(entry["id"]), [])
        if path := files.image(entry["file_name"], file, corpus.errors):
            sample = Annotated(str(path), file, entry["id"], stated_size(entry), own)
            corpus.splits[split_of(file)].append(sample)
    if shapes:
        corpus.warnings.append(f"{file} annotates {len(shapes)} images that it does not list.")
