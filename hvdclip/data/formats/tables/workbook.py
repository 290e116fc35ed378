"""The rows of an Excel workbook's one table."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from hvdclip.data.formats.archives import check_unpacked_size
from hvdclip.data.formats.tables.delimited import Cells, rows_of
from hvdclip.data.formats.tables.jsonl import NumberedRows
from hvdclip.data.formats.tables.layout import Layout, Parsed, layout_of
from hvdclip.data.formats.tables.names import is_known
from hvdclip.data.io.retries import Changed, is_lasting
from hvdclip.data.io.storage import File
from hvdclip.errors import JobStop, UserError

_HEAD_ROWS = 100
_MAX_ROWS = 1 << 20  # Excel's own limit.


class Workbook:
    def __init__(self, stream: BinaryIO, file: File, named: Sequence[str]) -> None:
        import openpyxl

        self._path = file.path
        with self._reading():
            check_unpacked_size(sum(x.file_size for x in zipfile.ZipFile(stream).infolist()), file)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        heads = {x: head for x in book.worksheets if (head := self._head(x))}
        tables = [
            sheet
            for sheet, head in heads.items()
            if any(sum(is_known(x) or x in named for x in row.cells) > 1 for row in head[:10])
        ] or list(heads)
        if len(tables) > 1:
            raise UserError(
                f"{file.path} has a table in each of the sheets "
                f"{', '.join(repr(x.title) for x in tables[:10])}. Save the one to read on its own."
            )
        self._sheet = tables[0] if tables else None
        self.layout = (
            layout_of(heads[tables[0]], "", file.path, named) if tables else Layout("", [], 0, 1)
        )
        self.warnings = [
            f"{file.path}: only the sheet {tables[0].title!r} is read, and not {x.title!r}."
            for x in heads
            if x is not self._sheet
        ]

    def rows(self) -> NumberedRows:
        cells = self._cells(self._sheet) if self._sheet else iter(())
        below = (x for x in cells if x[0] >= self.layout.first_line)
        return rows_of(below, self.layout, self._path, "row")

    def _head(self, sheet: Any) -> list[Parsed]:
        filled = (Parsed(n, n, x) for n, x in self._cells(sheet) if "".join(x).strip())
        return list(itertools.islice(filled, _HEAD_ROWS))

    def _cells(self, sheet: Any) -> Cells:
        with self._reading():
            sheet.reset_dimensions()  # Some programs state them wrongly, which would lose rows.
            rows = itertools.islice(sheet.iter_rows(values_only=True), _MAX_ROWS)
            for number, row in enumerate(rows, 1):
                yield number, list(map(_as_typed, row))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it cannot keep.
        try:
            yield
        except Exception as error:  # On a damaged file, openpyxl raises nearly anything.
            if isinstance(error, JobStop | Changed | MemoryError) or is_lasting(error):
                raise
            raise UserError(
                f"{self._path} is not an intact .xlsx workbook ({error}). Save it as CSV."
            ) from None


def _as_typed(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value)
