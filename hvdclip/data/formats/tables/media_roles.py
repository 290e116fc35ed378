"""Decides which column names a table's files, and which hold their captions and labels."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.choice import Choice
from hvdclip.data.formats.tables.columns import MediaColumns
from hvdclip.data.formats.tables.head import Head, Roles
from hvdclip.data.formats.tables.text_roles import names_a_pair
from hvdclip.data.modalities.base import Modality
from hvdclip.data.sample import OtherModality

# Whether most of these names are those of files near the table.
Exist = Callable[[Sequence[str]], bool]

_VAGUE_FILES = ("filename", "file", "path")


def choose_file_column(
    head: Head, roles: Roles, wanted: Modality | None, exist: Exist
) -> str | None:
    """None for a table of texts."""
    if "file" in roles:
        column = head.given("file", roles["file"][0]) if roles["file"] else None
    elif any(roles.get(x) for x in ("anchor", "positive")):
        column = None
    elif wanted and wanted.is_text:  # For a text model, a column named `path` may be any text.
        named = head.find([*names.FILES, *names.SWIFT_MEDIA])
        column = named if named and head.holds_media(named) else None
    else:
        column = _file_column(head, roles, wanted, exist)
    if column is None and wanted and not wanted.is_text:
        remedy = "Give it as --columns file=NAME, and the files' folder as --media-root."
        raise OtherModality(str(head.error(f"has no column of {wanted.name} files", remedy)))
    return column


def _file_column(head: Head, roles: Roles, wanted: Modality | None, exist: Exist) -> str | None:
    if len(head.embedded) == 1:
        return head.embedded[0]
    usual = [*map(names.plain, wanted.columns if wanted else ()), *names.FILES]
    named = [x for name in usual if (x := head.find([name]))]
    for column in named:
        if column in head.embedded or head.holds_media(column) or exist(head.cells[column]):
            return column
    if (listed := head.find(names.SWIFT_MEDIA)) and head.cells[listed] and _swift(head):
        return listed
    is_pair = names_a_pair(head)
    # A column of web addresses is a list to download, and is read only when it is named.
    local = [x for x in head.columns if head.cells[x] and "://" not in head.cells[x][0]]
    likely = head.embedded or [x for x in local if head.holds_media(x)]
    if len(names.numbered_texts(head.columns)) > 1 and is_pair:  # SNLI names its captions' photos.
        likely = [x for x in likely if not names.is_id(x) or exist(head.cells[x])]
    if not likely and not is_pair:
        likely = [x for x in _may_be_ids(head, roles, local) if exist(head.cells[x])]
        texts = [x for x in head.columns if head.holds_prose(x) and "caption" not in x.lower()]
        # The rows of any table of texts may be numbered like some images that lie near it.
        if likely and texts and head.holds_row_numbers(likely[0]) and not roles.get("caption"):
            readings: list[Roles] = [{"file": likely[:1]}, {"file": []}]
            raise head.ambiguous(f"may hold texts, or name files by {likely[0]!r}", readings)
    if len(likely) > 1:
        raise head.ambiguous("has several columns of files", [{"file": [x]} for x in likely])
    if likely:
        return likely[0]
    if named and not (is_pair and names.plain(named[0]) in _VAGUE_FILES):
        return named[0]
    if not is_pair and head.find(["url", "imageurl"]):
        raise head.error(
            "has no column named filepath",
            "Give the column of files as --columns file=NAME; download web addresses with "
            "img2dataset. For a table of texts, pass --modality text.",
        )
    has_captions = head.find(["caption", "captions", "caption1"]) or roles.get("caption")
    if has_captions and not is_pair and sum(map(head.holds_prose, head.columns)) < 2:
        raise head.error(
            "has captions, but none of its columns names files that are near it",
            "Give their folder as --media-root. For a table of texts, pass --modality text.",
        )
    return None


def _may_be_ids(head: Head, roles: Roles, columns: list[str]) -> list[str]:
    captions = names.numbered_captions(columns) or head.find(["caption", "captions"])
    if sum(map(head.holds_prose, columns)) > 1 and not captions and not roles.get("caption"):
        first = columns[0]  # LJSpeech has an id and two spellings of each text, and no header.
        is_id = head.holds_codes(first) and not head.holds_numbers(first)
        return [first] * (is_id and not head.has_header)
    labels = (*names.LABELS, *names.OTHER_LABELS, *names.SCORES)
    found = [x for x in columns if not head.holds_prose(x) and names.plain(x) not in labels]
    found = [x for x in found if not names.is_metadata(x)]
    return [x for x in found if names.is_id(x) or not head.has_header or not head.holds_numbers(x)]


def _swift(head: Head) -> tuple[str, str] | None:
    """ms-swift's columns for the query and the response."""
    for form in names.SWIFT:
        if (query := head.find(form[:1])) and (response := head.find(form[1:2])):
            return query, response
    return None


def media_columns(choice: Choice, file: str) -> MediaColumns:
    head = choice.head
    choice.take("file", [file])
    choice.warn_of_unused("a table of files", "anchor", "positive", "negative", "score", "id")
    is_told = {"caption", "label"} & choice.given.keys() or head.find(
        (*names.CAPTIONS, *names.LABELS)
    )
    if (swift := _swift(head)) and not is_told:
        if rejected := head.find(form[2] for form in names.SWIFT):
            choice.warn(f"{rejected} is not read, since a table of files has no negatives.")
        return MediaColumns(file=file, captions=swift[1:], placeholder=swift[0])
    captions = _captions(choice)
    label = choice.first_named("label", names.LABELS)
    question = choice.first_named("question", ["question"])
    if not (captions or label or question):
        captions, label = _by_other_names(choice)
    if not (captions or label or question):
        captions, label = _by_content(choice)
    return MediaColumns(
        file=file,
        captions=tuple(captions),
        labels=choice.labels(label),
        question=question,
        question_id=head.find(["questionid"]),
        answers=head.find(names.ANSWERS) if question else None,
    )


def _captions(choice: Choice) -> list[str]:
    if "caption" in choice.given:
        return choice.given["caption"]
    caption = choice.first_named("caption", names.CAPTIONS)
    numbered = names.numbered_captions(choice.free)
    if caption is None:
        return choice.take_all("caption", numbered)
    if others := choice.named(names.CAPTIONS) + numbered:
        choice.warn(
            f"the captions are taken from {caption!r}, and not from {others[0]!r}. To change "
            "that, pass --columns caption=NAME for each column to read."
        )
    return [caption]


def _by_other_names(choice: Choice) -> tuple[list[str], str | None]:
    head = choice.head
    captions = [x for x in choice.named(names.OTHER_CAPTIONS) if not head.holds_numbers(x)]
    if len(captions) > 1 and "caption" not in choice.given:
        raise head.ambiguous(
            "has several columns of captions", [{"caption": [x]} for x in captions]
        )
    if taken := choice.take_all("caption", captions):
        return taken, None
    labels = choice.named(names.OTHER_LABELS)
    # ESC-50 has each class as a number and as a word, and only the word makes a prompt.
    words = [x for x in labels if not head.holds_numbers(x) or x in head.class_names]
    if len(likely := words or labels) > 1 and "label" not in choice.given:
        raise head.ambiguous("has several columns of labels", [{"label": [x]} for x in likely])
    return [], choice.take("label", likely)


def _by_content(choice: Choice) -> tuple[list[str], str | None]:
    head = choice.head
    others = [x for x in choice.free if not names.is_id(x) and head.cells[x]]
    if not others or {"caption", "label"} & choice.given.keys():
        return [], None
    if not head.has_header:
        prose = [x for x in others if head.holds_prose(x) and not head.holds_codes(x)]
        prose = [x for x in prose if not head.holds_categories(x)]
        if prose and all(map(head.holds_numbers, set(others) - set(prose))):
            return prose, None
        is_label = head.holds_numbers(others[0]) or head.holds_categories(others[0])
        is_label |= head.holds_codes(others[0]) and not head.holds_prose(others[0])
        if len(others) == 1 and is_label:
            return [], others[0]
    words = [x for x in others if not (head.holds_numbers(x) or head.holds_codes(x))]
    words.sort(key=head.length, reverse=True)
    captions = [x for x in words if not head.holds_categories(x)][:2] or words[:1]
    labels = sorted(others, key=lambda x: (not head.holds_categories(x), names.is_metadata(x)))
    labels.sort(key=lambda x: not re.search("label|class|categor", x.lower()))
    readings = [{"caption": [x]} for x in captions] + [{"label": [x]} for x in labels]
    raise head.ambiguous("has no column of captions or labels by name", readings)
