"""Writes CSV in which no text can become a formula."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """In UTF-8. A text that begins like a formula gets an apostrophe, and None is empty."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _as_text(cell: object) -> object:
    is_risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_risky else cell
