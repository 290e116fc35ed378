"""Decides what each column of a table is, and turns a row into an index record."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hvdclip.data.formats.cells import as_captions, as_labels, as_list, as_score, as_text
from hvdclip.data.modalities.registry import find_modality, modality_of
from hvdclip.data.sample import BadSample, OtherModality
from hvdclip.errors import UserError

Row = Mapping[str, Any]
# `file` or `text`, and any of `texts`, `negatives`, `labels`, `several`, `score`, `question`,
# `question_id` and `answers`; or `bad`, with the reason.
Record = dict[str, Any]

_FILES = ("filepath", "imagepath", "image", "filename", "file", "path", "img", "audio", "video")
_CAPTIONS = ("title", "caption", "captions", "text", "texts", "txt")
_LABELS = ("label", "labels", "class")
_TARGETS = ("label", "labels", "score", "scores")
_ANSWERS = ("answers", "answer")
_TEXTS = ("question", "anchor", "positive", "negative", "sentence1", "sentence2")
_ROW_NUMBERS = ("", "unnamed0", "indexlevel0", "id", "idx", "index")
_SWIFT = [
    ("messages", "positive_messages", "negative_messages"),
    ("query", "response", "rejected_response"),
]


def plain(name: str) -> str:
    """`File Path ` and `filepath` are the same column."""
    return re.sub(r"[\W_]", "", name.casefold())


def _embedded(value: Any) -> bytes | None:
    value = value.get("bytes") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else None


def _path(value: Any) -> str:
    if isinstance(value, dict):
        return as_text(value.get("path"))
    return "" if isinstance(value, bytes) else as_text(value)


def names_media(value: Any) -> bool:
    return isinstance(value, str) and modality_of(value.strip()) is not None


@dataclass(frozen=True, kw_only=True)
class ColumnNames:
    """What the user said about the columns."""

    file: str | None = None
    caption: str | None = None
    label: str | None = None
    label_separator: str | None = None
    modality: str | None = None

    def known(self) -> set[str]:
        """The names by which a header row is recognised."""
        named = [plain(x) for x in (self.file, self.caption, self.label) if x]
        swift = [plain(name) for form in _SWIFT for name in form]
        return {*named, *_FILES, *_CAPTIONS, *_LABELS, *_TARGETS, *_ANSWERS, *swift, *_TEXTS}


class _Header:
    def __init__(self, path: str, columns: Iterable[str]) -> None:
        self.path, self.columns = path, list(columns)

    def find(self, usual: Sequence[str], named: str | None = None, flag: str = "") -> str | None:
        for name in [plain(named)] if named else usual:
            matches = [column for column in self.columns if plain(column) == name]
            if named in matches:
                return named
            if len(matches) > 1:
                raise self.error(f"has {len(matches)} columns named {name}", "Rename all but one.")
            if matches:
                return matches[0]
        if named:
            raise self.error(f"has no column {named!r}", f"Give one of them as {flag}.")
        return None

    def error(self, problem: str, remedy: str) -> UserError:
        found = ", ".join(repr(column[:60]) for column in self.columns[:30])
        return UserError(f"{self.path} {problem}. The columns found are {found}. {remedy}")


def _roles(**columns: str | None) -> str:
    return ", ".join(f"{role}: {column}" for role, column in columns.items() if column)


@dataclass(frozen=True)
class MediaColumns:
    file: str
    caption: str | None
    label: str | None
    label_separator: str | None
    question: str | None
    question_id: str | None
    answers: str | None

    def describe(self) -> str:
        return _roles(
            file=self.file, caption=self.caption, label=self.label, question=self.question
        )

    def record(self, row: Row) -> tuple[Record, bytes]:
        """The record, and the image if the row holds it."""
        content = _embedded(row.get(self.file))
        record: Record = {"file": _path(row.get(self.file))}
        if content is not None:
            record["embedded"] = True
        elif not record["file"] or "\0" in record["file"]:
            raise BadSample(f"its {self.file} is empty. Fill it in, or remove the row.")
        if self.caption:
            record["texts"] = as_captions(row.get(self.caption))
        if self.label:
            record["labels"], record["several"] = as_labels(
                row.get(self.label), self.label_separator
            )
        if self.question:
            record["question"] = as_text(row.get(self.question))
            number = as_text(row.get(self.question_id or ""))
            integer = re.fullmatch(r"(0|[1-9]\d{0,17})(\.0)?", number)
            record["question_id"] = int(integer[1]) if integer else number
            answers = row.get(self.answers or "")
            listed = as_list(answers)
            record["answers"] = [
                x for x in map(as_text, [answers] if listed is None else listed) if x
            ]
        return record, content or b""


@dataclass(frozen=True)
class TextColumns:
    anchor: str
    positive: str | None
    negatives: tuple[str, ...]
    target: str | None
    label_separator: str | None

    def describe(self) -> str:
        if not self.positive:
            return _roles(text=self.anchor, label=self.target)
        negatives = " and ".join(self.negatives)
        return _roles(
            anchor=self.anchor, positive=self.positive, negatives=negatives, score=self.target
        )

    def record(self, row: Row) -> tuple[Record, bytes]:
        """Raises ValueError for a row that shows the table to be unfit."""
        record: Record = {"text": _conversation(row.get(self.anchor))}
        target = row.get(self.target or "")
        if self.positive:
            record["texts"] = _texts(row.get(self.positive))
            if not record["texts"]:
                raise ValueError(f"it has no positive. Fill in {self.positive}, or remove the row.")
            if plain(self.positive) == "positivemessages" and len(record["texts"]) > 1:
                raise ValueError(f"{self.positive} needs exactly one list of messages. Keep one.")
            record["negatives"] = [x for name in self.negatives for x in _texts(row.get(name))]
            if self.target and (score := as_score(target)) is None:
                raise ValueError(f"its {self.target} is {target!r}. Write a number, such as 0.5.")
            if self.target:
                record["score"] = score
        elif self.target:
            record["labels"], record["several"] = as_labels(target, self.label_separator)
        if not record["text"]:
            raise BadSample(f"its {self.anchor} is empty. Fill it in, or remove the row.")
        return record, b""


def _conversation(value: Any) -> str:
    """A text, or ms-swift's messages with a line for each."""
    if isinstance(value, list):
        return as_text("\n".join(filter(None, map(as_text, value))))
    return as_text(value)


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list):
        return list(as_captions(value))
    conversations = [value] if any(isinstance(x, dict) and "role" in x for x in value) else value
    return [text for text in map(_conversation, conversations) if text]


def choose_columns(
    path: str, first_rows: Sequence[Row], names: ColumnNames
) -> MediaColumns | TextColumns:
    header = _Header(path, dict.fromkeys(column for row in first_rows for column in row))
    if any(map(names_media, header.columns)):
        raise header.error("has no header row", "Add one, such as filepath,title.")
    # For a text model, a column named `path` or `url` may be just another text.
    of_files = any(map(names_media, first_rows[0].values())) and header.find(_FILES)
    wanted = find_modality(names.modality) if names.modality else None
    wants_texts = wanted is not None and wanted.is_text
    file = _file_column(header, first_rows, names) if of_files or not wants_texts else None
    if file is None:
        if wanted and not wants_texts:
            problem = f"has no column of {wanted.name} files"
            remedy = "Name it filepath, or give its name as --csv-img-key."
            raise OtherModality(str(header.error(problem, remedy)))
        return _text_columns(header, first_rows, names)
    question = header.find(["question"])
    columns = MediaColumns(
        file,
        header.find(_CAPTIONS, names.caption, "--csv-caption-key"),
        header.find(_LABELS, names.label, "--csv-label-key"),
        names.label_separator,
        question,
        header.find(["questionid"]),
        header.find(_ANSWERS) if question else None,
    )
    others = [x for x in header.columns if x != file and plain(x) not in _ROW_NUMBERS]
    if others and not (columns.caption or columns.label or question):
        raise header.error(
            "has no column of captions or labels",
            "Name it title or label, or give its name as --csv-caption-key or --csv-label-key.",
        )
    return columns


def _file_column(header: _Header, rows: Sequence[Row], names: ColumnNames) -> str | None:
    if names.file:
        return header.find((), names.file, "--csv-img-key")
    embedded = [x for x in header.columns if any(_embedded(row.get(x)) for row in rows)]
    if len(embedded) == 1:
        return embedded[0]
    own = find_modality(names.modality).columns if names.modality else ()
    if usual := header.find([*map(plain, own), *_FILES]):
        return usual
    hits = Counter(x for row in rows for x, value in row.items() if names_media(value))
    # A column of web addresses is a list to download, and is read only when it is named.
    likely = [x for x, n in hits.items() if 2 * n > len(rows) and "://" not in str(rows[0].get(x))]
    if len(likely) == 1:
        return likely[0]
    if embedded or likely or header.find(["url", "imageurl"]):
        raise header.error(
            "has no column named filepath",
            "Give the column of files as --csv-img-key; download web addresses with img2dataset.",
        )
    return None


def _text_columns(header: _Header, rows: Sequence[Row], names: ColumnNames) -> TextColumns:
    target = header.find(_TARGETS, names.label, "--csv-label-key")
    for form in _SWIFT:
        anchor, positive, negative = (header.find([plain(name)]) for name in form)
        if anchor and (positive or negative or form[0] == "messages"):
            return TextColumns(anchor, positive or form[1], (negative or form[2],), target, None)
    if any(not x.strip() and row.get(x) for x in header.columns[1:] for row in rows):
        raise header.error("has a column without a name", "Name every column, in one header row.")
    texts = [x for x in header.columns if x != target and plain(x) not in _ROW_NUMBERS]
    if target and (text := header.find(["text"])) and plain(target).startswith("label"):
        # Hugging Face's classification sets spell the label out in a further column.
        texts = [x for x in texts if x == text or not plain(x).startswith("label")]
        if all(as_score(row.get(target)) is None for row in rows):  # Words are no pair's target.
            texts = [text]
    if len(texts) < (2 if target and plain(target).startswith("score") else 1):
        raise header.error(
            "has too few columns of texts", "Write the anchor first, then its positive."
        )
    positive = texts[1] if len(texts) > 1 else None
    return TextColumns(texts[0], positive, tuple(texts[2:]), target, names.label_separator)
