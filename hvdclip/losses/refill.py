"""A fixed number of hard negatives. The loader uses it too, so it needs no torch."""

from __future__ import annotations

from random import Random


def choose_negatives(count: int, wanted: int, random: Random | None) -> list[int]:
    """Which of a row's `count` negatives make up `wanted`: the first ones, then repeats.

    The repeats are drawn from `random`, or without it taken in turn.
    """
    missing = range(wanted - count if count else 0)
    repeats = [int(random.random() * count) if random else n % count for n in missing]
    return [*range(min(count, wanted)), *repeats]
