"""Finds a delimited table's separator and header, from its first lines."""

from __future__ import annotations

import csv
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hvdclip.data.formats.cells import as_score, names_media
from hvdclip.data.formats.tables.head import count_words, flags_for
from hvdclip.data.formats.tables.names import CAPTIONS, OTHER_CAPTIONS, is_known, plain
from hvdclip.errors import UserError

Line = tuple[int, str]

# Beside single characters, a separator may be one of these.
WHOLE_LINE, AFTER_FILE = "none", "the space after a file name"
AFTER_ID = "the first space"
_FILE_AND_REST = re.compile(r"(.+?\.\w{2,5}(?:#\d+)?) +(\S.*)")
_SEPARATORS = "\t,;|"
_SPELLINGS = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";", "space": " "}
_SPELLINGS[WHOLE_LINE] = WHOLE_LINE


@dataclass(frozen=True)
class Layout:
    separator: str
    header: list[str] | None
    width: int
    first_line: int
    """Where the rows begin."""
    skipped: int = 0
    """Lines above the rows of a table without a header."""


class Parsed(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def split_after_file(line: str) -> list[str]:
    match = _FILE_AND_REST.fullmatch(line.strip())
    return [match[1], match[2]] if match and names_media(match[1]) else [line.strip()]


def find_layout(
    lines: Sequence[Line], path: str, separator: str | None, named: Sequence[str]
) -> Layout:
    """`named` holds the columns that the user has named."""
    if separator:
        separator = _SPELLINGS.get(separator.lower(), separator)
        if len(separator) != 1 and separator != WHOLE_LINE:
            raise UserError(f"--csv-separator is {separator!r}, but needs one character, or \\t.")
    known = {plain(x) for x in named if not x.isdecimal()}
    if separator != WHOLE_LINE:
        tried = {x: _parse(lines, x) for x in separator or _SEPARATORS}
        # On a tie, a mark that a space follows is punctuation.
        spaced = {x: any(f"{x} " in line for _, line in lines) for x in tried}
        best = max(
            tried, key=lambda x: (_find_start(tried[x], known)[0], x == "\t" or not spaced[x])
        )
        if separator or _is_table(tried[best], best, path, known):
            return layout_of(tried[best], best, path, named)
        split = [Parsed(n, n, split_after_file(x)) for n, x in lines if x.strip()]
        if 2 * sum(len(x.cells) == 2 for x in split) >= len(split):
            if len(split[0].cells) == 1:
                split[0] = split[0]._replace(cells=split[0].cells[0].split())
            return layout_of(split, AFTER_FILE, path, named)
        if "2" in named:
            split = [Parsed(n, n, x.strip().split(maxsplit=1)) for n, x in lines if x.strip()]
            if all(re.fullmatch(r"[-\d. ]+", x.cells[-1]) for x in split):
                return layout_of(_parse(lines, " "), " ", path, named)
            return layout_of(split, AFTER_ID, path, named)
    rows = [Parsed(n, n, [x.strip().strip('"')]) for n, x in lines if x.strip()]
    return layout_of(rows, WHOLE_LINE, path, named)


def _parse(lines: Sequence[Line], separator: str) -> list[Parsed]:
    """As CSV, or line by line if that fails. The last of the lines may end within a cell."""
    reader = csv.reader(
        (x for _, x in lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows, taken = [], 0
    try:
        for cells in reader:
            rows.append(Parsed(lines[taken][0], lines[reader.line_num - 1][0], cells))
            taken = reader.line_num
    except csv.Error:
        for number, line in lines[taken:] if len(rows) < 2 or reader.line_num < len(lines) else ():
            alone = csv.reader(
                [line.rstrip("\n")[:100_000]], delimiter=separator, skipinitialspace=True
            )
            rows.append(Parsed(number, number, next(alone, [])))
    return rows


def _hits(cells: list[str], known: set[str]) -> int:
    return sum(is_known(cell) or plain(cell) in known for cell in cells if len(cell) < 80)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_start(parsed: list[Parsed], known: set[str]) -> tuple[tuple[int, ...], int]:
    """How well a separator explains the first lines, and the header or else the first row."""
    rows = [x.cells for x in parsed]
    filled = [i for i, row in enumerate(rows) if _filled(row)]
    if not filled:
        return (0, 0, 0, 0, 0), 0
    widths = [len(trimmed(rows[i])) for i in filled]
    usual = max(set(widths), key=lambda width: (widths.count(width), width))
    hits = [_hits(row, known) for row in rows]
    # A title above the header is narrower than the table, or all in one cell.
    wide = (i for i in filled if len(trimmed(rows[i])) >= usual)
    start = next((i for i in wide if _filled(rows[i]) > 1 or (hits[i] and usual > 1)), filled[0])
    data = next((i for i in filled if any(map(names_media, rows[i]))), None)
    # Further down, a caption or a label may happen to spell a column's name.
    above_data = hits[: start + 2 if data is None else max(data, 1)]
    if max(above_data) > 1 or (data is not None and max(above_data)):
        start = above_data.index(max(above_data))
    if data is not None:
        start = min(start, data)
    if len(rows[start]) < 2:
        return (0, 0, 0, 0, hits[start]), start
    is_even = len({len(rows[i]) for i in filled if i >= start}) == 1 and start == filled[0]
    regular = widths.count(len(trimmed(rows[start])))
    has_files = data is not None and len(rows[data]) > 1
    return (hits[start], has_files, is_even, regular, 0), start


def _is_table(parsed: list[Parsed], separator: str, path: str, known: set[str]) -> bool:
    """And not a list of texts, some of which hold a comma."""
    (hits, has_files, is_even, regular, _), start = _find_start(parsed, known)
    if not regular or hits > 1 or has_files:
        return bool(regular)
    if len(first := parsed[0].cells) == 1 and plain(first[0]) in (*CAPTIONS, *OTHER_CAPTIONS):
        return False
    if not re.search(r"\.txt(\.gz)?$", path.lower()):
        return True
    if separator == "\t":
        return 2 * regular > len(parsed)
    return bool(is_even) and max(map(count_words, parsed[start].cells)) < 3


def layout_of(parsed: list[Parsed], separator: str, path: str, named: Sequence[str]) -> Layout:
    known = {plain(x) for x in named if not x.isdecimal()}
    start = _find_start(parsed, known)[1]
    first, body = trimmed(parsed[start].cells), [x.cells for x in parsed[start + 1 :]]
    if _is_header(first, [x for x in body if _filled(x)], path, named):
        return Layout(separator, first, len(first), parsed[start].last_line + 1)
    # A first row that lacks its last cell is narrower than the rest, as a title is.
    start = next((i for i in range(start) if _filled(parsed[i].cells) > 1), start)
    widths = [len(trimmed(x.cells)) for x in parsed[start:] if _filled(x.cells)]
    width = max(set(widths), key=lambda x: (widths.count(x), x), default=1)
    if not (first and names_media(first[0])):
        width = (
            max(widths, default=1) if separator == "\t" else max(width, len(parsed[start].cells))
        )
    elif 2 in widths:  # The other cells are those of captions with a separator in them.
        width = 2
    skipped = sum(_filled(x.cells) > 0 for x in parsed[:start])
    return Layout(separator, None, width, parsed[start].first_line, skipped)


def _is_header(first: list[str], body: list[list[str]], path: str, named: Sequence[str]) -> bool:
    cells = [x.strip() for x in first if x.strip()]
    if not cells or any(map(names_media, cells)):
        return False
    if {plain(x) for x in named if not x.isdecimal()} & set(map(plain, cells)):
        return True
    if len(cells) > 1 and cells == [str(n) for n in range(len(cells))]:  # pandas' own names.
        return True
    hits = _hits(cells, set())
    if hits > 1 or hits == len(cells):
        return True
    if any(as_score(x) is not None or count_words(x) > 3 or x[-1] in ".?!。" for x in cells):
        return False
    below = [[x[i].strip() for x in body if i < len(x) and x[i].strip()] for i in range(len(first))]
    if len(first) == 1:  # A list loses no line unless that is plainly a name.
        return not path.lower().endswith(".txt") and _stands_out(cells[0], below[0])
    if any(map(_recurs, map(str.strip, first), below)):
        return False
    if hits or not body or any(map(_stands_out, map(str.strip, first), below)):
        return True
    if all(count_words(x) > 1 for x in cells) or any(x.isdecimal() for x in named):
        return False
    if all(len(x) == 1 for x in cells) or len({re.sub(r"\d+$|_\w$", "", x) for x in cells}) == 1:
        return True
    as_names = flags_for({"anchor": cells[:1], "positive": cells[1:2]})
    raise UserError(
        f"{path} begins with {', '.join(map(repr, cells[:10]))}, which may be a header or a row. "
        f"For a header, pass {as_names}. For a row, pass --columns anchor=1 positive=2."
    )


def _recurs(cell: str, below: list[str]) -> bool:
    """Perhaps with other numbers in it, as an id does."""
    return re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", x) for x in below}


def _stands_out(name: str, cells: list[str]) -> bool:
    """Whether the top cell is of another kind than those below it."""
    if not cells:
        return False
    if not name or all(as_score(x) is not None or names_media(x) for x in cells):
        return True
    if any(
        all(re.search(x, cell) for cell in cells) and not re.search(x, name) for x in (r"\d", " ")
    ):
        return True
    is_identifier = "_" in name and not any("_" in x for x in cells)
    return is_identifier or statistics.median(map(count_words, cells)) > 2 * count_words(name)
