"""Packs captions for a causal tower, so that no token is computed in vain or twice.

Nothing after a caption's end reaches its pooled token, so padding is left out. And a token depends
only on those before it, so captions that begin alike share their beginning.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from hvdclip.models.base import Collated


def pack_tokens(tokens: Tensor, lengths: Tensor) -> Collated:
    """`tokens` is [rows, context]. A row shares with the one above it, so sort the captions first.

    The flat `tokens` and `positions` stand for the cells of a rectangle as wide as the longest row.
    `spread` is the token of each cell, `collect` the first cell of each token, `pooled` the last
    token of each row, and `real` says which cells are not padding.
    """
    columns = torch.arange(int(lengths.max()))
    tokens, real = tokens[:, : len(columns)], columns < lengths[:, None]
    own = real.clone()
    own[1:] &= ((tokens[1:] == tokens[:-1]) & real[:-1]).cumprod(1) == 0
    numbers = own.flatten().cumsum(0).view_as(own) - 1
    spread = (numbers * own).cummax(0).values
    pooled = spread.gather(1, lengths[:, None] - 1)
    return {
        "tokens": tokens[own],
        "positions": columns.expand_as(own)[own],
        "pooled": pooled.flatten(),
        "spread": spread.where(real, pooled).flatten(),
        "collect": own.flatten().nonzero().flatten(),
        "real": real,
    }


def pad_rectangle(packed: Collated) -> Collated:
    """Grows the rectangle to one of a few shapes, on its device. The flat tokens stay as they are.

    New columns are padding, and new rows repeat the last one. Nobody reads their results.
    """
    real, collect = packed["real"], packed["collect"]
    rows, length = real.shape
    # Four sizes for each doubling, and never 1, which the compiler treats as a special size.
    more_rows, more_columns = -rows % max(2, 2 ** rows.bit_length() // 8), -length % 8
    down = torch.arange(rows + more_rows, device=real.device).clamp_(max=rows - 1)
    across = torch.arange(length + more_columns, device=real.device).clamp_(max=length - 1)
    return packed | {
        "pooled": packed["pooled"].index_select(0, down),
        "spread": packed["spread"].index_select(0, (down[:, None] * length + across).flatten()),
        "collect": collect.add(collect // length, alpha=more_columns),
        "real": functional.pad(real.index_select(0, down), (0, more_columns)),
    }
