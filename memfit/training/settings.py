"""The `train.*` and `memory.*` keys."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from memfit.autoscale.device.budget import Budget
from memfit.errors import UserError, require, require_choice


@dataclass
class TrainSettings:
    batch_size: int = 8
    steps: int = 2000
    epochs: int | None = None
    min_epoch_steps: int | None = None
    val_every: Any = 500
    precision: str = "fp32"
    patience: int | None = None
    min_delta: float = 0.0
    min_steps: int = 0
    max_non_finite: int = 20
    save_minutes: float = 5.0

    def __post_init__(self) -> None:
        for key in (
            "batch_size",
            "steps",
            "epochs",
            "min_epoch_steps",
            "patience",
            "max_non_finite",
        ):
            value = getattr(self, key)
            require(value is None or value >= 1, f"train.{key}", value, "at least 1")
        for key in ("min_delta", "min_steps", "save_minutes"):
            require(getattr(self, key) >= 0, f"train.{key}", getattr(self, key), "0 or more")
        every = self.val_every
        valid = every == "epoch" or (type(every) is int and every >= 1)
        require(valid, "train.val_every", every, "a number of steps from 1 up, or epoch")
        require_choice("train.precision", self.precision, ("fp32", "bf16", "fp16", "fp64", "auto"))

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
    def dtype(self) -> torch.dtype:
        """Of the weights and the inputs."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    @property
    def autocast(self) -> str | None:
        return None if self.precision in ("fp32", "fp64") else self.precision


@dataclass
class MemorySettings:
    budget: Any = "auto"
    micro_batch: int | None = None
    accumulation_steps: int | None = None
    bands: int | None = None
    checkpointing: Any = "auto"
    offload: bool = True
    exact: bool = True

    def __post_init__(self) -> None:
        try:
            Budget.parse(self.budget)
        except ValueError as error:
            raise UserError(f"memory.budget: {error}") from None
        for key in ("micro_batch", "accumulation_steps", "bands"):
            value = getattr(self, key)
            require(value is None or value >= 1, f"memory.{key}", value, "at least 1")
        if self.micro_batch and self.accumulation_steps:
            raise UserError(
                "memory.micro_batch and memory.accumulation_steps say the same thing. Set only one."
            )
        known = self.checkpointing == "auto" or isinstance(self.checkpointing, bool)
        require(known, "memory.checkpointing", self.checkpointing, "auto, true or false")

    def options(self, train: TrainSettings) -> dict[str, Any]:
        """The autoscaler's keyword arguments."""
        steps = self.accumulation_steps
        return dict(
            budget=self.budget,
            micro_batch=-(-train.batch_size // steps) if steps else self.micro_batch,
            bands=self.bands,
            checkpointing=self.checkpointing,
            offload=self.offload,
            exact=self.exact,
            precision=train.autocast,
        )
