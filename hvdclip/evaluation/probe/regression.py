"""L2-regularised logistic regression, by preconditioned L-BFGS.

The objective is scikit-learn's: the summed cross-entropy + strength / 2 · |W|², with a free bias.
With q = p(1 − p), the Hessian's block for one class is the mean over the samples of q · x xᵀ. The
preconditioner takes it for that of a cloud with the data's covariance, and with the class's own
mass and centre under q. The minimum is the same, and it takes a fraction of the iterations.
torch's LBFGS takes no preconditioner, and a change of variables could not follow those two.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.evaluation.probe.labelled import Labelled

_MOST_ITERATIONS = 1000
_HISTORY = 10
_REMEASURED_AT = (2, 8, 32, 128)  # Each adds half to the cost of its iteration.
# A fit ends once a step promises to lower the mean loss by less than both of these, or the least.
_FALL_PER_WEIGHT, _FALL_OF_THE_LOSS, _LEAST_FALL = 2e-10, 3e-4, 1e-9
_MASS_FLOOR = 0.2  # Of the mean mass. A class that is never confused would take huge steps.
_LOWEST_EXPONENT = -50.0  # exp is slow on a CPU where it underflows.
_ROWS_AT_ONCE = {"cpu": 2048}
_CELLS_AT_ONCE = 1 << 27
_TRIAL_ROWS = 2048
_SHRINKAGES = (1, 10, 100)
_TEMPERATURES = [2 ** (k / 2) for k in range(-6, 11)]


@dataclass(frozen=True)
class _Point:
    """Tensors are [classes, d + 1] in float64, for centred features."""

    weights: Tensor
    loss: float
    gradient: Tensor
    moments: Tensor
    """The mean of q · (x, 1), here or at an earlier point."""


class Regression:
    """Weights are [classes, d + 1] in float64 on the CPU, with the bias in the last column."""

    def __init__(self, data: Labelled, classes: int, device: torch.device) -> None:
        self._classes, self._count = classes, len(data.targets)
        vectors, self._basis = data.vectors.to(device), None
        # The penalty keeps the weights in the span of the samples, which may be far narrower.
        if self._count < vectors.shape[1]:
            self._basis = torch.linalg.qr(vectors.double().T).Q
            vectors = (vectors.double() @ self._basis).to(vectors)
        widest = max(classes, vectors.shape[1])
        self._rows = _ROWS_AT_ONCE.get(device.type, max(1, _CELLS_AT_ONCE // widest))
        self._data = Labelled(vectors, data.targets.to(device))
        self._mean = self._data.vectors.mean(0)
        covariance = sum((x.T @ x).double() for x, _ in self._pieces()) / self._count
        variances, self._axes = torch.linalg.eigh(covariance)
        # Variances below the floor are rounding, and whitening would magnify them.
        self._variances = variances.clamp(min=1e-6 * float(variances.max()))

    def fit(self, strength: float, start: Tensor | None = None) -> Tensor:
        # scikit-learn fits two classes as one vector, which is twice as long as each of ours.
        penalty = strength / self._count * (2 if self._classes == 2 else 1)
        weights = self._guess(penalty) if start is None else self._inwards(start.to(self._axes))
        point = self._evaluate(weights, penalty, None)
        history = deque[tuple[Tensor, Tensor]](maxlen=_HISTORY)
        for iteration in range(_MOST_ITERATIONS):
            step = _direction(point.gradient, history, self._preconditioner(point, penalty))
            enough = min(_FALL_PER_WEIGHT * step.numel(), _FALL_OF_THE_LOSS * point.loss)
            if iteration and -_dot(point.gradient, step) / 2 < max(enough, _LEAST_FALL):
                break
            moments = None if iteration in _REMEASURED_AT else point.moments
            if (after := self._search(point, step, penalty, moments)) is None:
                break
            moved, changed = after.weights - point.weights, after.gradient - point.gradient
            if _dot(moved, changed) > 0:
                history.append((moved.to(self._mean), changed.to(self._mean)))
            point = after
        return self._outwards(point.weights).cpu()

    @functools.cached_property
    def _clouds(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The classes' means and log sizes, and the variances and axes within a class."""
        counts = self._data.targets.bincount(minlength=self._classes).double()[:, None] + 1e-6
        means = self._axes.new_zeros(self._classes, len(self._mean))
        for vectors, labels in self._pieces():
            # Unlike index_add_, this sums in a fixed order on a GPU.
            means.index_put_((labels[0],), vectors.double(), accumulate=True)
        means /= counts
        between = means.T @ (means * counts) / self._count
        within, axes = torch.linalg.eigh((self._axes * self._variances) @ self._axes.T - between)
        return means, counts.log(), within.clamp(min=self._variances.min()), axes

    def _guess(self, penalty: float) -> Tensor:
        """Linear discriminant analysis, at the shrinkage and the temperature that do best."""
        means, priors, within, axes = self._clouds
        trial = self._data[torch.arange(0, self._count, -(-self._count // _TRIAL_ROWS))]

        def candidates() -> Iterator[tuple[float, float, Tensor]]:
            for shrinkage in _SHRINKAGES:
                slopes = (means @ axes / (within + shrinkage * penalty * self._classes)) @ axes.T
                bias = -(slopes * means).sum(1, keepdim=True) / 2
                logits = slopes.to(self._mean) @ (trial.vectors - self._mean).T + bias.to(
                    self._mean
                )
                logits -= logits.amax(0)
                weights, size = torch.cat([slopes, bias], dim=1), slopes.square().sum()
                for temperature in _TEMPERATURES:
                    cooled = (logits / temperature + priors.to(logits)).clamp_(min=_LOWEST_EXPONENT)
                    loss = F.cross_entropy(cooled[None], trial.targets[None])
                    yield float(loss + penalty / 2 * size / temperature**2), temperature, weights

        _, temperature, weights = min(candidates(), key=lambda candidate: candidate[0])
        weights = weights / temperature + F.pad(priors, (len(self._mean), 0))
        return weights - weights.mean(0)

    def _search(
        self, point: _Point, step: Tensor, penalty: float, moments: Tensor | None
    ) -> _Point | None:
        """Backtracks to the minimum of a parabola. None once rounding hides any fall."""
        while True:
            after, slope = (
                self._evaluate(point.weights + step, penalty, moments),
                _dot(point.gradient, step),
            )
            rise = after.loss - point.loss
            if rise <= 1e-4 * slope:
                return after
            if not -slope > _LEAST_FALL:
                # At a great strength, the whole fit lowers the loss by less than its rounding.
                return after if after.gradient.norm() < point.gradient.norm() else None
            step = step * min(0.5, max(0.1, slope / (2 * (slope - rise))))

    def _preconditioner(self, point: _Point, penalty: float) -> Callable[[Tensor], Tensor]:
        mass = point.moments[:, -1:]
        mass = mass + _MASS_FLOOR * mass.mean() + 1e-12
        centres, curvatures = point.moments[:, :-1] / mass, mass * self._variances + penalty

        def solve(gradient: Tensor) -> Tensor:
            of_slopes, of_bias = gradient[:, :-1], gradient[:, -1:]
            slopes = ((of_slopes - of_bias * centres) @ self._axes / curvatures) @ self._axes.T
            bias = of_bias / mass - (slopes * centres).sum(1, keepdim=True)
            step = torch.cat([slopes, bias], dim=1)
            # What all classes share changes no prediction, and is 0 at the minimum.
            return step - step.mean(0)

        return solve

    def _inwards(self, weights: Tensor) -> Tensor:
        """The same classifier for the centred features of the fit."""
        slopes = weights[:, :-1] if self._basis is None else weights[:, :-1] @ self._basis
        return torch.column_stack([slopes, weights[:, -1] + slopes @ self._mean.double()])

    def _outwards(self, weights: Tensor) -> Tensor:
        slopes, bias = weights[:, :-1], weights[:, -1] - weights[:, :-1] @ self._mean.double()
        return torch.column_stack([slopes if self._basis is None else slopes @ self._basis.T, bias])

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Centred a piece at a time, so that the features are never held twice."""
        vectors, labels = self._data.vectors.split(self._rows), self._data.targets.split(self._rows)
        return ((x - self._mean, y[None]) for x, y in zip(vectors, labels, strict=True))

    def _evaluate(self, weights: Tensor, penalty: float, moments: Tensor | None) -> _Point:
        """It measures the moments unless it is given some."""
        narrow = weights.to(self._mean)
        slopes, bias = narrow[:, :-1].contiguous(), narrow[:, -1:]
        loss, gradient = weights.new_zeros(()), torch.zeros_like(weights)
        measured = torch.zeros_like(weights)
        for vectors, labels in self._pieces():
            # Classes run down the columns: torch is slow to reduce short rows.
            logits = torch.addmm(bias, slopes, vectors.T)
            own = logits.sub_(logits.amax(0)).gather(0, labels)
            totals = logits.clamp_(min=_LOWEST_EXPONENT).exp_().sum(0)
            loss += (totals.log() - own).sum(dtype=torch.float64)
            chances = logits.div_(totals)
            if moments is None:
                _accumulate(measured, (1 - chances).mul_(chances), vectors)
            errors = chances.scatter_add_(0, labels, torch.full_like(own, -1))
            _accumulate(gradient, errors, vectors)
        gradient /= self._count
        gradient[:, :-1] += penalty * weights[:, :-1]
        loss = loss / self._count + penalty / 2 * weights[:, :-1].square().sum()
        moments = measured / self._count if moments is None else moments
        return _Point(weights, float(loss), gradient, moments)


def _direction(
    gradient: Tensor, history: Sequence[tuple[Tensor, Tensor]], solve: Callable[[Tensor], Tensor]
) -> Tensor:
    """L-BFGS's two loops, from the earlier changes of the weights and of the gradient."""
    step, shares = -gradient, []
    for moved, changed in reversed(history):
        shares.append(_dot(moved, step) / _dot(moved, changed))
        step.sub_(changed, alpha=shares[-1])
    step = solve(step)
    if history:
        moved, changed = history[-1]
        step *= _dot(moved, changed) / _dot(changed, solve(changed.double()))
    for (moved, changed), share in zip(history, reversed(shares), strict=True):
        step.add_(moved, alpha=share - _dot(changed, step) / _dot(moved, changed))
    return step


def _accumulate(total: Tensor, factors: Tensor, vectors: Tensor) -> None:
    total[:, :-1] += factors @ vectors
    total[:, -1] += factors.sum(1)


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten().double() @ b.flatten().double())
