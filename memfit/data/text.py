"""Reads text files as editors and spreadsheets save them."""

import codecs
import json
import unicodedata
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from memfit.errors import UserError

_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
"""UnicodeDammit takes an empty result for a failure."""


def read_text(path: Path) -> str:
    """In UTF-8, UTF-16 or Windows' Western encoding, with any line ends made newlines."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if raw in _EMPTY:
        return ""
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
    text = decoded.unicode_markup or ""
    if decoded.contains_replacement_characters or "\0" in text:
        raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is not valid JSON (line {error.lineno}: {error.msg}). Export it again."
        ) from None


def folded(name: str) -> str:
    """The same for names that Windows or macOS would take to be one."""
    return unicodedata.normalize("NFC", name).casefold()
