"""Which rows of the training data a probe fits on, and which it tunes on."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from hvdclip.data.permutation import key_of, permute

_HELD_OUT = 5  # One in so many.
_MOST_VALIDATION_SHOTS = 4


def split_rows(
    targets: Tensor, *, shots: int | None, hold_out: bool, seed: int
) -> tuple[Tensor, Tensor]:
    """Two masks over the rows: to fit on, and to tune on.

    Held out is a fifth of each class, or with `shots` up to four further samples of each, so that a
    few-shot probe is not tuned on thousands of labels. Every class keeps a sample to fit on.
    """
    turns = _turns(targets, seed)
    if shots is not None:
        fitted = turns < shots
        return fitted, ~fitted & (turns < shots + min(shots, _MOST_VALIDATION_SHOTS)) & hold_out
    held = (turns % _HELD_OUT == _HELD_OUT - 1) & hold_out
    if not held.any():
        held = (turns == 1) & hold_out
    return ~held, held


def _turns(targets: Tensor, seed: int) -> Tensor:
    """In a shuffled order, how many samples of its class come before each one.

    With several labels, a sample takes its earliest turn, and one without a label comes last.
    """
    count = len(targets)
    order = torch.from_numpy(permute(np.arange(count), count, key_of(seed, "probe")))
    turns = torch.empty(count, dtype=torch.int64)
    if targets.ndim == 2:
        turns[order] = count + torch.arange(count)
        for column in targets.T:
            rows = order[column[order]]
            turns[rows] = torch.minimum(turns[rows], torch.arange(len(rows)))
        return turns
    labels, by_class = targets[order].sort(stable=True)
    turns[order[by_class]] = torch.arange(count) - torch.searchsorted(labels, labels)
    return turns
