"""Keeps a run that was made elsewhere from running the code that it names.

`train` remembers a hash of what a recipe imports, with the arguments, in the user's own folder. A
stored run that names anything else needs `trust=true`.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from memfit.errors import UserError, first_of
from memfit.files import Record
from memfit.training.reporting import flattened

_LOADS_CODE = re.compile(r"\.args\.(.*[._])?(code|implementation|kernels|map|path|file)([._]|$)")
"""With such arguments, transformers and timm import modules or open files."""


def remember(*configs: Record) -> None:
    for config in filter(_named_code, configs):
        with suppress(OSError):  # The run then needs trust=true, as its error will say.
            (mark := _mark(config)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def require_trusted(checkpoint: Record, source: Path, trust: bool) -> None:
    if trust or checkpoint.get("made_here"):
        return
    if (named := _named_code(checkpoint["config"])) and not _mark(checkpoint["config"]).exists():
        raise UserError(
            f"{source} was not trained by this user here, and would run code that it names: "
            f"{first_of(named, 3)}. If you trust whoever made it, add trust=true"
        )
    for record in checkpoint.get("companions", {}).values():
        require_trusted(record, source, trust)


def _named_code(config: Record) -> list[str]:
    return [
        f"{key}={value}"
        for key, value in flattened(config)
        if (value and key.endswith("_target_")) or _LOADS_CODE.search(key) or "${" in str(value)
    ]


def _arguments(config: Record) -> Iterator[tuple[str, Any]]:
    return (item for item in flattened(config) if ".args." in item[0])


def _mark(config: Record) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    content = ascii([sorted(_named_code(config)), sorted(map(ascii, _arguments(config)))])
    return folder / "memfit" / "trusted" / hashlib.sha256(content.encode()).hexdigest()
