"""Names the files that a command writes, and tells ours from somebody's own."""

import gzip
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memfit.data.images import SUFFIXES, images_under
from memfit.errors import UserError, pasteable

_SIGNATURE = re.compile(rb"Software\0memfit|memfit, format \d")
_FILE_SUFFIXES = SUFFIXES | {
    *(".json", ".geojson", ".xml", ".csv", ".tsv", ".txt", ".yaml", ".xlsx", ".pdf"),
    *(".slp", ".h5", ".nwb", ".npy", ".npz", ".mat", ".nii", ".gz", ".zip", ".mp4", ".avi"),
}
"""A name with any other dot in it, such as `masks.v2`, is a folder's."""


def output_file(output: Path, suffixes: Sequence[str], default_name: str) -> Path:
    """`output` is the file itself, or else its folder."""
    if not _names_a_file(output):
        return output / default_name
    if not output.name.lower().endswith(tuple(suffixes)):
        raise UserError(
            f"output={output} is not valid. It must be a folder, or a file ending in "
            f"{' or '.join(suffixes)}, such as "
            f"{pasteable('output', output.with_suffix(suffixes[0]))}"
        )
    return output


def require_folder(source: Path, output: Path) -> None:
    if _names_a_file(output):
        folder = output.with_name(output.name.partition(".")[0])
        raise UserError(
            f"output={output} names one file, and input={source} is a folder. Give a folder, such "
            f"as {pasteable('output', folder)}"
        )


def _names_a_file(output: Path) -> bool:
    return output.is_file() or (output.suffix.lower() in _FILE_SUFFIXES and not output.is_dir())


def destinations(source: Path, output: Path, suffixes: Sequence[str]) -> dict[Path, Path]:
    """Return each image's file. The first suffix is for files that the user does not name."""
    suffix = suffixes[0]
    if source.is_file():
        return {source: output_file(output, suffixes, source.stem + suffix)}
    require_folder(source, output)
    inside = output if output != source and output.is_relative_to(source) else output / "overlays"
    images = [image for image in images_under(source) if not image.is_relative_to(inside)]
    if not images:
        raise UserError(f"input: {source} holds no images. Check the path.")
    return {image: output / image.relative_to(source).with_suffix(suffix) for image in images}


def is_somebodys(path: Path) -> bool:
    """Say whether a file is there that memfit did not write."""
    if not path.exists():
        return False
    with (
        (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file,
        suppress(OSError, EOFError),
    ):
        return not _SIGNATURE.search(file.read(1 << 20))
    return True
