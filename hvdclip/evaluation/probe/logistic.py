"""The CLIP paper's probe: a search for the strength of a logistic regression."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.probe.labelled import Labelled
from hvdclip.evaluation.probe.regression import Regression

_CELLS_AT_ONCE = 1 << 25

# Strengths are 10 ** (notch / 8). Within a chain, each fit starts from the one before.
_NOTCHES_A_DECADE = 8
_FIRST_CHAINS = ((48, 32, 16), (0, -16), (-32, -48))
_LAST_NOTCH = 48


@dataclass(frozen=True)
class Fit:
    strength: float
    weights: Tensor
    accuracies: dict[float, float]
    """On the validation data, by strength."""


def sweep(
    work: SharedWork, name: str, train: Labelled, val: Labelled, classes: int, device: torch.device
) -> Fit:
    """The strength that does best on `val`. Every worker must call it.

    It starts two decades apart from 1e-6 to 1e6, and halves the interval round the best down to an
    eighth of a decade. Equal accuracies are told apart by the loss on `val`.
    """
    regression = functools.cache(lambda: Regression(train, classes, device))
    trials: dict[int, tuple[tuple[float, float], Tensor]] = {}

    def run(chains: Sequence[Sequence[int]], start: Tensor | None, stage: int) -> int:
        def follow(chain: Sequence[int]) -> Iterator[tuple[int, Any]]:
            weights = start
            for notch in chain:
                weights = regression().fit(_strength(notch), weights)
                yield notch, (_merit(weights, val, device), weights)

        for part in work.map(
            f"{name}.sweep.{stage}",
            len(chains),
            lambda mine: (dict(follow(chains[x])) for x in mine),
            slow=True,
        ):
            trials.update(part)
        return max(trials, key=lambda notch: (trials[notch][0], notch))

    best = run(_FIRST_CHAINS, None, 0)
    for gap in (8, 4, 2, 1):
        neighbours = [[notch] for notch in (best + gap, best - gap) if abs(notch) <= _LAST_NOTCH]
        best = run(neighbours, trials[best][1], gap)
    accuracies = {_strength(notch): trials[notch][0][0] for notch in sorted(trials)}
    return Fit(_strength(best), trials[best][1], accuracies)


def on_one_worker(work: SharedWork, name: str, fit: Callable[[], Any]) -> Any:
    """The result of a slow computation, on all workers. Every worker must call it."""
    return work.map(name, 1, lambda mine: (fit() for _ in mine), slow=True)[0]


def _strength(notch: int) -> float:
    return 10 ** (notch / _NOTCHES_A_DECADE)


def _merit(weights: Tensor, val: Labelled, device: torch.device) -> tuple[float, float]:
    weights, hits, loss = weights.to(device, val.vectors.dtype), 0, 0.0
    size = max(1, _CELLS_AT_ONCE // len(weights))
    for vectors, labels in zip(val.vectors.split(size), val.targets.split(size), strict=True):
        logits = F.linear(vectors.to(device), weights[:, :-1], weights[:, -1])
        hits += int((logits.argmax(1).cpu() == labels).sum())
        loss += F.cross_entropy(logits, labels.to(device), reduction="sum").item()
    return hits / len(val.targets), -loss
