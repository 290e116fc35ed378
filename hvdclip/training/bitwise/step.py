"""One update whose bits do not depend on the workers.

Each micro-batch has fixed rows and random numbers, and deterministic kernels. The loss is that of
one process. Whatever is summed over micro-batches is summed as integers, or in the batch's order.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdclip.config.training import GradientConfig
from hvdclip.distributed.group import Group
from hvdclip.errors import DataUnavailable
from hvdclip.models.compute import Compute
from hvdclip.training.batch_stats import BatchStats
from hvdclip.training.bitwise.arithmetic import deterministic_kernels
from hvdclip.training.bitwise.cache import BitwiseCache, Part
from hvdclip.training.bitwise.cross_check import Checksums, CrossCheck, Disagreement
from hvdclip.training.bitwise.graph_budget import GraphBudget
from hvdclip.training.bitwise.integer_sum import NOT_REACHED, IntegerSum
from hvdclip.training.bitwise.scales import GradientScales
from hvdclip.training.gradient_cache import Key
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.trace import Trace
from hvdclip.training.prefetcher import Prefetcher
from hvdclip.training.step import Step, StepOutput, Summed
from hvdclip.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_FAILED = -2  # In place of a first row, from a worker that could not finish its passes.


@dataclass(frozen=True)
class BitwiseOutput(StepOutput):
    grad_digest: str | None = None
    rescaled: bool = False
    """Whether the step was redone, because the remembered scales did not fit it."""


@dataclass(frozen=True)
class _Totals:
    """Of all workers' parts."""

    loss: float
    bounds: np.ndarray
    reached: np.ndarray
    not_finite: set[int]
    """The first rows of the parts that have such a loss or gradient."""


class BitwiseStep(Step[BitwiseCache]):
    _no_output = BitwiseOutput()
    _gradients: IntegerSum

    def __init__(
        self,
        objective: Objective,
        trace: Trace,
        compute: Compute,
        optimizer: Optimizer,
        config: GradientConfig,
        *,
        budget: GraphBudget,
        cross_check: CrossCheck,
        after_update: Sequence[Callable[[], None]] = (),
    ) -> None:
        gradients = IntegerSum(objective.network, compute)
        super().__init__(objective, trace, compute, optimizer, config, gradients, after_update)
        self._budget, self._cross_check = budget, cross_check
        self._scales = GradientScales(gradients.names, compute.dtype)
        self.state_parts = {"gradient_scales": self._scales}
        self._measured: np.ndarray | None = None
        """The current step's bounds, if the remembered scales did not fit them."""
        self._doubted: set[int] | None = None
        """Once the step has not been finite: the micro-batches that its next attempt checks."""

    def reset(self) -> None:
        super().reset()
        self._cross_check.reset()

    def step(
        self,
        group: Group,
        batches: Prefetcher,
        gather_stats: Callable[[DataUnavailable | None], BatchStats],
        *,
        lr: float,
        key: Key,
        watch: Stopwatch,
    ) -> tuple[StepOutput, BatchStats]:
        self._measured, self._doubted, scaler = None, None, self.scaler.state_dict()
        try:
            with deterministic_kernels():
                return super().step(group, batches, gather_stats, lr=lr, key=key, watch=watch)
        except Disagreement:
            self.scaler.load_state_dict(scaler)  # The faulty worker may have made it overflow.
            raise

    def _new_cache(self, key: Key) -> BitwiseCache:
        parts = self.objective, self._trace, self.compute, self.scaler, self._statistics
        return BitwiseCache(*parts, key, gradients=self._gradients, budget=self._budget)

    def _find_gradients(
        self,
        group: Group,
        batches: Prefetcher,
        cache: BitwiseCache,
        stats: BatchStats,
        watch: Stopwatch,
    ) -> Summed | None:
        exponents = self._scales.exponents(self._measured)
        self._gradients.begin(exponents)
        cache.gather(group)
        checked = self._cross_check.choose(cache.key[1], cache.whole.starts_of, self._doubted or ())

        def passes() -> list[Part]:
            loss = cache.find_loss(is_added=group.rank == 0, is_checked=bool(checked))
            watch.lap("loss")
            parts = cache.find_parts(batches, stats.count, set(checked.values()))
            return [loss, *parts] if group.rank == 0 else parts

        parts = self._unless_it_fails(passes, cache, batches)
        batches.send_ahead()
        watch.lap("encode")
        if (totals := self._add_up(group, parts)) is None:
            return None
        if totals.not_finite and self._doubted is None and self._cross_check.is_on:
            # It may be a worker's fault. A feature that is not finite spoils every gradient.
            self._doubted = cache.whole.not_finite() or totals.not_finite
            return None
        if not totals.not_finite and not self._scales.fit(exponents, totals.bounds):
            self._measured = totals.bounds
            return None
        if checked:
            anew = functools.partial(_checksums_anew, cache, batches, stats.count)
            self._cross_check.run(group, checked, cache.checksums_of_own, anew)
        if totals.not_finite:
            self._doubted = set()
            return Summed([], torch.zeros(()), BitwiseOutput(totals.loss, math.nan))
        if self._doubted and group.rank == 0:
            log.warning(
                f"step {cache.key[1] + 1} was not finite at first, and is finite now that it has "
                "been redone and checked. Some worker has had a passing fault."
            )
        summed = self._sum(group, cache, totals, stats.samples)
        watch.lap("allreduce")
        return summed

    def _add_up(self, group: Group, parts: Sequence[Part] | None) -> _Totals | None:
        """None on all workers, if any has None. Every worker must call it."""
        own = np.full((1, 2 + len(self._gradients.names)), _FAILED, dtype=np.float64)
        if parts is not None:
            losses = torch.stack([x.loss.double() for x in parts]).tolist() if parts else []
            peaks = self._gradients.peaks([x.term for x in parts])
            own = np.column_stack([[x.start for x in parts], losses, peaks])
        table = group.gather(torch.from_numpy(own), "step.parts").numpy()
        table = table[table[:, 0].argsort()]
        if table[0, 0] == _FAILED:
            return None
        peaks = table[:, 2:]
        bounds, reached = peaks.clip(min=0).sum(0), (peaks != NOT_REACHED).any(0)
        not_finite = {int(start) for start in table[~np.isfinite(table).all(1), 0]}
        return _Totals(sum(table[:, 1].tolist()), bounds, reached, not_finite)

    def _sum(self, group: Group, cache: BitwiseCache, totals: _Totals, samples: int) -> Summed:
        change = cache.statistics.mean_change(group, samples)
        parameters, digest = self._gradients.sum(group, totals.reached)
        group.confirm("gradients")
        norm = self._unscaled_norm(parameters)
        numbers: list[Tensor] = [norm, cache.logit_scale.reshape(()).to(norm)]
        size, logit_scale = torch.stack(numbers).tolist()
        output = BitwiseOutput(totals.loss, size, logit_scale, digest, self._measured is not None)

        def keep() -> None:
            cache.statistics.apply(change)
            self._scales.remember(totals.bounds)

        return Summed(parameters, norm, output, keep)


def _checksums_anew(cache: BitwiseCache, batches: Prefetcher, count: int, start: int) -> Checksums:
    return cache.checksums_anew(batches.load_any(start), count)
