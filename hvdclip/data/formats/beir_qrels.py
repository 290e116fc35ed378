"""Relevance judgements, as BEIR's table, MTEB's JSON lines or TREC's four columns."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import Any, TextIO

from hvdclip.data.formats.cells import as_score, as_text
from hvdclip.data.formats.tables.jsonl import jsonl_rows, numbered_lines
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

_NAMES = (
    ("queryid", "qid", "query"),
    ("corpusid", "docid", "documentid", "pid", "passageid", "did"),
    ("score", "relevance", "rel", "grade", "label"),
)
_REMEDY = "Write the header query-id, corpus-id and score, and those three in each line."


def read_qrels(text: TextIO, path: str) -> Iterator[tuple[int, str, str, float]]:
    """The line, the query's id, the document's id and the grade."""
    first = next((x.strip() for _, x in numbered_lines(text, path) if x.strip()), "")
    rows = _json_rows(text, path) if first.startswith("{") else _table_rows(text, path, first)
    for line, (query, document, score) in rows:
        if (grade := as_score(score)) is None:
            raise UserError(f"{path}, line {line}: its score is {score!r}. {_REMEDY}")
        if not (query and document):
            raise UserError(f"{path}, line {line}: an id is missing. {_REMEDY}")
        yield line, query, document, grade


def _places(header: list[str]) -> list[int] | None:
    """Of the three columns, if this names them all."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    places = [
        plain.index(found[0]) for names in _NAMES if (found := [x for x in names if x in plain])
    ]
    return places if len(places) == len(_NAMES) else None


def _json_rows(text: TextIO, path: str) -> Iterator[tuple[int, list[Any]]]:
    for line, row in jsonl_rows(text, path):
        if isinstance(row, BadSample):
            raise UserError(f"{path}, line {line}: {row}")
        if (places := _places(names := list(row))) is None:
            raise UserError(
                f"{path}, line {line} has {', '.join(names)}. Write query-id, corpus-id and score."
            )
        yield line, [as_text(row[names[at]]) for at in places]


def _table_rows(text: TextIO, path: str, first: str) -> Iterator[tuple[int, list[str]]]:
    # Ids may hold commas and spaces, as DBpedia's do, so a tab wins.
    separator = next((x for x in "\t;," if first.count(x) >= 2), " ")
    places, width = None, 0
    for line, content in numbered_lines(text, path):
        reader = csv.reader([content.strip("\n ")], delimiter=separator, skipinitialspace=True)
        try:
            (cells,) = reader
        except csv.Error as error:
            raise UserError(f"{path}, line {line} is no judgement ({error}). {_REMEDY}") from None
        if not any(cells := [cell.strip() for cell in cells]):
            continue
        if not places or as_score(cells[-1]) is None:
            if named := _places(cells):
                places, width = named, len(cells)
                continue
            if not places:
                places, width = _unnamed_places(cells, f"{path}, line {line}"), len(cells)
        if len(cells) < max(places) + 1 or any(cells[width:]):
            raise UserError(f"{path}, line {line} has {len(cells)} cells, not {width}. {_REMEDY}")
        yield line, [cells[at] for at in places]


def _unnamed_places(cells: list[str], where: str) -> list[int]:
    if len(cells) == 3:
        return [0, 1, 2]
    if len(cells) == 4 and cells[1] in ("0", "Q0"):
        return [0, 2, 3]
    raise UserError(f"{where} is {' '.join(cells)[:100]!r}, and no judgement. {_REMEDY}")
