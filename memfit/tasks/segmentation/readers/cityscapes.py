"""Reads Cityscapes, in the folders that its archives unpack to."""

from pathlib import Path

from memfit.data.images import is_image_file
from memfit.tasks.segmentation import IGNORE
from memfit.tasks.segmentation.corpus import Corpus, FilePair, Legend

# In the order of their trainIds: name, labelId, colour.
CLASSES = (
    ("road", 7, (128, 64, 128)),
    ("sidewalk", 8, (244, 35, 232)),
    ("building", 11, (70, 70, 70)),
    ("wall", 12, (102, 102, 156)),
    ("fence", 13, (190, 153, 153)),
    ("pole", 17, (153, 153, 153)),
    ("traffic light", 19, (250, 170, 30)),
    ("traffic sign", 20, (220, 220, 0)),
    ("vegetation", 21, (107, 142, 35)),
    ("terrain", 22, (152, 251, 152)),
    ("sky", 23, (70, 130, 180)),
    ("person", 24, (220, 20, 60)),
    ("rider", 25, (255, 0, 0)),
    ("car", 26, (0, 0, 142)),
    ("truck", 27, (0, 0, 70)),
    ("bus", 28, (0, 60, 100)),
    ("train", 31, (0, 80, 100)),
    ("motorcycle", 32, (0, 0, 230)),
    ("bicycle", 33, (119, 11, 32)),
)
_LABEL_IDS = (*range(34), -1, 255)  # In 8 bits, the licence plate's -1 is stored as 255.

HOW_TO_GET_IT = (
    "Register at https://www.cityscapes-dataset.com, unpack leftImg8bit_trainvaltest.zip and "
    "gtFine_trainvaltest.zip into one folder, and give it as data.root=FOLDER or in "
    "$CITYSCAPES_DATASET. To try the recipe on generated scenes instead, leave data.root unset "
    "and add data.generated=true."
)


def _locate(root: Path) -> tuple[Path, Path] | None:
    """Return the folders of images and labels, also where each archive got its own folder."""
    for base in (root, root.parent, root.parent.parent) if root.name == "leftImg8bit" else (root,):
        images, labels = (
            next(
                (f for f in (base / name, base / f"{name}_trainvaltest" / name) if f.is_dir()), None
            )
            for name in ("leftImg8bit", "gtFine")
        )
        if images and labels:
            return images, labels
    return None


def read(root: Path) -> Corpus | None:
    folders = _locate(root)
    if folders is None:
        return None
    images, labels = folders
    # Many tools convert the labels once, and some people keep only the converted ones.
    converted = not any(labels.glob("*/*/*_labelIds.png")) and any(labels.glob("*/*/*TrainIds.png"))
    names, label_ids, colours = map(list, zip(*CLASSES, strict=True))
    table = {255: IGNORE} if converted else dict.fromkeys(_LABEL_IDS, IGNORE)
    table |= {label if converted else label_ids[label]: label for label in range(len(CLASSES))}
    corpus = Corpus("cityscapes", images, legend=Legend("Cityscapes", names, colours, table))
    ending = "_gtFine_labelTrainIds.png" if converted else "_gtFine_labelIds.png"
    for split in ("train", "val"):
        found = sorted(filter(is_image_file, (images / split).glob("*/*_leftImg8bit.*")))
        for image in found:
            stem = image.stem.removesuffix("_leftImg8bit")
            mask = labels / split / image.parent.name / f"{stem}{ending}"
            if mask.is_file():
                corpus.splits[split].append(FilePair(str(image), str(mask)))
            else:
                corpus.unlabelled.append(
                    f"{image} has no labels at {mask}. Unpack gtFine_trainvaltest.zip again."
                )
        if not found:
            corpus.errors.append(
                f"{images / split} holds no CITY/*_leftImg8bit.png. Unpack "
                "leftImg8bit_trainvaltest.zip again."
            )
    return corpus
