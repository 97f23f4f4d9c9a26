"""Runs the `check` command."""

import io
from pathlib import Path
from typing import Any

from PIL import Image

from memfit.cli.schema import of_stage
from memfit.config.base import Config
from memfit.data.images import CONTACT_SHEET
from memfit.errors import UserError, first_of, listed
from memfit.task.base import task_of
from memfit.task.checking import CheckedSet
from memfit.task.pictures import with_legend
from memfit.task.workload import Workload
from memfit.training.reporting import say, warn
from memfit.training.run_folder import RunFolder

_MOST_WARNINGS = 20


def check(config: Config, run_dir: Path) -> dict[str, Any]:
    folder, task = RunFolder(run_dir), task_of(of_stage(config, config.stages()[-1]))
    try:
        data: CheckedSet[Any, Any] = task.check()
    except UserError as error:
        nothing = {"samples": 0, **task.empty_report, "errors": [str(error)], "warnings": []}
        folder.write_json("check.json", nothing)
        raise
    if not data.errors:
        try:
            picture = with_legend(task.samples(data).contact_sheet(), task.legend(data.metadata))
            Image.fromarray(picture).save(sheet := io.BytesIO(), "PNG", compress_level=1)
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
    """Show the warnings that are not among those already `warned` of."""
    warnings = [text for text in data.warnings if text not in warned]
    warned.update(warnings)
    for text in warnings[:_MOST_WARNINGS]:
        warn(text)
    if len(warnings) > _MOST_WARNINGS:
        warn(f"and {len(warnings) - _MOST_WARNINGS} more, which `memfit check` puts in check.json.")
    if data.errors:
        raise UserError(listed("The data has", data.errors))


def workload_without_data(config: Config) -> tuple[Workload, list[str]]:
    """It also returns what had to be assumed. Data is read only if it would settle that."""
    task = task_of(config)
    if assumption := task.assumed_metadata():
        return task.build(assumption[0]).workload, assumption[1]
    data = task.check()
    require_sound(data, set(data.warnings))
    return task.build(data.metadata).workload, []
