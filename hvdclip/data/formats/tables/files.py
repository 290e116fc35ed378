"""Reads the rows of each kind of table file into an index."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from hvdclip.data.formats.tables.columns import (
    ColumnNames,
    MediaColumns,
    Record,
    Row,
    TextColumns,
    choose_columns,
)
from hvdclip.data.formats.tables.delimited import numbered_lines, read_delimited
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.names import split_suffix
from hvdclip.data.io.retries import Changed, is_lasting
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.io.tar import refuse_compressed
from hvdclip.data.modalities.registry import modality_of, modality_of_content
from hvdclip.data.sample import BadSample, check_file_size
from hvdclip.errors import UserError
from hvdclip.textfiles import decode_text, stream_text

_FIRST_ROWS = 256
_MAX_JSON_BYTES = 2 << 30
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

NumberedRows = Iterator[tuple[int, Row | BadSample]]


@dataclass(frozen=True)
class TableScanner:
    """A record is a `Record` with its `row`: a line of a text file, or a row of any other."""

    storage: Storage = field(repr=False)
    names: ColumnNames
    separator: str | None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        stats = DatasetStats()
        with self.storage.open(file) as stream:
            rows = self._rows(stream, file, stats)
            choose = functools.partial(choose_columns, file.path, names=self.names)
            index_rows(rows, file.path, choose, writer, stats)
        return stats

    def _rows(self, stream: BinaryIO, file: File, stats: DatasetStats) -> NumberedRows:
        head = stream.read(256)
        stream.seek(0)
        refuse_compressed(head, file.path)
        if head.startswith(_SPREADSHEETS):
            raise UserError(f"{file.path} is a workbook or a zip. Save it as CSV, or unpack it.")
        suffix = split_suffix(file.path)[1]
        if head.startswith(b"PAR1") or suffix == "parquet":
            stats.details |= {"format": "Parquet table", "unit": "row"}
            return _parquet_rows(stream, file.path, stats)
        opening = decode_text(head).lstrip()[:1]
        if (opening == "[" and suffix == "jsonl") or (opening != "{" and suffix == "json"):
            stats.details |= {"format": "JSON table", "unit": "row"}
            rows = read_json(self.storage, file)
            return enumerate(map(_as_row, rows if isinstance(rows, list) else [rows]), 1)
        if opening == "{" or suffix in ("jsonl", "ndjson"):
            stats.details |= {"format": "JSONL table", "unit": "line"}
            return _jsonl_rows(stream, file.path)
        stats.details |= {"format": "CSV or TSV table", "unit": "line"}
        return read_delimited(stream_text(stream), file.path, self.separator, self.names.known())


def index_rows(
    rows: Iterable[tuple[int, Row | BadSample]],
    path: str,
    choose: Callable[[Sequence[Row]], MediaColumns | TextColumns],
    writer: IndexWriter,
    stats: DatasetStats,
) -> None:
    """`choose` says what the columns are, from the first rows."""
    rows = iter(rows)
    first = list(itertools.islice(rows, _FIRST_ROWS))
    if not first:
        return
    unit = stats.details["unit"]
    readable = [row for _, row in first if not isinstance(row, BadSample)]
    if 2 * len(readable) < len(first):
        number, defect = next(x for x in first if isinstance(x[1], BadSample))
        raise UserError(f"{path}, {unit} {number}: {defect}")
    columns = choose(readable)
    stats.details["columns"] = columns.describe()
    if isinstance(columns, MediaColumns) and columns.caption and not columns.label:
        stats.counts["texts"] += 1  # Even if every one is empty, these were meant to be pairs.
    for number, row in itertools.chain(first, rows):
        try:
            if isinstance(row, BadSample):
                raise row
            record, content = columns.record(row)
            check_file_size(len(content))
        except BadSample as defect:
            # The reason enters the fingerprint, so a run would not go on if it were reworded.
            record, content = {"bad": str(defect)}, b""
        except ValueError as problem:
            raise UserError(f"{path}, {unit} {number}: {problem}") from None
        _tally(record, content, stats)
        kept = {name: x for name, x in record.items() if x or name in ("score", "question_id")}
        writer.add(kept | {"row": number}, content)


def _tally(record: Record, content: bytes, stats: DatasetStats) -> None:
    if "text" in record:
        stats.counts["text"] += 1
    elif "file" in record:
        modality = modality_of(record["file"]) or (content and modality_of_content(content))
        stats.counts[modality or "unknown"] += 1
    for name in ("texts", "negatives", "answers"):
        if record.get(name):
            stats.counts[name] += 1
    if "question" in record:
        stats.counts["questions"] += 1
    if "labels" in record:
        stats.add_labels(record["labels"], record["several"])
    if "score" in record:
        stats.add_scores([record["score"]])


def read_json(storage: Storage, file: File) -> Any:
    if file.size > _MAX_JSON_BYTES:
        raise UserError(f"{file.path} is over 2 GB of JSON. Write it as JSONL, a row a line.")
    try:
        return json.loads(decode_text(storage.read_range(file, 0, file.size)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.path} is not valid JSON: {error}. Mend it there.") from None


def _as_row(value: Any) -> Row | BadSample:
    if isinstance(value, dict):
        return value
    return BadSample('it is not a JSON object. Write each row as {"name": value, ...}.')


def _jsonl_rows(stream: BinaryIO, path: str) -> NumberedRows:
    # Numbers stay as typed: 1e5 may be a caption.
    decode = json.JSONDecoder(parse_float=str, parse_int=str, strict=False).decode
    for number, line in numbered_lines(stream_text(stream), path):
        if (line := line.strip()) and not line.startswith(("#", "//", "```")):
            try:
                yield number, _as_row(decode(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                yield number, BadSample(f"it is not valid JSON ({cause}). Write one object a line.")


def _parquet_rows(stream: BinaryIO, path: str, stats: DatasetStats) -> NumberedRows:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        stats.details["classes"] = _hugging_face_classes(table.schema_arrow.metadata or {})
        batches = table.iter_batches(_FIRST_ROWS, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, Changed) or is_lasting(error):
            raise
        raise UserError(f"{path} is not an intact Parquet file ({error}). Copy it again.") from None


def _hugging_face_classes(metadata: dict[bytes, bytes]) -> list[str]:
    try:
        return list(json.loads(metadata[b"huggingface"])["info"]["features"]["label"]["names"])
    except (KeyError, TypeError, ValueError):
        return []
