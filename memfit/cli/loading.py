"""Makes a trained model into a function, for `memfit.load` and for the commands that use one."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from memfit.autoscale.autoscaler import Autoscaler
from memfit.cli.keys import require_effective, require_known
from memfit.cli.stored import checkpoint_of, over_stored, recipe_for_weights_alone, restored
from memfit.cli.trust import require_trusted
from memfit.config.base import Config
from memfit.config.upgrade import upgrade
from memfit.errors import UserError, existing_path
from memfit.files import Record
from memfit.task.base import Model, task_of
from memfit.task.workload import Predictors
from memfit.training.devices import choose_device
from memfit.training.export import RUN_KEY
from memfit.training.pretrained import read_pretrained
from memfit.training.run_folder import read_checkpoint


@dataclass(frozen=True)
class Loaded:
    """Call it on an array or a path."""

    task: str
    class_names: list[str]
    """For pose these are the nodes."""
    labeller: Callable[..., Any] = field(repr=False)

    def __call__(self, source: Any, **options: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            source = existing_path("input", os.fspath(source))
            if source.is_dir():
                raise UserError(f"input: {source} is a folder. Give one of its files at a time.")
        return self.labeller(source, **options)


def load(given: str | os.PathLike[str], keys: Mapping[str, Any]) -> Loaded:
    path, composed = existing_path("run", os.fspath(given)), OmegaConf.create({"resume": False})
    for key, value in keys.items():
        require_known(key)
        require_effective("predict", key)
        OmegaConf.update(composed, key, value)
    path = checkpoint_of(path, keys.get("checkpoint", "best")) if path.is_dir() else path
    if record := _record_in(path):
        require_trusted(record, path, keys.get("trust", False))
    config = over_stored(record["config"] if record else recipe_for_weights_alone(), composed, keys)
    device = choose_device(config.device, config.train.dtype)
    with torch.random.fork_rng(devices=[]):  # Building a network seeds and draws.
        if record:
            model = restored(record, device, config.train.dtype, config)
        else:
            model, _ = of_weights_alone(config, path, device)
    return Loaded(config.task, model.metadata.class_names, labeller_of(config, model))


def _record_in(path: Path) -> Record | None:
    """Return what a checkpoint holds, or None for another program's model."""
    if path.suffix.lower() != ".safetensors":
        return None if path.suffix.lower() == ".mlmodel" else read_checkpoint(path)
    given = read_pretrained(path)
    if "memfit_format" not in given.metadata:
        return None
    if RUN_KEY not in given.metadata:
        raise UserError(f"{path} does not hold its recipe. Export the run again, or load the run.")
    record = given.metadata[RUN_KEY]
    others = (path.with_stem(f"{path.stem}.{name}") for name in record["companions"])
    companions = dict(zip(record["companions"], map(_record_in, others), strict=True))
    return upgrade(record | {"model": given.tensors, "companions": companions}, path)


def of_weights_alone(config: Config, path: Path, device: torch.device) -> tuple[Model, str]:
    """Return another program's model, and a line on what was loaded."""
    given, task = read_pretrained(path), task_of(config)
    model = task.build(task.adapt_metadata(None, given))
    origin = task.start_from(given, model)[0]
    model.workload.model.to(device, config.train.dtype)
    return model, origin


def predictors_for(config: Config, model: Model) -> Predictors:
    def predictor(module: nn.Module, on_host: int | None = None) -> Autoscaler:
        options = config.memory.options(config.train)
        if on_host and options["budget"] == "auto" and next(module.parameters()).is_cpu:
            options["budget"] = on_host
        return Autoscaler(module, model.workload.loss_fn, **options)

    return predictor


def labeller_of(config: Config, model: Model) -> Callable[..., Any]:
    return model.task.labeller(model, predictors_for(config, model))
