"""Reads COCO's keypoints. Only the flag tells a labelled point from an unlabelled one."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from memfit.data.coco_files import CocoFiles, split_of, stated_size
from memfit.data.outlines import Polygons, box, outline_of
from memfit.errors import UserError, malformed_refused
from memfit.tasks.pose.labels import Frame, Labels, Unlabelled
from memfit.tasks.pose.skeleton import Skeleton


def read(root: Path) -> Labels | None:
    files, labels = CocoFiles(root, preferred="person_keypoints"), None
    for file, document in files.documents.items():
        with malformed_refused(file, "COCO"):
            used = {str(annotation["category_id"]) for annotation in document["annotations"]}
            kinds = [
                c for c in document["categories"] if c.get("keypoints") and str(c["id"]) in used
            ]
            if not kinds:
                continue
            labels = labels or Labels("coco", file, _skeleton(kinds[0]))
            if any(_skeleton(kind).nodes != labels.skeleton.nodes for kind in kinds):
                raise UserError(f"{file} has categories with different keypoints. Keep one kind.")
            _add_frames(labels, file, document, {str(kind["id"]) for kind in kinds}, files)
    return labels


def _skeleton(category: dict[str, Any]) -> Skeleton:
    nodes = [str(name).strip() for name in category["keypoints"]]
    pairs = [(int(a), int(b)) for a, b in category.get("skeleton") or ()]
    # COCO counts from 1, and some tools do not.
    first = 0 if any(0 in pair for pair in pairs) else 1
    known = range(first, first + len(nodes))
    edges = [(a - first, b - first) for a, b in pairs if a != b and a in known and b in known]
    return Skeleton(nodes, edges)


def _unlabelled(annotation: dict[str, Any]) -> Unlabelled:
    left, top, width, height = map(float, annotation["bbox"])
    corners = box(left, top, left + width, top + height).ravel()
    outline = outline_of(annotation.get("segmentation")) or Polygons([corners])
    area, is_crowd = float(annotation.get("area") or width * height), annotation.get("iscrowd")
    return Unlabelled((left, top, width, height), area, bool(is_crowd), outline)


def _add_frames(
    labels: Labels, file: Path, document: dict[str, Any], kinds: set[str], files: CocoFiles
) -> None:
    count = len(labels.skeleton.nodes)
    instances: dict[str, list[np.ndarray]] = defaultdict(list)
    areas: dict[str, list[float]] = defaultdict(list)
    unlabelled: dict[str, list[Unlabelled]] = defaultdict(list)
    for annotation in document["annotations"]:
        if str(annotation["category_id"]) not in kinds:
            continue
        numbers = np.array(annotation.get("keypoints") or [0] * 3 * count, float).ravel()
        if len(numbers) != 3 * count:
            labels.errors.append(
                f"{file}: annotation {annotation.get('id')} has {len(numbers)} numbers, where "
                f"{count} keypoints need {3 * count}. Mend it."
            )
            continue
        triples = numbers.reshape(count, 3)
        points = np.where(triples[:, 2:] > 0, triples[:, :2], np.nan)
        own = instances[str(annotation["image_id"])]
        if (annotation.get("iscrowd") or np.isnan(points).all()) and annotation.get("bbox"):
            unlabelled[str(annotation["image_id"])].append(_unlabelled(annotation))
        elif np.isnan(points).all() or not any(
            np.array_equal(points, p, equal_nan=True) for p in own
        ):
            own.append(points)  # Some files list each annotation twice.
            areas[str(annotation["image_id"])].append(float(annotation.get("area") or np.nan))
    for entry in document["images"]:
        own = instances.pop(str(entry["id"]), [])
        if own and (path := files.image(entry["file_name"], file, labels.errors)):
            frame = Frame.of_image(path, files.folder, np.array(own))
            frame.split, frame.stated_size = split_of(file), stated_size(entry)
            frame.unlabelled = unlabelled[str(entry["id"])]
            frame.areas = np.array(areas[str(entry["id"])])
            labels.frames.append(frame)
    if instances:
        labels.warnings.append(f"{file} annotates {len(instances)} images that it does not list.")
