"""Flags that have a value for each dataset of `--train-data A::B`."""

from __future__ import annotations

import re

# Of three colons in a row, the first ends a value such as the prompt `query:`.
_SEPARATOR = re.compile(r"::(?=(?:::)*(?!:))")


def split_by_source(text: str) -> list[str]:
    return _SEPARATOR.split(text)
