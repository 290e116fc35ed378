"""What the layouts that are one JSON object of sections have in common."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from hvdclip.data.formats.archives import open_unpacked, read_start
from hvdclip.data.formats.tables.columns import MediaColumns
from hvdclip.data.formats.tables.indexing import index_rows
from hvdclip.data.formats.tables.jsonl import Rows
from hvdclip.data.formats.tables.split_column import in_split
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.names import table_suffix
from hvdclip.data.io.storage import File, Storage
from hvdclip.errors import UserError
from hvdclip.textfiles import decode_text, encoding_warning

FLAGS = frozenset(["media_root", "encoding"])
_MAX_BYTES = 2 << 30
_START_BYTES = 1 << 16


def json_start(storage: Storage, file: File, suffixes: Sequence[str] = ("json",)) -> str:
    """The ASCII characters of its beginning, which are the same in any encoding."""
    if table_suffix(file.path) not in suffixes:
        return ""
    start = read_start(storage, file, _START_BYTES)
    return start.decode("ascii", "ignore").replace("\0", "").replace("\r", "").lstrip()


def read_json(storage: Storage, file: File, encoding: str | None, stats: DatasetStats) -> Any:
    with open_unpacked(storage, file) as stream:
        raw = b"" if file.size > _MAX_BYTES else stream.read(_MAX_BYTES + 1)
    if max(file.size, len(raw)) > _MAX_BYTES:
        raise UserError(f"{file.path} is over 2 GB of JSON. Write it as JSONL, a row a line.")
    stats.warnings += filter(None, [None if encoding else encoding_warning(raw, file.path)])
    try:
        return json.loads(decode_text(raw, encoding, file.path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.path} is not valid JSON: {error}. Mend it there.") from None


def index_captions(
    rows: Rows, file: File, writer: IndexWriter, stats: DatasetStats, split: str | None = None
) -> DatasetStats:
    """Each row has `filepath`, `captions` and, if the layout has splits, `split`."""
    column = "split" if "split" in stats.details["columns"] else None
    columns = MediaColumns(file="filepath", captions=("captions",))
    index_rows(in_split(rows, column, split, stats), file.path, columns, writer, stats)
    return stats
