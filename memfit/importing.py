"""Imports the user's own classes, named by `_target_`, and libraries that come with an extra."""

import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from memfit.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module} ({error}). In memfit's folder, run: "
            f'pip install ".[{extra}]"'
        ) from None


def import_target(section: str, target: str) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:  # `python -m memfit` has it there, and plain `memfit` does not.
        sys.path.append(os.getcwd())
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"{section}._target_={target} cannot be imported ({error}). Give it as module.Name, "
            "with the module in the current folder or installed."
        ) from None
    if not callable(found):
        raise UserError(f"{section}._target_={target} is not a class or function. Name one.")
    return found


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def call_target(
    section: str, function: Callable[..., Any], args: dict[str, Any], offered: dict[str, Any]
) -> Any:
    """Call it with the user's `args`, and those `offered` ones that it has a parameter for."""
    arguments = {name: value for name, value in offered.items() if takes(function, name)} | args
    signature = inspect.signature(function)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"{section}.args do not fit {function.__name__}{signature}: {error}. Set each as "
            f"{section}.args.NAME=VALUE."
        ) from None
    return function(**arguments)
