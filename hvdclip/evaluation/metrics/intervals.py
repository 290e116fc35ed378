"""95% confidence intervals for a probe's first metric."""

from __future__ import annotations

import math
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


def _interval(centre: float, half: float, method: str) -> dict[str, Any]:
    low, high = max(0.0, centre - half), min(1.0, centre + half)
    return {"level": _LEVEL, "low": low, "high": high, "method": method}


def of_accuracy(accuracy: float, count: int) -> dict[str, Any]:
    shrink = 1 + _Z**2 / count
    half = _Z * math.sqrt(accuracy * (1 - accuracy) / count + (_Z / count) ** 2 / 4) / shrink
    return _interval((accuracy + _Z**2 / count / 2) / shrink, half, "Wilson, over test samples")


def over_seeds(values: Sequence[float]) -> dict[str, Any]:
    from scipy.special import stdtrit

    error = statistics.stdev(values) / math.sqrt(len(values))
    half = float(stdtrit(len(values) - 1, (1 + _LEVEL) / 2)) * error
    return _interval(statistics.mean(values), half, "Student's t, over seeds")


def of_map(work: SharedWork, name: str, scores: Tensor, targets: Tensor) -> dict[str, Any]:
    """Every worker must call it."""

    def resample(mine: Sequence[int]) -> Iterator[list[float | None]]:
        for random in map(np.random.default_rng, mine):
            draws = torch.from_numpy(
                random.integers(len(scores), size=(_RESAMPLES_A_ROUND, len(scores)))
            )
            yield [ranking_metrics(scores[rows], targets[rows]).get("map") for rows in draws]

    values = [x for part in work.map(name, _ROUNDS, resample) for x in part if x is not None]
    centre = ranking_metrics(scores, targets)["map"]
    return _interval(centre, _Z * statistics.stdev(values), "bootstrap, over test samples")
