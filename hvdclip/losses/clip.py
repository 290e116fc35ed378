"""CLIP's symmetric cross-entropy over the global batch, with CLAP's options.

With rᵢ and cⱼ the log-sum-exps of row i and column j of S, and weights u and v of mean 1,

    2B · L       = Σᵢ uᵢ (rᵢ − Sᵢᵢ) + Σⱼ vⱼ (cⱼ − Sⱼⱼ)
    2B · dL/dSᵢⱼ = uᵢ exp(Sᵢⱼ − rᵢ) + vⱼ exp(Sᵢⱼ − cⱼ) − [i = j] (uᵢ + vᵢ)

so a worker needs only its own rows of S: one sweep for r and its part of c, one for the gradient.
The sweeps sum only the negatives, and Sᵢᵢ is added afterwards. A small loss and its gradient are
then no difference of two nearly equal numbers.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.distributed.group import SingleProcess
from hvdclip.errors import UserError
from hvdclip.losses import foreign
from hvdclip.losses.base import Loss, LossSignature
from hvdclip.losses.by_sample import report_sample_losses
from hvdclip.losses.duplicates import Duplicates, PairIds
from hvdclip.losses.fused.choice import negatives_of
from hvdclip.losses.gradients import Gradients, attach
from hvdclip.losses.ids import Integers
from hvdclip.losses.shares import Shares, agree, scalar_mistake
from hvdclip.losses.tiles import merge_logsumexp

_IGNORED = ("local_loss", "gather_with_grad", "cache_labels", "rank", "world_size", "use_horovod")


class ClipLoss(Loss):
    """CLIP's loss on the global batch. Every worker of `group` must call it.

    `mlp_loss` gives CLAP's four terms, and `weight_loss_kappa` weights each sample by
    exp(its similarity to the mean / κ). With `aggregate=False` negatives come from a worker's own
    rows, so the result depends on the shares.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        mlp_loss: bool = False,
        weight_loss_kappa: float = 0.0,
        aggregate: bool = True,
        **ignored: Any,
    ) -> None:
        super().__init__(group)
        foreign.refuse_others("ClipLoss", ignored, _IGNORED)
        if not weight_loss_kappa >= 0:
            raise UserError(f"weight_loss_kappa is {weight_loss_kappa}. Use 0 (off) or more.")
        self.mlp_loss = mlp_loss
        self.weight_loss_kappa = weight_loss_kappa
        self.aggregate = aggregate
        heads = ("logit_scale_t", "a_mlp", "b_mlp") if mlp_loss else ()
        self.takes = LossSignature(("a", "b", "logit_scale", *heads), keywords=("a_ids", "b_ids"))

    def forward(
        self,
        a: Any = None,
        b: Any = None,
        logit_scale: Any = None,
        logit_scale_t: Any = None,
        a_mlp: Any = None,
        b_mlp: Any = None,
        *,
        a_ids: Integers | None = None,
        b_ids: Integers | None = None,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
        **other_names: Any,
    ) -> Any:
        """`a`, `b`: this worker's pairs, [n, d] with n ≥ 0. Scales are already exponentiated.

        Two pairs with equal `a_ids` or equal `b_ids` [n] are not each other's negatives.
        """
        ids = PairIds(a_ids, b_ids)
        if isinstance(a_mlp, bool):  # open_clip's order: logit_bias, then output_dict.
            logit_bias, output_dict, logit_scale_t, a_mlp = logit_scale_t, a_mlp, None, None
        a, b, scale, a_mlp, b_mlp = foreign.under_our_names(
            "ClipLoss", other_names, a=a, b=b, logit_scale=logit_scale, a_mlp=a_mlp, b_mlp=b_mlp
        )
        if not self.mlp_loss:
            # A softmax ignores a bias, but DistributedDataParallel waits for its zero gradient.
            loss = self._term(a, b, scale, ids, (b, a), unused=(logit_bias, logit_scale_t))
        elif a_mlp is None or b_mlp is None:
            raise UserError("ClipLoss: mlp_loss=True needs a_mlp, b_mlp and logit_scale_t.")
        else:
            first = self._term(a, b_mlp, scale, ids, (a, a), unused=(logit_bias,))
            loss = (first + self._term(a_mlp, b, logit_scale_t, ids, (b, b))) / 2
        return foreign.as_output(loss, output_dict)

    def _term(
        self,
        a: Tensor,
        b: Tensor,
        scale: Tensor | float,
        ids: PairIds,
        weighted_by: tuple[Tensor, Tensor],
        unused: tuple[Any, ...] = (),
    ) -> Tensor:
        group = resolve_group(self.group)
        mistake = scalar_mistake(logit_scale=scale) or ids.mistake(a)
        shares = agree(group, "ClipLoss", a, b, others=[scale], extras=ids.given, mistake=mistake)
        own_ids = ids.agreed(shares, "ClipLoss", a.device)
        part = 1.0
        if not self.aggregate:
            part = len(a) / shares.total
            shares = replace(shares, group=SingleProcess(), counts=[len(a)])
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            by_row = self._log_weights(shares, weighted_by[0])
            same = weighted_by[0] is weighted_by[1] and self.mlp_loss
            by_column = by_row if same else self._log_weights(shares, weighted_by[1])
            duplicates = Duplicates.gather(shares, own_ids, "ClipLoss")
            value, gradients = _cross_entropies(
                shares, a, b, scale, duplicates, by_row[shares.own], by_column
            )
            if not self.aggregate:
                value = group.reduce(value[None] * part, "ClipLoss.value")[0]
        zeros = [(x, torch.zeros_like(x)) for x in unused if isinstance(x, Tensor)]
        return attach(value, [*gradients, *zeros], part * group.gradient_factor)

    def _log_weights(self, shares: Shares, x: Tensor) -> Tensor:
        """[B]: the logarithms of weights whose mean is 1."""
        if self.weight_loss_kappa == 0 or shares.total == 0:
            return x.new_zeros(shares.total, dtype=shares.dtype)
        everyone = shares.group.gather(shares.working(x), "ClipLoss.weights")
        closeness = everyone @ everyone.mean(0) / self.weight_loss_kappa
        return closeness.log_softmax(0) + math.log(shares.total)


def _cross_entropies(
    shares: Shares,
    a: Tensor,
    b: Tensor,
    scale: Tensor | float,
    duplicates: Duplicates | None,
    log_u: Tensor,
    log_v: Tensor,
) -> tuple[Tensor, Gradients]:
    group, own = shares.group, shares.own
    all_b = group.gather(shares.working(b), "ClipLoss.b")
    negatives = negatives_of(
        shares.working(a), all_b, shares.scalar(scale, a.device), own.start, duplicates
    )
    by_row, by_column, positives = negatives.logsumexps(keep=shares.wants_gradients)
    u, v = log_u.exp(), log_v.exp()
    sums = log_v.new_zeros(shares.total + 1)
    sums[own], sums[-1] = positives, (u * _surprise(by_row, positives)).sum()
    by_column, sums = merge_logsumexp(group, by_column, sums, "ClipLoss")
    all_positives, weight = sums[:-1], 1 / (2 * max(shares.total, 1))
    value = (sums[-1] + (v * _surprise(by_column, all_positives)).sum()) * weight
    report_sample_losses(
        lambda: (
            (u * _surprise(by_row, positives) + (v * _surprise(by_column, all_positives))[own]) / 2
        )
    )
    if not shares.wants_gradients:
        return value, []
    r, c = by_row.logaddexp(positives), by_column.logaddexp(all_positives)
    diagonal = -u * (by_row - r).exp() - (v * (by_column - c).exp())[own]
    da, db, dscale = negatives.pull_back(r - log_u, c - log_v, diagonal, weight)
    db = group.reduce_scatter(db, shares.counts, "ClipLoss.db")
    return value, [(a, da), (b, db), (scale, dscale)]


def _surprise(negatives: Tensor, positives: Tensor) -> Tensor:
    """rᵢ − Sᵢᵢ, from the log-sum-exp of the negatives. An infinite positive makes it NaN."""
    return torch.logaddexp(negatives - positives, positives - positives)
