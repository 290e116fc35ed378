"""Each worker's share of a global batch, as its number of rows. Shares lie in rank order."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence


def even_shares(total: int, size: int, unit: int = 1) -> list[int]:
    """Cut at multiples of `unit`. Longer shares come first, as in Horovod's reducescatter."""
    even, longer = divmod(-(-total // unit), size)
    return _as_rows([even + (rank < longer) for rank in range(size)], total, unit)


def balanced_shares(
    total: int, least: Sequence[int], seconds: Callable[[int, int], float], unit: int = 1
) -> list[int]:
    """The shares that end soonest, if a worker needs `seconds(rank, rows)`.

    They are cut at multiples of `unit`, and each worker gets its `least` units.
    """
    units = list(least)
    offers = [(seconds(rank, (count + 1) * unit), rank) for rank, count in enumerate(units)]
    heapq.heapify(offers)
    for _ in range(-(-total // unit) - sum(units)):
        rank = offers[0][1]
        units[rank] += 1
        heapq.heapreplace(offers, (seconds(rank, (units[rank] + 1) * unit), rank))
    return _as_rows(units, total, unit)


def own_rows(shares: Sequence[int], rank: int) -> range:
    start = sum(shares[:rank])
    return range(start, start + shares[rank])


def micro_batches(rows: range, limit: int) -> list[range]:
    return [rows[start : start + limit] for start in range(0, len(rows), limit)]


def _as_rows(units: Sequence[int], total: int, unit: int) -> list[int]:
    shares, left = [], total
    for count in units:
        shares.append(min(left, count * unit))
        left -= shares[-1]
    return shares
