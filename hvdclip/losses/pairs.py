"""Losses on labelled pairs, each a function of the pairs' cosines."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.losses.base import LabelRange, Loss, LossSignature
from hvdclip.losses.by_sample import report_sample_losses
from hvdclip.losses.gradients import gather_with_graph
from hvdclip.losses.shares import agree

_INPUTS = ("a", "b", "labels")


class _PairLoss(Loss, ABC):
    def forward(self, a: Tensor, b: Tensor, labels: Tensor | Sequence[float]) -> Tensor:
        """`a`, `b`: this worker's pairs, [n, d] with n ≥ 0. `labels`: [n]."""
        group, name, allowed = resolve_group(self.group), type(self).__name__, self.takes.labels
        assert allowed is not None
        labels = torch.as_tensor(labels, dtype=torch.float64)
        shares = agree(group, name, a, b, mistake=_label_mistake(labels, len(a), allowed))
        with torch.autocast(a.device.type, enabled=False):
            cosines = F.cosine_similarity(a.to(shares.dtype), b.to(shares.dtype))
            rows = torch.stack([cosines, labels.to(cosines, non_blocking=cosines.is_cuda)], dim=1)
            rows = gather_with_graph(group, rows, shares.counts, group.gradient_factor, name)
            cosines, labels = rows[:, 0], rows[:, 1].detach()
            loss = self._of_all(cosines, labels)
            return loss * torch.where(allowed.allows(labels).all(), 1.0, math.nan)

    @abstractmethod
    def _of_all(self, cosines: Tensor, labels: Tensor) -> Tensor: ...


def _label_mistake(labels: Tensor, rows: int, allowed: LabelRange) -> str | None:
    if labels.shape != (rows,):
        return f"labels has shape {list(labels.shape)} for {rows} pairs. Pass one label a pair."
    # Reading labels on a GPU would stall the host. There a wrong one makes the loss NaN instead.
    if labels.device.type == "cpu" and not (fits := allowed.allows(labels)).all():
        row = int(fits.int().argmin())
        return f"row {row} has the label {labels[row]:g}. Labels must be {allowed}."
    return None


class CosineSimilarityLoss(_PairLoss):
    """The mean of (cosine − label)²."""

    takes = LossSignature(_INPUTS, labels=LabelRange(-1, 1))

    def _of_all(self, cosines: Tensor, labels: Tensor) -> Tensor:
        return _reported((cosines - labels).square()).mean()


class ContrastiveLoss(_PairLoss):
    """Pulls pairs labelled 1 together, and pushes those labelled 0 to a distance of `margin`."""

    takes = LossSignature(_INPUTS, labels=LabelRange(0, 1, ends_only=True))

    def __init__(self, margin: float = 0.5, *, group: Any = None) -> None:
        super().__init__(group)
        self.margin = margin

    def _of_all(self, cosines: Tensor, labels: Tensor) -> Tensor:
        terms = self._terms(1 - cosines, labels == 1)
        report_sample_losses(lambda: terms / 2)
        return terms.mean() / 2

    def _terms(self, distances: Tensor, positive: Tensor) -> Tensor:
        return torch.where(positive, distances, (self.margin - distances).relu()).square()


class OnlineContrastiveLoss(ContrastiveLoss):
    """The sum of the same terms over the pairs that overlap with the other class."""

    def _of_all(self, cosines: Tensor, labels: Tensor) -> Tensor:
        distances, positive = 1 - cosines, labels == 1
        d = distances.detach()
        hard = torch.where(positive, d > _lowest(d, ~positive), -d > _lowest(-d, positive))
        return _reported(self._terms(distances, positive) * hard).sum()


def _reported(terms: Tensor) -> Tensor:
    report_sample_losses(lambda: terms)
    return terms


def _lowest(values: Tensor, among: Tensor) -> Tensor:
    """The lowest of `among`, or, where they are fewer than two, the mean of the others."""
    others = (values * ~among).sum() / (~among).sum()
    return torch.where(among.sum() > 1, values.masked_fill(~among, math.inf).min(), others)
