"""Writes one file for each image of an input, and never over somebody's own."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from memfit.data.images import images_under
from memfit.data.text import folded
from memfit.errors import UserError, listed
from memfit.files import WriteError


def for_each_image(
    source: Path,
    output: Path,
    suffix: str,
    signature: bytes,
    write: Callable[[Path, Path], Iterator[str]],
) -> Iterator[str]:
    """Yields what the user should be told. Folders inside `source` are repeated inside `output`.

    Args:
        signature: It stands near the start of each file that `write` makes.
        write: It takes an image and its destination, and yields warnings.
    """
    pairs, errors = _destinations(source, output, suffix), []
    first: dict[str, Path] = {}
    for image, target in pairs.items():
        if target.exists() and not _starts_with(target, signature):
            errors.append(f"{target} exists, and memfit did not write it. Choose another output.")
        elif (twin := first.setdefault(folded(str(target)), image)) != image:
            errors.append(f"{twin} and {image} would both become {target}. Rename one.")
    if errors:
        raise UserError(listed("The output has", errors))
    for image, target in tqdm(pairs.items(), "Predicting", leave=False, delay=2):
        try:
            yield from (f"Warning: {text}" for text in write(image, target))
        except WriteError:
            raise
        except UserError as error:  # One bad file does not cost the others their results.
            errors.append(str(error))
    yield f"Wrote {len(pairs) - len(errors)} of {len(pairs)} files to {output}"
    if errors:
        raise UserError(listed("The input has", errors))


def _destinations(source: Path, output: Path, suffix: str) -> dict[Path, Path]:
    if source.is_file():
        return {
            source: output if output.suffix.lower() == suffix else output / (source.stem + suffix)
        }
    inside = output if output != source and output.is_relative_to(source) else output / "overlays"
    images = [image for image in images_under(source) if not image.is_relative_to(inside)]
    if not images:
        raise UserError(f"input: {source} holds no images. Check the path.")
    return {image: output / image.relative_to(source).with_suffix(suffix) for image in images}


def _starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return signature in file.read(4096)
