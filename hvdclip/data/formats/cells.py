"""Turns the value of a table cell or a JSON field into a file, captions, labels or a score."""

from __future__ import annotations

import ast
import json
import math
import re
from typing import Any

from hvdclip.data.modalities.registry import modality_of
from hvdclip.data.sample import MAX_TEXT_LENGTH, BadSample

_TEXT_FIELDS = ("content", "caption", "text", "raw", "answer")
_TRUTH = {"true": 1.0, "false": 0.0}
# Flickr8k numbers an image's captions after its name.
_CAPTION_NUMBER = re.compile(r"(?<=\w)(\.\w{2,5})#\d+$")


def as_text(value: Any) -> str:
    """A caption is kept as typed, but for the white space round it."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict):
        return as_text(next((value[key] for key in _TEXT_FIELDS if key in value), None))
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    text = str(value).strip()
    if len(text) > MAX_TEXT_LENGTH:
        raise BadSample(
            f"a text has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}. Cut it."
        )
    # JSON can spell half of a surrogate pair, which tokenizers refuse.
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def embedded_in(value: Any) -> bytes | None:
    """The bytes of a file that the cell itself holds."""
    value = value.get("bytes") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else None


def path_in(value: Any) -> str:
    if isinstance(value, dict):
        return as_text(value.get("path"))
    path = "" if isinstance(value, bytes) else as_text(value)
    return _CAPTION_NUMBER.sub(r"\1", path) if "#" in path else path


def names_media(cell: str) -> bool:
    return len(cell) <= MAX_TEXT_LENGTH and modality_of(path_in(cell)) is not None


def as_list(value: Any) -> list[Any] | None:
    """A real list, or one that a CSV cell spells in JSON's or Python's way."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH:
        text = value.strip()
        if text.startswith("[") and text.endswith("]"):
            for parse in (json.loads, ast.literal_eval):
                try:
                    return parsed if isinstance(parsed := parse(text), list) else None
                except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    continue
    return None


def as_captions(value: Any) -> tuple[str, ...]:
    """The non-empty captions of a text, of a list of texts, or of MetaCLIP's [source, text]s."""
    items = as_list(value)
    if items is None or (isinstance(value, str) and not all(isinstance(x, str) for x in items)):
        items = [value]  # "[1]" is a caption.
    texts = (as_text(x[min(1, len(x) - 1)] if isinstance(x, list) else x) for x in items if x != [])
    return tuple(text for text in texts if text)


def as_labels(value: Any, separator: str | None = None) -> tuple[tuple[str, ...], bool]:
    """The distinct labels, and whether they were written as a list."""
    items = as_list(value)
    if items is None and separator and isinstance(value, str):
        items = list(value.split(separator))
    # A column of whole numbers comes back from pandas as 3.0 once it has a gap.
    names = (
        re.sub(r"^(\d+)\.0+$", r"\1", as_text(x)) for x in ([value] if items is None else items)
    )
    return tuple(
        dict.fromkeys(name.replace("\xa0", " ") for name in names if name)
    ), items is not None


def as_score(value: Any) -> float | None:
    """None unless it is a finite number. A decimal comma counts where it cannot mark thousands."""
    text = str(value).strip().lower().replace("\u2212", "-")
    if re.fullmatch(r"-?\d+,\d+", text) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    try:
        score = _TRUTH[text] if text in _TRUTH else float(text)
    except ValueError:
        return None
    return score if math.isfinite(score) else None
