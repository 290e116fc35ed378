"""BEIR's `corpus.jsonl` and `queries.jsonl`: texts with ids, too many to hold in memory."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

import numpy as np

from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.formats.archives import open_unpacked
from hvdclip.data.formats.cells import as_text
from hvdclip.data.formats.tables.jsonl import jsonl_rows
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.catalog import Catalog
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.sample import MAX_TEXT_LENGTH, BadSample, Sample
from hvdclip.errors import UserError
from hvdclip.textfiles import encoding_warning, open_text, telling_block

_HASH, _ROW = np.dtype("<u8"), np.dtype("<i8")


class TextsWithIds(Dataset):
    def __init__(self, storage: Storage, file: File, encoding: str | None, *, titled: bool) -> None:
        self.path = file.path
        self._catalog = Catalog([file], _Scanner(storage, encoding, titled))
        self.info = DatasetInfo(
            layout="texts with ids",
            modality="text",
            fingerprint=self._catalog.fingerprint,
            warnings=tuple(self._catalog.stats.warnings),
        )

    def __len__(self) -> int:
        return len(self._catalog) - 1

    def read(self, index: int) -> Sample:
        _, (_, key), text = self._catalog.read(index)
        return Sample(key, text.decode())

    def locate(self, index: int) -> tuple[str, str]:
        return self.path, f"line {self._catalog.read(index)[1][0]}"

    def finder(self) -> Callable[[str], int | None]:
        """From an id to its index. It holds 16 bytes for each text."""
        table, count = self._catalog.read(len(self))[2], len(self)
        hashes = np.frombuffer(table, _HASH, count)
        rows = np.frombuffer(table, _ROW, count, offset=hashes.nbytes)

        def find(key: str) -> int | None:
            at = int(hashes.searchsorted(wanted := np.uint64(_hash(key))))
            return int(rows[at]) if at < count and hashes[at] == wanted else None

        return find


@dataclass(frozen=True)
class _Scanner:
    """A record is [line, id], with the text attached. A last one has the ids' sorted hashes."""

    storage: Storage = field(repr=False)
    encoding: str | None
    titled: bool

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        with (
            open_unpacked(self.storage, file) as stream,
            open_text(stream, file.path, self.encoding) as text,
        ):
            stats, gathered = DatasetStats(), array("Q")
            if not self.encoding and (
                warning := encoding_warning(telling_block(stream), file.path)
            ):
                stats.warnings.append(warning)
            for line, key, content in self._texts(text, file.path):
                writer.add([line, key], content.encode())
                gathered.append(_hash(key))
            if not gathered:
                raise UserError(f"{file.path} is empty. Fetch it again.")
            hashes = np.frombuffer(gathered, np.uint64)
            rows = hashes.argsort(kind="stable")
            hashes.sort()
            if len(repeats := np.flatnonzero(hashes[1:] == hashes[:-1])):
                self._refuse_repeat(text, file.path, rows[repeats[0] : repeats[0] + 2].tolist())
        table = hashes.astype(_HASH, copy=False), rows.astype(_ROW, copy=False)
        joined = b"".join(part.data for part in table)
        del gathered, hashes, rows, table  # The writer copies it once more.
        writer.add("ids", joined)
        return stats

    def _texts(self, text: TextIO, path: str) -> Iterator[tuple[int, str, str]]:
        """A document that is left out would change every score, so a bad line stops the command."""
        for line, row in jsonl_rows(text, path):
            if isinstance(row, BadSample):
                raise UserError(f"{path}, line {line}: {row}")
            key = _cut(row.get("_id", row.get("id")))
            if not key or "text" not in row:
                raise UserError(
                    f"{path}, line {line}: it has no {'text' if key else '_id'}, only "
                    f"{', '.join(row) or 'braces'}. Give each line an _id and a text."
                )
            title = _cut(row.get("title")) if self.titled else ""
            yield line, key, _cut(f"{title} {_cut(row['text'])}")

    def _refuse_repeat(self, text: TextIO, path: str, rows: list[int]) -> None:
        first, second = (x for row, x in enumerate(self._texts(text, path)) if row in rows)
        raise UserError(
            f"{path}, line {second[0]}: line {first[0]} has the id {first[1]!r} too. Remove one of "
            "them, or give it another id."
        )


def _cut(value: Any) -> str:
    """No model reads as much as the limit, and a long document must still be found."""
    return as_text(value[:MAX_TEXT_LENGTH] if isinstance(value, str) else value)


def _hash(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")
