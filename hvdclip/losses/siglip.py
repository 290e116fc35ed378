"""SigLIP's sigmoid loss over the global batch.

With zᵢⱼ = +1 on the diagonal and −1 elsewhere, and xᵢⱼ = −zᵢⱼ (Sᵢⱼ + bias),

    B · L = Σᵢⱼ softplus(xᵢⱼ)        B · dL/dSᵢⱼ = −zᵢⱼ σ(xᵢⱼ)

No cell depends on another, so one sweep gives both.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.losses import foreign
from hvdclip.losses.base import Loss, LossSignature
from hvdclip.losses.by_sample import report_sample_losses
from hvdclip.losses.duplicates import Duplicates, PairIds
from hvdclip.losses.gradients import Gradients, attach
from hvdclip.losses.ids import Integers
from hvdclip.losses.shares import Shares, agree, scalar_mistake
from hvdclip.losses.tiles import Block, Tile

_IGNORED = ("cache_labels", "rank", "world_size", "dist_impl", "chunk_size")
# Beyond this, softplus(x) equals x in float64.
_LINEAR_FROM = 40


class SigLipLoss(Loss):
    """SigLIP's loss on the global batch. Every worker of `group` must call it."""

    takes = LossSignature(("a", "b", "logit_scale", "logit_bias"), keywords=("a_ids", "b_ids"))

    def __init__(self, group: Any = None, **ignored: Any) -> None:
        super().__init__(group)
        foreign.refuse_others("SigLipLoss", ignored, _IGNORED)

    def forward(
        self,
        a: Any = None,
        b: Any = None,
        logit_scale: Any = None,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
        *,
        a_ids: Integers | None = None,
        b_ids: Integers | None = None,
        **other_names: Any,
    ) -> Any:
        """`a`, `b`: this worker's pairs, [n, d] with n ≥ 0. The scale is already exponentiated.

        Two pairs with equal `a_ids` or equal `b_ids` [n] are not each other's negatives.
        """
        a, b, scale = foreign.under_our_names(
            "SigLipLoss", other_names, a=a, b=b, logit_scale=logit_scale
        )
        bias = 0.0 if logit_bias is None else logit_bias
        group, ids, name = resolve_group(self.group), PairIds(a_ids, b_ids), "SigLipLoss"
        mistake = scalar_mistake(logit_scale=scale, logit_bias=bias) or ids.mistake(a)
        shares = agree(group, name, a, b, others=[scale, bias], extras=ids.given, mistake=mistake)
        duplicates = Duplicates.gather(shares, ids.agreed(shares, name, a.device), name)
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            value, gradients = _sigmoids(shares, a, b, scale, bias, duplicates)
        return foreign.as_output(attach(value, gradients, group.gradient_factor), output_dict)


def _sigmoids(
    shares: Shares,
    a: Tensor,
    b: Tensor,
    scale: Tensor | float,
    bias: Tensor | float,
    duplicates: Duplicates | None,
) -> tuple[Tensor, Gradients]:
    group, start, weight = shares.group, shares.own.start, 1 / shares.total
    all_b = group.gather(shares.working(b), "SigLipLoss.b")
    block = Block(shares.working(a), all_b, shares.scalar(scale, a.device))
    shift = shares.scalar(bias, a.device)
    total, dbias = all_b.new_zeros(1), all_b.new_zeros(())
    by_row = report_sample_losses(lambda: all_b.new_zeros(len(a)))

    def signed() -> Iterator[Tile]:
        for tile in block.sweep():
            tile.values.add_(shift)
            positives = tile.pairs(start)[1].neg()
            if duplicates:
                duplicates.leave_out(tile, block.spare(tile))
            tile.pairs(start)[1].copy_(positives)
            tile.values.clamp_(min=block.floor)
            cells = F.softplus(tile.values, threshold=_LINEAR_FROM)
            total.add_(cells.sum())
            if by_row is not None:
                by_row[tile.rows] += cells.sum(1)
            del cells
            yield tile

    def tile_grads() -> Iterator[Tile]:
        for tile in signed():
            tile.values.sigmoid_()
            tile.pairs(start)[1].neg_()
            dbias.add_(tile.values.sum())
            yield tile

    gradients: Gradients = []
    if shares.wants_gradients:
        da, db, dscale = block.pull_back(tile_grads(), weight)
        db = group.reduce_scatter(db, shares.counts, "SigLipLoss.db")
        gradients = [(a, da), (b, db), (scale, dscale), (bias, dbias * weight)]
    else:
        for _ in signed():
            pass
    return group.reduce(total, "SigLipLoss.value")[0] * weight, gradients
