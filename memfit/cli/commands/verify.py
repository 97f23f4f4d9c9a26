"""Runs the `verify` command."""

from pathlib import Path

import torch

from memfit.cli.commands.check import workload_without_data
from memfit.cli.schema import of_stage
from memfit.config.base import Config
from memfit.data.geometry import shown
from memfit.errors import UserError
from memfit.tables import table
from memfit.training.devices import choose_device
from memfit.training.reporting import say
from memfit.training.verification import TOLERANCE, Verification


def verify(config: Config, run_dir: Path) -> None:
    for name in config.stages():
        _verify_stage(of_stage(config, name))


def _verify_stage(config: Config) -> None:
    workload, _ = workload_without_data(config)
    device = choose_device(config.device, torch.float64)
    trial = Verification(workload, device, config)
    name = type(workload.network).__name__
    say(f"{name} in float64, batch {trial.batch_size}, {shown(trial.crop)}")
    say(trial.plan)
    steps = list(trial.steps(config.seed))
    rows = []
    for number, found in enumerate(steps, 1):
        differences = found.loss, found.gradients, found.buffers, found.accumulated_gradients
        rows.append([str(number), *("-" if d is None else f"{d:.1e}" for d in differences)])
    header = "step", "loss", "gradients", "buffers", "plain accumulation's gradients"
    say("Relative difference from the plain step:\n" + table(rows, ">>>><", header))
    if not all(found.are_rounding for found in steps):
        remedy = (
            "Some models compute in float32 whatever their weights are, which leaves about 1e-6. "
            "More than that is a fault of memfit's: please report it."
            if trial.plan.exact
            else "That is the price of memory.exact=false."
        )
        raise UserError(f"The steps differ by more than {TOLERANCE:.0e}. {remedy}")
    say(f"The planned step equals the plain one to {TOLERANCE:.0e}.")
