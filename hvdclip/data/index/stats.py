"""What indexing learns about a dataset as a whole."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.class_names import ClassFile, count_from_one, doubts_about_zero, match_by_id
from hvdclip.data.dataset import DatasetInfo
from hvdclip.data.modalities.registry import modality_names
from hvdclip.errors import UserError

_FEW_SCORES = 16
_MAX_CLASSES = 1_000_000

log = logging.getLogger(__name__)


@dataclass
class DatasetStats:
    counts: Counter[str] = field(default_factory=Counter)
    """Samples by modality, and those with texts, negatives, labels, multi_label and so on."""
    labels: set[str] = field(default_factory=set)
    scores: set[float] = field(default_factory=set)
    """All the distinct scores while they are few; after that, some, with both extremes."""
    warnings: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """What the layout's own reader wants to remember."""

    def add_labels(self, names: Sequence[str], several: bool) -> None:
        self.labels.update(names)
        self.counts["labels"] += bool(names)
        self.counts["multi_label"] += several

    def add_scores(self, scores: Iterable[float]) -> None:
        self.scores.update(scores)
        if len(self.scores) > 4 * _FEW_SCORES:
            ranked = sorted(self.scores)
            self.scores = {*ranked[:_FEW_SCORES], ranked[-1]}

    def merge(self, other: DatasetStats) -> None:
        self.counts.update(other.counts)
        self.labels |= other.labels
        self.add_scores(other.scores)
        self.warnings += other.warnings
        self.details = other.details | self.details

    def dump(self) -> list[Any]:
        return [self.counts, sorted(self.labels), sorted(self.scores), self.warnings, self.details]

    @classmethod
    def load(cls, dumped: list[Any]) -> DatasetStats:
        counts, labels, scores, warnings, details = dumped
        return cls(Counter(counts), set(labels), set(scores), warnings, details)

    def modality(self, wanted: str | None) -> str:
        """The wanted one if the data has it, or else the commonest."""
        if wanted and self.counts[wanted]:
            return wanted
        return max(modality_names(), key=self.counts.__getitem__)

    def info(self, **known: Any) -> DatasetInfo:
        scores = tuple(sorted(self.scores))
        learnt: dict[str, Any] = {
            "has_texts": self.counts["texts"] > 0,
            "has_negatives": self.counts["negatives"] > 0,
            "has_scores": bool(scores),
            "has_questions": self.counts["questions"] > 0,
            "has_answers": self.counts["answers"] > 0,
            "multi_label": self.counts["multi_label"] > 0,
            "score_bounds": (scores[0], scores[-1]) if scores else None,
            "score_values": scores if 0 < len(scores) <= _FEW_SCORES else None,
            "warnings": tuple(self.warnings),
        }
        classes = known.get("classes", ())
        if self.labels and all(name == str(number) for number, name in enumerate(classes)):
            learnt["unused_numbers"] = frozenset(classes) - self.labels
        return DatasetInfo(**learnt | known)


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts `2.tar` before `10.tar`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name


def sorted_classes(names: Collection[str]) -> list[str]:
    """Numbers by value, and words as torchvision sorts class folders."""
    return sorted(names, key=natural_key if all(x.isdecimal() for x in names) else None)


def number_classes(
    labels: Collection[str], names: Sequence[str], origin: str
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The class names, and the class of each label as it is written in the data.

    Labels are looked up by their ids in `names`, the dataset's own list, if it has ids. Otherwise
    whole numbers index it. Without a list they keep their value, so that a split which lacks a
    class numbers the others alike, unless they are too sparse for that.
    """
    if not labels:
        return (), {}
    if by_id := match_by_id(names, labels):
        return by_id
    if all(re.fullmatch(r"0|[1-9][0-9]{0,8}", label) for label in labels):
        highest = max(map(int, labels))
        if names and highest >= len(names) and not set(labels) <= set(names):
            if count_from_one(labels, len(names)):
                return tuple(names), {label: int(label) - 1 for label in labels}
            raise UserError(
                f"{origin} has the label {highest}, but only {len(names)} class names. Add the "
                "missing names to classnames.txt, or begin each line with its label and a tab."
            )
        if isinstance(names, ClassFile) and not set(labels) <= set(names):
            for doubt in doubts_about_zero(labels, names.path, names):
                log.warning("%s: %s", origin, doubt)
        if not names and highest < min(max(1000, 10 * len(labels)), _MAX_CLASSES):
            names = [str(number) for number in range(highest + 1)]
        if highest < len(names):
            return tuple(names), {label: int(label) for label in labels}
    classes = list(names) if set(labels) <= set(names) else sorted_classes(labels)
    return tuple(classes), {name: number for number, name in enumerate(classes)}
