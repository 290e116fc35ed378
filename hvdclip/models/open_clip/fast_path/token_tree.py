"""Packs captions for a causal tower, so that no token is computed in vain or twice.

Nothing after a caption's end reaches its pooled token, so padding is left out. And a token depends
only on those before it, so captions that begin alike share their beginning.
"""

from __future__ import annotations

import torch
from torch import Tensor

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
