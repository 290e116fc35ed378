"""LLaVA's conversations, in which the assistant's first answer is the file's caption."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.annotations import index_captions, json_start
from hvdclip.data.formats.base import Listing, Request
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.files import FileOptions, open_table
from hvdclip.data.formats.tables.format import TableFormat, first_head
from hvdclip.data.formats.tables.indexing import pass_over
from hvdclip.data.formats.tables.jsonl import Rows
from hvdclip.data.formats.tables.names import CAPTIONS, LABELS
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.sample import BadSample

_FILES = ("image", "images", "video", "audio")


class LlavaFormat(TableFormat):
    name, noun = "llava", "file of conversations"
    also_under = ("csv",)

    def recognises(self, storage: Storage, file: File) -> bool:
        start = json_start(storage, file, ("json", "jsonl"))
        return '"conversations"' in start and any(f'"{x}"' in start for x in _FILES)

    def pick(self, listing: Listing) -> list[str]:
        return []

    def open(self, request: Request) -> Dataset:
        head, roles = first_head(request), request.config.roles()
        files = roles.get("file") or [x for x in _FILES if x in head.cells]
        has_others = roles.keys() - {"file"} or head.find([*CAPTIONS, *LABELS])
        is_asked = roles.get("caption") == ("conversations",)
        if not files or "conversations" not in head.cells or (has_others and not is_asked):
            return super().open(request)
        scanner = LlavaScanner(
            request.storage, request.config.encoding, head.given("file", files[0])
        )
        return TableDataset(request, scanner)


@dataclass(frozen=True)
class LlavaScanner:
    storage: Storage = field(repr=False)
    encoding: str | None
    column: str
    split: str | None = None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        with open_table(self.storage, file, FileOptions(encoding=self.encoding)) as table:
            columns = {"file": [self.column], "caption": ["conversations"]}
            details = {"format": "LLaVA conversations", "unit": table.unit, "columns": columns}
            stats = DatasetStats(warnings=table.warnings, details=details)
            return index_captions(self._pairs(table.rows(), stats), file, writer, stats)

    def _pairs(self, rows: Rows, stats: DatasetStats) -> Rows:
        for number, row in rows:
            where = f"{stats.details['unit']} {number}"
            if isinstance(row, BadSample):
                yield number, row
            elif not row.get(self.column):
                pass_over(stats, f"conversation(s) with no {self.column}", where)
            else:
                answers = _answers(row.get("conversations"))
                for _ in answers[1:]:
                    pass_over(stats, "answer(s) after a conversation's first", where)
                yield number, {"filepath": row[self.column], "captions": answers[:1]}


def _answers(turns: Any) -> list[Any]:
    return [
        x.get("value", x.get("content"))
        for x in (turns if isinstance(turns, list) else ())
        if isinstance(x, dict) and x.get("from", x.get("role")) in ("gpt", "assistant")
    ]
