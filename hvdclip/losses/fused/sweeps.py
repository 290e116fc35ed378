"""Prepares float16 inputs for the kernels, and launches them a tile at a time.

float16 has TF32's ten bits, at twice the speed, but a narrow range. So each matrix is multiplied by
the power of two that brings its largest number to about 2¹⁴. That changes no digit, and it does not
matter that workers choose different ones. The positives stay in float32 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.losses.duplicates import Duplicates
from hvdclip.losses.fused import kernels

# A tile's gradients take 512 MB, and its products give each processor of a large GPU some work.
TILE_SIDE = 16_384
_SIDE, _ACROSS = 128, 256
_LOGITS = {"SIDE": _SIDE, "num_warps": 4, "num_stages": 3}
_PRODUCTS = {"SIDE": _SIDE, "ACROSS": _ACROSS, "num_warps": 8, "num_stages": 3}
_BITS = math.log2(math.e)


class FusedNegatives:
    """`Negatives` for float32 features on the current CUDA device, with at least one row."""

    def __init__(
        self, a: Tensor, b: Tensor, scale: Tensor, offset: int, duplicates: Duplicates | None
    ) -> None:
        (self._rows, self._width), self._columns = a.shape, len(b)
        self._scale, self._offset = scale, offset
        (self._a, self._a_gain), (self._b, self._b_gain) = _in_float16(a), _in_float16(b)
        self._to_logits = scale / self._a_gain / self._b_gain
        self._to_bits = self._to_logits * _BITS
        ids = (duplicates.rows, duplicates.columns) if duplicates else ()
        self._ids = [F.pad(x, (0, -x.shape[1] % _SIDE)).T.contiguous() for x in ids]
        # The highest negative of each row and of each column is no higher than these.
        self._logsumexps: list[Tensor] = []

    def logsumexps(self, *, keep: bool) -> tuple[Tensor, Tensor, Tensor]:
        lowest = torch.finfo(torch.float32).min
        totals = [self._scale.new_full([len(x)], lowest) for x in (self._a, self._b)]
        for cuts, grid, inputs, sizes in self._tiles():
            parts = [self._scale.new_empty(x, y * _SIDE) for x, y in (grid[::-1], grid)]
            kernels.logsumexps[grid](*inputs, *parts, **sizes, **_LOGITS)
            for total, cut, part in zip(totals, cuts, parts, strict=True):
                torch.logaddexp(total[cut], part.div_(_BITS).logsumexp(0), out=total[cut])
        self._logsumexps = [totals[0][: self._rows], totals[1][: self._columns]]
        # From the rounded features, so that a copy of a positive still ties with it.
        a, b = self._pairs(self._a, self._b)
        return self._logsumexps[0], self._logsumexps[1], a.float().mul_(b).sum(1) * self._to_logits

    def pull_back(
        self, row_levels: Tensor, column_levels: Tensor, diagonal: Tensor, weight: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        a, b, levels = self._a, self._b, (row_levels, column_levels)
        highest = [(x - y).amax().exp() for x, y in zip(self._logsumexps, levels, strict=True)]
        gain = _gain(highest[0] + highest[1])
        by_row, by_column = (F.pad(x * _BITS, (0, -len(x) % _SIDE)) for x in levels)
        da, db = (torch.zeros_like(x, dtype=torch.float32) for x in (a, b))
        grads = a.new_empty(min(len(a), TILE_SIDE) * min(len(b), TILE_SIDE))
        for (rows, columns), grid, inputs, sizes in self._tiles():
            own = by_row[rows], by_column[columns]
            kernels.logit_grads[grid](*inputs, *own, gain, grads, **sizes, **_LOGITS)
            _add_product(grads, b[columns], da[rows], transposed=False)
            _add_product(grads, a[rows], db[columns], transposed=True)
        del grads
        diagonal = (diagonal * gain)[:, None]
        for gradient, other in zip(self._pairs(da, db), self._pairs(a, b)[::-1], strict=True):
            gradient.addcmul_(diagonal, other)
        da.mul_(weight / gain / self._b_gain)
        dscale = (da * a).sum() / self._a_gain
        da.mul_(self._scale)
        db.mul_(weight / gain / self._a_gain * self._scale)
        width = self._width
        return da[: self._rows, :width], db[: self._columns, :width].contiguous(), dscale

    def _pairs(self, like_a: Tensor, like_b: Tensor) -> tuple[Tensor, Tensor]:
        return like_a[: self._rows], like_b[self._offset : self._offset + self._rows]

    def _tiles(self) -> Iterator[tuple[Any, ...]]:
        """Each tile's rows and columns, its grid of blocks, and what both sweeps' kernels take."""
        for top in range(0, self._rows, TILE_SIDE):
            for left in range(0, self._columns, TILE_SIDE):
                cuts = slice(top, top + TILE_SIDE), slice(left, left + TILE_SIDE)
                a, b = self._a[cuts[0]], self._b[cuts[1]]
                sizes = {"rows": self._rows - top, "columns": self._columns - left}
                sizes |= {"offset": self._offset + top - left, "WIDTH": a.shape[1]}
                sizes |= self._ids_of(*cuts)
                yield cuts, (len(a) // _SIDE, len(b) // _SIDE), (a, b, self._to_bits), sizes

    def _ids_of(self, rows: slice, columns: slice) -> dict[str, Any]:
        if not self._ids:  # The kernels then read neither pointer.
            return {"row_ids": self._to_bits, "column_ids": self._to_bits, "IDS": 0}
        by_row, by_column = self._ids
        return {"row_ids": by_row[rows], "column_ids": by_column[columns], "IDS": by_row.shape[1]}


def _add_product(grads: Tensor, features: Tensor, out: Tensor, *, transposed: bool) -> None:
    depth, width = features.shape
    grid = width // _ACROSS, len(out) // _SIDE
    kernels.add_product[grid](grads, features, out, depth, transposed, width, **_PRODUCTS)


def _in_float16(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` times a gain, padded with zeros to whole blocks, and that gain."""
    (rows, width), gain = x.shape, _gain(torch.linalg.vector_norm(x, math.inf))
    padded = x.new_zeros(rows + -rows % _SIDE, width + -width % _ACROSS, dtype=torch.float16)
    padded[:rows, :width] = x * gain
    return padded, gain


def _gain(largest: Tensor) -> Tensor:
    """It is bounded, so that a product of two stays finite where all numbers are 0."""
    return (14 - largest.log2().ceil()).clamp(max=50).exp2()
