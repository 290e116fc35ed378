"""The two sweeps of CLIP's loss over a worker's rows of S, in plain torch.

A row's positive is its cell (i, i + offset), and all other cells but duplicates are negatives.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from hvdclip.losses.duplicates import Duplicates
from hvdclip.losses.tiles import Block, Tile

_BITS = math.log2(math.e)


class Negatives(Protocol):
    """`a` [n, d] against `b` [m, d]. Turn autocast off."""

    def logsumexps(self, *, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Over the negatives of each row [n] and of each column [m], and the positives [n].

        Without a negative it is finite, but below any logit. `keep` says that `pull_back` follows.
        """

    def pull_back(
        self, row_levels: Tensor, column_levels: Tensor, diagonal: Tensor, weight: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a, b and the scale, where dL/dSᵢⱼ / `weight` is `diagonal` for a
        positive, and exp(Sᵢⱼ − row_levelsᵢ) + exp(Sᵢⱼ − column_levelsⱼ) for a negative."""


class TiledNegatives:
    """Rows and columns share one exp(S) in a tile whose logits are near enough to 0 for that.

    In other tiles each row and each column is shifted by its own top, which takes two. So do all
    tiles on a GPU, where the host would have to wait to learn their range.

    The tiles hold S in base 2, since torch's exp2 is fast on every CPU and its exp is not.
    """

    def __init__(
        self, a: Tensor, b: Tensor, scale: Tensor, offset: int, duplicates: Duplicates | None
    ) -> None:
        self._block, self._offset = Block(a, b, scale * _BITS), offset
        self._duplicates = duplicates
        self._lowest = torch.finfo(a.dtype).min
        # 2 to ± this is a normal number, with room to spare for sums and for weights.
        self._reach = -0.8 * math.log2(torch.finfo(a.dtype).tiny)
        # For each tile in turn, a bound below its negatives and 0, or −∞ if it is out of reach.
        self._bottoms: list[float] = []

    def logsumexps(self, *, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
        block, bottom_of_all = self._block, self._bottom_by_norms()
        rows, columns = (x.new_full([len(x)], self._lowest) for x in (block.a, block.b))
        positives = torch.empty_like(rows)
        for tile in block.sweep(keep=keep):
            paired, cells = tile.pairs(self._offset)
            positives[paired] = cells
            cells.zero_()
            self._bottoms.append(bottom_of_all or self._bottom(tile.values))
            self._leave_out_duplicates(tile)
            sides = (1, rows[tile.rows]), (0, columns[tile.columns])
            if self._bottoms[-1] == -math.inf:
                cells.fill_(self._lowest)
                for dim, running in sides:
                    top = tile.values.amax(dim, keepdim=True)
                    partial = self._powers(tile, top, block.spare(tile)).sum(dim).log2_()
                    torch.logaddexp2(running, partial.add_(top.squeeze(dim)), out=running)
                continue
            powers = torch.exp2(tile.values, out=block.spare(tile) if block.keeps else tile.values)
            Tile(tile.rows, tile.columns, powers).pairs(self._offset)[1].zero_()
            for dim, running in sides:
                torch.logaddexp2(running, powers.sum(dim).log2_(), out=running)
        return rows / _BITS, columns / _BITS, positives / _BITS

    def pull_back(
        self, row_levels: Tensor, column_levels: Tensor, diagonal: Tensor, weight: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        block, row_bits, column_bits = self._block, row_levels * _BITS, column_levels * _BITS

        def tile_grads() -> Iterator[Tile]:
            for tile, bottom in zip(block.sweep(), self._bottoms, strict=True):
                levels = row_bits[tile.rows, None], column_bits[tile.columns]
                self._leave_out_duplicates(tile)
                if bottom > -math.inf and all(self._are_in_reach(x, bottom) for x in levels):
                    factors = torch.add(*(x.neg().exp2_() for x in levels), out=block.spare(tile))
                    tile.values.exp2_().mul_(factors)
                else:
                    by_row = self._powers(tile, levels[0], block.spare(tile))
                    self._powers(tile, levels[1], tile.values).add_(by_row)
                paired, cells = tile.pairs(self._offset)
                cells.copy_(diagonal[paired])
                yield tile

        da, db, dscale = block.pull_back(tile_grads(), weight / _BITS)
        return da, db, dscale * _BITS

    def _leave_out_duplicates(self, tile: Tile) -> None:
        if self._duplicates:
            self._duplicates.leave_out(tile, self._block.spare(tile))

    def _are_in_reach(self, levels: Tensor, bottom: float) -> bool:
        # Where all its cells in the tile are duplicates, a level may lie far below `bottom`.
        if self._duplicates and levels.amin() < -self._reach:
            return False
        return bool(levels.amax().clamp(min=0) - bottom <= self._reach)

    def _powers(self, tile: Tile, shift: Tensor, out: Tensor) -> Tensor:
        torch.sub(tile.values, shift, out=out)
        return (out.clamp_(min=self._block.floor * _BITS) if out.is_cpu else out).exp2_()

    def _bottom_by_norms(self) -> float | None:
        """Under a scale so small that no tile need be looked at, in either sweep."""
        block = self._block
        if not (block.a.is_cpu and len(block.a) and len(block.b)):
            return None
        bound = block.scale.abs() * block.a.norm(dim=1).amax() * block.b.norm(dim=1).amax()
        return -float(bound) if bound <= self._reach / 3 else None

    def _bottom(self, logits: Tensor) -> float:
        if logits.device.type != "cpu" or not logits.amax() <= self._reach:
            return -math.inf
        bottom = min(float(logits.amin()), 0)
        return bottom if bottom >= -self._reach else -math.inf
