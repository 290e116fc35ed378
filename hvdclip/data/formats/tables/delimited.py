"""CSV and TSV as spreadsheets, scripts and people write them."""

from __future__ import annotations

import csv
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import TextIO

from hvdclip.data.formats.tables.columns import Row, names_media, plain
from hvdclip.errors import UserError

MAX_LINE_LENGTH = 64 << 20
_SEPARATORS = "\t,;|"
_SPELLINGS = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";"}
_HEAD_LINES = 100
_MAX_QUOTED_LINES = 2000

Line = tuple[int, str]


def numbered_lines(text: TextIO, path: str) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH), ""), 1):
        if len(line) == MAX_LINE_LENGTH:
            raise UserError(f"{path}, line {number} is over 64 MB long. Is this the right file?")
        if number == 1 and "\0" in line:
            raise UserError(f"{path} is not a text table. Save it as CSV, JSONL or Parquet.")
        yield number, line.lstrip("\ufeff").replace("\0", "")


def read_delimited(
    text: TextIO, path: str, separator: str | None, known: Collection[str]
) -> Iterator[tuple[int, Row]]:
    """Each row with its line number. `known` holds plain column names that mark the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines = numbered_lines(text, path)
    head = list(
        itertools.islice(itertools.dropwhile(lambda x: not x[1].strip(), lines), _HEAD_LINES)
    )
    if not head:
        return
    separators = _SPELLINGS.get(separator.lower(), separator) if separator else _SEPARATORS
    if separator and len(separators) != 1:
        raise UserError(f"--csv-separator is {separator!r}, but needs one character, or \\t.")
    _, start, separator = max(
        ((*_find_header(head, x, known), x) for x in separators), key=lambda found: found[0]
    )
    header = _trimmed(_cells(head[start][1], separator))
    columns = _distinct(header)
    for number, cells in _Rows(itertools.chain(head[start + 1 :], lines), separator, len(header)):
        if len(cells) > len(header):
            cells = _fit(cells, header, separator, f"{path}, line {number}")
        if "".join(cells).strip() not in ("", "```") and cells != header:
            yield number, dict(itertools.zip_longest(columns, cells, fillvalue=""))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _distinct(header: list[str]) -> list[str]:
    """Repeated names gain spaces: they stay apart, and are still seen to be repeated."""
    names: list[str] = []
    for name in map(str.strip, header):
        while name in names:
            name += " "
        names.append(name)
    return names


def _find_header(
    head: list[Line], separator: str, known: Collection[str]
) -> tuple[tuple[int, ...], int]:
    """How well this separator explains the first lines, and which of them is then the header."""
    rows = [_cells(line, separator) for _, line in head]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    widths = [len(_trimmed(row)) for row, n in zip(rows, filled, strict=True) if n]
    usual = max(set(widths), key=lambda width: (widths.count(width), width), default=0)
    # A title above the header is narrower than the table, or all in one cell.
    plausible = (i for i, row in enumerate(rows) if len(_trimmed(row)) >= usual and filled[i] > 1)
    start = next(plausible, next((i for i, n in enumerate(filled) if n), 0))
    hits = [sum(plain(cell) in known for cell in row) for row in rows]
    data = next((i for i, row in enumerate(rows) if any(map(names_media, row))), None)
    # Further down, a caption or a label may happen to spell a column's name.
    above_data = hits[: start + 2 if data is None else max(data, 1)]
    if max(above_data) > 1 or (data is not None and max(above_data)):
        start = above_data.index(max(above_data))
    width = len(_trimmed(rows[start]))
    regular = widths.count(width) if width > 1 else 0
    return (hits[start] if width > 1 else 0, regular, hits[start]), start


def _fit(cells: list[str], header: list[str], separator: str, where: str) -> list[str]:
    """Surplus cells are an unquoted caption's, if they can belong to nothing else."""
    cells = cells[: len(header)] + _trimmed(cells[len(header) :])
    if len(cells) == len(header):
        return cells
    if len(header) == 2 and names_media(cells[0]) and not plain(header[1]).startswith("label"):
        return [cells[0], separator.join(cells[1:])]
    raise UserError(
        f"{where} has {len(cells)} cells, but the columns found are "
        f"{', '.join(map(repr, header[:30]))}. Put double quotes round a cell that holds "
        f"{separator!r}, or give the right --csv-separator."
    )


class _Rows:
    """Reads quotes as CSV does where that makes sense, and otherwise as part of the text."""

    def __init__(self, lines: Iterable[Line], separator: str, width: int) -> None:
        self._lines, self._separator, self._width = iter(lines), separator, width
        self._ahead: deque[Line] = deque()

    def _next(self) -> Line | None:
        return self._ahead.popleft() if self._ahead else next(self._lines, None)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while numbered := self._next():
            number, line = numbered
            literal = line.rstrip("\n").split(self._separator)
            yield number, (self._unquote(line, literal) if '"' in line else literal)

    def _unquote(self, line: str, literal: list[str]) -> list[str]:
        taken: list[Line] = []

        def feed() -> Iterator[str]:
            yield line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line
            while len(taken) < _MAX_QUOTED_LINES and (following := self._next()):
                taken.append(following)
                if self._is_own_row(following[1], literal):
                    return
                yield following[1]

        try:
            return next(
                csv.reader(feed(), delimiter=self._separator, skipinitialspace=True, strict=True)
            )
        except csv.Error:
            self._ahead.extendleft(reversed(taken))
            return [_without_quotes(cell) for cell in literal]

    def _is_own_row(self, line: str, opening: list[str]) -> bool:
        """Whether a line inside an open quote is rather the next row, and the quote a stray."""
        cells = line.rstrip("\n").split(self._separator)
        files = [i for i, cell in enumerate(opening) if names_media(_without_quotes(cell))]
        if files:
            cell = _without_quotes(cells[min(files[0], len(cells) - 1)])
            return len(cells) >= self._width and names_media(cell)
        return self._separator == "\t" and len(cells) == len(opening) == self._width


def _without_quotes(cell: str) -> str:
    text = cell.strip()
    quoted = len(text) > 1 and text[0] == text[-1] == '"' and '"' not in text[1:-1]
    return text[1:-1] if quoted else cell
