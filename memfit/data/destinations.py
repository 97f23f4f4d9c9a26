"""Writes one file for each image of an input, and never over somebody's own."""

import gzip
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from memfit.bars import bar
from memfit.data.images import SUFFIXES, images_under
from memfit.data.text import folded
from memfit.errors import UserError, listed, pasteable
from memfit.files import WriteError

_SIGNATURE = re.compile(rb"Software\0memfit|memfit, format \d")
_FILE_SUFFIXES = SUFFIXES | {
    *(".json", ".geojson", ".xml", ".csv", ".tsv", ".txt", ".yaml", ".xlsx", ".pdf"),
    *(".slp", ".h5", ".nwb", ".npy", ".npz", ".mat", ".nii", ".gz", ".zip", ".mp4", ".avi"),
}
"""A name with any other dot in it, such as `masks.v2`, is a folder's."""


def for_each_image(
    source: Path,
    output: Path,
    suffixes: Sequence[str],
    write: Callable[[Path, Path], Iterator[str]],
) -> Iterator[str]:
    """Yields what the user should be told. Folders inside `source` are repeated inside `output`.

    Args:
        suffixes: Those that `write` knows. The first is for files that the user does not name.
        write: It takes an image and its destination, and yields warnings.
    """
    return write_each(_destinations(source, output, suffixes), output, write)


def write_each(
    pairs: dict[Path, Path], output: Path, write: Callable[[Path, Path], Iterator[str]]
) -> Iterator[str]:
    errors = []
    first: dict[str, Path] = {}
    for image, target in pairs.items():
        if is_somebodys(target):
            errors.append(f"{target} exists, and memfit did not write it. Choose another output.")
        elif (twin := first.setdefault(folded(str(target)), image)) != image:
            errors.append(f"{twin} and {image} would both become {target}. Rename one.")
    if errors:
        raise UserError(listed("The output has", errors))
    for image, target in bar(pairs.items(), "Predicting"):
        try:
            yield from (f"Warning: {text}" for text in write(image, target))
        except WriteError:
            raise
        except UserError as error:  # One bad file does not cost the others their results.
            errors.append(str(error))
    yield f"Wrote {len(pairs) - len(errors)} of {len(pairs)} files to {output}"
    if errors:
        raise UserError(listed("The input has", errors))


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


def _destinations(source: Path, output: Path, suffixes: Sequence[str]) -> dict[Path, Path]:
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
    """Whether a file is there that memfit did not write."""
    if not path.exists():
        return False
    with (
        (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file,
        suppress(OSError, EOFError),
    ):
        return not _SIGNATURE.search(file.read(1 << 20))
    return True
