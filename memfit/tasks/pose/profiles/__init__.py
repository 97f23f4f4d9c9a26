"""Reads SLEAP's training profiles as recipes."""

from pathlib import Path
from typing import Any

from memfit.errors import UserError, malformed_refused
from memfit.tasks.pose.profiles import sleap, sleap_nn
from memfit.tasks.pose.profiles.profile import AS_IN_SLEAP, Profile

_RECIPES = {"single": "pose_single", "bottomup": "pose_bottomup"}
_OF_BOTH_STAGES = (*AS_IN_SLEAP, "pose.anchor", "data.val", "data.colour", "seed")


def is_profile(content: Any) -> bool:
    return isinstance(content, dict) and bool({"optimization", "model_config"} & content.keys())


def recipe_of(files: dict[Path, Any]) -> dict[str, Any]:
    """Return the recipe of one profile, or of a top-down pair."""
    profiles = []
    for file, content in files.items():
        if not is_profile(content):
            raise UserError(f"conf: {file} is not a SLEAP training profile. Give a recipe as YAML.")
        with malformed_refused(file, "SLEAP"):
            profiles.append(Profile(file, content))
            (sleap if "optimization" in content else sleap_nn).translate(profiles[-1])
        profiles[-1].require_all_taken()
    stages = sorted(profile.stage for profile in profiles)
    if len(stages) > 1 and stages != ["centroid", "instance"]:
        raise UserError(
            f"conf: the profiles are for {' and '.join(stages)}. Give one, or a centroid's with a "
            "centred instance's."
        )
    keys = profiles[0].keys if stages[0] in _RECIPES else _staged(profiles)
    recipe: dict[str, Any] = {"defaults": [_RECIPES.get(stages[0], "pose_topdown"), "_self_"]}
    for key, value in keys.items():
        *sections, name = key.split(".")
        holder = recipe
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value
    return recipe | {"about": "\n".join(profile.report() for profile in profiles)}


def _staged(profiles: list[Profile]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for profile in profiles:
        for key, value in profile.keys.items():
            alike = [other.keys.get(key) == value for other in profiles]
            if key.startswith(_OF_BOTH_STAGES) and keys.setdefault(key, value) != value:
                raise UserError(
                    f"conf: the profiles give {key} as {keys[key]} and {value}. Make them agree."
                )
            if not key.startswith(_OF_BOTH_STAGES):
                is_shared = alike == [True, True] and key.startswith(("optim", "train", "augment"))
                keys[key if is_shared else f"{profile.stage}.{key}"] = value
    return keys
