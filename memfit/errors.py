"""Defines the error for a fault that the user can mend."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(ValueError):
    """Names the file or key, the cause and the remedy. The command line shows no traceback."""


def require(condition: object, key: str, value: object, expected: str) -> None:
    if not condition:
        raise UserError(f"{key}={value} is not valid. It must be {expected}.")


def require_choice(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, key, value, f"one of {', '.join(choices)}")


def require_pattern(subject: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"{subject} is not a regular expression ({error}).") from None


def existing_path(key: str, given: str, remedy: str = "Check the path.") -> Path:
    """Return the path made absolute, without following its links."""
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not path.exists():
        raise UserError(f"{key}: {path} does not exist. {remedy}")
    return path


@contextmanager
def malformed_refused(file: object, kind: str) -> Iterator[None]:
    """Report the errors of code that walks a parsed file as faults of that file."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is not in {kind}'s format ({cause}). Export it again.") from None


def pasteable(key: str, value: object) -> str:
    """Return an override as a shell takes it."""
    return shlex.quote(f"{key}={value}")


def listed(subject: str, problems: list[str], most: int = 20) -> str:
    if len(problems) == 1:
        return problems[0]
    lines = [f"{subject} {len(problems)} problems:", *problems[:most]]
    if len(problems) > most:
        lines.append(f"and {len(problems) - most} more")
    return "\n  ".join(lines)


def first_of(items: Iterable[object], most: int = 8) -> str:
    """List the first items on one line, with a count of those left out."""
    texts = list(map(str, items))
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most} more" if len(texts) > most else shown
