"""Decides which columns of a table of texts hold the anchor, its partners and its target."""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.choice import Choice
from hvdclip.data.formats.tables.columns import TextColumns
from hvdclip.data.formats.tables.head import Head
from hvdclip.data.formats.tables.pair_target import pair_target
from hvdclip.data.formats.tables.text_order import negatives_by_order, spare_texts, texts_by_order


def names_a_pair(head: Head) -> bool:
    plain = set(map(names.plain, head.columns))
    anchors, positives = (
        plain & {y for x in z for y in x} for z in (names.ANCHORS, names.POSITIVES)
    )
    series = names.numbered_texts(head.columns)
    is_captions = series and names.plain(series[0]).startswith("caption")
    return bool(anchors and positives) or (len(series) > 1 and not is_captions)


def text_columns(choice: Choice) -> TextColumns:
    head = choice.head
    choice.warn_of_unused("a table of texts", "caption")
    choice.free += choice.given.get("caption", [])
    if any(not x.strip() and head.cells[x] for x in head.columns[1:]):
        raise head.error("has a column without a name", "Name every column, in one header row.")
    if document := _document(choice):
        return document
    label, score = choice.first_named("label", names.LABELS), _score(choice)
    anchor, positive, negatives = _by_name(choice)
    is_named = bool(anchor and positive)
    is_classified = choice.given.get("anchor") and choice.given.get("label")
    if not is_named and not is_classified:
        if positive is None and "positive" not in choice.given:
            positive = _by_hints(choice, bool(anchor) + len(negatives))
        if label is None and score is None and positive is None and not negatives:
            label = _other_label(choice, has_text=anchor is not None)
        anchor, positive = texts_by_order(choice, anchor, positive, label, bool(label or score))
    assert anchor is not None
    if positive is None:
        return _single(choice, anchor, label, score, negatives)
    label, score = pair_target(choice, label, score, by_order=not (is_named and head.has_header))
    if not negatives and positive in head.cells:
        negatives = negatives_by_order(choice, positive, is_named)
    ids = choice.named(["id", "docid"]) if names.plain(anchor) in names.BODIES else []
    return TextColumns(
        anchor=anchor,
        positive=positive,
        negatives=tuple(negatives),
        score=score,
        labels=choice.labels(label),
        id=choice.take("id", ids),
    )


def _document(choice: Choice) -> TextColumns | None:
    """A corpus as BEIR and Pyserini write it, whose title is part of the document."""
    ids = choice.given.get("id") or [x for x in choice.free if x.lower() in names.DOCUMENT_IDS]
    has_partners = any(choice.given.get(x) for x in ("anchor", "positive", "label", "score"))
    others = (*names.LABELS, *names.SCORES, *(x for tier in names.ANCHORS for x in tier))
    if not ids or has_partners or choice.named(others) or not choice.named(names.BODIES):
        return None
    title, bodies = choice.head.find(["title"], choice.free), choice.named(names.BODIES)
    partners = [x for x in choice.texts() if x not in bodies]
    if not title and "id" not in choice.given and any(map(choice.head.holds_prose, partners)):
        return None
    return TextColumns(anchor=bodies[0], title=title, id=ids[0])


def _score(choice: Choice) -> str | None:
    """A list holds a teacher's scores for the negatives, and is no target."""
    head = choice.head
    found = [x for x in choice.named(names.SCORES) if x not in head.lists]
    return choice.take("score", found)


def _by_name(choice: Choice) -> tuple[str | None, str | None, list[str]]:
    head = choice.head
    for form in names.SWIFT:
        query, response, rejected = (head.find([x], choice.free) for x in form)
        if query and (response or rejected or form[0] == "messages"):
            anchor, positive = choice.take("anchor", [query]), choice.take("positive", [response])
            if "positive" not in choice.given:  # Without that column, each row is seen to lack it.
                positive = positive or form[1].replace("positive", "positive_")
            others = [rejected] if rejected else []
            return anchor, positive, _negatives(choice, others, anchor, positive)
    anchor = _one_of(choice, "anchor", names.ANCHORS)
    # A `document` or an `answer` may stand alone or come first, where nothing asks for it.
    is_asked = anchor or spare_texts(choice) or len(choice.texts()) > 2
    positive = _one_of(choice, "positive", names.POSITIVES[: 2 if is_asked else 1])
    series = names.numbered_texts(choice.free)
    series = series if len(series) > 1 or anchor or positive else []
    anchor = anchor or choice.take("anchor", series)
    positive = positive or choice.take("positive", series)
    return anchor, positive, _negatives(choice, series, anchor, positive)


def _negatives(choice: Choice, others: list[str], *pair: str | None) -> list[str]:
    found = [x for x in choice.free if x in others or names.is_negative(x)]
    hinted = list(filter(names.hints_at_negative, choice.texts()))
    if not found and len(choice.texts()) - len(hinted) + sum(map(bool, pair)) >= 2:
        found = hinted
    return choice.take_all("negative", found)


def _one_of(choice: Choice, role: str, tiers: Sequence[Sequence[str]]) -> str | None:
    head, vague = choice.head, choice.named(["context", "document", "passage"])
    codes = [x for x in vague if head.holds_codes(x) and any(map(head.holds_prose, choice.texts()))]
    tiered = ([x for x in choice.named(tier) if x not in codes] for tier in tiers)
    found = next(filter(None, tiered), [])
    is_the_pair = role == "anchor" and sorted(found) == sorted(choice.texts()) and len(found) == 2
    if is_the_pair:
        found.sort(key=head.columns.index)
    elif len(found) > 1 and role not in choice.given:
        raise head.ambiguous(f"has several names for the {role}", [{role: [x]} for x in found])
    return choice.take(role, found)


def _by_hints(choice: Choice, named_texts: int) -> str | None:
    """The positive by a word of its name, in a table of more than two texts."""
    texts = choice.texts()
    if len(texts) + named_texts < 3:
        return None
    positives = list(filter(names.hints_at_positive, texts))
    if len(positives) > 1:
        readings = [{"positive": [x]} for x in positives]
        raise choice.head.ambiguous("has several names for the positive", readings)
    return choice.take("positive", positives)


def _other_label(choice: Choice, *, has_text: bool) -> str | None:
    head = choice.head
    if head.has_header:
        # In `source,target`, the target is a text.
        found = [
            x
            for x in choice.named(names.OTHER_LABELS)
            if not head.holds_prose(x) or head.holds_categories(x)
        ]
        found = [x for x in found if names.plain(x) != "target" or not choice.named(["source"])]
    else:
        found = [x for x in choice.free if head.holds_numbers(x) and not head.holds_row_numbers(x)]
        found = [x for x in found if head.holds_categories(x)]
    others = [x for x in choice.texts() if x not in found]
    if has_text + len(others) != 1:
        return None
    if len(found) > 1 and "label" not in choice.given:
        raise head.ambiguous("has several columns of labels", [{"label": [x]} for x in found])
    return choice.take("label", found)


def _single(
    choice: Choice, anchor: str, label: str | None, score: str | None, negatives: list[str]
) -> TextColumns:
    head = choice.head
    if negatives or (score and not label and choice.given.get("positive") != []):
        raise head.error(
            "has too few columns of texts", "Give a pair as --columns anchor=NAME positive=NAME."
        )
    if anchor in head.lists and label in head.lists and names.plain(anchor) != "messages":
        raise head.error(f"has a list in each {anchor!r}", "Write a row for each text.")
    choice.warn_of_unused("texts without a positive", "score")
    ids = [x for x in choice.free if names.is_id(x) and x.strip() and "unnamed" not in x.lower()]
    if not head.has_header:
        ids = [x for x in choice.free if head.holds_codes(x)]
    distinct = [x for x in ids if len(set(head.cells[x])) == head.rows and not label]
    return TextColumns(anchor=anchor, labels=choice.labels(label), id=choice.take("id", distinct))
