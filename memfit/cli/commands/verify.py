"""The `verify` command."""

from pathlib import Path

from memfit.cli.commands.check import workload_without_data
from memfit.cli.schema import Config
from memfit.errors import UserError
from memfit.training.devices import choose_device
from memfit.training.reporting import say
from memfit.training.verification import TOLERANCE, Verification


def verify(config: Config, run_dir: Path) -> None:
    for name in config.stages():
        _verify_stage(config.stage(name))


def _verify_stage(config: Config) -> None:
    workload, _ = workload_without_data(config.recipe())
    device = choose_device(config.device)
    trial = Verification(workload, device, config.train, config.optim, config.memory)
    name, (height, width) = type(workload.network).__name__, trial.crop
    say(f"{name} in float64, batch {trial.batch_size}, {height} × {width}")
    say(trial.plan)
    say("Relative difference from the plain step:")
    say(f"  step{'loss':>10}{'gradients':>12}{'buffers':>10}  plain accumulation's gradients")
    steps = []
    for number, found in enumerate(trial.steps(config.seed), 1):
        control = found.accumulated_gradients
        say(
            f"  {number:>4}{found.loss:>10.1e}{found.gradients:>12.1e}{found.buffers:>10.1e}  "
            + ("-" if control is None else f"{control:.1e}")
        )
        steps.append(found)
    if not all(found.are_rounding for found in steps):
        remedy = (
            "Some models compute in float32 whatever their weights are, which leaves about 1e-6. "
            "More than that is a fault of memfit's: please report it."
            if trial.plan.exact
            else "That is the price of memory.exact=false."
        )
        raise UserError(f"The steps differ by more than {TOLERANCE:.0e}. {remedy}")
    say(f"The planned step equals the plain one to {TOLERANCE:.0e}.")
