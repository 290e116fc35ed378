"""Each worker's share of a global batch."""

from __future__ import annotations


def micro_batches(total: int, limit: int, rank: int, size: int, *, fixed: bool) -> list[range]:
    """This worker's rows of a batch of `total`, in pieces of at most `limit`. There may be none.

    With `fixed` the cuts fall at multiples of `limit` at any worker count.
    """
    if fixed:
        pieces = _share(-(-total // limit), rank, size)
        rows = range(pieces.start * limit, min(total, pieces.stop * limit))
    else:
        rows = _share(total, rank, size)
    return [rows[start : start + limit] for start in range(0, len(rows), limit)]


def _share(count: int, rank: int, size: int) -> range:
    """Longer shares come first, as in Horovod's reducescatter."""
    even, longer = divmod(count, size)
    start = rank * even + min(rank, longer)
    return range(start, start + even + (rank < longer))
