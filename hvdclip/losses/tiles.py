"""One worker's rows of the similarity matrix S = scale · a · bᵀ, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdclip.distributed.group import Group


@dataclass(frozen=True)
class Tiling:
    """`side` of a square tile, and the most cells of a block that is kept between two sweeps."""

    side: int
    kept_cells: int


# A CPU wants tiles that stay in its cache; a GPU wants few kernel launches.
CPU_TILING = Tiling(side=1024, kept_cells=1 << 24)
GPU_TILING = Tiling(side=8192, kept_cells=1 << 28)
# Up to this many numbers, one gather of every worker's partial sums beats two reductions.
GATHERED_PARTIALS = 1 << 20
# The logit of a cell that does not count. It is finite, so that a tile whose whole row is left out
# still has a log-sum-exp.
LEFT_OUT = -1e30


@dataclass(frozen=True)
class Tile:
    rows: slice
    columns: slice
    values: Tensor

    def pairs(self, offset: int) -> tuple[slice, Tensor]:
        """The rows i whose cell (i, i + offset) lies here, and a view of those cells."""
        shift = self.rows.start + offset - self.columns.start
        cells = self.values.diagonal(shift)
        first = self.rows.start + max(0, -shift)
        return slice(first, first + len(cells)), cells


class Block:
    """`a` [n, d] against `b` [m, d], both without a graph and of one type. Turn autocast off."""

    def __init__(self, a: Tensor, b: Tensor, scale: Tensor) -> None:
        self.a, self.b, self.scale = a, b, scale
        # Exponents are raised to this floor, which is far too low to show in any sum, because exp
        # and the matrix products after it are many times slower on a CPU when numbers underflow.
        self.floor = 0.6 * math.log(torch.finfo(a.dtype).tiny)
        tiling = CPU_TILING if a.device.type == "cpu" else GPU_TILING
        self._side = tiling.side
        self.keeps = len(a) * len(b) <= tiling.kept_cells
        self._kept: list[Tile] = []
        self._spare = a.new_empty(min(len(a), self._side) * min(len(b), self._side))

    def sweep(self, *, keep: bool = False) -> Iterator[Tile]:
        """Each tile, valid until the next. With `keep`, the next sweep may reuse them as left."""
        if self._kept:
            tiles, self._kept = self._kept, []
            yield from tiles
            return
        keep = keep and self.keeps
        memory = None if keep else torch.empty_like(self._spare)
        for rows in self._cuts(len(self.a)):
            scaled = self.a[rows] * self.scale
            for columns in self._cuts(len(self.b)):
                other = self.b[columns]
                out = None if memory is None else _shaped(memory, len(scaled), len(other))
                tile = Tile(rows, columns, torch.mm(scaled, other.T, out=out))
                if keep:
                    self._kept.append(tile)
                yield tile

    def spare(self, tile: Tile) -> Tensor:
        """Working memory of the tile's shape, the same at each call."""
        return _shaped(self._spare, *tile.values.shape)

    def exp_above(self, tile: Tile, shift: Tensor, out: Tensor) -> Tensor:
        """exp(tile − shift), written to `out`."""
        torch.sub(tile.values, shift, out=out)
        if out.device.type != "cpu":
            return out.exp_()
        # torch's exp2 is several times faster than its exp on CPUs that MKL does not favour.
        return out.clamp_(min=self.floor).mul_(math.log2(math.e)).exp2_()

    def add_logsumexp(self, tile: Tile, dim: int, running: Tensor) -> None:
        """Merge the tile's log-sum-exp along `dim` into `running`, in place."""
        top = tile.values.amax(dim, keepdim=True)
        partial = self.exp_above(tile, top, self.spare(tile)).sum(dim).log_()
        torch.logaddexp(running, partial.add_(top.squeeze(dim)), out=running)

    def pull_back(self, tile_grads: Iterable[Tile], weight: float) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of a, b and the scale, given tiles of dL/dS / `weight`."""
        da, db = torch.zeros_like(self.a), torch.zeros_like(self.b)
        for tile in tile_grads:
            da[tile.rows].addmm_(tile.values, self.b[tile.columns])
            db[tile.columns].addmm_(tile.values.T, self.a[tile.rows])
        dscale = torch.zeros_like(self.scale)
        for rows in self._cuts(len(self.a)):
            dscale += (da[rows] * self.a[rows]).sum()
        return da.mul_(self.scale * weight), db.mul_(self.scale * weight), dscale * weight

    def _cuts(self, length: int) -> list[slice]:
        return [slice(at, min(at + self._side, length)) for at in range(0, length, self._side)]


def _shaped(memory: Tensor, rows: int, columns: int) -> Tensor:
    return memory[: rows * columns].view(rows, columns)


def merge_logsumexp(
    group: Group, partials: Tensor, sums: Tensor, name: str
) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of `partials` [m] and the sum of `sums` [k] over all workers."""
    if group.size == 1:
        return partials, sums
    m = len(partials)
    if group.size * m <= GATHERED_PARTIALS:
        everyone = group.gather(torch.cat([partials, sums])[None], f"{name}.partials")
        return everyone[:, :m].logsumexp(0), everyone[:, m:].sum(0)
    top = group.reduce(partials, f"{name}.tops", "max")
    totals = group.reduce(torch.cat([(partials - top).exp(), sums]), f"{name}.totals")
    return totals[:m].log() + top, totals[m:]
