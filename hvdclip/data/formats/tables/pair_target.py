"""Decides which column scores or classifies a pair of texts."""

from __future__ import annotations

from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.choice import Choice
from hvdclip.data.formats.tables.head import Head, Roles, flags_for

_INFERENCE = {"entailment", "neutral", "contradiction", "not_entailment", "-"}
_VERDICTS = {"yes", "no", "true", "false"}


def pair_target(
    choice: Choice, label: str | None, score: str | None, *, by_order: bool
) -> tuple[str | None, str | None]:
    """A pair's label, which is a class such as entailment, or else its score."""
    head = choice.head
    if label is None and score is None and "label" not in choice.given:
        cells = {x: {cell.lower() for cell in head.cells[x]} for x in choice.free}
        inference = [x for x in choice.free if cells[x] - {"-"} and cells[x] <= _INFERENCE]
        verdicts = [x for x in choice.free if cells[x] and cells[x] <= _VERDICTS]
        verdicts = [x for x in verdicts if names.hints_at_match(x) or not head.has_header]
        label = choice.take("label", choice.named(["goldlabel"]) + inference + verdicts)
    has_numbers = label and (head.holds_numbers(label, 0.5) or not head.cells[label])
    if label and has_numbers and not _numbers_classes(head, label):
        if score is None or ("label" in choice.given and "score" not in choice.given):
            if head.find(["hypothesis"]) and set(head.cells[label]) <= {"0", "1"}:
                choice.warn(
                    f"{label!r} is read as a score, so 1 must mean entailment. If it does, pass "
                    f"{flags_for({'score': [label]})}. If 0 does, swap the two."
                )
            return None, label
        if "score" not in choice.given:
            raise head.ambiguous("has two scores", [{"score": [label]}, {"score": [score]}])
    if score or label:
        return (None, score) if score else (label, None)
    return None, None if "score" in choice.given else _unnamed_score(choice, by_order=by_order)


def _numbers_classes(head: Head, label: str) -> bool:
    """In sets for inference, 0 is the match, so the numbers would be scores the wrong way round."""
    if classes := head.class_names.get(label):
        return len(classes) > 2 or classes[0].lower() == "entailment"
    numbers = set(head.cells[label]) - {"-1"}
    return bool(head.find(["hypothesis"])) and "2" in numbers and numbers <= {"0", "1", "2"}


def _unnamed_score(choice: Choice, *, by_order: bool) -> str | None:
    head = choice.head
    numbers = [x for x in choice.free if head.holds_numbers(x) and not head.holds_row_numbers(x)]
    numbers = [x for x in numbers if names.may_be_score(x) and x not in head.lists]
    if not numbers:
        return None
    if len(hinted := list(filter(names.hints_at_match, numbers))) == 1:
        return choice.take("score", hinted)
    if not by_order:
        choice.warn(
            f"{numbers[0]!r} is not read. If it scores the pairs, pass --columns score=NAME."
        )
        return None
    fractions = [x for x in numbers if not all(map(str.isdecimal, head.cells[x]))]
    small = fractions or [x for x in numbers if all(len(cell) < 3 for cell in head.cells[x])]
    if len(small) != 1 or head.has_header:
        readings: list[Roles] = [{"score": [x]} for x in (small or numbers)[:3]]
        raise head.ambiguous("has numbers that may be scores", [*readings, {"score": []}])
    # AG News and its like begin each row with a class, which counts from 1.
    if small == head.columns[:1] and not fractions and "0" not in head.cells[small[0]]:
        single: Roles = {"anchor": [max(head.columns, key=head.length)], "label": small}
        raise head.ambiguous("begins with a class or a score", [single, {"score": small}])
    return choice.take("score", small)
