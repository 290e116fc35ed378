"""Reads small text files in whatever encoding an editor or a spreadsheet saved them."""

from __future__ import annotations

import codecs
from pathlib import Path

from hvdclip.errors import UserError

_MAX_BYTES = 64 << 20
_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: str | Path, what: str) -> str:
    """The file's text with `\\n` line ends. `what` names its role in a message."""
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > _MAX_BYTES:
        raise UserError(f"{what} {path} is over {_MAX_BYTES >> 20} MB. Is it the right file?")
    marked = [encoding for mark, encoding in _MARKS if raw.startswith(mark)]
    for encoding in marked or ["utf-8", "cp1252"]:
        try:
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise UserError(f"{what} {path} is not text in a known encoding. Save it as UTF-8.")
