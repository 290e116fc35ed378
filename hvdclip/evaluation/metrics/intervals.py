"""95% confidence intervals for a probe's first metric."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.metrics.classification import ranking_metrics

_LEVEL = 0.95
_Z = statistics.NormalDist().inv_cdf((1 + _LEVEL) / 2)
_ROUNDS, _RESAMPLES_A_ROUND = 10, 10


def _interval(low: float, high: float, method: str) -> dict[str, Any]:
    low, high = max(0.0, float(low)), min(1.0, float(high))
    return {"level": _LEVEL, "low": low, "high": high, "method": method}


def of_accuracy(accuracy: float, count: int) -> dict[str, Any]:
    from scipy.stats import binomtest

    low, high = binomtest(round(accuracy * count), count).proportion_ci(_LEVEL, "wilson")
    return _interval(low, high, "Wilson, over test samples")


def over_repeats(values: Sequence[float], repeats: str = "seeds") -> dict[str, Any]:
    from scipy.stats import sem, t

    # Scaled here, since scipy gives NaN for the scale 0 of seeds that all agree.
    ends = np.mean(values) + sem(values) * np.array(t.interval(_LEVEL, len(values) - 1))
    return _interval(ends[0], ends[1], f"Student's t, over {repeats}")


def of_map(work: SharedWork, name: str, scores: Tensor, targets: Tensor) -> dict[str, Any]:
    """Every worker must call it: they share the resamples, which scipy's `bootstrap` could not."""

    def resample(mine: Sequence[int]) -> Iterator[list[float | None]]:
        for random in map(np.random.default_rng, mine):
            draws = torch.from_numpy(
                random.integers(len(scores), size=(_RESAMPLES_A_ROUND, len(scores)))
            )
            yield [ranking_metrics(scores[rows], targets[rows]).get("map") for rows in draws]

    values = [x for part in work.map(name, _ROUNDS, resample) for x in part if x is not None]
    centre, half = ranking_metrics(scores, targets)["map"], _Z * statistics.stdev(values)
    return _interval(centre - half, centre + half, "bootstrap, over test samples")
