"""The `train.*`, `memory.*` and `optim.*` keys."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memfit.autoscale.device.budget import Budget
from memfit.config.keys import (
    BELOW_ONE,
    FRACTION,
    RUNNING,
    UP_TO_ONE,
    Rule,
    Settings,
    at_least,
    key,
    one_of,
)
from memfit.errors import UserError, require_pattern

if TYPE_CHECKING:
    import torch

_STEPS = Rule("a number of steps from 1 up", lambda steps: type(steps) is int and steps >= 1)
_SWITCH = Rule("true or false", lambda value: isinstance(value, bool))
_BETAS = Rule(
    "two numbers from 0 to below 1", lambda pair: len(pair) == 2 and all(map(BELOW_ONE.holds, pair))
)


@dataclass
class TrainSettings(Settings):
    section = "train"
    batch_size: int = key(8, at_least(1))
    """Over all processes. One epoch runs on into the next, so every batch is full."""
    steps: int = key(2000, at_least(1))
    """The run's length."""
    epochs: int | None = key(None, at_least(1))
    """The run's length, in place of `train.steps`."""
    min_epoch_steps: int | None = key(None, at_least(1))
    """An epoch is then its whole batches, or this many steps if that is more."""
    val_every: Any = key(500, _STEPS.or_word("epoch"))
    """How often to validate. The last step is always validated."""
    precision: str = key("fp32", one_of("fp32", "bf16", "fp16", "fp64", "auto"), commands=RUNNING)
    """Under `bf16` and `fp16` the model runs in autocast."""
    patience: int | None = key(None, at_least(1))
    """Stop after this many validations without a gain."""
    min_delta: float = key(0.0, at_least(0, finite=False))
    """The least gain that counts, for plateaus too."""
    min_steps: int = key(0, at_least(0))
    """Do not stop early before this step."""
    max_non_finite: int = key(20, at_least(1))
    """This many skipped steps in a row end the run as diverged."""
    save_minutes: float = key(5.0, at_least(0, finite=False), may_change=True)
    """The time between checkpoints, beside those at validations."""

    def unused(self) -> set[str]:
        unused = set() if self.patience else {"min_steps"}
        return unused | {"steps"} if self.epochs else unused

    def _epoch_steps(self, samples: int) -> int:
        return max(self.min_epoch_steps or 0, samples // self.batch_size)

    def total_steps(self, samples: int) -> int:
        if self.epochs and self.min_epoch_steps:
            return self.epochs * self._epoch_steps(samples)
        return math.ceil(self.epochs * samples / self.batch_size) if self.epochs else self.steps

    def validates_after(self, step: int, samples: int) -> bool:
        if self.val_every == "epoch" and self.min_epoch_steps:
            return step % self._epoch_steps(samples) == 0
        if self.val_every == "epoch":
            return step * self.batch_size // samples > (step - 1) * self.batch_size // samples
        return bool(step % self.val_every == 0)

    @property
    def dtype(self) -> "torch.dtype":
        """Return the type of the weights and the inputs."""
        import torch

        return torch.float64 if self.precision == "fp64" else torch.float32


@dataclass
class MemorySettings(Settings):
    section = "memory"
    budget: Any = "auto"
    """The memory to stay in, such as `4GB`, `7.5GiB`, `80%` or `min`."""
    micro_batch: int | None = key(None, at_least(1))
    """Force this micro-batch. A budget or a micro-batch on the command line lifts a recipe's."""
    accumulation_steps: int | None = key(None, at_least(1))
    """Force this many micro-batches, in place of `memory.micro_batch`."""
    bands: int | None = key(None, at_least(1))
    """Force this many bands in each sample. 1 forbids them."""
    checkpointing: Any = key("auto", _SWITCH.or_word("auto"))
    """Force or forbid recompute."""
    offload: bool = True
    """Allow activations and weights to wait in host memory, or from a CPU in a scratch file."""
    exact: bool = True
    """`false` allows plain accumulation where code that runs eagerly does not fit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            Budget.parse(self.budget)
        except ValueError as error:
            raise UserError(f"memory.budget: {error}") from None
        if self.micro_batch and self.accumulation_steps:
            raise UserError(
                "memory.micro_batch and memory.accumulation_steps say the same thing. Set only one."
            )

    def options(self, train: TrainSettings) -> dict[str, Any]:
        """Return the autoscaler's keyword arguments."""
        options = dict(vars(self))
        if steps := options.pop("accumulation_steps"):
            options["micro_batch"] = -(-train.batch_size // steps)
        autocast = None if train.precision in ("fp32", "fp64") else train.precision
        return options | {"precision": autocast}


def _is_a_group(entry: Any) -> bool:
    if not (isinstance(entry, dict) and entry.keys() - {"lr_mult", "decay_mult"} == {"match"}):
        return False
    require_pattern(f"optim.groups: {entry['match']}", str(entry["match"]))
    factors = (value for name, value in entry.items() if name != "match")
    return all(isinstance(factor, int | float) and 0 <= factor < math.inf for factor in factors)


_GROUPS = Rule(
    "a list of entries such as {match: head, lr_mult: 10, decay_mult: 0}",
    lambda entries: all(map(_is_a_group, entries)),
)
_SCHEDULES = one_of("polynomial", "cosine", "constant", "step", "plateau")


@dataclass
class OptimSettings(Settings):
    section = "optim"
    name: str = key("adamw", one_of("sgd", "adam", "adamw"))
    """The optimiser."""
    lr: float = key(1e-3, at_least(0))
    """The highest learning rate."""
    weight_decay: float = key(0.0, at_least(0))
    """It applies to every parameter, unless the keys below say otherwise."""
    momentum: float = key(0.9, BELOW_ONE)
    """SGD's momentum."""
    nesterov: bool = False
    """Use Nesterov's form of that momentum."""
    betas: list[float] = key([0.9, 0.999], _BETAS)
    """Adam's decay rates."""
    eps: float = key(1e-8, at_least(0))
    """Adam's epsilon."""
    amsgrad: bool = False
    """Use Adam's AMSGrad variant."""
    clip_norm: float | None = key(None, Rule("above 0", lambda norm: norm > 0))
    """The gradient's largest norm."""
    _target_: str | None = None
    """Your own optimiser class. It gets `params`, `lr` and `weight_decay`, and is scheduled."""
    args: dict[str, Any] = key({})
    """That class's further arguments."""
    groups: list[Any] = key([], _GROUPS)
    """The first entry whose regular expression is found in a weight's name counts."""
    decay_norms_and_biases: bool = True
    """`false` spares every weight of one dimension."""
    layer_decay: float = key(1.0, UP_TO_ONE)
    """Each numbered block of the encoder gets this share of the rate of the one above it."""
    stages_by_number: bool = True
    """Under that decay, a numbered embedding goes with the stage of its number."""
    frozen: list[str] = key([])
    """Regular expressions. Those weights stay as they are, and so do their BatchNorm statistics."""
    ema_decay: float | None = key(None, BELOW_ONE)
    """A moving average of the weights is validated, stored as `model` and exported. The decay
    rises to this as (1 + n)/(10 + n). It lies on the host, outside the budget."""
    schedule: str = key("polynomial", _SCHEDULES)
    """How the rate falls."""
    warmup_steps: int = key(0, at_least(0))
    """The length of a linear rise before the schedule."""
    warmup_share: float | None = key(None, UP_TO_ONE)
    """The rise takes at most this share of the run. It becomes 0.1 if you change a recipe's length
    and not its warm-up."""
    hold: float = key(0.0, BELOW_ONE)
    """The share of the remaining steps at the full rate, before a polynomial or cosine fall."""
    min_lr: float = 0.0
    """Where the schedule ends."""
    power: float = key(0.9, at_least(0))
    """The exponent of `polynomial`."""
    milestones: list[int] = key([])
    """The steps at which `step` cuts the rate."""
    factor: float = key(0.5, FRACTION)
    """Each cut multiplies the rate by this."""
    patience: int = key(3, at_least(1))
    """`plateau` cuts it after this many validations without a gain."""
    cooldown: int = key(0, at_least(0))
    """So many validations after a cut do not count towards the next."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("nesterov", self.momentum or not self.nesterov, "false without momentum")
        self.require("min_lr", 0 <= self.min_lr <= self.lr, "from 0 to optim.lr")
        self.require("milestones", self.schedule != "step" or self.milestones, "a list of steps")
        self.require("args", self._target_ or not self.args, "empty unless optim._target_ is set")
        for pattern in self.frozen:
            require_pattern(f"optim.frozen: {pattern}", pattern)

    def unused(self) -> set[str]:
        is_ours = not self._target_
        used = {
            "name": is_ours,
            **dict.fromkeys(("momentum", "nesterov"), is_ours and self.name == "sgd"),
            **dict.fromkeys(("betas", "eps", "amsgrad"), is_ours and self.name != "sgd"),
            "min_lr": self.schedule != "constant",
            "hold": self.schedule in ("polynomial", "cosine"),
            "power": self.schedule == "polynomial",
            "milestones": self.schedule == "step",
            "factor": self.schedule in ("step", "plateau"),
            **dict.fromkeys(("patience", "cooldown"), self.schedule == "plateau"),
        }
        return {key for key, is_used in used.items() if not is_used}

    def rate(self, done: int, steps: int, plateaus: int = 0) -> float:
        """Return the rate for the update that follows `done` others."""
        warmup = min(self.warmup_steps, steps * (self.warmup_share or math.inf))
        if done < (warmup := math.floor(warmup)):
            return self.lr * (done + 1) / warmup
        passed = (done - warmup) / (steps - warmup)
        passed = max(0, passed - self.hold) / (1 - self.hold)
        span = self.lr - self.min_lr
        if self.schedule == "polynomial":
            return self.min_lr + span * math.pow(1 - passed, self.power)
        if self.schedule == "cosine":
            return self.min_lr + span * (1 + math.cos(math.pi * passed)) / 2
        cuts = {"plateau": plateaus, "step": sum(done >= step for step in self.milestones)}
        return max(self.min_lr, self.lr * self.factor ** cuts.get(self.schedule, 0))
