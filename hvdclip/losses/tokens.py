"""Next-token cross-entropy with a weight for each token."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.losses.base import Loss, LossSignature, widened
from hvdclip.losses.gradients import global_mean
from hvdclip.losses.shares import raise_together

_IGNORED = -100


class TokenLoss(Loss):
    """The weighted sum over the global batch, divided by its number of counted tokens."""

    takes = LossSignature(("token_logits", "token_labels"), ("token_weights",))

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> Tensor:
        """Position t of `logits` [n, T, V] predicts `labels` [n, T] at t + 1; −100 is ignored.

        `num_items_in_batch` replaces the global count, and is the same on every worker.
        """
        group = resolve_group(self.group)
        raise_together(group, "loss_scale", _mistake(logits, labels, weights))
        # Shifting the labels, not the logits, spares a copy of the largest tensor.
        targets = F.pad(labels.to(logits.device, torch.int64), (0, 1), value=_IGNORED)[:, 1:]
        with torch.autocast(logits.device.type, enabled=False):
            terms = F.cross_entropy(
                widened(logits).flatten(0, 1), targets.flatten(), reduction="none"
            )
            if weights is not None:
                terms = terms * F.pad(weights.to(terms), (0, 1))[:, 1:].flatten()
        count: Tensor | float = (targets != _IGNORED).sum()
        if num_items_in_batch is not None:
            count = num_items_in_batch * (group.rank == 0)
        return global_mean(group, terms.sum(), count, "loss_scale")


def _mistake(logits: Tensor, labels: Tensor, weights: Tensor | None) -> str | None:
    shapes = [list(x.shape) for x in (logits, labels, weights) if x is not None]
    if logits.ndim != 3 or any(shape != shapes[0][:2] for shape in shapes[1:]):
        return f"the shapes are {shapes}. Pass logits [n, T, V], and labels and weights [n, T]."
    if labels.device.type == "cpu":
        wrong = (labels != _IGNORED) & ((labels < 0) | (labels >= logits.shape[2]))
        if wrong.any():
            row, at = wrong.nonzero()[0].tolist()
            return (
                f"row {row} has the label {int(labels[row, at])} at position {at}. Labels must be "
                f"below {logits.shape[2]}, or {_IGNORED} to be ignored."
            )
    return None
