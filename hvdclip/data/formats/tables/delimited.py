"""The rows of CSV and TSV, which the csv module parses."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from hvdclip.data.formats.cells import names_media
from hvdclip.data.formats.tables.jsonl import NumberedRows, numbered_lines
from hvdclip.data.formats.tables.layout import (
    AFTER_FILE,
    AFTER_ID,
    WHOLE_LINE,
    Layout,
    Line,
    find_layout,
    split_after_file,
    trimmed,
)
from hvdclip.data.formats.tables.names import plain
from hvdclip.errors import UserError

_HEAD_LINES = 200
# A quote that is never closed costs four bytes for each of these characters.
_MAX_CELL_LENGTH = 8 << 20

Cells = Iterator[tuple[int, list[str]]]


class Delimited:
    """Quotes are read as CSV has them, unless the file proves to hold stray ones.

    Then it was joined with no escaping, as GLUE's files were, and each of its lines is a row.
    """

    def __init__(
        self,
        text: TextIO,
        path: str,
        separator: str | None,
        quotes: str | None,
        named: Sequence[str],
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
        self._text, self._path, self._quotes = text, path, quotes
        lines = itertools.dropwhile(lambda x: not x[1].strip(), numbered_lines(text, path))
        head = list(itertools.islice(lines, _HEAD_LINES))
        self.layout = find_layout(head, path, separator, named) if head else Layout(",", [], 0, 1)
        self.warnings: list[str] = []
        self._is_spaced = self.layout.separator in (AFTER_FILE, AFTER_ID)
        self._by_line = quotes == "text" or self._is_spaced
        if self.layout.separator == WHOLE_LINE and not self.layout.header and not quotes:
            self._by_line = ".txt" in path.lower()

    def check_quotes(self, most_rows: int | None) -> None:
        """Decides how to read them, from so many rows."""
        if self._by_line or self._quotes:
            return
        number = self.layout.first_line
        try:
            for number, cells in itertools.islice(self._csv_cells(), most_rows):
                spans_lines = "\n" in "".join(cells)
                if spans_lines and any(
                    self._has_swallowed_rows(x, cells) for x in cells if "\n" in x
                ):
                    self.warnings.append(
                        f"{self._path}, line {number}: a double quote is taken for part of the "
                        "text, since the lines up to the next look like rows. If they are one "
                        "cell, pass --csv-quotes csv."
                    )
                    self._by_line = True
                    return
        except csv.Error:
            self._by_line = True

    def _has_swallowed_rows(self, cell: str, cells: list[str]) -> bool:
        separator, width = self.layout.separator, self.layout.width
        lines = [line.split(separator) for line in cell.split("\n")[1:]]
        at = next((i for i, x in enumerate(cells) if names_media(x)), None)
        if at is not None:
            return any(len(x) > max(at, 1) and names_media(x[at]) for x in lines)
        whole = [x for x in lines[:-1] if x != [""]]
        is_row = (len(x) == width and all(map(str.strip, x)) for x in whole)
        ends_like_one = len(lines[-1]) == cells.index(cell) + 1
        return separator == "\t" and width > 1 and bool(whole) and all(is_row) and ends_like_one

    def rows(self) -> NumberedRows:
        cells = self._line_cells() if self._by_line else self._csv_cells()
        return rows_of(cells, self.layout, self._path, "line")

    def _lines(self) -> Iterator[Line]:
        return itertools.islice(
            numbered_lines(self._text, self._path), self.layout.first_line - 1, None
        )

    def _reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        separator = "\x1f" if self.layout.separator == WHOLE_LINE else self.layout.separator
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)

    def _csv_cells(self) -> Cells:
        taken: list[Line] = []

        def feed() -> Iterator[str]:
            for numbered in self._lines():
                taken[1:] = [numbered]
                yield numbered[1]

        try:
            for cells in self._reader(feed()):
                number, line = taken[0]
                taken.clear()
                is_plain = len(cells) > self.layout.width and '"' not in line
                yield number, self._split(line) if is_plain else cells
        except csv.Error as error:
            if not self._quotes:
                raise
            raise UserError(
                f"{self._path}, line {taken[0][0]} is not valid CSV: {error}. Mend its quotes, or "
                "drop --csv-quotes."
            ) from None

    def _split(self, line: str) -> list[str]:
        """With the spaces after each separator, which a caption that holds one must keep."""
        if self.layout.separator == AFTER_FILE:
            return split_after_file(line)
        if self.layout.separator == AFTER_ID:
            return line.strip().split(maxsplit=1)
        line = line.rstrip("\n")
        return [line] if self.layout.separator == WHOLE_LINE else line.split(self.layout.separator)

    def _line_cells(self) -> Cells:
        stray = None
        for number, line in self._lines():
            cells = self._split(line)
            if stray and len(cells) < self.layout.width and line.strip() and not self._quotes:
                raise UserError(
                    f"{self._path}, line {stray}: a quoted cell goes on in the next line, but the "
                    "file also has a double quote that is never closed. Save it again as CSV, or "
                    "pass --csv-quotes text if every line is a row."
                )
            stray = None
            if '"' in line and self._quotes != "text" and not self._is_spaced:
                try:
                    cells = next(self._reader([line.rstrip(" \n")]))
                except csv.Error:
                    stray = number if line.count('"') % 2 else None
                    cells = list(map(_without_quotes, cells))
            yield number, cells


def _without_quotes(cell: str) -> str:
    text = cell.strip()
    quoted = len(text) > 1 and text[0] == text[-1] == '"' and '"' not in text[1:-1]
    return text[1:-1] if quoted else cell


def rows_of(rows: Cells, layout: Layout, path: str, unit: str) -> NumberedRows:
    """Without blank rows and repeated headers. Unnamed columns are 1, 2 and so on."""
    columns = _distinct(layout.header or [str(n + 1) for n in range(layout.width)])
    for number, cells in rows:
        if len(cells) > len(columns):
            cells = _fit(cells, columns, layout.separator, f"{path}, {unit} {number}")
        if "".join(cells).strip() not in ("", "```") and cells != layout.header:
            yield number, dict(itertools.zip_longest(columns, cells, fillvalue=""))


def _distinct(header: list[str]) -> list[str]:
    """Repeated names gain spaces: they stay apart, and are still seen to be repeated."""
    names: list[str] = []
    for name in map(str.strip, header):
        while name in names:
            name += " "
        names.append(name)
    return names


def _fit(cells: list[str], columns: list[str], separator: str, where: str) -> list[str]:
    """Surplus cells are an unquoted caption's, if they can belong to nothing else."""
    cells = cells[: len(columns)] + trimmed(cells[len(columns) :])
    if len(cells) == len(columns):
        return cells
    is_pair = len(columns) == 2 and names_media(cells[0]) and separator
    if is_pair and not plain(columns[1]).startswith("label"):
        return [cells[0], separator.join(cells[1:])]
    remedy = f"Put double quotes round a cell that holds {separator!r}, or give the right "
    remedy += "--csv-separator, which is none for a list of texts."
    raise UserError(
        f"{where} has {len(cells)} cells, but the columns found are "
        f"{', '.join(map(repr, columns[:30]))}. {remedy if separator else 'Name every column.'}"
    )
