"""The cross-entropy from a teacher's softmax over the global batch to the student's, both ways.

With rᵢ and cⱼ the log-sum-exps of the student's S, and P the sum of the teacher's row-wise and
column-wise softmax,

    2B · L       = Σᵢ rᵢ + Σⱼ cⱼ − Σᵢⱼ Pᵢⱼ Sᵢⱼ
    2B · dL/dSᵢⱼ = exp(Sᵢⱼ − rᵢ) + exp(Sᵢⱼ − cⱼ) − Pᵢⱼ

so a worker sweeps its own rows of both matrices twice: for the log-sum-exps, and for the rest.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from hvdclip.distributed.discovery import resolve_group
from hvdclip.losses.base import Loss
from hvdclip.losses.gradients import Gradients, attach
from hvdclip.losses.shares import Shares, agree, scalar_mistake
from hvdclip.losses.tiles import Block, Tile, merge_logsumexp

_NAME = "DistillationLoss"


class DistillationLoss(Loss):
    """Every worker of `group` must call it. The teacher gets no gradient."""

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        scale: Tensor | float,
        teacher_a: Tensor,
        teacher_b: Tensor,
        teacher_scale: Tensor | float,
    ) -> Tensor:
        """This worker's pairs, n ≥ 0: the student's are [n, d], and the teacher's [n, e]."""
        group = resolve_group(self.group)
        mistake = scalar_mistake(scale=scale, teacher_scale=teacher_scale)
        if teacher_a.shape != teacher_b.shape or teacher_a.shape[:-1] != a.shape[:-1]:
            mistake = "the teacher needs a pair of vectors for each of the student's."
        shares = agree(group, _NAME, a, b, others=[scale], mistake=mistake)
        weight = 1 / (2 * shares.total)
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            student = _Softmaxes(shares, a, b, scale, "student")
            teacher = _Softmaxes(shares, teacher_a, teacher_b, teacher_scale, "teacher")
            total = (student.by_row.sum() + student.by_column[shares.own].sum())[None]
            tile_grads = _tile_grads(student, teacher, total)
            gradients: Gradients = []
            if shares.wants_gradients:
                da, db, dscale = student.block.pull_back(tile_grads, weight)
                db = group.reduce_scatter(db, shares.counts, f"{_NAME}.db")
                gradients = [(a, da), (b, db), (scale, dscale)]
            else:
                for _ in tile_grads:
                    pass
            value = group.reduce(total, f"{_NAME}.value")[0] * weight
        return attach(value, gradients, group.gradient_factor)


class _Softmaxes:
    """One model's block, after its first sweep. Every worker must build it."""

    def __init__(
        self, shares: Shares, a: Tensor, b: Tensor, scale: Tensor | float, whose: str
    ) -> None:
        group, name = shares.group, f"{_NAME}.{whose}"
        all_b = group.gather(shares.working(b), f"{name}.b")
        self.block = block = Block(shares.working(a), all_b, shares.scalar(scale, a.device))
        lowest = torch.finfo(shares.dtype).min
        self.by_row, by_column = (all_b.new_full([len(x)], lowest) for x in (a, all_b))
        for tile in block.sweep(keep=True):
            block.add_logsumexp(tile, 1, self.by_row[tile.rows])
            block.add_logsumexp(tile, 0, by_column[tile.columns])
        self.by_column, _ = merge_logsumexp(group, by_column, by_column[:0], name)

    def added(self, tile: Tile) -> Tensor:
        """The row-wise plus the column-wise softmax, in place of the tile's logits."""
        block = self.block
        by_row = block.exp_above(tile, self.by_row[tile.rows, None], block.spare(tile))
        return block.exp_above(tile, self.by_column[tile.columns], tile.values).add_(by_row)


def _tile_grads(student: _Softmaxes, teacher: _Softmaxes, total: Tensor) -> Iterator[Tile]:
    """On its way, it subtracts this worker's part of Σ P S from `total`."""
    for tile, taught in zip(student.block.sweep(), teacher.block.sweep(), strict=True):
        targets = teacher.added(taught)
        total.sub_(torch.mul(targets, tile.values, out=student.block.spare(tile)).sum())
        student.added(tile).sub_(targets)
        yield tile
