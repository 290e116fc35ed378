"""Files of class names whose lines also hold ids, such as `n01440764 tench, Tinca tinca`."""

from __future__ import annotations

import ast
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from hvdclip.errors import UserError

# A number, or an id of WordNet or of AudioSet.
_ID = re.compile(r"[0-9]{1,18}|n[0-9]{8}|/[a-z]/\w+")
_BEGINS_WITH_ID = re.compile(rf'"?({_ID.pattern})[\s,;:|=.)"]')
# `1 cat`, `1. cat`, `1 - cat`, and ImageNet's `n02119789 1 kit_fox`.
_SPACED = re.compile(r"(?:(n[0-9]{8}) +([0-9]+)|(\S+?)[.)]?) +(?:- +)?(\S.*)")
_HEADER_WORD = r"(id|index|idx|number|wnid|synset|mid|class|label|category|display|name|words)"
_HEADER = re.compile(rf"\W*{_HEADER_WORD}([\W_]*{_HEADER_WORD})+\W*", re.IGNORECASE)


class ClassFile(tuple[str, ...]):
    """The lines of a file of class names. Only the labels can show whether they hold ids."""

    path: str

    @classmethod
    def of(cls, path: str, lines: Sequence[str]) -> ClassFile:
        file = cls(lines)
        file.path = path
        return file


@dataclass(frozen=True)
class _Listing:
    ids: list[list[str]]
    """Each column of ids."""
    names: list[str]
    """With their synonyms, after commas."""
    spaced: bool = False


def match_by_id(
    file: Sequence[str], labels: Collection[str]
) -> tuple[tuple[str, ...], dict[str, int]] | None:
    """The classes in the order of their ids, and the class of each label.

    None if the lines are plain names, as they always are unless they come as a `ClassFile`.
    """
    if not isinstance(file, ClassFile) or not labels:
        return None
    if {plain_name(x) for x in labels} <= {plain_name(x) for x in file}:
        return None
    wanted = {_key(label) for label in labels}
    if (listing := next(_listings(file, wanted), None) or _among_others(file, wanted)) is None:
        return None
    ids = max(listing.ids, key=lambda column: len(wanted.intersection(column)))
    rows = sorted(zip(ids, listing.names, strict=True), key=lambda x: (len(x[0]), x[0]))
    names = _first_synonyms([name for _, name in rows])
    by_id = {own: place for place, (own, _) in enumerate(rows)}
    if wanted <= by_id.keys():
        return names, {label: by_id[_key(label)] for label in labels}
    by_name = _by_name([name for _, name in rows])
    if all(plain_name(label) in by_name for label in labels):
        return names, {label: by_name[plain_name(label)] for label in labels}
    counts_up = any(list(by_id) == [str(x + n) for n in range(len(ids))] for x in (0, 1))
    fit_most = 2 * len(wanted & by_id.keys()) > len(wanted)
    if listing.spaced and all(map(str.isdecimal, ids)) and not (counts_up or fit_most):
        return None  # Such as `3 wheeler` and `18 hole course`.
    unknown = [x for x in labels if _key(x) not in by_id and plain_name(x) not in by_name]
    raise UserError(
        f"{file.path} has ids from {rows[0][0]} to {rows[-1][0]}, but none for the data's label "
        f"{min(unknown or labels)!r}. Begin each line with a label as the data writes it, then a "
        "tab and the name. Or write only the names, in the order of the labels."
    )


def count_from_one(labels: Collection[str], names: int) -> bool:
    """Whether these numbers run from 1 to the number of names."""
    numbers = list(map(int, labels))
    return (min(numbers), max(numbers)) == (1, names)


def doubts_about_zero(labels: Collection[str], path: str, names: Sequence[str]) -> list[str]:
    """A warning for numbers that are read as counting from 0, but may as well count from 1."""
    if min(map(int, labels)) != 1:
        return []
    return [
        f"no label is 0, but the labels are taken to count from 0, so 1 is {names[1]!r}. If it is "
        f"{names[0]!r}, begin each line of {path} with its label and a tab."
    ]


def _among_others(file: ClassFile, labels: set[str]) -> _Listing | None:
    """Lines with ids under a title. Taking all for names would give each label another's."""
    marked = [at for at, line in enumerate(file) if _BEGINS_WITH_ID.match(line)]
    if len(marked) < 2 or not (listing := next(_listings([file[x] for x in marked], labels), None)):
        return None
    named = max(len(labels.intersection(column)) for column in listing.ids)
    others = sorted(set(range(len(file))) - set(marked))
    strays = [x for x in others if x > marked[0] and any(map(str.isalpha, file[x]))]
    if named == len(labels) and not strays:
        return listing
    if named == len(labels) or (2 * named > len(labels) and len(marked) > 4 * len(others)):
        stray = file[(strays or others)[0]]
        raise UserError(
            f"most lines of {file.path} begin with an id, but {stray[:100]!r} does not. Give it "
            "one, or remove it."
        )
    return None


def plain_name(name: str) -> str:
    return name.replace("_", " ").casefold()


def _key(label: str) -> str:
    """`007` and a spreadsheet's `7.0` are both 7."""
    return found[1] if (found := re.fullmatch(r"0*([0-9]+)(\.0)?", label)) else label


def _by_name(names: Sequence[str]) -> dict[str, int]:
    """A whole name wins over a first synonym, and that over the others."""
    places: dict[str, int] = {}
    parts = [[x.strip() for x in name.split(",")] for name in names]
    for spellings in ([[x] for x in names], [x[:1] for x in parts], parts):
        for place, own in enumerate(spellings):
            for spelling in own:
                places.setdefault(plain_name(spelling), place)
    return places


def _first_synonyms(names: Sequence[str]) -> tuple[str, ...]:
    """Classes that share their first synonym keep all of theirs, or they would tie."""
    firsts = [name.partition(",")[0].strip() for name in names]
    counts = Counter(firsts)
    return tuple(x if counts[x] == 1 else name for x, name in zip(firsts, names, strict=True))


def _listings(lines: Sequence[str], labels: set[str]) -> Iterator[_Listing]:
    """Each way to read all the lines as ids with names."""
    if (rows := _mapping(lines)) and (listing := _listing(rows, labels, "\t")):
        yield listing
    lines = lines[1:] if _HEADER.fullmatch(lines[0]) else lines
    for separator in "\t,;:|= ":
        rows = [_cells(line, separator) for line in lines]
        listing = _listing(rows, labels, separator)
        if listing and (separator == "\t" or not _are_quantities(listing.names)):
            yield listing


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        found = _SPACED.fullmatch(line.replace("\t", " "))
        return [x for x in found.groups() if x] if found else []
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell for x in cells if (cell := x.strip())]


def _mapping(lines: Sequence[str]) -> list[list[str]]:
    """The rows of a JSON or Python dict, such as `{"0": ["n01440764", "tench"]}`."""
    try:
        found = ast.literal_eval("\n".join(lines)) if lines[0].startswith("{") else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    items = found.items() if isinstance(found, dict) else ()
    return [list(map(str, [key, *(x if isinstance(x, list) else [x])])) for key, x in items]


def _listing(rows: list[list[str]], labels: set[str], separator: str) -> _Listing | None:
    if not rows or (width := min(map(len, rows))) < 2:
        return None
    columns = [[_key(row[at]) for row in rows] for at in range(width)]
    places = [at for at, cells in enumerate(columns) if all(map(_ID.fullmatch, cells))]
    # Before a comma or a space, a label that is a word is a synonym or a part of the name.
    are_codes = separator not in ", " or all(re.search(r"[0-9]", x) for x in columns[0])
    if 0 not in places and are_codes and labels <= set(columns[0]):
        places.insert(0, 0)
    if separator == " ":
        places = [at for at in places if at < width - 1]
    places = places[: width - 1]
    ids = [columns[at] for at in places if len(set(columns[at])) == len(rows)]
    others = [[x for at, x in enumerate(row) if at not in places] for row in rows]
    names = [", ".join(x) if separator == "," else x[0] for x in others]
    return _Listing(ids, names, separator == " ") if ids else None


def _are_quantities(names: Sequence[str]) -> bool:
    """`1 star` and `2 stars`, or `9:15` and `10:30`, are nothing without their numbers."""
    units = {re.sub(r"[\W\d_]|s\b", "", name.casefold()) for name in names}
    return units == {""} or 2 * len(units) <= len(names)
