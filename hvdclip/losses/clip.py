"""CLIP's symmetric cross-entropy over the global batch, with CLAP's options.

With rᵢ and cⱼ the log-sum-exps of row i and column j of S, and weights u and v of mean 1,

    2B · L       = Σᵢ uᵢ (rᵢ − Sᵢᵢ) + Σⱼ vⱼ (cⱼ − Sⱼⱼ)
    2B · dL/dSᵢⱼ = uᵢ exp(Sᵢⱼ − rᵢ) + vⱼ exp(Sᵢⱼ − cⱼ) − [i = j] (uᵢ + vᵢ)

so a worker needs only its own rows of S: one sweep for r and its part of c, one for the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.distributed.group import SingleProcess
from hvdclip.errors import UserError
from hvdclip.losses import foreign
from hvdclip.losses.base import Loss, LossSignature
from hvdclip.losses.gradients import Gradients, attach
from hvdclip.losses.shares import Shares, agree, scalar_mistake
from hvdclip.losses.tiles import Block, Tile, merge_logsumexp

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
        self.takes = LossSignature(("a", "b", "logit_scale", *heads))

    def forward(
        self,
        a: Any = None,
        b: Any = None,
        logit_scale: Any = None,
        logit_scale_t: Any = None,
        a_mlp: Any = None,
        b_mlp: Any = None,
        *,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
        **other_names: Any,
    ) -> Any:
        """`a`, `b`: this worker's pairs, [n, d] with n ≥ 0. Scales are already exponentiated."""
        if isinstance(a_mlp, bool):  # open_clip's order: logit_bias, then output_dict.
            logit_bias, output_dict, logit_scale_t, a_mlp = logit_scale_t, a_mlp, None, None
        a, b, scale, a_mlp, b_mlp = foreign.under_our_names(
            "ClipLoss", other_names, a=a, b=b, logit_scale=logit_scale, a_mlp=a_mlp, b_mlp=b_mlp
        )
        if not self.mlp_loss:
            # A softmax ignores a bias, but DistributedDataParallel waits for its zero gradient.
            loss = self._term(a, b, scale, (b, a), unused=(logit_bias, logit_scale_t))
        elif a_mlp is None or b_mlp is None:
            raise UserError("ClipLoss: mlp_loss=True needs a_mlp, b_mlp and logit_scale_t.")
        else:
            first = self._term(a, b_mlp, scale, (a, a), unused=(logit_bias,))
            loss = (first + self._term(a_mlp, b, logit_scale_t, (b, b))) / 2
        return foreign.as_output(loss, output_dict)

    def _term(
        self,
        a: Tensor,
        b: Tensor,
        scale: Tensor | float,
        weighted_by: tuple[Tensor, Tensor],
        unused: tuple[Any, ...] = (),
    ) -> Tensor:
        group = resolve_group(self.group)
        mistake = scalar_mistake(logit_scale=scale)
        shares = agree(group, "ClipLoss", a, b, others=[scale], mistake=mistake)
        part = 1.0
        if not self.aggregate:
            part = len(a) / shares.total
            shares = replace(shares, group=SingleProcess(), counts=[len(a)])
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            by_row = self._log_weights(shares, weighted_by[0])
            same = weighted_by[0] is weighted_by[1] and self.mlp_loss
            by_column = by_row if same else self._log_weights(shares, weighted_by[1])
            value, gradients = _cross_entropies(shares, a, b, scale, by_row[shares.own], by_column)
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
    shares: Shares, a: Tensor, b: Tensor, scale: Tensor | float, log_u: Tensor, log_v: Tensor
) -> tuple[Tensor, Gradients]:
    group, own = shares.group, shares.own
    all_b = group.gather(shares.working(b), "ClipLoss.b")
    block = Block(shares.working(a), all_b, shares.scalar(scale, a.device))
    r, c = torch.full_like(log_u, -math.inf), torch.full_like(log_v, -math.inf)
    positives = torch.zeros_like(log_v)
    for tile in block.sweep(keep=shares.wants_gradients):
        block.add_logsumexp(tile, 1, r[tile.rows])
        block.add_logsumexp(tile, 0, c[tile.columns])
        rows, cells = tile.pairs(own.start)
        positives[own][rows] = cells
    u, v = log_u.exp(), log_v.exp()
    # Each positive is sent: a difference of two sums would lose a small loss in float32.
    row_terms = (u * (r - positives[own])).sum()
    c, sums = merge_logsumexp(group, c, torch.cat([positives, row_terms[None]]), "ClipLoss")
    weight = 1 / (2 * max(shares.total, 1))
    value = (sums[-1] + (v * (c - sums[:-1])).sum()) * weight
    if not shares.wants_gradients:
        return value, []

    def tile_grads() -> Iterator[Tile]:
        row_levels, column_levels, targets = r - log_u, c - log_v, u + v[own]
        for tile in block.sweep():
            by_row = block.exp_above(tile, row_levels[tile.rows, None], block.spare(tile))
            block.exp_above(tile, column_levels[tile.columns], tile.values).add_(by_row)
            rows, cells = tile.pairs(own.start)
            cells.sub_(targets[rows])
            yield tile

    da, db, dscale = block.pull_back(tile_grads(), weight)
    db = group.reduce_scatter(db, shares.counts, "ClipLoss.db")
    return value, [(a, da), (b, db), (scale, dscale)]
