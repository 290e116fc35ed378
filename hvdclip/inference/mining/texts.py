"""The anchors, positives and candidate documents of a dataset, each distinct text once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hvdclip.data.dataset import Dataset
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.opening import refuse_labelled_pairs
from hvdclip.data.sample import Sample
from hvdclip.errors import UserError


@dataclass(frozen=True)
class Anchor:
    text: str
    row: int
    """The first sample that has it."""
    positives: list[int]
    """Places among the documents."""
    twin: int | None
    """The document that is the same text."""


@dataclass(frozen=True)
class Pairs:
    anchors: list[Anchor]
    documents: list[str]

    @classmethod
    def of(cls, samples: Sequence[Sample], corpus: Iterable[str]) -> Pairs:
        """A pair with a score of 0 is none, but its second text is still a candidate."""
        texts = [*corpus, *(text for sample in samples for text in sample.texts)]
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        found: dict[str, tuple[int, dict[int, None]]] = {}
        for row, sample in enumerate(samples):
            for text in sample.texts if sample.score != 0 else ():
                found.setdefault(str(sample.content), (row, {}))[1][places[text]] = None
        if not found:
            raise UserError("no usable row is a matching pair. Try `hvdclip check` on the data.")
        anchors = [Anchor(x, row, list(own), places.get(x)) for x, (row, own) in found.items()]
        return cls(anchors, list(places))


def require_pairs(dataset: Dataset, spec: str) -> None:
    info = dataset.info
    if not (modality := find_modality(info.modality)).is_text:
        raise UserError(f"{spec} holds {modality.plural}. Give pairs of texts to mine for.")
    refuse_labelled_pairs(dataset, spec)
    if not info.has_texts:
        raise UserError(f"{spec} has no positives. Name their column with --columns positive=NAME.")
    if info.has_scores and dataset.first_score_outside(allowed=(0, 1)) is not None:
        raise UserError(
            f"{spec} has scores other than 0 and 1, which do not say what is a match. Keep only "
            "the matching rows, and pass --columns score=."
        )
