"""Turns a row into an index record, once its columns have their roles.

Records, and the reasons for bad rows, enter the fingerprint. A run would not go on if they changed.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from hvdclip.data.formats.cells import (
    as_captions,
    as_labels,
    as_list,
    as_score,
    as_text,
    embedded_in,
    path_in,
)
from hvdclip.data.formats.tables.jsonl import Row
from hvdclip.data.formats.tables.names import plain
from hvdclip.data.sample import BadSample

# `file` or `text`, and any of `texts`, `negatives`, `labels`, `several`, `score`, `question`,
# `question_id` and `answers`; or `bad`, with the reason.
Record = dict[str, Any]

_PLACEHOLDERS = re.compile(r"(\s*<(image|audio|video)>)*\s*")
# ImageNet's solution files follow a class with the corners of each of its boxes.
_BOXES = re.compile(r"(n\d{8})(?: -?\d+){4}(?: \1(?: -?\d+){4})*")


def _listed(**roles: str | tuple[str, ...] | None) -> dict[str, list[str]]:
    return {role: [x] if isinstance(x, str) else list(x) for role, x in roles.items() if x}


@dataclass(frozen=True, kw_only=True)
class Labels:
    column: str
    separator: str | None = None
    has_names: bool = False
    """The table names its classes, and so -1 is Hugging Face's mark for a withheld label."""

    def add_to(self, record: Record, row: Row) -> None:
        value = row.get(self.column)
        if isinstance(value, str) and (boxes := _BOXES.fullmatch(value.strip())):
            value = boxes[1]
        value = None if self.has_names and value == -1 else value
        record["labels"], record["several"] = as_labels(value, self.separator)


@dataclass(frozen=True, kw_only=True)
class MediaColumns:
    file: str
    captions: tuple[str, ...] = ()
    labels: Labels | None = None
    question: str | None = None
    question_id: str | None = None
    answers: str | None = None
    placeholder: str | None = None
    """ms-swift's query, which must hold nothing but the mark for the file."""

    def roles(self) -> dict[str, list[str]]:
        label = self.labels.column if self.labels else None
        return _listed(
            file=self.file,
            caption=self.captions,
            label=label,
            question=self.question,
            answers=self.answers,
        )

    def record(self, row: Row) -> tuple[Record, bytes]:
        """The record, and the file if the row holds it. Raises ValueError for an unfit table."""
        cell = self._only_file(row)
        content = embedded_in(cell)
        record: Record = {"file": path_in(cell)}
        if content is not None:
            record["embedded"] = True
        elif not record["file"] or "\0" in record["file"]:
            raise BadSample(f"its {self.file} is empty. Fill it in, or remove the row.")
        if self.captions:
            read = _texts if self.placeholder else as_captions
            record["texts"] = [x for name in self.captions for x in read(row.get(name))]
        if self.labels:
            self.labels.add_to(record, row)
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

    def _only_file(self, row: Row) -> Any:
        cell = row.get(self.file)
        if self.placeholder and not _PLACEHOLDERS.fullmatch(
            _conversation(row.get(self.placeholder))
        ):
            raise ValueError(
                f"its {self.placeholder} has text, in a table with {self.file}. Rows that mix "
                "texts and files are not supported. To pair each file with its "
                f"{self.captions[0]} alone, pass --columns caption={self.captions[0]}."
            )
        if not isinstance(cell, list):
            return cell
        if len(cell) > 1:
            raise ValueError(f"its {self.file} lists {len(cell)} files. Write a row for each.")
        return cell[0] if cell else None


@dataclass(frozen=True, kw_only=True)
class TextColumns:
    anchor: str
    positive: str | None = None
    negatives: tuple[str, ...] = ()
    score: str | None = None
    labels: Labels | None = None
    title: str | None = None
    """A document's, which goes before its text."""
    id: str | None = None

    def roles(self) -> dict[str, list[str]]:
        return _listed(
            id=self.id,
            title=self.title,
            anchor=self.anchor,
            positive=self.positive,
            negative=self.negatives,
            score=self.score,
            label=self.labels.column if self.labels else None,
        )

    def record(self, row: Row) -> tuple[Record, bytes]:
        """Raises ValueError for a row that shows the table to be unfit."""
        record: Record = {"text": _conversation(row.get(self.anchor))}
        if self.title:
            record["text"] = as_text(f"{as_text(row.get(self.title))} {record['text']}")
        if self.positive:
            record["texts"] = _texts(row.get(self.positive))
            if not record["texts"]:
                raise ValueError(f"it has no positive. Fill in {self.positive}, or remove the row.")
            if len(record["texts"]) > 1 and plain(self.positive) == "positivemessages":
                raise ValueError(f"{self.positive} needs exactly one list of messages. Keep one.")
            record["negatives"] = [x for name in self.negatives for x in _texts(row.get(name))]
        if self.score:
            if (score := as_score(value := row.get(self.score))) is None:
                raise ValueError(f"its {self.score} is {value!r}. Write a number, such as 0.5.")
            record["score"] = score
        if self.labels:
            self.labels.add_to(record, row)
        if not record["text"]:
            raise BadSample(f"its {self.anchor} is empty. Fill it in, or remove the row.")
        if self.id:
            record["key"] = as_text(row.get(self.id))
        return record, b""


Columns = MediaColumns | TextColumns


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
