"""Writes a table's rows into an index."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from hvdclip.data.formats.tables.choice import Choice
from hvdclip.data.formats.tables.columns import Columns, MediaColumns, Record
from hvdclip.data.formats.tables.files import FileOptions, open_table
from hvdclip.data.formats.tables.head import Head
from hvdclip.data.formats.tables.jsonl import Rows
from hvdclip.data.formats.tables.media_roles import choose_file_column, media_columns
from hvdclip.data.formats.tables.split_column import in_split
from hvdclip.data.formats.tables.text_roles import text_columns
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.modalities.registry import modality_of, modality_of_content
from hvdclip.data.sample import BadSample, check_file_size
from hvdclip.errors import UserError

_PASSED_OVER = "passed over: "


@dataclass(frozen=True)
class HeadScanner:
    """Keeps a table's head in an index without records, so that a warm start reads no data."""

    storage: Storage = field(repr=False)
    options: FileOptions

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        with open_table(self.storage, file, self.options, quick=True) as table:
            return DatasetStats(details=dataclasses.asdict(table.head(quick=True)))


@dataclass(frozen=True)
class TableScanner:
    """A record is a `Record` with its `row`: a line of a text file, or a row of any other.

    It knows nothing of the model, so that every command builds and uses the same index.
    """

    storage: Storage = field(repr=False)
    options: FileOptions
    roles: dict[str, tuple[str, ...]]
    file_column: str | None
    """The one that was chosen in the dataset's first table. None if that holds texts."""
    label_separator: str | None
    split: str | None = None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        with open_table(self.storage, file, self.options) as table:
            stats = DatasetStats(details={"format": table.format, "unit": table.unit})
            if not (head := table.head()).rows:
                return stats
            choice = Choice(head, self.roles, self.label_separator)
            columns = self._columns(choice)
            stats.warnings += table.warnings + choice.warnings
            if columns.labels:
                stats.details["classes"] = head.class_names.get(columns.labels.column, [])
            rows = self.select(table.rows(), columns, stats)
            index_rows(
                in_split(rows, choice.split, self.split, stats), file.path, columns, writer, stats
            )
            stats.details["columns"] = columns.roles() | (
                {"split": [choice.split]} if choice.split else {}
            )
            used = {x for names in stats.details["columns"].values() for x in names}
            stats.details["unused"] = [x for x in head.columns if x not in used and x.strip()]
            stats.details["has_header"] = head.has_header
        return stats

    def select(self, rows: Rows, columns: Columns, stats: DatasetStats) -> Rows:
        """The rows that are samples, for a layout in which some are not."""
        return rows

    def _columns(self, choice: Choice) -> Columns:
        head: Head = choice.head
        file = self.file_column
        if file is not None and file not in head.cells:
            file = choose_file_column(head, self.roles, None, lambda names: False)
        elif file is None and "file" not in self.roles:  # ms-swift's may begin in any row.
            late = head.find(["images", "audios", "videos"])
            file = late if late and head.holds_media(late) else None
        return text_columns(choice) if file is None else media_columns(choice, file)


def pass_over(stats: DatasetStats, what: str, where: str) -> None:
    """Counts something in a table that is no sample."""
    stats.counts[_PASSED_OVER + what] += 1
    stats.details.setdefault(_PASSED_OVER + what, where)


def passed_over(stats: DatasetStats, path: str) -> list[str]:
    return [
        f"{path}: passed over {count:,} {key.removeprefix(_PASSED_OVER)}, "
        f"such as {stats.details[key]}."
        for key, count in stats.counts.items()
        if key.startswith(_PASSED_OVER)
    ]


def index_rows(
    rows: Rows, path: str, columns: Columns, writer: IndexWriter, stats: DatasetStats
) -> None:
    if isinstance(columns, MediaColumns) and columns.captions and not columns.labels:
        stats.counts["texts"] += 1  # Even if every one is empty, these were meant to be pairs.
    for number, row in rows:
        try:
            if isinstance(row, BadSample):
                raise row
            record, content = columns.record(row)
            check_file_size(len(content))
        except BadSample as defect:
            # The reason enters the fingerprint, so a run would not go on if it were reworded.
            record, content = {"bad": str(defect)}, b""
        except ValueError as problem:
            raise UserError(f"{path}, {stats.details['unit']} {number}: {problem}") from None
        _tally(record, content, stats)
        key = record.pop("key", "")
        kept = {name: x for name, x in record.items() if x or name in ("score", "question_id")}
        writer.add(kept | {"row": number}, content, key)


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
