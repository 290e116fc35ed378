"""The measures of a search with graded relevance, as trec_eval defines them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

METRICS = ("nDCG@10", "MRR", "MRR@10", "mAP@10", "R@1", "R@5", "R@10", "Recall@10", "Recall@100")
_DEPTH = 10


def measure(found: Iterable[tuple[int, float]], grades: Sequence[float]) -> dict[str, float]:
    """For one query. `grades` are those of all its relevant documents, found or not.

    `found` has the rank, from 1, and the grade of each one that the search returned.
    """
    if not (hits := sorted(found)):
        return dict.fromkeys(METRICS, 0.0)
    ranks = [rank for rank, _ in hits]
    precisions = (count / rank for count, rank in enumerate(ranks, 1) if rank <= _DEPTH)
    return {
        "nDCG@10": _gain(hits) / _gain(enumerate(sorted(grades, reverse=True), 1)),
        "MRR": 1 / ranks[0],
        "MRR@10": (ranks[0] <= _DEPTH) / ranks[0],
        "mAP@10": sum(precisions) / len(grades),
        **{f"R@{k}": float(ranks[0] <= k) for k in (1, 5, 10)},
        **{f"Recall@{k}": sum(x <= k for x in ranks) / len(grades) for k in (10, 100)},
    }


def _gain(hits: Iterable[tuple[int, float]]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in hits if rank <= _DEPTH)
