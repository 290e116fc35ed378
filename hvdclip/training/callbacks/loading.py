"""Says, once, when a run waits for its data, and what to change."""

from __future__ import annotations

import logging

from hvdclip.elastic.environment import own_cores
from hvdclip.runs.layout import Record
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.prefetcher import PrefetchBudget

log = logging.getLogger(__name__)

_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 2.0
_WARM_UP_STEPS, _FEWEST_STEPS, _WINDOW_SECONDS = 2, 5, 60.0


class LoadingAdvice(Callback):
    """It judges by rank 0. Another worker whose loaders alone lag is named as a slow worker."""

    def __init__(self, loaders: int, budget: PrefetchBudget) -> None:
        self._loaders, self._budget, self._has_spoken = loaders, budget, False

    def begin(self, plan: TrainingPlan) -> None:
        self._steps, self._waited, self._spent = -_WARM_UP_STEPS, 0.0, 0.0

    def on_step(self, record: Record) -> None:
        self._steps += 1
        if self._has_spoken or self._steps <= 0:
            return
        self._waited += record["seconds"]["data"]
        self._spent += sum(record["seconds"].values())
        if self._steps < _FEWEST_STEPS:
            return
        if self._waited > max(_NOTABLE_SECONDS, _NOTABLE_SHARE * self._spent):
            self._has_spoken = True
            log.info(
                f"Loading limits this run: {self._waited / self._spent:.0%} of the last "
                f"{self._steps:,} steps' time went in waiting for data. {self._remedy()}"
            )
        elif self._spent > _WINDOW_SECONDS:
            self._steps, self._waited, self._spent = 0, 0.0, 0.0

    def _remedy(self) -> str:
        cores = own_cores()
        if self._loaders < cores - 1:
            return f"Raise --workers from {self._loaders} to {cores - 1}."
        remedy = (
            f"With --workers {self._loaders} on {cores} core(s), give each worker more cores, or "
            "store the data smaller or on faster storage."
        )
        if self._budget.was_exceeded:
            return f"Raise --prefetch-mb, which is less than a worker's share of a batch. {remedy}"
        return remedy
