"""A user's format: a function yields a file's rows, which are then indexed like a table's."""

from __future__ import annotations

import fnmatch
import itertools
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.tables.columns import Columns, Labels, MediaColumns, TextColumns
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.indexing import index_rows
from hvdclip.data.formats.tables.jsonl import Row
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.retries import Changed, is_lasting
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.user_code import UserFunction
from hvdclip.errors import JobStop, UserError

# The keys that a row must have, and those that it may have besides.
_SHAPES = [
    ({"file"}, {"content", "caption", "label"}),
    ({"anchor", "positive"}, {"negative", "score"}),
    ({"anchor"}, {"label"}),
]
_ADVICE = (
    "Yield dicts with file, and any of content, caption and label; with anchor and positive, and "
    "any of negative and score; or with anchor and label."
)


class UserFormat(Format):
    flags = frozenset(["media_root", "label_separator"])

    def __init__(self, name: str, patterns: tuple[str, ...], read: UserFunction) -> None:
        self.name, self.noun, self._patterns, self.read = name, f"{name} file", patterns, read

    def _matches(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name.lower(), x.lower()) for x in self._patterns)

    def recognises(self, storage: Storage, file: File) -> bool:
        path = file.path.partition("?")[0] if storage.remote else file.path
        return self._matches(posixpath.basename(path))

    def pick(self, listing: Listing) -> list[str]:
        return list(filter(self._matches, listing.files))

    def open(self, request: Request) -> Dataset:
        separator = request.config.label_separator
        return TableDataset(request, _RowScanner(request.storage, self.noun, self.read, separator))


@dataclass(frozen=True)
class _RowScanner:
    storage: Storage = field(repr=False)
    noun: str
    read: UserFunction
    label_separator: str | None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        stats = DatasetStats(details={"format": self.noun, "unit": "row"})
        with self.storage.open(file) as stream:
            rows = self._rows(stream, file.path)
            if first := next(rows, None):
                columns = self._columns(first[1])
                stats.details["columns"] = columns.roles()
                index_rows(itertools.chain([first], rows), file.path, columns, writer, stats)
        return stats

    def _rows(self, stream: BinaryIO, path: str) -> Iterator[tuple[int, Row]]:
        number, first = 1, None
        try:
            for row in self.read.function(stream):
                first = first or _checked_keys(row)
                yield number, _as_table_row(row, first)
                number += 1
        except (JobStop, Changed, MemoryError):
            raise
        except Exception as error:
            if is_lasting(error):
                raise
            raise UserError(
                f"{path}, row {number}: it cannot be read as a {self.noun} "
                f"({type(error).__name__}: {error}). Mend the file, or the format's function."
            ) from None

    def _columns(self, first: Row) -> Columns:
        has = {key: key for key in first}.get
        labels = Labels(column="label", separator=self.label_separator) if has("label") else None
        if has("file"):
            return MediaColumns(
                file="file", captions=("caption",) * ("caption" in first), labels=labels
            )
        return TextColumns(
            anchor="anchor",
            positive=has("positive"),
            negatives=("negative",) * ("negative" in first),
            score=has("score"),
            labels=labels,
        )


def _checked_keys(row: Any) -> set[str]:
    if not isinstance(row, Mapping):
        raise TypeError(f"the row is a {type(row).__name__}. {_ADVICE}")
    keys = set(row)
    if not any(needed <= keys <= needed | optional for needed, optional in _SHAPES):
        raise ValueError(f"the row has the keys {list(row)}. {_ADVICE}")
    return keys


def _as_table_row(row: Any, keys: set[str]) -> Row:
    """The first row decides the columns, so a key that only later rows had would be lost."""
    if set(row) != keys:
        raise ValueError(f"the row has the keys {list(row)}, and the first had {sorted(keys)}")
    cells = {key: _as_cell(value) for key, value in row.items()}
    if (content := cells.pop("content", None)) is not None:
        cells["file"] = {"path": cells["file"], "bytes": bytes(memoryview(content))}
    return cells


def _as_cell(value: Any) -> Any:
    """A table would take any other object's repr for a caption or a label."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_as_cell, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str | bytes | bytearray | int | float | None):
        raise TypeError(f"a value is a {type(value).__name__}, and not text, a number or a list")
    return bytes(value) if isinstance(value, bytearray) else value
