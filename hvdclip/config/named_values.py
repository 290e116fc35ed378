"""Flags that take several values as NAME=VALUE, beside at most one value without a name."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

UNNAMED = ""

# Without a slash, which sets a name apart from its metrics.
_NAME = re.compile(r"\w[\w.-]{0,63}")
# What precedes the first = of a URL, of a pattern or of a deeper path has one of these marks.
_NAMED = re.compile(r"([^=/:*?\[{]*)=(.*)", re.DOTALL)


def split_name(word: str) -> tuple[str | None, str]:
    """The name is None for a word that has none, such as the path `split=val/*.parquet`."""
    found = _NAMED.fullmatch(word)
    return (found[1], found[2]) if found and not _begins_a_path(word) else (None, word)


def read_named(value: Any, convert: Callable[[Any], str]) -> str | dict[str, str] | None:
    """From a word, a mapping, or a list of either. A lone value without a name stays a text.

    Raises ValueError with what was expected.
    """
    values: dict[str, str] = {}
    for name, given in _entries(value):
        if name in values:
            raise ValueError(
                f"another name for each value, and {name} is there twice. Rename or drop one"
                if name
                else "a name for each of several values. Write NAME=PATH for each, and quote a "
                "path that holds spaces"
            )
        values[name] = "" if given is None else convert(given)
        if name and not values[name].strip():
            raise ValueError(
                f"a path for {name}. If a shell variable gives it, check that it is set"
            )
    return values if values.keys() - {UNNAMED} else values.get(UNNAMED)


def by_name(value: str | Mapping[str, str] | None) -> dict[str, str]:
    """What `read_named` gave, with any value that has no name under `UNNAMED`."""
    values = value if isinstance(value, Mapping) else {UNNAMED: value}
    return {name: x for name, x in values.items() if x}


def value_for(name: str, value: str | Mapping[str, str] | None) -> str | None:
    """That of this name, or else the one without a name."""
    values = by_name(value)
    return values.get(name, values.get(UNNAMED))


def spelled(name: str, value: str) -> str:
    return f"{name}={value}" if name else value


def _entries(value: Any) -> Iterator[tuple[str, Any]]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            yield from ((k if k == UNNAMED else _checked(k), x) for k, x in item.items())
            continue
        name, rest = split_name(item) if isinstance(item, str) else (None, item)
        yield UNNAMED if name is None else _checked(name), rest


def _checked(name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"another name than {name!r:.80}. A name is a text of up to 64 letters, digits and "
            "the marks _ . -, as in shoes=PATH. If the = is part of a path, check that it exists"
        )
    return name


def _begins_a_path(word: str) -> bool:
    """By its first part alone, since the rest may be a pattern, or join other data with ::."""
    first = word.partition("::")[0].strip().partition("/")[0]
    fixed = re.split(r"[*?\[{]", first)[0]
    if fixed == first or "\0" in fixed:
        return os.path.lexists(first)
    return bool(glob.glob(f"{fixed}*"))
