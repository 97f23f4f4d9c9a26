"""Runs the commands that use a trained run: `eval`, `predict` and `export`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from memfit.autoscale.plan import Plan
from memfit.cli.commands.check import require_sound
from memfit.cli.loading import labeller_of, of_weights_alone, predictors_for
from memfit.cli.stored import checkpoint_of, restored
from memfit.config.base import Config
from memfit.data.destinations import output_file
from memfit.data.loading import Loader
from memfit.errors import UserError, require
from memfit.files import Record
from memfit.task.base import Model
from memfit.training.devices import choose_device, loader_workers
from memfit.training.export import SUFFIXES, write_model
from memfit.training.processes import Processes
from memfit.training.progress import Progress
from memfit.training.report import Report
from memfit.training.reporting import say, warn
from memfit.training.run_folder import RunFolder, read_checkpoint
from memfit.training.shared_pass import SharedPass


def _trained(config: Config, run_dir: Path, device: torch.device) -> tuple[Model, Progress, Record]:
    """Return the model, how far its run had come, and what that has stored of the data."""
    if config.uses_weights_alone:
        model, origin = of_weights_alone(config, _path(config.weights, run_dir), device)
        say(f"Weights: {origin}")
        return model, Progress(), model.metadata.plain() | {"held_out": None, "training_pixels": []}
    path = checkpoint_of(run_dir, config.checkpoint)
    checkpoint = read_checkpoint(path)
    progress = Progress(**checkpoint["progress"])
    say(f"Weights: step {progress.step:,}, from {path}")
    return restored(checkpoint, device, config.train.dtype, config), progress, checkpoint["data"]


def _path(given: str | None, default: Path) -> Path:
    return Path(given).expanduser().absolute() if given else default


def evaluate(config: Config, run_dir: Path) -> dict[str, Any]:
    device, split = choose_device(config.device, config.train.dtype), config.eval.split or "val"
    path = output_file(_path(config.output, run_dir), [".json"], "eval.json")
    if config.uses_weights_alone and not config.input:  # No page of the set is the model's own.
        config.input = config.data.root
    root = config.data.root
    is_own = not config.input or (root and _path(root, run_dir) == _path(config.input, run_dir))
    foreign = config.uses_weights_alone or not is_own
    if foreign and config.input:
        config.data.read_only(config.input)
    model, progress, record = _trained(config, run_dir, device)
    prefix = "" if path.name == "eval.json" else f"{path.stem}."
    report = Report(path.parent, "output", model, prefix)
    data = model.task.check(record, foreign=foreign and not config.eval.split)
    require_sound(data, set())
    if not data.count(split):
        raise UserError(f"eval.split={split}: the set has no such split with labels. Try another.")

    validation = model.task.validation(data, split, model, predictors_for(config, model))
    plans, peak = _of_training(run_dir)
    plans["Validation"] = validation.prepare()
    workers = loader_workers(config.data.workers, device)
    evaluation = validation.run(SharedPass(Loader(workers, False, warn), Processes()))
    say(f"{data.count(split)} samples\n{evaluation.table}")
    if evaluation.non_finite:
        warn(evaluation.non_finite)
    trained_on = set(record["training_pixels"])
    if seen := sum(entry.digest in trained_on for entry in data.split(split)):
        warn(f"The run was trained on {seen} of them, which flatters the scores.")
    weights = f"of step {progress.step:,}" if progress.step else f"in {config.weights}"
    report.write(f"The weights {weights} gave", evaluation, progress, plans, peak)
    say(f"The scores are in {path}, and the report is {report.page}")
    stored = config.stored()
    settings: Record = {key: stored[key] for key in ("weights", "validation") if key in stored}
    settings |= {"scale": config.data.scale, "precision": config.train.precision}
    scored = {"input": stored["data"]["root"], "split": split, "checkpoint": config.checkpoint}
    counts = {"step": progress.step, "samples": data.count(split), "training_samples": seen}
    result = scored | {"settings": settings} | counts | {"metrics": evaluation.metrics}
    return RunFolder(path.parent).write_json(path.name, result)


def _of_training(run_dir: Path) -> tuple[dict[str, Plan], int | None]:
    """Return the plan and the measured peak of a run that has ended."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((run_dir / "summary.json").read_bytes())
        return {"Training": Plan(**summary["plan"])}, summary["peak_bytes"]
    return {}, None


def predict(config: Config, run_dir: Path) -> None:
    if not config.input:
        raise UserError("input is not set. Add input=FILE or input=FOLDER.")
    source, output = _path(config.input, run_dir), _path(config.output, run_dir / "predictions")
    if not source.exists():
        raise UserError(f"input: {source} does not exist. Check the path.")
    model, *_ = _trained(config, run_dir, choose_device(config.device, config.train.dtype))
    for notice in model.task.predictions(labeller_of(config, model), source, output).run():
        say(notice)


def export(config: Config, run_dir: Path) -> None:
    output = _path(config.output, run_dir)
    main, *_ = _trained(config, run_dir, torch.device("cpu"))
    own = list(main.task.exportable(main).own_formats)
    paths = [output]
    if output.is_dir() or not output.suffix:
        paths = [output / f"model{suffix}" for suffix in (".safetensors", *(own or [".onnx"]))]
    suffixes = [*SUFFIXES, *own]
    expected = f"a folder, or a file ending in one of {', '.join(suffixes)}"
    require(paths[0].suffix.lower() in suffixes, "output", config.output, expected)
    for name, model in {"": main, **main.companions}.items():
        for path in (path.with_stem(f"{path.stem}.{name}") if name else path for path in paths):
            say(f"Wrote {path}: {write_model(path, model)}")
    if advice := main.task.exportable(main).advice:
        say(advice)
