"""Reads text files as editors and spreadsheets save them, and within the limits."""

import json
import re
import shlex
import unicodedata
from pathlib import Path
from typing import Any

import ftfy
import yaml
from lxml import etree

from memfit.data import limits
from memfit.errors import UserError

_NOT_WESTERN = re.compile(
    r"[^\0-\x7f]{4}|(?<![^\0-@\[-`{-\x7f])[^\0-\x7f]{2,}(?![^\0-@\[-`{-\x7f])"
)
"""Western accents stand among plain letters. Other scripts, misread, make whole words of them."""


class _AsTyped(yaml.SafeLoader):
    """Leaves `no` and `010` as text, which YAML would make False and 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [rule for rule in rules if rule[0].endswith(("null", "merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_bytes(path: Path, most_bytes: int) -> bytes:
    try:
        size = path.stat().st_size
        limits.require_within(path, size, most_bytes, "bytes", "Split it, or check the path.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path.") from None


def read_text(path: Path, most_bytes: int = limits.TABLE_BYTES) -> str:
    """Read UTF-8, UTF-16 or Windows' Western encoding, and make all line ends newlines."""
    try:
        text, encoding = ftfy.guess_bytes(read_bytes(path, most_bytes))
        if encoding == "macroman":  # Its line ends alone have suggested that.
            text = text.encode(encoding).decode("sloppy-windows-1252")
        is_text = "\0" not in text and (encoding.startswith("utf") or not _NOT_WESTERN.search(text))
    except UnicodeDecodeError:
        is_text = False
    if not is_text:
        raise UserError(
            f"{path} is not text in a known encoding, and may be in GBK or the like. Save "
            f"it as UTF-8, as with: iconv -f GBK -t UTF-8 {shlex.quote(str(path))}"
        )
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    text = read_text(path, limits.JSON_BYTES)
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Export it again.") from None
    _require_shallow(path, content, len(text))
    return content


def yaml_text(path: Path) -> str:
    """Return the text without tabs in its indentation, where YAML forbids them."""
    lines = read_text(path, limits.SETTINGS_BYTES).split("\n")
    return "\n".join(re.sub(r"^\s+", lambda gap: gap[0].expandtabs(2), s.rstrip()) for s in lines)


def read_yaml(path: Path, as_typed: bool = False) -> Any:
    text = yaml_text(path)
    try:
        content = yaml.load(text, _AsTyped if as_typed else yaml.SafeLoader)
    except RecursionError:
        raise too_deep(path) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # Tags raise any.
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is not valid YAML ({cause}). Mend it.") from None
    _require_shallow(path, content, limits.SETTINGS_VALUES)
    return content


def read_xml(path: Path, most_bytes: int = limits.XML_BYTES) -> Any:
    """Return the root element, with entities, DTDs and the network off."""
    parser = etree.XMLParser(
        resolve_entities=False, no_network=True, load_dtd=False, huge_tree=False
    )
    try:
        return etree.fromstring(read_bytes(path, most_bytes), parser)
    except etree.XMLSyntaxError:  # An editor may have changed the encoding, or added a line.
        text = re.sub(r"^\s*<\?xml.*?\?>", "", read_text(path, most_bytes)).strip()
    try:
        return etree.fromstring(text, parser)
    except (etree.XMLSyntaxError, ValueError) as error:
        raise UserError(f"{path} is not well-formed XML ({error}). Export it again.") from None


def too_deep(subject: object) -> UserError:
    return UserError(f"{subject} is nested past the limit of {limits.NESTING} levels. Flatten it.")


def _require_shallow(path: Path, content: Any, most_values: int) -> None:
    """Through YAML's aliases a small file can hold any number of values."""
    level, values = [content], 0
    for _ in range(limits.NESTING + 1):
        inner = [item for item in level if isinstance(item, list | tuple | dict)]
        if not inner:
            return
        values += sum(map(len, inner))
        limits.require_within(path, values, most_values, "values", "Remove some.")
        members = (item.values() if isinstance(item, dict) else item for item in inner)
        level = [m for each in members for m in each if isinstance(m, list | tuple | dict)]
    raise too_deep(path)


def folded(name: str) -> str:
    """Return a text that is the same for names that Windows or macOS would take to be one."""
    return unicodedata.normalize("NFC", name).casefold()
