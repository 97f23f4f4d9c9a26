"""Takes over each of a profile's settings, passes over it on purpose, or refuses it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from memfit.errors import UserError, listed

_STAGES = {
    "single_instance": "single",
    "centroid": "centroid",
    "centered_instance": "instance",
    "multi_instance": "bottomup",
    "bottomup": "bottomup",
}
AS_IN_SLEAP = {
    "pose.missing": "zero",
    "pose.peak_weight": 0.0,
    "optim.warmup_steps": 0,
    "optim.hold": 0.0,
    "optim.ema_decay": None,
}
"""A profile has no key for these, and memfit's recipes differ from SLEAP in them."""
_DIFFERENCE = (
    "Plateaus, early stopping and the best weights follow the validation score, not a loss."
)


def _leaves(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if str(key).endswith("part") else _as_meant(value)


def _as_meant(value: Any) -> Any:
    """Editors write 2 as 2.0 or as "2", and true as "true"."""
    if isinstance(value, str):
        with suppress(ValueError):
            meant = json.loads(value.lower())
            value = meant if isinstance(meant, int | float) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Profile:
    def __init__(self, file: Path, content: dict[str, Any]) -> None:
        self.file, self._content, self._given = file, content, dict(_leaves(content))
        self.stage = ""
        self.keys: dict[str, Any] = dict(AS_IN_SLEAP)
        self._taken: set[str] = set()
        self._sources: dict[str, str] = {}
        self._refusals: list[str] = []

    def get(self, name: str, default: Any = None) -> Any:
        self._taken.add(name)
        return self._given.get(name, default)

    def is_null(self, name: str) -> bool:
        """Say whether it, or a section round it, is turned off. One that is left out is not."""
        holder: Any = self._content
        for part in name.split("."):
            holder = holder and holder.get(part, {})
        return holder is None

    def set(self, key: str, value: Any, source: str) -> None:
        self.keys[key], self._sources[key] = value, source

    def copy(self, section: str, **pairs: tuple[str, Any]) -> None:
        """Take settings over. Each of SLEAP's names comes with our key and SLEAP's default."""
        for name, (key, default) in pairs.items():
            if (value := self.get(f"{section}.{name}", default)) is not None:
                self.set(key, value, f"{section}.{name}")

    def require(self, section: str, **only: Any) -> None:
        """memfit has just one value for each of these."""
        for name, value in only.items():
            if self.get(f"{section}.{name}", value) != value:
                self.refuse(f"{section}.{name}", f"Set it to {json.dumps(value)}.")

    def refuse(self, name: str, remedy: str) -> None:
        shown = f" is {self._given[name]!r}, which" if name in self._given else ""
        self._refusals.append(f"{self.file}: {name}{shown} memfit does not have. {remedy}")

    def pass_over(self, section: str, names: str = "") -> None:
        """Accept settings that do not change the result, or without names the whole section."""
        starts = [f"{section}.{name}".lstrip(".") for name in names.split()] or [section]
        prefixes = tuple(f"{start}." for start in starts)
        self._taken.update(name for name in self._given if f"{name}.".startswith(prefixes))

    def head(self, section: str, backbones: str) -> str:
        """Settle the stage, and return the section of its head."""
        for kinds, known in ((backbones, {"unet"}), (section, _STAGES.keys())):
            names = {
                n[len(kinds) + 1 :].split(".")[0] for n in self._given if n.startswith(f"{kinds}.")
            }
            if len(names) != 1 or not names <= known:
                raise UserError(
                    f"{self.file}: {kinds} is {' and '.join(sorted(names)) or 'empty'}, and memfit "
                    f"takes one of {', '.join(known)}. Choose such a profile."
                )
        (name,) = names
        self.stage = _STAGES[name]
        return f"{section}.{name}"

    def unet(self, section: str, filters: int, rate: float) -> None:
        self.copy(
            section,
            filters=("model.width", filters),
            filters_rate=("model.rate", rate),
            max_stride=("model.max_stride", 16),
        )
        self.require(section, stem_stride=None, middle_block=True, up_interpolate=True, stacks=1)
        self.require(section, kernel_size=3, convs_per_block=2)
        self.pass_over(section, "in_channels output_stride")  # The data and the heads decide.

    def maps(self, section: str, fields: str) -> None:
        self.copy(section, sigma=("pose.sigma", 5.0), output_stride=("pose.output_stride", 1))
        self.copy(section, anchor_part=("pose.anchor", None))
        self.require(section, loss_weight=1.0)
        self.pass_over(section, "part_names")
        if self.stage == "bottomup":
            self.copy(fields, sigma=("pose.paf_sigma", 15.0), output_stride=("pose.paf_stride", 1))
            self.copy(fields, loss_weight=("pose.paf_weight", 1.0), edges=("pose.edges", None))

    def colour(self, section: str) -> None:
        for name, word in (("ensure_rgb", "rgb"), ("ensure_grayscale", "grey")):
            if self.get(f"{section}.{name}"):
                self.set("data.colour", word, f"{section}.{name}")

    def length(self, epochs: tuple[str, int], fixed: str, least: str) -> None:
        count = self.get(*epochs)
        if steps := self.get(fixed):
            self.set("train.steps", count * steps, epochs[0])
            self.set("train.val_every", steps, fixed)
            self.get(least)
        else:
            self.set("train.epochs", count, epochs[0])
            self.set("train.min_epoch_steps", self.get(least, 200), least)
            self.keys["train.val_every"] = "epoch"

    def mining(self, section: str) -> None:
        if self.get(f"{section}.online_mining"):
            self.copy(
                section,
                loss_scale=("pose.hard_weight", 5.0),
                hard_to_easy_ratio=("pose.hard_ratio", 2.0),
                min_hard_keypoints=("pose.min_hard", 2),
                max_hard_keypoints=("pose.max_hard", None),
            )
        self.pass_over(section)

    def reach(self, key: str, low: tuple[str, float], high: tuple[str, float]) -> None:
        """Take over a range that memfit draws equally far each way."""
        if self.get(*low) != -self.get(*high):
            self.refuse(low[0], f"Make it the negative of {high[0]}.")
        self.set(key, self.get(*high), high[0])

    def step(self, source: str, **step: Any) -> None:
        self.set("augment.steps", [*self.keys.get("augment.steps", ()), step], source)

    def require_all_taken(self) -> None:
        """An unknown setting that is off, or empty, changes nothing."""
        for name, value in self._given.items():
            if name not in self._taken and value:
                self.refuse(name, "Turn it off, or remove it.")
        if self._refusals:
            raise UserError(listed("The profile has", self._refusals))

    def report(self) -> str:
        spelt = partial(json.dumps, separators=(",", ":"))
        lines = (
            f"  {self._sources.get(key, 'as in SLEAP')}: {key}={spelt(value)}"
            for key, value in self.keys.items()
        )
        return "\n".join(
            [f"{self.file.name}, for the {self.stage} model:", *lines, f"  {_DIFFERENCE}"]
        )
