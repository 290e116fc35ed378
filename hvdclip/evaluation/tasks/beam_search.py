"""Beam search, of which greedy decoding is the case of one beam."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from hvdclip.losses.base import widened


def beam_search(
    next_logits: Callable[[Tensor, Tensor], Tensor],
    context: Tensor,
    *,
    start: int,
    end: int,
    beams: int,
    steps: int,
) -> Tensor:
    """[rows, steps] tokens that follow `start`, padded with `end`. Rows do not affect each other.

    The likeliest `beams` prefixes go on, and one that has ended keeps its place while it is among
    them. Of the last ones, that with the highest mean log-probability a token wins.
    """
    rows, device = len(context), context.device
    tokens = torch.full((rows, beams, steps + 1), end, device=device)
    tokens[:, :, 0] = start
    scores = torch.full((rows, beams), -torch.inf, device=device, dtype=torch.float64)
    scores[:, 0] = 0
    lengths, ended = torch.zeros_like(scores), torch.zeros_like(scores, dtype=torch.bool)
    row = torch.arange(rows, device=device)[:, None]
    for step in range(1, steps + 1):
        live = ~ended & (scores > -torch.inf)
        if not live.any():
            break
        logits = next_logits(context[live.nonzero()[:, 0]], tokens[live][:, :step])
        best, words = widened(logits).log_softmax(1).topk(min(beams, logits.shape[1]))
        gains = scores.new_full((rows, beams, best.shape[1]), -torch.inf)
        follow = torch.full_like(gains, end, dtype=torch.int64)
        gains[:, :, 0], gains[live], follow[live] = 0, best.double(), words
        scores, chosen = (scores[:, :, None] + gains).flatten(1).topk(beams)
        parents = chosen // gains.shape[2]
        tokens, lengths = tokens[row, parents], (lengths + live)[row, parents]
        tokens[:, :, step] = follow.flatten(1)[row, chosen]
        ended = tokens[:, :, step] == end
    return tokens[row[:, 0], (scores / lengths.clamp(min=1)).argmax(1), 1:]
