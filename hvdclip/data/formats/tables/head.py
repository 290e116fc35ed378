"""A table's columns and first cells, from which their roles are decided."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.formats.cells import as_score, as_text, embedded_in, names_media, path_in
from hvdclip.data.formats.tables.jsonl import Row
from hvdclip.data.formats.tables.names import plain
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

Roles = Mapping[str, Sequence[str]]

HEAD_ROWS = 256
_CELL_LENGTH = 1000
_CODE = re.compile(r"[!-~]*(\d|://)[!-~]*|[\d\-/.:TZ+ ]+")
# These scripts put no spaces between words.
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")


def count_words(text: str) -> int:
    return len(text.split()) + len(_UNSPACED.findall(text)) // 3


def flags_for(roles: Roles) -> str:
    words = (f"{role}={name}" for role, names in roles.items() for name in names or [""])
    return f"--columns {shlex.join(words)}"


@dataclass
class Head:
    """Plain data, so that an index can keep it."""

    path: str
    cells: dict[str, list[str]]
    """Each column's first cells that are not empty, as text. Of a list, the first item."""
    rows: int
    has_header: bool = True
    embedded: list[str] = field(default_factory=list)
    """The columns that hold files' bytes."""
    lists: list[str] = field(default_factory=list)
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """For the columns whose numbers the table itself explains."""

    @classmethod
    def of(cls, path: str, rows: Sequence[Row], **known: Any) -> Head:
        head = cls(path, {name: [] for row in rows for name in row}, len(rows), **known)
        for name, cells in head.cells.items():
            values = [row.get(name) for row in rows]
            cells += filter(None, map(_as_cell, values))
            head.embedded += [name] * any(map(embedded_in, values))
            head.lists += [name] * any(isinstance(x, list) for x in values)
        return head

    @property
    def columns(self) -> list[str]:
        return list(self.cells)

    def find(self, names: Iterable[str], among: Iterable[str] | None = None) -> str | None:
        """The column with the first of these plain names that there is."""
        columns = list(self.cells if among is None else among)
        for name in names:
            matches = [column for column in columns if plain(column) == name]
            if len(matches) > 1:
                raise self.error(f"has {len(matches)} columns named {name}", "Rename all but one.")
            if matches:
                return matches[0]
        return None

    def given(self, role: str, name: str) -> str:
        """The column that the user means, by its name or by its number."""
        if name in self.cells:
            return name
        if plain(name) and (column := self.find([plain(name)])):
            return column
        if name.isdecimal() and 0 < int(name) <= len(self.cells):
            return self.columns[int(name) - 1]
        raise self.error(f"has no column {name!r}", f"Give one of them, as --columns {role}=NAME.")

    def _mostly(self, column: str, test: Any, share: float = 0.9) -> bool:
        cells = self.cells[column]
        return bool(cells) and sum(map(bool, map(test, cells))) >= share * len(cells)

    def holds_numbers(self, column: str, share: float = 0.6) -> bool:
        """A few other cells are mistakes, which their rows' own messages show."""
        return self._mostly(column, lambda x: as_score(x) is not None, share)

    def holds_row_numbers(self, column: str) -> bool:
        cells = self.cells[column]
        counted = ([str(n + first) for n in range(len(cells))] for first in (0, 1))
        return len(cells) > 2 and cells in counted

    def holds_codes(self, column: str) -> bool:
        """Ids, dates or web addresses."""
        return self._mostly(column, _CODE.fullmatch)

    def holds_prose(self, column: str) -> bool:
        return self._mostly(column, lambda x: count_words(x) > 1, 0.5)

    def holds_categories(self, column: str) -> bool:
        cells = self.cells[column]
        short = self._mostly(column, lambda x: count_words(x) < 3)
        return short and len(cells) > 2 and 3 * len(set(cells)) <= 2 * len(cells)

    def varies(self, column: str) -> bool:
        cells = self.cells[column]
        return not self.holds_categories(column) and (len(cells) < 3 or len(set(cells)) > 1)

    def is_before(self, column: str, other: str) -> bool:
        return self.columns.index(column) < self.columns.index(other)

    def length(self, column: str) -> int:
        return sum(map(len, self.cells[column]))

    def holds_media(self, column: str) -> bool:
        return 2 * sum(map(names_media, self.cells[column])) > len(self.cells[column])

    def error(self, problem: str, remedy: str) -> UserError:
        if self.has_header:
            found = ", ".join(repr(column[:60]) for column in self.columns[:30])
            return UserError(f"{self.path} {problem}. The columns found are {found}. {remedy}")
        first = ", ".join(f"{x} ({''.join(y[:1])[:40]!r})" for x, y in [*self.cells.items()][:30])
        return UserError(
            f"{self.path} {problem}. It has no header; its columns are {first}. {remedy}"
        )

    def ambiguous(self, problem: str, readings: Sequence[Roles]) -> UserError:
        return self.error(problem, f"Choose with {', or '.join(map(flags_for, readings[:4]))}.")


def _as_cell(value: Any) -> str:
    while isinstance(value, list):
        value = value[0] if value else None
    try:
        is_file = isinstance(value, bytes) or (isinstance(value, dict) and "path" in value)
        return (path_in(value) if is_file else as_text(value))[:_CELL_LENGTH]
    except BadSample:
        return ""
