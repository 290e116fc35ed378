"""Accuracy and its kin, from scores for each class."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdclip.data.sample import Sample
from hvdclip.losses.linear_probe import rank_classes

_CONFUSED_CLASSES = 40
_NAMES_IN_A_NOTE = 10


def targets_of(
    samples: Sequence[Sample], numbers: Sequence[int], classes: int, *, multi_label: bool
) -> Tensor:
    """Class numbers [n], or a mask [n, classes]. A label's class is `numbers[label]`."""
    if not multi_label:
        return torch.tensor([numbers[sample.labels[0]] for sample in samples])
    rows = [row for row, sample in enumerate(samples) for _ in sample.labels]
    mask = torch.zeros(len(samples), classes, dtype=torch.bool)
    mask[rows, [numbers[label] for sample in samples for label in sample.labels]] = True
    return mask


def count_classes(targets: Tensor, classes: int) -> Tensor:
    return targets.sum(0) if targets.ndim == 2 else targets.bincount(minlength=classes)


def accuracy_names(classes: int) -> list[str]:
    return ["acc1", *["acc5"] * (classes >= 5), "mean_per_class_recall"]


@dataclass(frozen=True)
class Verdicts:
    """For single labels. Among classes that tie, the first is predicted."""

    classes: Sequence[str]
    labels: Tensor
    predictions: Tensor
    places: Tensor
    """Of the label among the classes, from 0; infinite for a class scored −∞."""

    @classmethod
    def reach(cls, scores: Iterable[Tensor], labels: Tensor, classes: Sequence[str]) -> Verdicts:
        """`scores` is [n, classes], in as many pieces as keep it small."""
        predictions, places, start = [], [], 0
        for piece in scores:
            wanted = labels[start : start + len(piece), None].to(piece.device)
            own, earlier = piece.gather(1, wanted), torch.arange(len(classes)).to(wanted) < wanted
            ahead = torch.where(earlier, piece >= own, piece > own).sum(1)
            places.append(torch.where(own[:, 0] > -math.inf, ahead, math.inf).cpu())
            predictions.append(piece.argmax(1).cpu())
            start += len(piece)
        return cls(classes, labels, torch.cat(predictions), torch.cat(places))

    def metrics(self) -> dict[str, float]:
        counts, hits = self._counts(self.labels), self._counts(self.labels[self.places == 0])
        values = {
            "acc1": (self.places < 1).double().mean(),
            "acc5": (self.places < 5).double().mean(),
            "mean_per_class_recall": (hits.double() / counts)[counts > 0].mean(),
        }
        return {name: values[name].item() for name in accuracy_names(len(self.classes))}

    def confusion(self) -> dict[str, Any]:
        """Rows are labels and columns predictions, for the classes that most mistakes involve."""
        wrong = self.labels != self.predictions
        trouble = self._counts(self.labels[wrong]) + self._counts(self.predictions[wrong])
        shown = trouble.argsort(descending=True, stable=True)[:_CONFUSED_CLASSES].sort().values
        places = torch.full((len(self.classes),), -1)
        places[shown] = torch.arange(len(shown))
        rows, columns = places[self.labels], places[self.predictions]
        cells = (rows * len(shown) + columns)[(rows >= 0) & (columns >= 0)]
        return {
            "classes": [self.classes[x] for x in shown.tolist()],
            "counts": cells.bincount(minlength=len(shown) ** 2).view(len(shown), -1).tolist(),
            "of_classes": len(self.classes),
        }

    def _counts(self, numbers: Tensor) -> Tensor:
        return count_classes(numbers, len(self.classes))


def ranking_metrics(scores: Tensor, targets: Tensor) -> dict[str, float]:
    """`map` and `mauc` over the classes that have them. One that no class has is left out."""
    if targets.ndim == 1:
        targets = targets[:, None] == torch.arange(scores.shape[1])
    by_class = rank_classes(scores, targets)
    return {k: float(np.nanmean(x)) for k, x in by_class.items() if not np.isnan(x).all()}


def note_classes(classes: Sequence[str], chosen: Tensor, what: str) -> list[str]:
    """A note that names the `chosen` classes, if there are any."""
    names = [classes[x] for x in chosen.nonzero().flatten().tolist()]
    more = f" and {len(names) - _NAMES_IN_A_NOTE} more" if len(names) > _NAMES_IN_A_NOTE else ""
    return [f"{what}: {', '.join(names[:_NAMES_IN_A_NOTE])}{more}."] if names else []


def note_absent(classes: Sequence[str], targets: Tensor) -> list[str]:
    absent = count_classes(targets, len(classes)) == 0
    return note_classes(classes, absent, "classes without a sample are left out of class means")
