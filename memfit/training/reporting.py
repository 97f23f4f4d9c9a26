"""Reports a run on the screen, in TensorBoard, and in any other tracker."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from memfit.autoscale.device.torch_private import tree_flatten_with_path
from memfit.autoscale.plan import format_bytes
from memfit.progress_bars import progress_bar
from memfit.task.validation import Evaluation
from memfit.training import stopping
from memfit.training.processes import is_first
from memfit.training.run_folder import RunFolder


def say(text: object) -> None:
    """Print above the progress bar, also on a console that lacks some characters."""
    if is_first():
        encoding = sys.stdout.encoding or "utf-8"
        with suppress(OSError):  # A closed terminal or a full log is no reason to lose a run.
            tqdm.write(str(text).encode(encoding, "replace").decode(encoding), file=sys.stdout)
            sys.stdout.flush()


def warn(text: object) -> None:
    say(f"Warning: {text}")


def flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values by their dotted keys. A list is one value, and so is an empty mapping."""
    leaves: list[Any] = tree_flatten_with_path(tree, lambda x: not isinstance(x, dict) or not x)[0]
    for path, value in leaves if tree else ():
        yield prefix + ".".join(str(entry.key) for entry in path), value


def conclusion(summary: dict[str, Any]) -> Iterator[str]:
    plain, planned = (summary["plan"][key] for key in ("plain_peak_bytes", "peak_bytes"))
    if summary["peak_bytes"]:
        text = f"Memory: {format_bytes(summary['peak_bytes'])} measured."
        if plain > planned:
            saved, whole = format_bytes(plain - planned), format_bytes(plain)
            text += f" The plan saved about {saved} of the plain step's {whole}."
        yield text
    if summary["skipped_steps"]:
        yield f"Warning: {summary['skipped_steps']} non-finite steps were skipped."
    reason = summary["reason"].partition("\n")[0].rstrip(".")
    when = f"at step {summary['steps']:,}, after {summary['seconds']:.0f} s"
    yield f"Ended {when}: {summary['ended']} ({reason})."
    yield f"The run is in {summary['run_dir']}"
    if summary["ended"] in (stopping.INTERRUPTED, stopping.OUT_OF_HOST_MEMORY, stopping.FAILED):
        yield "To go on, run the same command with resume=true and the same run_dir."


class Reporter:
    def __init__(
        self, folder: RunFolder, done: int, steps: int, trackers: Iterable[Any] = ()
    ) -> None:
        self._trackers = list(trackers)
        self._board: SummaryWriter | None = None
        if folder.writes:  # Events past a resumed run's checkpoint are of steps that it lost.
            self._board = SummaryWriter(str(folder.path), purge_step=done + 1 if done else None)
        self._bar = progress_bar(
            None, "Training", steps, initial=done, unit="step", delay=0, disable=not folder.writes
        )

    def step(self, step: int, loss: float, rate: float, peak: int) -> None:
        self._scalars({"train/loss": loss, "train/lr": rate, "train/peak_bytes": peak}, step)
        shown = f"{loss:#.3g}" if math.isfinite(loss) else "skipped"
        self._bar.set_postfix_str(f"loss {shown}, memory {format_bytes(peak)}", refresh=False)
        self._bar.update()

    def evaluation(self, step: int, evaluation: Evaluation, name: str, best: bool) -> None:
        metrics = {
            f"val_{key.replace('.', '/', 1)}" if "." in key else f"val/{key}": value
            for key, value in flattened(evaluation.metrics)
            if isinstance(value, int | float)
        }
        self._scalars(metrics, step)
        for number, picture in enumerate(evaluation.pictures):
            self._log("add_image", f"val/overlay_{number}", picture, step, dataformats="HWC")
        self._log("flush")
        score = "none" if evaluation.score is None else f"{evaluation.score:.4f}"
        say(f"Step {step}: {name} {score}{' (best so far)' if best else ''}")
        if evaluation.non_finite:
            warn(evaluation.non_finite)

    def hyperparameters(self, config: dict[str, Any], name: str, score: float | None) -> None:
        settings = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in flattened(config)
        }
        scores = {} if score is None else {f"best/{name}": score}
        self._log("add_hparams", settings, scores, run_name=".")

    def close(self, ended: str = stopping.FAILED) -> None:
        self._bar.close()
        self._log("close")
        self._board = None
        self._track("close", ended)
        self._trackers = []

    def _scalars(self, values: dict[str, float], step: int) -> None:
        values = {tag: value for tag, value in values.items() if math.isfinite(value)}
        for tag, value in values.items():
            self._log("add_scalar", tag, value, step)
        self._track("log", values, step)

    def _track(self, method: str, *args: Any) -> None:
        for tracker in list(self._trackers):
            try:
                getattr(tracker, method)(*args)
            except Exception as error:  # A server that is down is no reason to lose a run.
                self._trackers.remove(tracker)
                warn(f"{type(tracker).__name__} failed ({error}), and gets nothing more.")
                with suppress(Exception):
                    tracker.close(stopping.FAILED)

    def _log(self, method: str, *args: Any, **kwargs: Any) -> None:
        if self._board:
            try:
                getattr(self._board, method)(*args, **kwargs)
            except OSError as error:
                self._board = None
                warn(f"TensorBoard's events cannot be written ({error.strerror}), and end here.")
