"""Makes random changes to a training sample, drawn from that sample's own seed."""

import difflib
import inspect
import os
import random
from typing import Any

import numpy as np

from memfit.errors import UserError, require

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Else the import goes online.
import albumentations as A


def require_valid_steps(steps: list[Any], moving: bool) -> None:
    """Without `moving`, steps may change only the pixels' values."""
    for step in steps:
        _transform(step, ignore=0)
    for step in () if moving else _leaves(steps):
        if not isinstance(_transform(step, ignore=0), A.ImageOnlyTransform):
            raise UserError(
                f"augment.steps: {step['name']} may move what is labelled. Use the other augment.* "
                "keys for rotation, scale, shifts and flips."
            )


class Augmentation:
    """Applies the flips and the user's steps to a crop."""

    def __init__(self, steps: list[Any], flips: tuple[float, float], ignore: int) -> None:
        self._listed, self._ignore = steps, ignore
        mirrors = A.HorizontalFlip(flips[0]), A.VerticalFlip(flips[1])
        transforms = [*mirrors, *(_transform(step, ignore) for step in steps)]
        self._steps = A.Compose(transforms, additional_targets={"places": "mask"}, strict=True)

    def __call__(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        # The pipeline has its own generator, of which every loader worker gets the same copy.
        self._seed(rng)
        result = self._steps(image=image, mask=mask)
        return result["image"], result["mask"]

    def with_handedness(
        self, image: np.ndarray, mask: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Also say whether the result is a mirror image, which any of the steps may have made."""
        self._seed(rng)
        places = np.ascontiguousarray(np.indices(mask.shape, np.float32).transpose(1, 2, 0)) + 1
        result = self._steps(image=image, mask=mask, places=places)
        moved = np.where(result["places"] > 0, result["places"], np.nan)
        down, across = np.gradient(moved, axis=(0, 1))
        turning = down[..., 0] * across[..., 1] - down[..., 1] * across[..., 0]
        return result["image"], result["mask"], bool(np.nansum(np.sign(turning)) < 0)

    def _seed(self, rng: np.random.Generator) -> None:
        """Albumentations would give all steps one seed, and so apply them all or none."""
        for seed, step in enumerate(self._steps.transforms, int(rng.integers(2**32))):
            step.set_random_state(np.random.default_rng(seed), random.Random(seed))

    def try_on(self, image: np.ndarray, mask: np.ndarray) -> None:
        """Try each step with certainty, so that a rare one cannot fail hours into a run."""
        for step in _leaves(self._listed):
            where = f"augment.steps: {step['name']}"
            pipeline = A.Compose([_transform(step | {"p": 1.0}, self._ignore)], seed=0)
            for _ in range(4):
                try:
                    result = pipeline(image=image, mask=mask)
                except Exception as error:
                    raise UserError(f"{where} fails on a crop ({error}). Remove it.") from None
                new = result["image"]
                if (new.shape, new.dtype) != (image.shape, image.dtype) or new.min() < 0:
                    raise UserError(
                        f"{where} changes a crop's size or range. Remove it, and use data.crop, "
                        "augment.scale_range, data.mean and data.std for those."
                    )


def _spelt_out(step: Any) -> dict[str, Any]:
    step = {"name": step} if isinstance(step, str) else step
    named = isinstance(step, dict) and isinstance(step.get("name"), str)
    require(named, "augment.steps", step, "a list of entries such as {name: Rotate, limit: 15}")
    return dict(step)


def _leaves(steps: list[Any]) -> list[dict[str, Any]]:
    return [
        leaf
        for step in map(_spelt_out, steps)
        for leaf in (_leaves(step["transforms"]) if "transforms" in step else [step])
    ]


def _is_step(name: str) -> bool:
    kind = getattr(A, name, None)
    return inspect.isclass(kind) and issubclass(kind, A.BasicTransform | A.BaseCompose)


def _transform(step: Any, ignore: int) -> Any:
    arguments = _spelt_out(step)
    name = arguments.pop("name")
    if not _is_step(name):
        nearest = difflib.get_close_matches(name, [n for n in dir(A) if _is_step(n)], 1, 0.7)
        hint = f"Did you mean {nearest[0]}?" if nearest else "Its manual lists the transforms."
        raise UserError(f"augment.steps: albumentations has no {name}. {hint}")
    kind = getattr(A, name)
    parameters = inspect.signature(kind.__init__).parameters
    for key in arguments.keys() - parameters.keys():  # Albumentations would only warn.
        known = ", ".join(list(parameters)[1:])
        raise UserError(f"augment.steps: {name} has no argument {key}. It has {known}.")
    if "fill_mask" in parameters and parameters["fill_mask"].default == 0:
        arguments.setdefault("fill_mask", ignore)  # Else new borders would be labelled class 0.
    if "transforms" in arguments:
        arguments["transforms"] = [_transform(inner, ignore) for inner in arguments["transforms"]]
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        cause = " ".join(str(error).partition("For further")[0].split())
        raise UserError(f"augment.steps: {name} refuses its arguments ({cause}).") from None
