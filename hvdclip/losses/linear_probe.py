"""CLAP's losses and metrics for a classifier head, over the global batch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.errors import UserError, unknown_name
from hvdclip.losses.base import Loss, LossSignature, widened
from hvdclip.losses.gradients import global_mean
from hvdclip.losses.shares import raise_together

log = logging.getLogger(__name__)

_LOSSES = ("bce", "ce", "mse")
_METRICS = ("map", "acc", "mauc")


class LPLoss(Loss):
    """bce or mse, a mean over all cells, or ce, a mean over rows. Every worker must call it."""

    takes = LossSignature(("class_logits", "class_labels"))

    def __init__(self, loss_name: str, *, group: Any = None) -> None:
        super().__init__(group)
        if loss_name not in _LOSSES:
            raise unknown_name("probe loss", loss_name, _LOSSES)
        self.name = loss_name

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        """`pred`: logits [n, C]. `target`: class numbers [n], or one-hot or multi-hot [n, C]."""
        group = resolve_group(self.group)
        raise_together(group, "LPLoss", _target_mistake(pred, target))
        return global_mean(group, self.row_losses(pred, target).sum(), len(pred), "LPLoss")

    def row_losses(self, pred: Tensor, target: Tensor) -> Tensor:
        """[n], with no collective. The loss is their mean over the global batch."""
        pred, target = widened(pred), target.to(pred.device)
        with torch.autocast(pred.device.type, enabled=False):
            if self.name == "ce":
                return F.cross_entropy(pred, _as_numbers(target), reduction="none")
            cells = F.binary_cross_entropy_with_logits if self.name == "bce" else F.mse_loss
            return cells(pred, _as_hot(target, pred.shape[1]).to(pred), reduction="none").mean(1)


class LPMetrics:
    """map and mauc (means over classes of average precision and ROC AUC), and acc.

    A class without a positive, or for mauc without a negative, is left out of the mean. After
    `evaluate`, `left_out` lists such classes by metric.
    """

    def __init__(self, metric_names: Sequence[str] = _METRICS, *, group: Any = None) -> None:
        if isinstance(metric_names, str):
            metric_names = metric_names.split(",")
        self.names = [name.strip() for name in metric_names]
        for name in self.names:
            if name not in _METRICS:
                raise unknown_name("probe metric", name, _METRICS)
        self.group = group
        self.left_out: dict[str, list[int]] = {}

    def evaluate(self, pred: Any, target: Any) -> dict[str, float]:
        """The metrics of all workers' rows, given as to `LPLoss`. Every worker must call it."""
        group = resolve_group(self.group)
        pred, target = (torch.as_tensor(x).detach().cpu() for x in (pred, target))
        mistake = _target_mistake(pred, target)
        if mistake is None and not (finite := pred.isfinite().all(1)).all():
            mistake = f"row {int(finite.int().argmin())} of pred is not finite. Check the model."
        raise_together(group, "LPMetrics", mistake)
        hot = _as_hot(target, pred.shape[1])
        parts = group.gather_values([widened(pred), hot > 0.5, _as_numbers(hot)], "LPMetrics")
        if len({part[0].shape[1] for part in parts}) > 1:
            raise UserError("LPMetrics: the workers' pred differ in width. Make them equal.")
        scores, positive, labels = map(torch.cat, zip(*parts, strict=True))
        if len(scores) == 0:
            raise UserError("LPMetrics: no worker has any rows. Pass at least one prediction.")
        results = {"acc": (scores.argmax(1) == labels).double().mean().item()}
        self.left_out = {}
        if ranked := [name for name in self.names if name != "acc"]:
            by_class = rank_classes(scores, positive)
            results |= {name: self._mean(name, by_class[name], group.rank) for name in ranked}
        return {name: results[name] for name in self.names}

    evaluate_mertics = evaluate

    def _mean(self, name: str, by_class: np.ndarray, rank: int) -> float:
        missing = np.flatnonzero(np.isnan(by_class)).tolist()
        needs = "a positive" if name == "map" else "both a positive and a negative"
        if len(missing) == len(by_class):
            raise UserError(f"LPMetrics: {name} needs a class with {needs}. Pass more rows.")
        if missing:
            self.left_out[name] = missing
            if rank == 0:
                shown = ", ".join(map(str, missing[:20])) + (", ..." if len(missing) > 20 else "")
                log.warning("%s leaves out classes without %s: %s", name, needs, shown)
        return float(np.nanmean(by_class))


def rank_classes(scores: Tensor, positive: Tensor) -> dict[str, np.ndarray]:
    """Each class's average precision (`map`) and ROC AUC (`mauc`), NaN where it has none.

    They are scikit-learn's, ties included, from one sort a class instead of two curves. On 10,000
    rows of 100 classes its two functions took 1.5 s and this 0.06 s, and a probe calls it up to 150
    times. They also refuse the score −∞, which a class unseen in training has.
    """
    precisions, areas = np.full((2, scores.shape[1]), np.nan)
    for c, (column, wanted) in enumerate(zip(scores.numpy().T, positive.numpy().T, strict=True)):
        hits, misses = np.sort(column[wanted]), np.sort(column[~wanted])
        if len(hits) == 0:
            continue
        beaten = misses.searchsorted(hits, "left")
        found = len(hits) - hits.searchsorted(hits, "left")
        precisions[c] = np.mean(found / (found + len(misses) - beaten))
        if len(misses):
            areas[c] = np.mean(beaten + misses.searchsorted(hits, "right")) / (2 * len(misses))
    return {"map": precisions, "mauc": areas}


def _as_numbers(target: Tensor) -> Tensor:
    return target.long() if target.ndim == 1 else widened(target).argmax(1)


def _as_hot(target: Tensor, classes: int) -> Tensor:
    if target.ndim == 2:
        return target
    return target[:, None] == torch.arange(classes, device=target.device)


def _target_mistake(pred: Tensor, target: Tensor) -> str | None:
    if pred.ndim != 2 or target.shape not in (pred.shape, pred.shape[:1]):
        return (
            f"pred has shape {list(pred.shape)} and target {list(target.shape)}. Pass pred as "
            "[rows, classes], and target in that shape or as one class number a row."
        )
    if target.ndim == 1 and target.device.type == "cpu":
        wrong = (target < 0) | (target >= pred.shape[1]) | (target != target.long())
        if wrong.any():
            row = int(wrong.int().argmax())
            return (
                f"row {row} has the label {target[row]:g}. "
                f"Labels must be whole numbers from 0 to {pred.shape[1] - 1}."
            )
    return None
