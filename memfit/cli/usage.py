"""Writes what `--help` prints. It loads neither torch nor Hydra."""

import json
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from memfit.config.base import Config, known_tasks
from memfit.config.keys import TRAINED, Key, default_of, keys_of
from memfit.models.settings import MODELS

COMMANDS = {
    "train": "Check the data, plan the step and train. With no conf=, a demo on generated scenes.",
    "check": "Read all the data, report every problem, and draw a contact sheet.",
    "plan": "Predict memory and time for memory.budget and for common GPUs. Needs no GPU or data.",
    "verify": "Show, in float64, that the planned step equals the plain one.",
    "eval": "Score a trained run on its validation set, or on another labelled one.",
    "predict": "Write a trained run's masks, poses or layouts for a file or a folder.",
    "export": "Write a trained run as ONNX and as safetensors.",
    "run": "Run somebody else's training command, unedited, inside a budget.",
}


def usage() -> str:
    commands = "".join(f"  {name:<9}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "Usage: memfit COMMAND [conf=RECIPE] key=value ...\n"
        f"       memfit run [--budget 6GB] -- COMMAND ...\n\n{commands}\n"
        "memfit COMMAND --help explains the keys."
    )


def usage_of(command: str) -> str:
    reads_a_run = command in TRAINED
    start = "run_dir=FOLDER" if reads_a_run else "[conf=RECIPE | conf=FILE.yaml]"
    blocks = [f"Usage: memfit {command} {start} key=value ...", COMMANDS[command]]
    groups = {f"Keys of {name or 'every task'}": keys for name, keys in keys_by_task()}
    if not reads_a_run:
        blocks.append(_listed("Recipes, for conf=", choices("conf").items()))
        blocks.append(_listed("Models, for model=", models().items()))
        groups |= {f"Keys of model={name}": model_keys(name) for name in MODELS}
    for title, keys in groups.items():
        rows = [(f"{k.name}={default(k)}", meaning(k)) for k in keys if k.is_taken_by(command)]
        blocks += [_listed(title, rows)] if rows else []
    blocks.append("--cfg job shows a recipe's values. -m runs a sweep (-m optim.lr=0.01,0.02).")
    return "\n\n".join(blocks) + "\n--hydra-help lists Hydra's other flags."


def _listed(title: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = (
        textwrap.fill(f"  {name:<31} {text.replace('`', '')}", 100, subsequent_indent=" " * 34)
        for name, text in rows
    )
    return "\n".join([f"{title}:", *lines])


def keys_by_task() -> Iterator[tuple[str, list[Key]]]:
    """Yield the keys of all tasks under no name, and then those in which each task differs."""
    shared = [key for key in keys_of(Config) if key.help]
    yield "", shared
    described = {(key.name, default(key), key.help) for key in shared}
    for name, schema in known_tasks().items():
        own = (key for key in keys_of(schema) if key.help)
        yield name, [key for key in own if (key.name, default(key), key.help) not in described]


def model_keys(name: str) -> list[Key]:
    return [key for key in keys_of(MODELS[name], "model.") if key.name != "model.name"]


def default(key: Key) -> str:
    """Return it as it would be typed, or nothing for a key that is unset."""
    value = default_of(key.field)
    if isinstance(value, float):
        return f"{value:.3g}"
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return "" if text in ("null", "[]", "{}") else text


def meaning(key: Key) -> str:
    rule = key.traits.rule
    return f"{key.help} It must be {rule.text}." if rule else key.help


def models() -> dict[str, str]:
    return {name: kind.__doc__ or "" for name, kind in MODELS.items()} | choices("model")


def choices(group: str) -> dict[str, str]:
    """Return the files of one of Hydra's groups, each with the comment that describes it."""
    described = {}
    for path in sorted((conf_folder() / group).glob("*.yaml")):
        head = path.read_text(encoding="utf-8").partition("defaults:")[0].splitlines()
        described[path.stem] = " ".join(line[2:] for line in head if "@package" not in line)
    return described


def conf_folder() -> Path:
    """It is inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def recipes() -> list[str]:
    return list(choices("conf"))
