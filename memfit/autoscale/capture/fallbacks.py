"""What has been learnt about code that does not trace as a whole."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Untraceable:
    part: Literal["model", "loss"]
    reason: str


@dataclass(frozen=True)
class UnusedOutputs:
    """Those of the model's outputs that an untraced loss ignores."""

    indices: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Fallbacks:
    model: str | None = None
    """Why it cannot be traced, if it cannot."""
    loss: str | None = None
    unused: UnusedOutputs = UnusedOutputs()

    def after(self, finding: Untraceable | UnusedOutputs) -> "Fallbacks":
        if isinstance(finding, UnusedOutputs):
            return replace(self, unused=finding)
        if finding.part == "model":
            return replace(self, model=finding.reason)
        return replace(self, loss=finding.reason)
