"""Merges several sequences at random, each keeping its order. Stored runs depend on every rule."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hvdclip.data.permutation import draw, key_of, permute

_SHUFFLED_AT_ONCE = 64


def interleave(position: int, lengths: Sequence[int], key: int) -> tuple[int, int]:
    """Which sequence has this position of the merged one, and its own position there.

    Each half of the merged sequence gets half of every sequence, and so on down to short stretches,
    which are shuffled. So all advance evenly, and no list of the positions is needed.
    """
    left, numbers = np.array(lengths), np.arange(len(lengths))
    passed = np.zeros_like(left)
    while left.sum() > _SHUFFLED_AT_ONCE:
        first_half = (left + draw(numbers, 2, key)) // 2
        is_later = bool(position >= first_half.sum())
        if is_later:
            position -= int(first_half.sum())
            passed += first_half
        left, key = left - first_half if is_later else first_half, key_of(key, int(is_later))
    owners = np.repeat(numbers, left)[permute(np.arange(position + 1), int(left.sum()), key)]
    return int(owners[-1]), int(passed[owners[-1]] + np.sum(owners[:-1] == owners[-1]))
