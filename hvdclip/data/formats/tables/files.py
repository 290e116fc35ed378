"""Opens each kind of table file, by its content where that tells."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, TextIO

from hvdclip.data.formats.archives import open_unpacked
from hvdclip.data.formats.tables.arrow import ArrowTable
from hvdclip.data.formats.tables.delimited import Delimited
from hvdclip.data.formats.tables.head import HEAD_ROWS, Head
from hvdclip.data.formats.tables.jsonl import NumberedRows, Row, json_list_rows, jsonl_rows
from hvdclip.data.formats.tables.layout import WHOLE_LINE
from hvdclip.data.formats.tables.workbook import Workbook
from hvdclip.data.io.names import table_suffix
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.io.tar import refuse_compressed
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError
from hvdclip.textfiles import detect_encoding, encoding_warning, open_text, telling_block

_MAX_KEYS = 1000
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff).{0,16}[\x01-\x08]", re.DOTALL)
_ZIP, _OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """What the user said that bears on how a file's rows are parsed."""

    encoding: str | None = None
    separator: str | None = None
    quotes: str | None = None
    named: tuple[str, ...] = ()
    """The names of columns, which mark the header."""


@dataclass
class Table:
    path: str
    format: str
    unit: str
    """What a message calls a row."""
    rows: Callable[[], NumberedRows]
    """Each call starts again, and ends the use of the one before."""
    has_header: bool = True
    has_late_keys: bool = False
    """Any row may be the first with some column."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def head(self, *, quick: bool = False) -> Head:
        """The first rows and, unless `quick`, each later one that brings a new column."""
        rows = self.rows()
        first = list(itertools.islice(rows, HEAD_ROWS))
        readable = [row for _, row in first if not isinstance(row, BadSample)]
        if 2 * len(readable) < len(first):
            number, defect = next(x for x in first if isinstance(x[1], BadSample))
            raise UserError(f"{self.path}, {self.unit} {number}: {defect}")
        if self.has_late_keys and not quick:
            readable += _with_new_keys(rows, readable)
        return Head.of(
            self.path, readable, has_header=self.has_header, class_names=self.class_names
        )


def _with_new_keys(rows: NumberedRows, first: list[Row]) -> list[Row]:
    seen, found = {key for row in first for key in row if row[key]}, []
    for _, row in rows:
        if not isinstance(row, BadSample) and not seen.issuperset(row) and len(seen) < _MAX_KEYS:
            new = {key for key in row if row[key]} - seen
            found += [row] * bool(new)
            seen |= new
    return found


@contextlib.contextmanager
def open_table(
    storage: Storage, file: File, options: FileOptions, *, quick: bool = False
) -> Iterator[Table]:
    """With `quick`, only its first rows are to be read."""
    with open_unpacked(storage, file) as stream:
        if table := _binary_table(stream, file, options):
            table.warnings += _unused(file.path, options, "encoding", "separator", "quotes")
            yield table
            return
        block = b"" if options.encoding else telling_block(stream)
        if _BINARY.match(block) and block[:64].count(0) < 4:
            raise UserError(f"{file.path} is not a text table. Save it as CSV, JSONL or Parquet.")
        encoding = options.encoding or detect_encoding(block, file.path)
        with open_text(stream, file.path, encoding) as text:
            table = _text_table(text, file.path, options, quick)
            table.warnings += filter(None, [encoding_warning(block, file.path)])
            yield table


def _binary_table(stream: BinaryIO, file: File, options: FileOptions) -> Table | None:
    start, suffix = stream.read(256), table_suffix(file.path)
    stream.seek(0)
    refuse_compressed(start, file.path)
    if start.startswith(_OLD_WORKBOOK):
        raise UserError(f"{file.path} is an old or a locked workbook. Save it as CSV or .xlsx.")
    if start.startswith(_ZIP):
        book = Workbook(stream, file, options.named)
        has_header = book.layout.header is not None
        return Table(file.path, "workbook", "row", book.rows, has_header, warnings=book.warnings)
    is_parquet = start.startswith(b"PAR1") or suffix == "parquet"
    if is_parquet or start.startswith(b"ARROW1") or suffix == "arrow":
        table = ArrowTable(stream, file.path, kind := "Parquet" if is_parquet else "Arrow")
        return Table(file.path, f"{kind} table", "row", table.rows, class_names=table.class_names)
    return None


def _text_table(text: TextIO, path: str, options: FileOptions, quick: bool) -> Table:
    opening, suffix = text.read(256).lstrip("\ufeff").lstrip()[:1], table_suffix(path)
    if (opening == "[" and suffix == "jsonl") or (opening != "{" and suffix == "json"):
        table = Table(path, "JSON table", "row", lambda: json_list_rows(text, path))
    elif opening == "{" or suffix in ("jsonl", "ndjson"):
        table = Table(path, "JSONL table", "line", lambda: jsonl_rows(text, path))
    else:
        delimited = Delimited(text, path, options.separator, options.quotes, options.named)
        delimited.check_quotes(4 * HEAD_ROWS if quick else None)
        layout, warnings = delimited.layout, delimited.warnings
        if layout.skipped:
            warnings.append(
                f"{path}: {layout.skipped} line(s) above the first row are passed over."
            )
        name = "list" if layout.separator == WHOLE_LINE else "CSV or TSV table"
        return Table(
            path, name, "line", delimited.rows, layout.header is not None, warnings=warnings
        )
    table.has_late_keys, table.warnings = True, _unused(path, options, "separator", "quotes")
    return table


def _unused(path: str, options: FileOptions, *names: str) -> list[str]:
    flags = {"encoding": "--encoding", "separator": "--csv-separator", "quotes": "--csv-quotes"}
    return [f"{flags[x]} does not apply to {path}." for x in names if getattr(options, x)]
