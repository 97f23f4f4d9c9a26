"""Runs the loop of `predict`, in which one bad file does not cost the others their results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from memfit.data.destinations import is_somebodys
from memfit.data.text import folded
from memfit.errors import UserError, listed
from memfit.files import WriteError
from memfit.progress_bars import progress_bar

T = TypeVar("T")


@dataclass
class Predictions(Generic[T]):
    inputs: Sequence[T]
    take: Callable[[T], Iterable[str]]
    """It predicts one input, and yields any warnings."""
    finish: Callable[[int], Iterable[str]]
    """It gets the number of inputs that went well, and yields what has been written."""

    def run(self) -> Iterator[str]:
        """Yield what the user should be told, and at the end raise the inputs' errors."""
        errors = []
        for each in progress_bar(self.inputs, "Predicting", disable=len(self.inputs) == 1):
            try:
                yield from (f"Warning: {text}" for text in self.take(each))
            except WriteError:
                raise
            except UserError as error:
                errors.append(str(error))
        yield from self.finish(len(self.inputs) - len(errors))
        if errors:
            raise UserError(listed("The input has", errors))


def one_file_each(
    targets: dict[Path, Path], output: Path, write: Callable[[Path, Path], Iterable[str]]
) -> Predictions[Path]:
    """`targets` has each input's destination. A file that is somebody's own is never replaced."""
    errors = []
    first: dict[str, Path] = {}
    for source, target in targets.items():
        if is_somebodys(target):
            errors.append(f"{target} exists, and memfit did not write it. Choose another output.")
        elif (twin := first.setdefault(folded(str(target)), source)) != source:
            errors.append(f"{twin} and {source} would both become {target}. Rename one.")
    if errors:
        raise UserError(listed("The output has", errors))
    return Predictions(
        list(targets),
        lambda source: write(source, targets[source]),
        lambda count: [f"Wrote {count} of {len(targets)} files to {output}"],
    )
