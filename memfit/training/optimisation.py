"""Optimisers and rate schedules: the `optim.*` keys."""

import math
from dataclasses import dataclass, field

import torch
from torch import nn

from memfit.errors import require, require_choice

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

    schedule: str = "polynomial"
    warmup_steps: int = 0
    min_lr: float = 0.0
    power: float = 0.9
    milestones: list[int] = field(default_factory=list)
    factor: float = 0.5
    patience: int = 3

    def __post_init__(self) -> None:
        require_choice("optim.name", self.name, ("sgd", "adam", "adamw"))
        require_choice("optim.schedule", self.schedule, _SCHEDULES)
        betas = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        rules = {
            **{
                key: (0 <= getattr(self, key) < math.inf, "0 or more")
                for key in ("lr", "weight_decay", "eps", "power", "warmup_steps")
            },
            "momentum": (0 <= self.momentum < 1, "from 0 to below 1"),
            "nesterov": (self.momentum > 0 or not self.nesterov, "false without momentum"),
            "betas": (betas, "two numbers from 0 to below 1"),
            "clip_norm": (self.clip_norm is None or self.clip_norm > 0, "above 0"),
            "min_lr": (0 <= self.min_lr <= self.lr, "from 0 to optim.lr"),
            "milestones": (self.schedule != "step" or bool(self.milestones), "a list of steps"),
            "factor": (0 < self.factor < 1, "above 0 and below 1"),
            "patience": (self.patience >= 1, "at least 1"),
        }
        for key, (holds, expected) in rules.items():
            require(holds, f"optim.{key}", getattr(self, key), expected)

    def unused(self) -> set[str]:
        used = {
            **dict.fromkeys(("momentum", "nesterov"), self.name == "sgd"),
            **dict.fromkeys(("betas", "eps", "amsgrad"), self.name != "sgd"),
            "min_lr": self.schedule != "constant",
            "power": self.schedule == "polynomial",
            "milestones": self.schedule == "step",
            "factor": self.schedule in ("step", "plateau"),
            "patience": self.schedule == "plateau",
        }
        return {key for key, is_used in used.items() if not is_used}

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if self.name == "sgd":
            return torch.optim.SGD(
                weights, self.lr, self.momentum, 0, self.weight_decay, self.nesterov
            )
        adam = torch.optim.AdamW if self.name == "adamw" else torch.optim.Adam
        first, second = self.betas
        return adam(weights, self.lr, (first, second), self.eps, self.weight_decay, self.amsgrad)

    def rate(self, done: int, steps: int, plateaus: int = 0) -> float:
        """For the update that follows `done` others."""
        if done < self.warmup_steps:
            return self.lr * (done + 1) / self.warmup_steps
        passed = (done - self.warmup_steps) / (steps - self.warmup_steps)
        span = self.lr - self.min_lr
        if self.schedule == "polynomial":
            return self.min_lr + span * math.pow(1 - passed, self.power)
        if self.schedule == "cosine":
            return self.min_lr + span * (1 + math.cos(math.pi * passed)) / 2
        cuts = {"plateau": plateaus, "step": sum(done >= step for step in self.milestones)}
        return max(self.min_lr, self.lr * self.factor ** cuts.get(self.schedule, 0))
