"""The commands that use a trained run: `eval`, `predict` and `export`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from memfit.autoscale.autoscaler import Autoscaler
from memfit.cli.commands.check import require_sound
from memfit.cli.schema import Config
from memfit.cli.stored import checkpoint_of, restored
from memfit.data.destinations import output_file
from memfit.data.feeding import Feeder
from memfit.errors import UserError, require
from memfit.pages.recipe import PageRecipe
from memfit.task.interface import Model, Predictors
from memfit.training.devices import choose_device, default_workers
from memfit.training.export import SUFFIXES, write_model
from memfit.training.pretrained import read_pretrained
from memfit.training.processes import Processes
from memfit.training.reporting import say, warn
from memfit.training.run_folder import RunFolder, read_checkpoint
from memfit.training.shared_pass import SharedPass


def _trained(config: Config, run_dir: Path, device: torch.device) -> tuple[Model, int]:
    """And the step that it is from."""
    if config.uses_weights_alone:
        given, recipe = read_pretrained(_path(config.weights, run_dir)), config.recipe()
        assert isinstance(recipe, PageRecipe)
        facts = recipe.facts_of(given)
        model = Model(recipe, facts, recipe.workload(facts))
        say(f"Weights: {recipe.start_from(given, model)[0]}")
        model.workload.model.to(device, config.train.dtype)
        return model, 0
    path = checkpoint_of(run_dir, config.checkpoint)
    checkpoint = read_checkpoint(path)
    step = checkpoint["progress"]["step"]
    say(f"Weights: step {step:,}, from {path}")
    return restored(checkpoint, device, config.train.dtype, config), step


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
    if config.input:
        config.read_from(config.input)
    model, step = _trained(config, run_dir, device)
    data = model.recipe.check(model.facts, foreign=bool(config.input) and not config.eval.split)
    require_sound(data, set())
    if not data.count(split):
        raise UserError(f"eval.split={split}: the set has no such split with labels. Try another.")

    validation = model.recipe.validation(data, split, model, _predictors(config, model))
    validation.prepare()
    workers = default_workers(device) if config.data.workers is None else config.data.workers
    evaluation = validation.run(SharedPass(Feeder(workers, False, warn), Processes()))
    say(f"{data.count(split)} samples\n{evaluation.table}")
    if evaluation.non_finite:
        warn(evaluation.non_finite)
    say(f"The scores are in {path}")
    result = {"step": step, "samples": data.count(split), "metrics": evaluation.metrics}
    return RunFolder(path.parent).write_json(path.name, result)


def predict(config: Config, run_dir: Path) -> None:
    if not config.input:
        raise UserError("input is not set. Add input=FILE or input=FOLDER.")
    source, output = _path(config.input, run_dir), _path(config.output, run_dir / "predictions")
    if not source.exists():
        raise UserError(f"input: {source} does not exist. Check the path.")
    model, _ = _trained(config, run_dir, choose_device(config.device, config.train.dtype))
    for notice in model.recipe.predict(model, source, output, _predictors(config, model)):
        say(notice)


def export(config: Config, run_dir: Path) -> None:
    output = _path(config.output, run_dir)
    main, _ = _trained(config, run_dir, torch.device("cpu"))
    own = list(main.recipe.exportable(main).own_formats)
    paths = [output]
    if output.is_dir() or not output.suffix:
        paths = [output / f"model{suffix}" for suffix in (".safetensors", *(own or [".onnx"]))]
    suffixes = [*SUFFIXES, *own]
    expected = f"a folder, or a file ending in one of {', '.join(suffixes)}"
    require(paths[0].suffix.lower() in suffixes, "output", config.output, expected)
    for name, model in {"": main, **main.companions}.items():
        for path in (path.with_stem(f"{path.stem}.{name}") if name else path for path in paths):
            say(f"Wrote {path}: {write_model(path, model)}")
    if advice := main.recipe.exportable(main).advice:
        say(advice)
