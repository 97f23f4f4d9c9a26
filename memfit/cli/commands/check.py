"""The `check` command."""

import io
from pathlib import Path
from typing import Any

from PIL import Image

from memfit.cli.schema import Config
from memfit.data.images import CONTACT_SHEET
from memfit.errors import UserError, first_of, listed
from memfit.task.checking import CheckedSet
from memfit.task.interface import Recipe, Workload
from memfit.training.reporting import say, warn
from memfit.training.run_folder import RunFolder

_MOST_WARNINGS = 20


def check(config: Config, run_dir: Path) -> dict[str, Any]:
    folder, recipe = RunFolder(run_dir), config.stage(config.stages()[-1]).recipe()
    try:
        data: CheckedSet[Any, Any] = recipe.check()
    except UserError as error:
        nothing = {"samples": 0, **config.empty_report(), "errors": [str(error)], "warnings": []}
        folder.write_json("check.json", nothing)
        raise
    if not data.errors:
        try:
            sheet = io.BytesIO()
            Image.fromarray(recipe.contact_sheet(data)).save(sheet, "PNG", compress_level=1)
        except UserError as error:
            data.errors.append(str(error))
        else:
            folder.write_bytes(CONTACT_SHEET, sheet.getvalue())
    report = data.report() | {"errors": data.errors, "warnings": data.warnings}
    report = folder.write_json("check.json", report)
    splits = ", ".join(f"{split['samples']} {name}" for name, split in report["splits"].items())
    sizes = [f"{count} of {size}" for size, count in report["sizes"].items()]
    say(f"Samples: {report['samples']} ({splits}), read as {report['layout']}")
    say(f"Sizes: {first_of(sizes, 4)}")
    say("\n".join([*data.overview(), f"The full report is in {run_dir}"]))
    require_sound(data, set())
    return report


def require_sound(data: CheckedSet[Any, Any], warned: set[str]) -> None:
    """Shows the warnings that are not among those already `warned` of."""
    warnings = [text for text in data.warnings if text not in warned]
    warned.update(warnings)
    for text in warnings[:_MOST_WARNINGS]:
        warn(text)
    if len(warnings) > _MOST_WARNINGS:
        warn(f"and {len(warnings) - _MOST_WARNINGS} more, which `memfit check` puts in check.json.")
    if data.errors:
        raise UserError(listed("The data has", data.errors))


def workload_without_data(recipe: Recipe) -> tuple[Workload, list[str]]:
    """And what had to be assumed. Data is read only if it is given and would settle that."""
    if assumption := recipe.assumed_facts():
        return recipe.workload(assumption[0]), assumption[1]
    data = recipe.check()
    require_sound(data, set(data.warnings))
    return recipe.workload(data.record()), []
