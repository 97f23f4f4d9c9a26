"""Optimisers and rate schedules: the `optim.*` keys."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from memfit.errors import require, require_choice, require_pattern
from memfit.importing import call_target, import_target, takes
from memfit.training.groups import Rule, freeze, multipliers

_SCHEDULES = ("polynomial", "cosine", "constant", "step", "plateau")


@dataclass
class OptimSettings:
    name: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.0
    momentum: float = 0.9
    nesterov: bool = False
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    amsgrad: bool = False
    clip_norm: float | None = None
    _target_: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    groups: list[Any] = field(default_factory=list)
    decay_norms_and_biases: bool = True
    layer_decay: float = 1.0
    frozen: list[str] = field(default_factory=list)
    ema_decay: float | None = None

    schedule: str = "polynomial"
    warmup_steps: int = 0
    hold: float = 0.0
    min_lr: float = 0.0
    power: float = 0.9
    milestones: list[int] = field(default_factory=list)
    factor: float = 0.5
    patience: int = 3
    cooldown: int = 0

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, ("sgd", "adam", "adamw"))
        require_choice("optim.schedule", self.schedule, _SCHEDULES)
        betas = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        rules = {
            **{
                key: (0 <= getattr(self, key) < math.inf, "0 or more")
                for key in ("lr", "weight_decay", "eps", "power", "warmup_steps", "cooldown")
            },
            "momentum": (0 <= self.momentum < 1, "from 0 to below 1"),
            "nesterov": (self.momentum > 0 or not self.nesterov, "false without momentum"),
            "betas": (betas, "two numbers from 0 to below 1"),
            "clip_norm": (self.clip_norm is None or self.clip_norm > 0, "above 0"),
            "hold": (0 <= self.hold < 1, "a share from 0 to below 1"),
            "min_lr": (0 <= self.min_lr <= self.lr, "from 0 to optim.lr"),
            "milestones": (self.schedule != "step" or bool(self.milestones), "a list of steps"),
            "factor": (0 < self.factor < 1, "above 0 and below 1"),
            "patience": (self.patience >= 1, "at least 1"),
            "args": (bool(self._target_) or not self.args, "empty unless optim._target_ is set"),
            "layer_decay": (0 < self.layer_decay <= 1, "above 0, and at most 1"),
            "ema_decay": (0 <= (self.ema_decay or 0) < 1, "from 0 to below 1"),
        }
        for key, (holds, expected) in rules.items():
            require(holds, f"optim.{key}", getattr(self, key), expected)
        for entry in self.groups:
            Rule.of(entry)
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

    def build(self, network: nn.Module) -> torch.optim.Optimizer:
        """Also freezes what is to be frozen. A group's `lr_mult` is its share of the rate."""
        if self.frozen:
            freeze(network, self.frozen)
        rules = list(map(Rule.of, self.groups))
        groups = multipliers(network, rules, self.layer_decay, self.decay_norms_and_biases)
        weights = [
            dict(
                params=own, lr=self.lr * rate, lr_mult=rate, weight_decay=self.weight_decay * decay
            )
            for (rate, decay), own in groups.items()
        ]
        if self._target_:
            return self._own(self._target_, weights)
        if self.name == "sgd":
            return torch.optim.SGD(
                weights, self.lr, self.momentum, 0, self.weight_decay, self.nesterov
            )
        adam = torch.optim.AdamW if self.name == "adamw" else torch.optim.Adam
        first, second = self.betas
        return adam(weights, self.lr, (first, second), self.eps, self.weight_decay, self.amsgrad)

    def _own(self, target: str, weights: list[dict[str, Any]]) -> torch.optim.Optimizer:
        kind = import_target("optim", target)
        for key in ("lr", "weight_decay"):
            require(
                key not in self.args, "optim.args", self.args, f"without {key}: set optim.{key}"
            )
        decays = takes(kind, "weight_decay") or not self.weight_decay
        require(decays, "optim.weight_decay", self.weight_decay, f"0, as {target} has no decay")
        offered = dict(params=weights, lr=self.lr, weight_decay=self.weight_decay)
        optimizer = call_target("optim", kind, self.args, offered)
        expected = "an optimiser whose step needs no closure"
        require(isinstance(optimizer, torch.optim.Optimizer), "optim._target_", target, expected)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        require(not closure or closure.default is None, "optim._target_", target, expected)
        assert isinstance(optimizer, torch.optim.Optimizer)
        return optimizer

    def rate(self, done: int, steps: int, plateaus: int = 0) -> float:
        """For the update that follows `done` others."""
        if done < self.warmup_steps:
            return self.lr * (done + 1) / self.warmup_steps
        passed = (done - self.warmup_steps) / (steps - self.warmup_steps)
        passed = max(0, passed - self.hold) / (1 - self.hold)
        span = self.lr - self.min_lr
        if self.schedule == "polynomial":
            return self.min_lr + span * math.pow(1 - passed, self.power)
        if self.schedule == "cosine":
            return self.min_lr + span * (1 + math.cos(math.pi * passed)) / 2
        cuts = {"plateau": plateaus, "step": sum(done >= step for step in self.milestones)}
        return max(self.min_lr, self.lr * self.factor ** cuts.get(self.schedule, 0))
