"""Runs the `train` command."""

from pathlib import Path
from typing import Any

import torch

from memfit.cli import trust
from memfit.cli.commands.check import require_sound
from memfit.cli.schema import of_stage
from memfit.cli.stored import require_replaceable, require_same_recipe, restored, stage_record
from memfit.config.base import Config
from memfit.errors import UserError
from memfit.task.base import Model, task_of
from memfit.training import stopping
from memfit.training.devices import choose_device
from memfit.training.loop import Run, Trainer
from memfit.training.pretrained import read_pretrained
from memfit.training.processes import Processes, join
from memfit.training.reporting import say
from memfit.training.run_folder import RunFolder, read_checkpoint
from memfit.training.trackers import require_installed


def train(config: Config, run_dir: Path) -> dict[str, Any]:
    device = choose_device(config.device, config.train.dtype)
    require_installed(config.loggers)
    processes = join(device)
    with processes.stopping_together():
        run_dir = processes.exchange("the folder", run_dir)[0]
        folder = RunFolder(run_dir, writes=processes.rank == 0)
        with folder.locked():
            if folder.writes and not folder.checkpoint():
                require_replaceable(folder, config)
            return _Pipeline(config, run_dir, device, processes).fit()


def _origin(config: Config) -> str:
    if source := config.model.origin():
        return f"pretrained, from {source}, with a new classifier"
    return (
        f"as {target} builds them" if (target := vars(config.model).get("_target_")) else "random"
    )


class _Pipeline:
    """The last stage to train has `run_dir` itself, and its checkpoints hold the others too."""

    def __init__(
        self, config: Config, run_dir: Path, device: torch.device, processes: Processes
    ) -> None:
        self._config, self._device, self._processes = config, device, processes
        self._run_dir = run_dir
        self._models: dict[str, Model] = {}
        self._records: dict[str, dict[str, Any]] = {}
        self._warned: set[str] = set()

    def fit(self) -> dict[str, Any]:
        config = self._config
        reused = config.reused_stages()
        for name, path in reused.items():
            self._records[name] = stage_record(Path(path).expanduser(), name, config.trust)
            self._models[name] = restored(self._records[name], self._device, config.train.dtype)
            say(f"Stage {name}: taken from {path}")
        trust.remember(config.stored(), *(record["config"] for record in self._records.values()))
        *earlier, last = (name for name in config.stages() if name not in reused)
        with self._folder().announcing(config.stored()):
            trainers = {name: self._trainer(name, name == last) for name in (*earlier, last)}
        summaries = {}
        for name in earlier:
            summary = summaries[name] = trainers.pop(name).fit()
            if summary["ended"] not in stopping.GOOD_ENDINGS:
                summary["reason"] = f"in the {name} stage, {summary['reason']}"
                return self._folder().write_json("summary.json", summary | {"best": None})
            own = (
                stage_record(self._run_dir / name, name, True) if self._processes.rank == 0 else {}
            )
            self._records[name] = self._processes.exchange("the best weights", own)[0]
            self._models[name].workload.load_weights(self._records[name]["model"])
        summary = trainers[last].fit()
        if not summaries:
            return summary
        peak = max(each["peak_bytes"] for each in (summary, *summaries.values()))
        return self._folder().write_json(
            "summary.json", summary | {"peak_bytes": peak, "earlier_stages": summaries}
        )

    def _folder(self, name: str = "") -> RunFolder:
        return RunFolder(self._run_dir / name, writes=self._processes.rank == 0)

    def _trainer(self, name: str, is_last: bool) -> Trainer:
        """Return a stage's trainer, with its data checked and its steps planned."""
        config, folder = of_stage(self._config, name), self._folder("" if is_last else name)
        if name:
            say(f"Stage {name}")
        # Only the first process writes, so on another machine the folder may not exist.
        own = self._checkpoint(folder) if folder.writes else None
        checkpoint = self._processes.exchange("the checkpoint", own)[0]
        pretrained = None
        if config.weights and not checkpoint:
            pretrained = read_pretrained(Path(config.weights).expanduser(), name)
        task, known = task_of(config), checkpoint and checkpoint["data"]
        data = task.check(known)
        require_sound(data, self._warned)
        if known and known["training_digest"] != data.record()["training_digest"]:
            raise UserError(
                "The training samples are not those that the run began with. Restore them, or "
                "start a new run from this one with weights=RUN_DIR."
            )
        if pretrained:
            data.metadata = task.adapt_metadata(data, pretrained)
        model = task.build(data.metadata, download=not (checkpoint or pretrained))
        if not checkpoint:
            data.metadata = model.metadata = task.normalised(data.metadata, pretrained)
            model.workload = task.workload(model.metadata, model.workload.network)
        if pretrained:
            say("Weights: " + "\n  ".join(task.start_from(pretrained, model)))
        elif not checkpoint:
            say(f"Weights: {_origin(config)}")
        model.companions = dict(self._models) if is_last else {}
        self._models[name] = model

        companions = self._records if is_last else {}
        run = Run(config, folder, self._device, self._processes, self._config.stored(), companions)
        trainer = Trainer(model, data, run, checkpoint)
        trainer.announce()
        return trainer

    def _checkpoint(self, folder: RunFolder) -> dict[str, Any] | None:
        if not self._config.resume:
            folder.require_unused()
            return None
        path = folder.checkpoint()
        if path is None:
            say(f"There is no checkpoint in {folder.path} yet, so it starts afresh.")
            return None
        checkpoint = read_checkpoint(path)
        require_same_recipe(self._config, checkpoint["config"], path)
        say(f"Resuming from step {checkpoint['progress']['step']:,}, in {path}")
        return checkpoint
