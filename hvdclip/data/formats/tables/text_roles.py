"""Decides which columns of a table of texts hold the anchor, its partners and its target."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.choice import Choice
from hvdclip.data.formats.tables.columns import TextColumns
from hvdclip.data.formats.tables.head import Head, Roles
from hvdclip.data.formats.tables.pair_target import pair_target

_FEW_CLASSES = 10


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
        anchor, positive = _by_order(choice, anchor, positive, label, bool(label or score))
    assert anchor is not None
    if positive is None:
        return _single(choice, anchor, label, score, negatives)
    label, score = pair_target(choice, label, score, by_order=not (is_named and head.has_header))
    if not negatives and positive in head.cells and not (score and head.has_header):
        negatives = _further_texts(choice, positive, is_named)
    is_passage = names.plain(anchor) in names.BODIES and names.plain(positive) == "title"
    return TextColumns(
        anchor=anchor,
        positive=positive,
        negatives=tuple(negatives),
        score=score,
        labels=choice.labels(label),
        id=choice.take("id", choice.named(["id"]) if is_passage else []),
    )


def _document(choice: Choice) -> TextColumns | None:
    """A corpus as BEIR and Pyserini write it, whose title is part of the document."""
    ids = choice.given.get("id") or [x for x in choice.free if x.lower() in names.DOCUMENT_IDS]
    has_partners = any(choice.given.get(x) for x in ("anchor", "positive", "label", "score"))
    others = (*names.LABELS, *names.SCORES, *(x for tier in names.ANCHORS for x in tier))
    if not ids or has_partners or choice.named(others) or not choice.named(names.BODIES):
        return None
    title = choice.head.find(["title"], choice.free)
    return TextColumns(anchor=choice.named(names.BODIES)[0], title=title, id=ids[0])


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
            return (
                anchor,
                positive,
                _negatives(choice, [rejected] if rejected else [], anchor, positive),
            )
    anchor = _one_of(choice, "anchor", names.ANCHORS)
    positive = _one_of(choice, "positive", names.POSITIVES)
    series = names.numbered_texts(choice.free)
    if len(series) > 1 or anchor or positive:
        anchor = anchor or choice.take("anchor", series)
        positive = positive or choice.take("positive", series)
        return anchor, positive, _negatives(choice, series, anchor, positive)
    return anchor, positive, _negatives(choice, [], anchor, positive)


def _negatives(choice: Choice, others: list[str], *pair: str | None) -> list[str]:
    found = [x for x in choice.free if x in others or names.is_negative(x)]
    hinted = list(filter(names.hints_at_negative, _texts(choice)))
    if not found and len(_texts(choice)) - len(hinted) + sum(map(bool, pair)) >= 2:
        found = hinted
    return choice.take_all("negative", found)


def _one_of(choice: Choice, role: str, tiers: Sequence[Sequence[str]]) -> str | None:
    head, vague = choice.head, choice.named(["context", "document", "passage"])
    codes = [x for x in vague if head.holds_codes(x) and any(map(head.holds_prose, _texts(choice)))]
    tiered = ([x for x in choice.named(tier) if x not in codes] for tier in tiers)
    found = next(filter(None, tiered), [])
    if len(found) > 1 and role not in choice.given:
        raise head.ambiguous(f"has several names for the {role}", [{role: [x]} for x in found])
    return choice.take(role, found)


def _by_hints(choice: Choice, named_texts: int) -> str | None:
    """The positive by a word of its name, in a table of more than two texts."""
    texts = _texts(choice)
    if len(texts) + named_texts < 3:
        return None
    positives = list(filter(names.hints_at_positive, texts))
    if len(positives) > 1:
        readings = [{"positive": [x]} for x in positives]
        raise choice.head.ambiguous("has several names for the positive", readings)
    return choice.take("positive", positives)


def _texts(choice: Choice) -> list[str]:
    """The free columns that are not ids, metadata or numbers."""
    head = choice.head
    found = [x for x in choice.free if not names.is_id(x) and not names.is_metadata(x)]
    return [x for x in found if not head.holds_numbers(x)]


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
    others = [x for x in _texts(choice) if x not in found]
    if has_text + len(others) != 1:
        return None
    if len(found) > 1 and "label" not in choice.given:
        raise head.ambiguous("has several columns of labels", [{"label": [x]} for x in found])
    return choice.take("label", found)


def _by_order(
    choice: Choice, anchor: str | None, positive: str | None, label: str | None, has_target: bool
) -> tuple[str | None, str | None]:
    head = choice.head
    needed = (anchor is None) + (positive is None and choice.given.get("positive") != [])
    texts = _without_codes(head, _texts(choice), needed)
    if len(texts) < needed - bool(label):
        spare = _spare_texts(choice)[: needed - len(texts)]
        texts = [x for x in choice.free if x in texts + spare]
    if label and not anchor and not positive and len(texts) > 1:
        texts = _beside_a_label(choice, texts, label)
    if has_target and head.has_header:
        _refuse_spare_prose(head, texts, ["anchor", "positive"][bool(anchor) :][:needed])
    if needed == 2 and not all(map(head.holds_categories, texts)):
        # Under a header, a word may be the anchor of several of its definitions.
        is_glossary = len(texts) == 2 and head.has_header and not _holds_classes(head, texts[0])
        is_glossary = is_glossary and not choice.named(names.OTHER_LABELS)
        suspects = texts[1:] if is_glossary else texts[:2]
        if any(map(head.holds_categories, suspects)) and (len(texts) > 2 or not has_target):
            raise _unclear(head, texts)
    anchor = anchor or choice.take("anchor", texts)
    if anchor is None:
        raise head.error("has no column of texts", "Give one as --columns anchor=NAME.")
    return anchor, positive or choice.take("positive", texts)


def _refuse_spare_prose(head: Head, texts: list[str], roles: list[str]) -> None:
    """A score is for one pair, so order cannot make the other texts negatives."""
    prose = sorted(filter(head.holds_prose, texts), key=head.length, reverse=True)
    if len(prose) > len(roles) > 0:
        pairs = itertools.combinations(prose[:4], len(roles))
        readings = [{x: [y] for x, y in zip(roles, pair, strict=True)} for pair in pairs]
        raise head.ambiguous("has more texts than its scores or labels can be for", readings)


def _holds_classes(head: Head, column: str) -> bool:
    cells = head.cells[column]
    return len(set(cells)) <= min(_FEW_CLASSES, len(cells) / 4)


def _without_codes(head: Head, texts: list[str], needed: int) -> list[str]:
    """Codes are ids, unless the table has too little else."""
    others = [x for x in texts if not head.holds_codes(x)]
    if len(others) >= needed or any(map(head.holds_prose, others)):
        return others
    if texts and not others and not head.has_header:
        reading = {"anchor": texts[:1], "positive": texts[1:2]}
        raise head.ambiguous("holds only ids or codes", [reading])
    return texts if head.has_header else others


def _spare_texts(choice: Choice) -> list[str]:
    """A `prompt` or a `source` is a text after all, where a pair has no other."""
    head = choice.head
    spare = [x for x in choice.free if names.is_metadata(x) and head.cells[x]]
    spare = [x for x in spare if not (head.holds_codes(x) or head.holds_categories(x))]
    partners = ("source", "prompt") if choice.named(["target", "completion"]) else ()
    return [x for x in spare if head.holds_prose(x) or names.plain(x) in partners]


def _unclear(head: Head, texts: list[str]) -> Exception:
    category = next(filter(head.holds_categories, texts))
    others = [x for x in texts if not head.holds_categories(x)]
    readings: list[Roles] = [{"anchor": texts[:1], "positive": texts[1:2]}]
    if len(others) > 1:
        readings.insert(0, {"anchor": others[:1], "positive": others[1:2], "negative": others[2:]})
    labels = [x for x in head.columns if head.holds_categories(x)]
    labels.sort(key=lambda x: (names.plain(x) not in names.OTHER_LABELS, -len(head.cells[x])))
    longest = [max(texts, key=head.length)]
    readings[-1:-1] = ({"anchor": longest, "label": [x]} for x in labels[:2])
    return head.ambiguous(f"has the same few words again and again in {category!r}", readings)


def _beside_a_label(choice: Choice, texts: list[str], label: str) -> list[str]:
    """Two texts and a label are a scored pair, or a document with a title and its class."""
    head, body = choice.head, choice.head.find(names.BODIES, texts)
    is_number = head.holds_numbers(label) and len(head.class_names.get(label, ())) < 3
    if not is_number and body and names.plain(body) == "text":
        return [body]
    if is_number and not (body and head.find(["title", "headline"], texts)):
        return texts
    pair = {"anchor": texts[:1], "positive": texts[1:2], "score" if is_number else "label": [label]}
    single: Roles = {"anchor": [body or texts[0]], "positive": [], "label": [label]}
    raise head.ambiguous("may hold pairs, or texts with their classes", [single, pair])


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


def _further_texts(choice: Choice, positive: str, is_named: bool) -> list[str]:
    """As in sentence-transformers, the texts after the positive are negatives."""
    head = choice.head
    after = head.columns[head.columns.index(positive) + 1 :]
    found = [x for x in _texts(choice) if x in after and not names.hints_at_positive(x)]
    found = [x for x in found if x in head.lists or not head.holds_categories(x)]
    found = [
        x
        for x in found
        if names.plain(x) not in ("title", *names.POSITIVES[1], *names.ANCHORS[1]) or not is_named
    ]
    if head.holds_prose(positive):
        found = [x for x in found if head.holds_prose(x) or not head.cells[x]]
    if not head.holds_codes(positive):
        found = [x for x in found if not head.holds_codes(x)]
    if found and head.has_header and "negative" not in choice.given:
        choice.warn(
            f"{found[0]!r} is taken for negatives, by its place alone. If it holds something "
            "else, pass --columns negative=."
        )
    return choice.take_all("negative", found)
