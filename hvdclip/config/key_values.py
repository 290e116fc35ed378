"""Flags whose values are KEY=VALUE words."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hvdclip.errors import UserError

_WORDS = {"true": True, "false": False, "none": None, "null": None}


class KeyValue(NamedTuple):
    key: str
    value: Any
    """A Python literal, true, false or none; any other text stays a string."""
    text: str
    """The value as it was typed."""


def key_values(flag: str, words: Iterable[str], example: str) -> Iterator[KeyValue]:
    for word in words:
        key, _, text = (part.strip() for part in word.partition("="))
        key = key.replace("-", "_")
        if not key.isidentifier() or not text:
            raise UserError(f"{flag} has {word!r}. Write KEY=VALUE, as in {example}.")
        yield KeyValue(key, _value(text), text)


def regrouped(words: Sequence[str]) -> list[str]:
    """One word for each KEY=VALUE, however a shell has split or joined them."""
    return list(filter(None, re.split(r"\s+(?=[\w-]+\s*=)", " ".join(words).strip())))


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _WORDS.get(text.lower(), text)
