"""Triton kernels over contiguous float16 matrices, with float32 sums.

Every side of a matrix is a multiple of the blocks, so no load or store needs a mask. The true sizes
only say which cells count. Triton would compile anew for a size of 1 or a multiple of 16, so it is
told not to specialise on them.
"""

from __future__ import annotations

import triton
import triton.language as tl

_SIZES = ["rows", "columns", "offset"]


@triton.jit
def _logits(
    a: tl.tensor, b: tl.tensor, scale: tl.tensor, i: tl.tensor, j: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    k = tl.arange(0, 64)
    left, right = a + i[:, None] * WIDTH + k[None, :], b + j[None, :] * WIDTH + k[:, None]
    total = tl.zeros((i.shape[0], j.shape[0]), tl.float32)
    for start in range(0, WIDTH, 64):
        total = tl.dot(tl.load(left + start), tl.load(right + start), total)
    return total * tl.load(scale)


@triton.jit
def _is_negative(
    i: tl.tensor,
    j: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    offset: tl.tensor,
    row_ids: tl.tensor,
    column_ids: tl.tensor,
    IDS: tl.constexpr,
) -> tl.tensor:
    """Each row and each column has `IDS` ids side by side, which may be none."""
    counts = (i < rows)[:, None] & (j < columns)[None, :] & ((i + offset)[:, None] != j[None, :])
    for side in tl.static_range(IDS):
        own, other = tl.load(row_ids + i * IDS + side), tl.load(column_ids + j * IDS + side)
        counts = counts & (own[:, None] != other[None, :])
    return counts


@triton.jit(do_not_specialize=_SIZES)
def logsumexps(
    a: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    offset: tl.int32,
    row_ids: tl.tensor,
    column_ids: tl.tensor,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """In base 2, over each block's negatives: [column blocks, rows] and [row blocks, columns]."""
    down, across = tl.program_id(0), tl.program_id(1)
    i, j = down * SIDE + tl.arange(0, SIDE), across * SIDE + tl.arange(0, SIDE)
    logits = _logits(a, b, scale, i, j, WIDTH)
    counts = _is_negative(i, j, rows, columns, offset, row_ids, column_ids, IDS)
    # Finite, so that a row without negatives does not subtract one infinity from another.
    logits = tl.where(counts, logits, -3e38)
    top = tl.max(logits, 1)
    total = tl.sum(tl.exp2(logits - top[:, None]), 1)
    tl.store(by_row + across * tl.num_programs(0) * SIDE + i, top + tl.log2(total))
    top = tl.max(logits, 0)
    total = tl.sum(tl.exp2(logits - top[None, :]), 0)
    tl.store(by_column + down * tl.num_programs(1) * SIDE + j, top + tl.log2(total))


@triton.jit(do_not_specialize=_SIZES)
def logit_grads(
    a: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    row_levels: tl.tensor,
    column_levels: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    offset: tl.int32,
    row_ids: tl.tensor,
    column_ids: tl.tensor,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """gain · (2^(logit − row's level) + 2^(logit − column's level)) for a negative, else 0."""
    i = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    j = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    logits = _logits(a, b, scale, i, j, WIDTH)
    grads = tl.exp2(logits - tl.load(row_levels + i)[:, None])
    grads += tl.exp2(logits - tl.load(column_levels + j)[None, :])
    counts = _is_negative(i, j, rows, columns, offset, row_ids, column_ids, IDS)
    grads = tl.where(counts, grads * tl.load(gain), 0.0)
    tl.store(out + i[:, None] * (tl.num_programs(1) * SIDE) + j[None, :], grads.to(tl.float16))


@triton.jit
def add_product(
    grads: tl.tensor,
    features: tl.tensor,
    out: tl.tensor,
    depth: tl.int32,
    TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """out += grads @ features, or gradsᵀ @ features. `features` has `depth` rows."""
    # Programs that read the same gradients are neighbours, and so find them in the cache.
    j = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS)
    i, k = tl.program_id(1) * SIDE + tl.arange(0, SIDE), tl.arange(0, 64)
    if TRANSPOSED:
        stride = tl.num_programs(1) * SIDE
        left, step = grads + i[:, None] + k[None, :] * stride, 64 * stride
    else:
        left, step = grads + i[:, None] * depth + k[None, :], 64
    right = features + k[:, None] * WIDTH + j[None, :]
    total = tl.zeros((SIDE, ACROSS), tl.float32)
    for _ in range(0, depth, 64):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += step
        right += 64 * WIDTH
    place = out + i[:, None] * WIDTH + j[None, :]
    tl.store(place, tl.load(place) + total)
