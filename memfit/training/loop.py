"""Runs the training loop."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from memfit.autoscale.device.memory import copies_in_background
from memfit.autoscale.plan import format_bytes
from memfit.config.base import Config
from memfit.data.geometry import shown
from memfit.data.loading import Batches, Loader
from memfit.data.order import Steps, seed_step
from memfit.files import WriteError
from memfit.task.base import Model
from memfit.task.checking import CheckedSet
from memfit.task.validation import Evaluation
from memfit.training import stopping
from memfit.training.devices import describe_device, loader_workers
from memfit.training.learner import Learner
from memfit.training.processes import Processes
from memfit.training.progress import Progress
from memfit.training.report import Report
from memfit.training.reporting import Reporter, conclusion, say, warn
from memfit.training.run_folder import RunFolder
from memfit.training.shared_pass import SharedPass
from memfit.training.stopping import Ending, Interruptions
from memfit.training.trackers import started


@dataclass(frozen=True)
class Run:
    config: Config
    """These are the keys of the stage that is trained."""
    folder: RunFolder
    device: torch.device
    processes: Processes
    stored: dict[str, Any]
    """This is the whole run's configuration in plain types. It is stored with the weights."""
    companions: dict[str, dict[str, Any]]
    """The `config`, `data` and `model` of a pipeline's other stages are stored too."""


class Trainer:
    def __init__(
        self, model: Model, data: CheckedSet[Any, Any], run: Run, checkpoint: dict[str, Any] | None
    ) -> None:
        self._model, self._data, self._run = model, data, run
        self._record = data.record()
        self._score_name = model.task.score_name
        self._learner = Learner(model.workload, run.device, run.config, run.processes)
        self._progress = Progress(**checkpoint["progress"]) if checkpoint else Progress()
        if checkpoint:
            self._learner.load_state_dict(checkpoint)
        self._training_set = model.task.samples(data)
        self._samples = len(self._training_set)
        self._last_step = run.config.train.total_steps(self._samples)
        self._validation = model.task.validation(data, "val", model, self._learner.predictor_for)
        workers = loader_workers(run.config.data.workers, run.device)
        self._loader = Loader(workers, copies_in_background(run.device), warn)
        self._interruptions = Interruptions(self._loader)
        self._outputs_are_finite = True
        self._report = Report(run.folder.path, "run_dir", model)
        self._evaluation: Evaluation | None = None

    def announce(self) -> None:
        """Describe the run and make both plans, so that what does not fit shows before step 1."""
        run, work = self._run, self._model.workload
        weights = sum(weight.numel() for weight in work.network.parameters())
        say(f"Device: {describe_device(run.device)}")
        say("\n  ".join([f"Data: {self._data.summary()}", *self._model.task.describe(self._data)]))
        if self._data.held_out:
            say(f"  memfit set the validation {self._data.noun}s aside; data.json lists them")
        say(f"Model: {type(work.network).__name__}, {weights:,} parameters")
        say(
            f"Recipe: {self._last_step:,} steps, batch {run.config.train.batch_size}, "
            f"crop {shown(work.crop)}, {run.config.train.precision}"
        )
        say(self._learner.prepare())
        self._validation_plan = self._validation.prepare()
        peak = self._validation_plan.peak_bytes
        say(f"Validation: {format_bytes(peak)} predicted for the largest image")

    def fit(self) -> dict[str, Any]:
        """Return what `summary.json` holds."""
        run, progress = self._run, self._progress
        run.folder.begin(run.stored, self._record)
        self._saved_at = time.monotonic()
        self._began_at = self._saved_at - progress.seconds
        size = run.config.train.batch_size
        order = Steps(self._samples, size, run.config.seed, run.processes.shard_of(size))
        load = Batches(self._training_set, order.keys)
        trackers = started(run.config.loggers, run.folder, run.stored, progress.step > 0)
        with (
            self._interruptions,
            closing(
                Reporter(run.folder, progress.step, self._last_step, trackers)
            ) as self._reporter,
            closing(self._loader.feed(load, range(progress.step, self._last_step))) as batches,
        ):
            try:
                while not (ending := self._between_steps()):
                    self._step(batches)
                if ending.kind != stopping.DIVERGED:
                    self._save("last.pt")
            except Exception as error:
                if progress.step:
                    with suppress(WriteError):
                        self._conclude(Ending(stopping.FAILED, str(error)))
                raise
            return self._conclude(ending)

    def _step(self, batches: Iterator[Any]) -> None:
        run, progress = self._run, self._progress
        try:
            batch = next(batches)
        except Exception:
            self._try_to_save("last.pt")  # Say, because a file has gone.
            raise
        rate = run.config.optim.rate(progress.step, self._last_step, progress.plateaus)
        seed_step(run.config.seed, progress.step, run.device)
        progress.stepped(*self._learner.step(batch, rate))
        for text in self._model.workload.notices():
            warn(text)
        self._reporter.step(progress.step, progress.loss, rate, self._learner.peak.bytes)

    def _between_steps(self) -> Ending | None:
        train, progress = self._run.config.train, self._progress
        step, in_a_row = progress.step, progress.skipped_in_a_row
        if in_a_row >= train.max_non_finite:
            return self._diverged(f"{in_a_row} steps in a row were not finite")
        due = step == self._last_step or train.validates_after(step, self._samples)
        if due and progress.validated_step < step:
            self._validate()
        if time.monotonic() - self._saved_at >= 60 * train.save_minutes:
            self._try_to_save("last.pt")
        if progress.validated_step == step > 0 and (ending := self._ending_after_validation()):
            return ending
        endings = self._run.processes.exchange("a reason to stop", self._interruptions.ending())
        return next(filter(None, endings), None)

    def _ending_after_validation(self) -> Ending | None:
        train, progress = self._run.config.train, self._progress
        if progress.step >= self._last_step:
            if not self._is_sound():
                return self._diverged("its last weights or outputs are not finite")
            return Ending(stopping.FINISHED, f"it took all {self._last_step:,} steps")
        waited = progress.validations_without_gain
        if train.patience and waited >= train.patience and progress.step >= train.min_steps:
            cause = f"{self._score_name} did not improve in {waited} validations"
            return (
                Ending(stopping.STOPPED_EARLY, cause) if self._is_sound() else self._diverged(cause)
            )
        return None

    def _diverged(self, cause: str) -> Ending:
        return Ending(stopping.DIVERGED, f"{cause}; try a lower optim.lr, or optim.clip_norm=1")

    def _validate(self) -> None:
        run, progress = self._run, self._progress
        over = SharedPass(self._loader, run.processes, self._interruptions.ending)
        try:
            with self._learner.averaged():
                evaluation = self._validation.run(over)
        except Exception:
            self._try_to_save("last.pt")
            raise
        if over.cut_short:  # A resumed run finds it still due.
            return
        self._evaluation, self._outputs_are_finite = evaluation, not evaluation.non_finite
        progress.validated(
            evaluation,
            run.config.train.min_delta,
            run.config.optim.patience,
            run.config.optim.cooldown,
        )
        is_best = progress.best_step == progress.step
        self._reporter.evaluation(progress.step, evaluation, self._score_name, is_best)
        names = ["best.pt", "last.pt"] if is_best else ["last.pt"]
        self._try_to_save(*names)

    def _is_sound(self) -> bool:
        """One skipped step may be one bad batch. After more, the weights are in doubt."""
        few_skipped = self._progress.skipped_in_a_row < min(2, max(1, self._progress.step))
        return few_skipped and self._outputs_are_finite and self._learner.is_finite()

    def _save(self, *names: str) -> None:
        """Save, but never replace a good checkpoint with a doubtful one."""
        self._saved_at = time.monotonic()
        self._progress.seconds = self._saved_at - self._began_at
        if self._is_sound():
            state = {"progress": asdict(self._progress), **self._learner.state_dict()}
            state |= {"config": self._run.stored, "data": self._record}
            state |= {"companions": self._run.companions}
            for name in names:
                self._run.folder.write_checkpoint(name, state)

    def _try_to_save(self, *names: str) -> None:
        try:
            self._save(*names)
        except WriteError as error:
            warn(f"{error} The earlier checkpoint is intact, and training goes on.")

    def _conclude(self, ending: Ending) -> dict[str, Any]:
        run, progress = self._run, self._progress
        best = {"step": progress.best_step, "score": progress.best_score}
        summary = {
            "ended": ending.kind,
            "reason": ending.reason,
            "steps": progress.step,
            "skipped_steps": progress.skipped_steps,
            "loss": progress.loss,
            "metrics": progress.metrics or {self._score_name: None},
            "best": best if progress.best_step else None,
            "plan": self._learner.plan.as_dict(),
            "peak_bytes": self._learner.peak.bytes,
            "device": str(run.device),
            "seconds": round(time.monotonic() - self._began_at, 1),
            "run_dir": str(run.folder.path),
        }
        self._reporter.hyperparameters(run.stored, self._score_name, progress.best_score)
        self._reporter.close(ending.kind)
        say("\n".join(filter(None, [progress.table, *conclusion(summary)])))
        summary = run.folder.write_json("summary.json", summary)
        if run.folder.writes and (self._evaluation or not self._report.page.exists()):
            self._write_report(ending)
        return summary

    def _write_report(self, ending: Ending) -> None:
        progress = self._progress
        subject = f"Training ended at step {progress.step:,}: {ending.kind}."
        if progress.best_step not in (None, progress.validated_step):
            subject += (
                f" Step {progress.best_step:,} was the best, with {progress.best_score:.4f}."
                " eval, predict and export use that one, and eval reports on it."
            )
        if self._evaluation:
            subject += f" The validation at step {progress.validated_step:,} gave"
        plans = {"Training": self._learner.plan, "Validation": self._validation_plan}
        try:
            self._report.write(subject, self._evaluation, progress, plans, self._learner.peak.bytes)
            say(f"The report is {self._report.page}")
        except WriteError as error:
            warn(error)
