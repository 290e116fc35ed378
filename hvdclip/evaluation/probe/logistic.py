"""The CLIP paper's probe: L2-regularised logistic regression, and a sweep of its strength.

The objective is scikit-learn's: the summed cross-entropy + strength / 2 · |W|², with a free bias.
L-BFGS meets it in coordinates that whiten its Hessian, which is about (covariance / classes +
strength / n) for every class. The minimum is the same, and it takes a fraction of the iterations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.elastic.sharing import SharedWork

_MOST_ITERATIONS = 1000
_GRADIENT_TOLERANCE = 1e-4
_LOWEST_EXPONENT = -50.0  # exp is slow on a CPU where it underflows.
_ROWS_AT_ONCE = {"cpu": 4096}
_CELLS_AT_ONCE = 1 << 27

# Strengths are 10 ** (notch / 8). Within a chain, each fit starts from the one before.
_NOTCHES_A_DECADE = 8
_FIRST_CHAINS = ((48, 32, 16), (0, -16), (-32, -48))
_LAST_NOTCH = 48


@dataclass(frozen=True)
class Labelled:
    vectors: Tensor
    targets: Tensor

    def __getitem__(self, rows: Tensor) -> Labelled:
        return Labelled(self.vectors[rows], self.targets[rows])

    def __add__(self, other: Labelled) -> Labelled:
        return Labelled(
            torch.cat([self.vectors, other.vectors]), torch.cat([self.targets, other.targets])
        )


class Regression:
    """Weights are [classes, d + 1] in float64 on the CPU, with the bias in the last column."""

    def __init__(self, data: Labelled, classes: int, device: torch.device) -> None:
        self._classes, self._count = classes, len(data.targets)
        size = _ROWS_AT_ONCE.get(device.type, max(1, _CELLS_AT_ONCE // classes))
        mean = data.vectors.mean(0).to(device)
        self._pieces = [
            (vectors.to(device) - mean, labels[None].to(device))
            for vectors, labels in zip(
                data.vectors.split(size), data.targets.split(size), strict=True
            )
        ]
        covariance = sum((x.T @ x).double() for x, _ in self._pieces) / self._count
        variances, self._axes = torch.linalg.eigh(covariance)
        # Variances below the floor are rounding, and whitening would magnify them.
        self._variances = variances.clamp(min=1e-6 * float(variances.max()))
        self._mean = mean.double()

    def fit(self, strength: float, start: Tensor | None = None) -> Tensor:
        # scikit-learn fits two classes as one vector, which is twice as long as each of ours.
        penalty = strength / self._count * (2 if self._classes == 2 else 1)
        scales = (self._variances / self._classes + penalty).rsqrt()
        bias_scale = self._mean.new_full((1, 1), self._classes**0.5)
        to_weights = torch.block_diag((self._axes * scales).T, bias_scale)
        point = self._mean.new_zeros(self._classes, len(self._mean) + 1)
        if start is not None:
            start = self._shift(start.to(point), +1)
            point = start @ torch.block_diag(self._axes / scales, 1 / bias_scale)

        def evaluate() -> Any:
            loss, gradient = self._objective(point @ to_weights, penalty)
            point.grad = gradient @ to_weights.T
            return loss

        torch.optim.LBFGS(
            [point],
            max_iter=_MOST_ITERATIONS,
            tolerance_grad=_GRADIENT_TOLERANCE,
            tolerance_change=1e-8,
            history_size=20,
            line_search_fn="strong_wolfe",
        ).step(evaluate)
        return self._shift(point @ to_weights, -1).cpu()

    def _shift(self, weights: Tensor, sign: int) -> Tensor:
        """The same classifier for centred features (+1), or for the original ones again (−1)."""
        bias = weights[:, -1] + sign * weights[:, :-1] @ self._mean
        return torch.cat([weights[:, :-1], bias[:, None]], dim=1)

    def _objective(self, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
        narrow = weights.to(self._pieces[0][0].dtype)
        coefficients, bias = narrow[:, :-1].contiguous(), narrow[:, -1:]
        loss, gradient = weights.new_zeros(()), torch.zeros_like(weights)
        for vectors, labels in self._pieces:
            # Classes run down the columns: torch is slow to reduce short rows.
            logits = torch.addmm(bias, coefficients, vectors.T)
            own = logits.sub_(logits.amax(0)).gather(0, labels)
            totals = logits.clamp_(min=_LOWEST_EXPONENT).exp_().sum(0)
            loss += (totals.log() - own).sum(dtype=torch.float64)
            errors = logits.div_(totals).scatter_add_(0, labels, torch.full_like(own, -1))
            gradient[:, :-1] += errors @ vectors
            gradient[:, -1] += errors.sum(1)
        gradient /= self._count
        gradient[:, :-1] += penalty * weights[:, :-1]
        return loss / self._count + penalty / 2 * weights[:, :-1].square().sum(), gradient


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
    size = max(1, _CELLS_AT_ONCE // 4 // len(weights))
    for vectors, labels in zip(val.vectors.split(size), val.targets.split(size), strict=True):
        logits = F.linear(vectors.to(device), weights[:, :-1], weights[:, -1])
        hits += int((logits.argmax(1).cpu() == labels).sum())
        loss += F.cross_entropy(logits, labels.to(device), reduction="sum").item()
    return hits / len(val.targets), -loss
