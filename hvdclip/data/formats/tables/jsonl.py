"""The rows of JSON lines and of a JSON list, neither of which is held in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

Row = Mapping[str, Any]
Rows = Iterable[tuple[int, Row | BadSample]]
NumberedRows = Iterator[tuple[int, Row | BadSample]]

MAX_LINE_LENGTH = 64 << 20
_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")


def numbered_lines(text: TextIO, path: str) -> Iterator[tuple[int, str]]:
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH), ""), 1):
        if len(line) == MAX_LINE_LENGTH:
            raise UserError(f"{path}, line {number} is over 64 MB long. Is this the right file?")
        if number == 1 and "\0" in line:
            raise UserError(f"{path} is not a text table. Save it as CSV, JSONL or Parquet.")
        yield number, line.lstrip("\ufeff").replace("\0", "")


def jsonl_rows(text: TextIO, path: str) -> NumberedRows:
    # Numbers stay as typed: 1e5 may be a caption.
    decode = json.JSONDecoder(parse_float=str, parse_int=str, strict=False).decode
    for number, line in numbered_lines(text, path):
        if (line := line.strip()) and not line.startswith(("#", "//", "```")):
            try:
                yield number, _as_row(decode(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                yield number, BadSample(f"it is not valid JSON ({cause}). Write one object a line.")


def json_list_rows(text: TextIO, path: str) -> NumberedRows:
    """The json module decodes each item. ijson would refuse the NaN that pandas leaves in a gap."""
    window, number = _Window(text), 0
    try:
        mark = window.mark("[")
        if window.peek() == "]":
            mark = window.mark("]")
        while mark != "]":
            number += 1
            yield number, _as_row(window.value())
            mark = window.mark(",]")
        if window.peek():
            raise ValueError("there is more after the list")
    except UnicodeError:
        raise
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise UserError(
            f"{path} is not valid JSON at row {max(number, 1)}: {cause}. Mend it there."
        ) from None


class _Window:
    def __init__(self, text: TextIO) -> None:
        text.seek(0)
        self._text, self._buffer, self._at = text, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def _grow(self) -> bool:
        more = self._text.read(max(_BLOCK, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._grow():
                return self._buffer[self._at : self._at + 1]

    def mark(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise ValueError(f"{' or '.join(expected)} is missing")
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._decode(self._buffer, self._at)
            except json.JSONDecodeError:
                if len(self._buffer) - self._at > MAX_LINE_LENGTH or not self._grow():
                    raise
            else:
                return value


def _as_row(value: Any) -> Row | BadSample:
    if isinstance(value, dict):
        return value
    return BadSample('it is not a JSON object. Write each row as {"name": value, ...}.')
