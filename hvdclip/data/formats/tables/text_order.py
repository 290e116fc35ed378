"""Gives roles by their order to the columns of texts whose names tell nothing."""

from __future__ import annotations

import itertools

from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.choice import Choice
from hvdclip.data.formats.tables.head import Head, Roles

_FEW_CLASSES = 10


def texts_by_order(
    choice: Choice, anchor: str | None, positive: str | None, label: str | None, has_target: bool
) -> tuple[str | None, str | None]:
    head = choice.head
    needed = (anchor is None) + (positive is None and choice.given.get("positive") != [])
    texts = choice.texts()
    # A formula and its name are a pair, while a code and an abstract are a corpus.
    is_corpus = choice.named(x for x in names.BODIES if x != "description")
    if not head.has_header or len(head.columns) > 2 or is_corpus:
        texts = _without_codes(head, texts, needed)
    texts = _with_spares(choice, texts, needed, is_labelled=bool(label))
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
    if not (texts or anchor or positive) and head.has_header and len(choice.free) == 1:
        texts = [x for x in choice.free if not (names.is_id(x) or head.holds_numbers(x))]
    anchor = anchor or choice.take("anchor", texts)
    if anchor is None:
        raise head.error("has no column of texts", "Give one as --columns anchor=NAME.")
    return anchor, positive or choice.take("positive", texts)


def negatives_by_order(choice: Choice, positive: str, is_named: bool) -> list[str]:
    """As in sentence-transformers, the texts after the positive are negatives."""
    head = choice.head
    after = head.columns[head.columns.index(positive) + 1 :]
    found = [x for x in choice.texts() if x in after and not names.hints_at_positive(x)]
    # SICK's sentence_A_original is another form of sentence_A.
    taken = [f"{x}_" for x in head.columns if x not in choice.free and names.numbered_texts([x])]
    found = [x for x in found if not x.startswith(tuple(taken))]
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


def spare_texts(choice: Choice) -> list[str]:
    """A `prompt` or a `source` is a text after all, where a pair has no other."""
    head = choice.head
    spare = [x for x in choice.free if (names.is_metadata(x) or names.is_id(x)) and head.cells[x]]
    spare = [x for x in spare if not (head.holds_codes(x) or head.holds_categories(x))]
    partners = ("source", "prompt") if head.find(["target", "completion", "response"]) else ()
    return [x for x in spare if head.holds_prose(x) or names.plain(x) in partners]


def _with_spares(choice: Choice, texts: list[str], needed: int, *, is_labelled: bool) -> list[str]:
    head, spare, least = choice.head, spare_texts(choice), needed - is_labelled
    prompts = [x for x in spare if names.plain(x) in names.PROMPTS and head.varies(x)]
    # They are better than a model's name, or a system prompt that every row repeats.
    strong = [x for x in texts if head.varies(x) and (head.holds_prose(x) or not is_labelled)]
    if prompts and len(strong) + len(prompts) >= least:
        texts = strong
        leading = [x for x in prompts if not texts or head.is_before(x, texts[0])]
        texts = (leading or prompts * (len(texts) < least))[: max(0, needed - len(texts))] + texts
    elif len(texts) < least:
        texts = texts + spare[: needed - len(texts)]
    unread = [x for x in prompts if x not in texts and names.plain(x) in names.PROMPTS[:2]]
    if unread and needed == 2:
        choice.warn(f"{unread[0]!r} is not read. To choose, pass --columns anchor=NAME.")
    return [x for x in choice.free if x in texts]


def _without_codes(head: Head, texts: list[str], needed: int) -> list[str]:
    """Codes are ids, unless the table has too little else."""
    others = [x for x in texts if not head.holds_codes(x)]
    if len(others) >= needed or any(map(head.holds_prose, others)):
        return others
    if texts and not others and not head.has_header:
        reading = {"anchor": texts[:1], "positive": texts[1:2]}
        raise head.ambiguous("holds only ids or codes", [reading])
    return texts if head.has_header else others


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
