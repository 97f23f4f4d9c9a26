"""Runs the commands that use a trained run: `eval`, `predict` and `export`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from memfit.autoscale.autoscaler import Autoscaler
from memfit.cli.commands.check import require_sound
from memfit.cli.stored import checkpoint_of, restored
from memfit.config.base import Config
from memfit.data.destinations import output_file
from memfit.data.loading import Loader
from memfit.errors import UserError, require
from memfit.files import Record
from memfit.task.base import Model, task_of
from memfit.task.workload import Predictors
from memfit.training.devices import choose_device, loader_workers
from memfit.training.export import SUFFIXES, write_model
from memfit.training.pretrained import read_pretrained
from memfit.training.processes import Processes
from memfit.training.reporting import say, warn
from memfit.training.run_folder import RunFolder, read_checkpoint
from memfit.training.shared_pass import SharedPass


def _trained(config: Config, run_dir: Path, device: torch.device) -> tuple[Model, int, Record]:
    """Return the model, the step that it is from, and what its run has stored of the data."""
    if config.uses_weights_alone:
        given, task = read_pretrained(_path(config.weights, run_dir)), task_of(config)
        model = task.build(task.adapt_metadata(None, given))
        say(f"Weights: {task.start_from(given, model)[0]}")
        model.workload.model.to(device, config.train.dtype)
        return model, 0, model.metadata.plain() | {"held_out": None, "training_pixels": []}
    path = checkpoint_of(run_dir, config.checkpoint)
    checkpoint = read_checkpoint(path)
    step = checkpoint["progress"]["step"]
    say(f"Weights: step {step:,}, from {path}")
    return restored(checkpoint, device, config.train.dtype, config), step, checkpoint["data"]


def _predictors(config: Config, model: Model) -> Predictors:
    def predictor(module: nn.Module, on_host: int | None = None) -> Autoscaler:
        options = config.memory.options(config.train)
        if on_host and options["budget"] == "auto" and next(module.parameters()).is_cpu:
            options["budget"] = on_host
        return Autoscaler(module, model.workload.loss_fn, **options)

    return predictor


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
    model, step, record = _trained(config, run_dir, device)
    data = model.task.check(record, foreign=foreign and not config.eval.split)
    require_sound(data, set())
    if not data.count(split):
        raise UserError(f"eval.split={split}: the set has no such split with labels. Try another.")

    validation = model.task.validation(data, split, model, _predictors(config, model))
    validation.prepare()
    workers = loader_workers(config.data.workers, device)
    evaluation = validation.run(SharedPass(Loader(workers, False, warn), Processes()))
    say(f"{data.count(split)} samples\n{evaluation.table}")
    if evaluation.non_finite:
        warn(evaluation.non_finite)
    trained_on = set(record["training_pixels"])
    if seen := sum(entry.digest in trained_on for entry in data.split(split)):
        warn(f"The run was trained on {seen} of them, which flatters the scores.")
    say(f"The scores are in {path}")
    stored = config.stored()
    settings: Record = {key: stored[key] for key in ("weights", "validation") if key in stored}
    settings |= {"scale": config.data.scale, "precision": config.train.precision}
    scored = {"input": stored["data"]["root"], "split": split, "checkpoint": config.checkpoint}
    counts = {"step": step, "samples": data.count(split), "training_samples": seen}
    result = scored | {"settings": settings} | counts | {"metrics": evaluation.metrics}
    return RunFolder(path.parent).write_json(path.name, result)


def predict(config: Config, run_dir: Path) -> None:
    if not config.input:
        raise UserError("input is not set. Add input=FILE or input=FOLDER.")
    source, output = _path(config.input, run_dir), _path(config.output, run_dir / "predictions")
    if not source.exists():
        raise UserError(f"input: {source} does not exist. Check the path.")
    model, *_ = _trained(config, run_dir, choose_device(config.device, config.train.dtype))
    for notice in model.task.predictions(model, source, output, _predictors(config, model)).run():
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
